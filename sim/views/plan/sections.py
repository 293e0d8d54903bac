"""The sections of the capacity report."""

import math
from functools import partial

import numpy as np

from sim.formatting import (
    format_count,
    format_duration,
    format_number,
    format_percent,
    format_tokens,
    format_usd,
)
from sim.scenario.keys import get_setting
from sim.scenario.settings import apply_overrides
from sim.scenario.toml_text import format_toml
from sim.studies.plan import PlanResult
from sim.studies.plan.failures import FailureScenario
from sim.studies.plan.frontier import FrontierPoint
from sim.studies.plan.growth import LoadPoint
from sim.studies.plan.option import FleetOption
from sim.studies.plan.sensitivity import FleetVariant
from sim.studies.plan.target import FleetEvaluation
from sim.views.page import Axis, Block, Chart, Code, ReferenceLine, Section, Series, TextTable
from sim.views.plan.formatting import format_break_even, format_fleet, format_multiple

_TRAFFIC = Axis("Traffic, as a multiple of today's", log=True)
_VARIANTS = {
    "affinity": ("Route with affinity", "Route without affinity"),
    "tier": ("Add a KV cache tier", "Remove the KV cache tier"),
    "fp8_cache": ("FP8 KV cache", "16-bit KV cache"),
    "one_more_replica": ("One more replica", ""),
}
_TTFT_FIELDS = {
    "first in a session": "first_ttft_s",
    "within a turn": "in_turn_ttft_s",
    "after a pause": "returning_ttft_s",
    "all requests": "ttft_s",
}
_FAILURES = {"restart": "Cold restart", "lose": "Lost replica", "deploy": "Prompt deploy"}


def list_latency_columns(result: PlanResult) -> list[str]:
    return [f"{result.target.name} TTFT", f"{result.target.name} TPOT", "Hit rate"]


def format_latency_cells(peak: FleetEvaluation) -> list[str]:
    ttft, tpot = ("–" if math.isnan(s) else format_duration(s) for s in (peak.ttft_s, peak.tpot_s))
    hit_rate = "–" if math.isnan(peak.hit_rate) else format_percent(peak.hit_rate)
    return ["overloaded" if peak.overloaded else ttft, tpot, hit_rate]


def list_fleet_columns(result: PlanResult) -> list[str]:
    return ["Fleet", "Router", "Tier", "A month", *list_latency_columns(result)]


def format_fleet_cells(fleet: FleetOption | FrontierPoint, label: str = "") -> list[str]:
    names = label + fleet.description, fleet.router.replace("_", " "), fleet.tier or "none"
    return [*names, format_usd(fleet.monthly_usd), *format_latency_cells(fleet.peak)]


def build_settings_section(result: PlanResult, fleet: FleetOption) -> Section:
    changed = apply_overrides({}, fleet.settings)
    summary: list[str | Code] = [Code(format_toml(changed))]
    removed_keys = [
        key
        for key, value in fleet.settings.items()
        if value is None and get_setting(result.case.settings, key) is not None
    ]
    if removed_keys:
        summary.append(f"Remove {', '.join(removed_keys)}.")
    return Section("Set this in the scenario", summary)


def build_candidates_section(result: PlanResult, fleet: FleetOption) -> Section:
    options = [("", option) for option in (fleet, *result.runners_up)]
    if current := result.current:
        options.append(("Now: " if current.peak.meets else "Now, missing the target: ", current))
    rows = [format_fleet_cells(option, label) for label, option in options]
    table = TextTable(list_fleet_columns(result), rows, 0)
    seeds = f", on the worst of {result.replications} seeds" if result.replications > 1 else ""
    method = (
        f"Chosen from {format_count(result.candidates, 'combination')} of GPU, engine, "
        "parallelism, router and KV cache tier. Latencies are those of the peak with "
        f"headroom{seeds}. TTFT is the time to first token, and TPOT the time per output token."
    )
    details: list[Block] = [_build_ttft_chart(result), method]
    return Section("The plan and the runners-up", [table], lambda: details, is_verbose=not current)


def build_workload_section(result: PlanResult) -> Section:
    peak = result.peak
    both = peak.rates, peak.average
    rows = [
        ["Requests an hour", *(format_number(3600 * rates.requests_per_s) for rates in both)],
        ["Prompt tokens a second", *(format_tokens(rates.prompt_tokens_per_s) for rates in both)],
        ["Output tokens a second", *(format_number(rates.output_tokens_per_s) for rates in both)],
    ]
    warm_up = "from a cold start"
    if peak.warm_up_s:
        warm_up = f"after a cache warm-up of {format_duration(peak.warm_up_s)}"
    series = [Series("Requests", peak.time_s, 3600 * peak.requests_per_s)]
    ends = [
        ReferenceLine("peak", x=peak.start_s),
        ReferenceLine("", x=peak.start_s + peak.length_s),
    ]
    axes = Axis("Time from the start", "seconds"), Axis("Requests an hour")
    details: list[Block] = [
        f"Headroom is tested on the {format_duration(peak.length_s)} with the most GPU work: "
        f"{format_count(peak.requests, 'request')} from {format_duration(peak.start_s)} into the "
        f"traffic, {warm_up}. Their prompts have {format_tokens(peak.prompt_tokens_p50)} tokens at "
        f"the median and {format_tokens(peak.prompt_tokens_p95)} at p95, and the hit rate is at "
        f"most {format_percent(peak.ceiling)}.",
        TextTable(["", "At the peak", "On average"], rows),
        Chart("Requests over time", "lines", *axes, series, ends),
    ]
    return Section("The workload at the peak", details=lambda: details)


def build_eviction_section(result: PlanResult, fleet: FleetOption) -> Section:
    def build_details() -> list[Block]:
        pool_tokens, series = fleet.replicas * fleet.pool_tokens, []
        sizes = pool_tokens * 2.0 ** np.arange(-3, 4.5, 0.5)
        for point in result.loads:
            ages_s = result.estimate_eviction_ages_s(point.multiple, sizes)
            if (is_full := np.isfinite(ages_s) & (ages_s > 0)).any():
                name = f"{format_multiple(point.multiple)} traffic"
                series.append(Series(name, sizes[is_full], ages_s[is_full]))
        if not series:
            return ["At these loads not even an eighth of the fleet's KV cache fills at the peak."]
        size = Axis("KV cache size (tokens)", "tokens", log=True)
        age = Axis("Eviction age", "seconds", log=True)
        title = "Eviction age by KV cache size, all replicas together"
        return [
            "A prefix that is idle for longer than the eviction age is recomputed, unless a tier "
            "still has it. More traffic shortens that age, so each request also costs more. A line "
            "ends where the cache no longer fills within the peak and its warm-up.",
            Chart(title, "lines", size, age, series, [ReferenceLine("the plan", x=pool_tokens)]),
        ]

    return Section("KV cache size and eviction age", details=build_details)


def build_loads_section(result: PlanResult) -> Section:
    def format_row(point: LoadPoint) -> list[str]:
        sizing = ["no count meets it" if point.sized else "not sized", "–"]
        if point.monthly_usd:
            sizing = [f"{point.gpus:,}", format_usd(point.monthly_usd)]
        load, prefill = map(format_multiple, (point.multiple, point.prefill_multiple))
        return [load, *format_latency_cells(point.peak), prefill, *sizing]

    columns = ["Traffic", *list_latency_columns(result), "Prefill", "GPUs needed", "A month"]
    today = [point.multiple for point in result.loads].index(1)
    table = TextTable(columns, list(map(format_row, result.loads)), today)
    return Section("More traffic", [table], partial(_build_load_charts, result), is_verbose=True)


def _build_latency_chart(
    result: PlanResult, metric: str, series: list[Series], target_s: float | None
) -> Chart:
    axis = Axis(f"{result.target.name} {metric}", "seconds", log=True)
    lines = [ReferenceLine("target", y=target_s)] if target_s else []
    return Chart(f"{metric} against load", "lines", _TRAFFIC, axis, series, lines)


def _build_ttft_chart(result: PlanResult) -> Chart:
    # The capacity search simulates loads so close together that they differ only by noise.
    loads = [point.multiple for point in result.loads]
    for load in result.curve:
        if all(abs(math.log(load / other)) > 0.15 for other in loads):
            loads.append(load)
    loads.sort()
    series = [
        Series(name, loads, ttfts_s)
        for name, field in _TTFT_FIELDS.items()
        if np.isfinite(ttfts_s := [getattr(result.curve[load], field) for load in loads]).any()
    ]
    return _build_latency_chart(result, "TTFT", series, result.target.ttft_s)


def _build_load_charts(result: PlanResult) -> list[Block]:
    blocks: list[Block] = [
        "The latencies, hit rate and prefill are those of the planned fleet. Once it is "
        "overloaded, its queue grows for as long as the peak lasts. The GPUs needed are in "
        "replicas of the same hardware, with the same headroom. Other hardware may be cheaper "
        "then: set scale to plan for that load, or to size one that is not sized here."
    ]
    if np.isfinite(tpots_s := [peak.tpot_s for peak in result.curve.values()]).any():
        series = [Series("All requests", list(result.curve), tpots_s)]
        blocks.append(_build_latency_chart(result, "TPOT", series, result.target.tpot_s))
    loads = [point.multiple for point in result.loads]
    prefill = [
        Series("Simulated", loads, [point.prefill_multiple for point in result.loads]),
        Series("In proportion", loads, loads),
    ]
    axis = Axis("Prefill, as a multiple of today's", log=True)
    return [*blocks, Chart("Prefill against load", "lines", _TRAFFIC, axis, prefill)]


def build_variants_section(result: PlanResult) -> Section:
    def format_row(variant: FleetVariant) -> list[str]:
        sizing = ["no count meets it", "–"]
        if (usd := variant.change_usd) is not None:
            sizing = [f"{variant.replicas:,}", "+" * (usd > 0) + format_usd(usd)]
        name = _VARIANTS[variant.name][variant.in_plan]
        return [name, *format_latency_cells(variant.peak), *sizing]

    columns = ["Change", *list_latency_columns(result), "Replicas needed", "A month"]
    method = (
        "Each change is made alone. Latencies and hit rate are those of the planned replicas with "
        "it, with headroom; then come the replicas that meet the target with it, and the change in "
        "cost. An FP8 KV cache can lower output quality, so the plan never chooses it for you."
    )
    table = TextTable(columns, list(map(format_row, result.levers)))
    return Section("Single changes", [table], lambda: [method], is_verbose=True)


def build_hosted_section(result: PlanResult, fleet: FleetOption) -> Section:
    rows = [
        [row.model, "≈ " * bool(row.range) + format_usd(row.monthly_usd), format_break_even(even)]
        for row, even in zip(result.hosted, result.break_even, strict=True)
    ]
    costs_usd = {point.multiple: point.monthly_usd for point in result.loads if point.monthly_usd}
    ends = np.array([result.loads[0].multiple, max(result.loads[-1].multiple, 2)])
    billed = [model for model in result.break_even if model.monthly_usd]
    nearest = sorted(billed, key=lambda model: abs(math.log(model.multiple)))[:4]
    series = [
        Series("Fleet", list(costs_usd), list(costs_usd.values())),
        *(Series(model.model, ends, ends * model.monthly_usd) for model in nearest),
    ]
    axis = Axis("Cost a month", "usd", log=True)
    usage = "at today's traffic" if fleet.autoscale else "however little it is used"
    details: list[Block] = [
        f"The fleet costs {format_usd(fleet.monthly_usd)} a month {usage}, and a "
        "hosted bill, here under each model's best policy, grows with the traffic. The models "
        "differ in quality and tokenizer. ≈ marks a best-effort cache; `cachecast compare` has its "
        "range.",
        TextTable(["Model", "A month", "The fleet is cheaper from"], rows),
        Chart(
            "A fleet sized for each load, and the nearest models", "lines", _TRAFFIC, axis, series
        ),
    ]
    return Section("Against the API", details=lambda: details)


def build_failures_section(result: PlanResult) -> Section:
    def format_row(failure: FailureScenario) -> list[str]:
        if failure.curve is None:
            return [_FAILURES[failure.kind], "outage", "–", "–", "never", "no"]
        return [
            _FAILURES[failure.kind],
            *map(format_duration, (failure.worst_ttft_s, failure.usual_ttft_s)),
            format_tokens(max(failure.extra_prefill_tokens, 0)),
            format_duration(failure.recovery_s) if failure.recovery_s else "at once",
            "yes" if failure.meets else "no",
        ]

    curves = {_FAILURES[failure.kind]: failure.curve for failure in result.shocks if failure.curve}
    series = [Series(name, curve.after_s, curve.ttft_s) for name, curve in curves.items()]
    series += [Series("Undisturbed", c.after_s, c.baseline_ttft_s) for c in [*curves.values()][:1]]
    axes = Axis("Time from the event", "seconds"), Axis("Mean TTFT", "seconds")
    details: list[Block] = [
        "Each event happens a quarter into today's peak. A restart empties every cache at once and "
        "takes no time itself; a deploy changes every shared prefix. The worst TTFT is the mean of "
        "the worst group of consecutive requests. The fleet has recovered when the TTFT stays "
        "within 25% of that without the event, and meets the target if the rest of the peak does.",
        Chart("TTFT after an event", "lines", *axes, series),
    ]
    if result.fleet and result.fleet.candidate.decode_replica:
        details.append(
            "Each pool lacks one replica for the whole peak, and a restart is not simulated."
        )
    columns = ["Event", "Worst TTFT", "Without it", "Extra prefill", "Recovers in", "Meets target"]
    table = TextTable(columns, list(map(format_row, result.shocks)))
    return Section("Restart, lost replica and deploy", [table], lambda: details, is_verbose=True)


def build_sensitivity_section(result: PlanResult, fleet: FleetOption) -> Section:
    sensitivity = result.sensitivity
    assert sensitivity is not None
    faster, slower = sensitivity.faster, sensitivity.slower
    rows = [
        [
            name,
            format_latency_cells(peak)[0],
            *((format_fleet(best), format_usd(best.monthly_usd)) if best else ("none", "–")),
        ]
        for name, peak, best in (
            ("Faster", faster.peak, faster.fleet),
            ("As modelled", fleet.peak, fleet),
            ("Slower", slower.peak, slower.fleet),
        )
    ]
    columns = ["GPUs are", f"The plan's {result.target.name} TTFT", "Cheapest fleet", "A month"]
    details: list[Block] = [
        f"Here prefill takes {faster.prefill_factor:.2f} to {slower.prefill_factor:.2f} times as "
        f"long and decode {faster.decode_factor:.2f} to {slower.decode_factor:.2f} times, and the "
        "search is repeated over the plan and its runners-up.",
        TextTable(columns, rows, 1),
    ]
    return Section("If the latency model is off", details=lambda: details)
