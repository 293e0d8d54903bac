"""The sections on deploying the plan: its commands, its price, and what other prices buy."""

import shlex

from sim.formatting import format_count, format_number, format_percent, format_usd
from sim.studies.plan import PlanResult
from sim.studies.plan.frontier import FrontierPoint
from sim.studies.plan.launch import LaunchCommand
from sim.studies.plan.option import FleetOption
from sim.views.page import Axis, Chart, Code, ReferenceLine, Section, Series, TextTable
from sim.views.plan.formatting import list_price_parts
from sim.views.plan.sections import format_fleet_cells, list_fleet_columns


def format_launch_script(launch: LaunchCommand) -> str:
    role = "replica" if launch.role == "aggregated" else f"{launch.role} replica"
    lines = [f"# {format_count(launch.replicas, role)}"]
    for name, text in launch.files.items():
        lines.append(f"printf '%s\\n' {shlex.quote(text)} > {shlex.quote(name)}")
    return "\n".join([*lines, shlex.join(launch.command)])


def build_launch_section(result: PlanResult) -> Section:
    script = Code("\n".join(map(format_launch_script, result.launch)), "bash")
    requirements = dict.fromkeys(note for launch in result.launch for note in launch.requirements)
    return Section("Launch it", [script, " ".join(requirements)])


def build_replay_section(result: PlanResult) -> Section:
    summary: list[str | Code] = [
        Code("\n".join(map(shlex.join, result.replay)), "bash"),
        "INPUTS stands for this plan's inputs and --set options. The trace has no prompt text. "
        "`cachecast calibrate` reads what AIPerf measures.",
    ]
    return Section("Replay the traffic on it", summary, is_verbose=True)


def build_price_section(fleet: FleetOption) -> Section:
    parts = list_price_parts(fleet)
    rows = [
        [name, format_usd(usd), format_percent(usd / fleet.monthly_usd)]
        for name, usd in (parts | {"total": fleet.monthly_usd}).items()
    ]
    summary: list[str | TextTable] = [TextTable(["Part", "A month", "Share"], rows, has_total=True)]
    if scaling := fleet.autoscale:
        summary.append(f"On average {format_number(scaling.mean_replicas)} replicas are billed.")
    return Section("The price", summary, is_verbose=True)


def _format_attainment(point: FrontierPoint, plan: FleetOption) -> str:
    if not point.peak.meets:
        return "no"
    return "not in every seed and period" if point.monthly_usd < plan.monthly_usd else "yes"


def build_frontier_section(result: PlanResult, fleet: FleetOption) -> Section:
    points, target = result.frontier, result.target
    rows = [[*format_fleet_cells(point), _format_attainment(point, fleet)] for point in points]
    columns = [*list_fleet_columns(result), "Within target"]
    planned_rows = (i for i, point in enumerate(points) if point.settings == fleet.settings)
    table = TextTable(columns, rows, next(planned_rows, None))
    method = (
        "These are the simulated fleets that no other beats in both cost and latency, at the peak "
        "with headroom on the first seed, without autoscaling. The plan must also pass the other "
        "seeds and periods. With two targets, latency is the larger multiple of its target."
    )
    axis, limit = Axis(f"{target.name} latency ÷ target", log=True), 1.0
    latencies = [point.peak.target_ratio for point in points]
    if not (target.ttft_s and target.tpot_s):
        metric, limit = "TTFT" if target.ttft_s else "TPOT", target.ttft_s or target.tpot_s or 1
        axis = Axis(f"{target.name} {metric}", "seconds", log=True)
    costs_usd = [point.monthly_usd for point in points]
    series = [Series("Frontier", costs_usd, [limit * ratio for ratio in latencies])]
    marks = [ReferenceLine("target", y=limit), ReferenceLine("the plan", x=fleet.monthly_usd)]
    chart = Chart("Latency by cost", "lines", Axis("Cost a month", "usd"), axis, series, marks)
    return Section("Cost against latency", [table, method], lambda: [chart], is_verbose=True)
