"""The page of `plan`, which is also the capacity report: the decision first, then its evidence."""

from collections.abc import Iterator
from dataclasses import replace

from sim.fleet.overload import STEADY_LOAD_SHARE
from sim.formatting import format_count, format_duration, format_percent, format_usd
from sim.studies.plan import PlanResult
from sim.studies.plan.growth import GROWTH_MULTIPLE, LoadPoint
from sim.studies.plan.option import FleetOption
from sim.views.basis import add_basis
from sim.views.fleet import NOT_MODELLED, list_replica_inputs
from sim.views.page import Fact, InputRow, Page
from sim.views.plan import deployment, sections
from sim.views.plan.formatting import (
    describe_default_model,
    format_capacity_limit,
    format_fleet,
    format_multiple,
    format_price_parts,
    format_router_and_tier,
    format_target,
    list_price_parts,
)

QUESTION = "Which is the cheapest fleet that meets the latency target, and when does it fail?"
_RESOURCES = {"pool": "KV cache capacity", "prefill": "prefill speed", "decode": "decode speed"}
_STATIC_FLEET = "Scaling down outside the peak, unless plan.autoscale finds that it pays."
_SUPERLINEAR_RATIO = 1.15


def build_plan_page(result: PlanResult) -> Page:
    if not (fleet := result.fleet):
        page = Page(
            question=QUESTION,
            verdict=f"No candidate meets {format_target(result.target)}.",
            facts=[Fact("Candidates", f"{result.candidates:,}")],
            risks=[result.reason or "", result.calibration.statement],
            sections=[sections.build_workload_section(result)],
            not_modelled=NOT_MODELLED,
        )
        return add_basis(page, result)
    action = f"Serve {fleet.model} on" if fleet.model else "Run"
    price = f"{format_usd(fleet.monthly_usd)} a month"
    if result.case.workload.can_project_month:
        price += f", or {format_usd(fleet.million_tokens_usd)} a million tokens"
    page = Page(
        question=QUESTION,
        verdict=(
            f"{action} {format_fleet(fleet)} for {price}: the cheapest fleet that meets "
            f"{format_target(result.target)}."
        ),
        facts=_list_facts(result, fleet),
        risks=[
            *describe_default_model(fleet),
            *_describe_deployment(fleet),
            *_describe_coverage(result),
            *_describe_growth(result, fleet),
            *_describe_api_cost(result, fleet),
            _describe_model_error(result, fleet),
            *_describe_lost_replica(result),
        ],
        basis=[result.calibration.statement],
        sections=[
            sections.build_settings_section(result, fleet),
            *([deployment.build_launch_section(result)] if result.launch else []),
            sections.build_candidates_section(result, fleet),
            deployment.build_price_section(fleet),
            *([deployment.build_frontier_section(result, fleet)] if result.frontier else []),
            sections.build_workload_section(result),
            sections.build_eviction_section(result, fleet),
            sections.build_loads_section(result),
            sections.build_variants_section(result),
            *([sections.build_hosted_section(result, fleet)] if result.hosted else []),
            sections.build_failures_section(result),
            sections.build_sensitivity_section(result, fleet),
            *([deployment.build_replay_section(result)] if result.replay else []),
        ],
        inputs=_list_inputs(result, fleet),
        not_modelled=[*NOT_MODELLED, *([] if fleet.autoscale else [_STATIC_FLEET])],
    )
    # The first risk already states the default model.
    notes = [note for note in result.notes if getattr(note, "kind", "") != "replica.default_model"]
    result = replace(result, notes=tuple(notes))
    return add_basis(page, result, result.hosted[0].price_date if result.hosted else None)


def _list_facts(result: PlanResult, fleet: FleetOption) -> list[Fact]:
    assert result.limit is not None
    peak, name, limit = result.curve[1.0], result.target.name, result.limit
    capacity = f"{'' if limit.fails_at else 'over '}{format_capacity_limit(limit)[0]}"
    return [
        Fact("Cost a month", format_usd(fleet.monthly_usd), fleet.monthly_usd, "usd"),
        Fact("GPUs", f"{fleet.gpus:,} × {fleet.gpu}", fleet.gpus),
        Fact(f"Peak {name} TTFT", format_duration(peak.ttft_s), peak.ttft_s, "seconds"),
        Fact("Peak hit rate", format_percent(peak.hit_rate), peak.hit_rate, "share", True),
        Fact("Capacity", f"{capacity} today's traffic", limit.holds_to, "number", True),
    ]


def _describe_deployment(fleet: FleetOption) -> Iterator[str]:
    if len(list_price_parts(fleet)) > 1:
        yield f"The price is {format_price_parts(fleet)}."
    if scaling := fleet.autoscale:
        yield (
            f"Without autoscaling it costs {format_usd(scaling.static_monthly_usd)} a month. The "
            "peak's figures, and the prices for other loads and speeds, are without autoscaling."
        )
    if spare_count := fleet.spare_replicas:
        pool = " in each pool" if len(fleet.pools) > 1 else ""
        yield (
            f"It includes {format_count(spare_count, 'spare replica')}{pool}, which the "
            "peak's latency and the capacity do not count."
        )


def _describe_coverage(result: PlanResult) -> Iterator[str]:
    """Yield what the target does not cover: a later, higher load, and returning users."""
    if (load_reached := result.peak.load_reached) < STEADY_LOAD_SHARE:
        yield (
            f"The scenario ends at {format_percent(load_reached)} of its steady-state load. If the "
            "traffic continues, increase duration: it may need a larger fleet."
        )
    ttft_s, target = result.curve[1.0].returning_ttft_s, result.target
    if target.ttft_s and ttft_s > 2 * target.ttft_s:
        yield (
            f"Requests after a pause have a {target.name} TTFT of {format_duration(ttft_s)}, since "
            "the target is over all requests. Raise plan.percentile to cover more of them."
        )


def _get_growth_point(result: PlanResult) -> LoadPoint | None:
    """Return the one higher load that the summary mentions."""
    higher = [point for point in result.loads if point.multiple > 1]
    return min(higher, key=lambda point: abs(point.multiple - GROWTH_MULTIPLE), default=None)


def _describe_growth(result: PlanResult, fleet: FleetOption) -> list[str]:
    sentences, consequences = [], []
    if result.limit and result.gives_out:
        sentences.append(
            f"It misses the target at {format_capacity_limit(result.limit)[1]} today's traffic, "
            f"limited by {_RESOURCES[result.gives_out]}."
        )
    if (point := _get_growth_point(result)) and not point.peak.meets:
        if point.prefill_multiple > _SUPERLINEAR_RATIO * point.multiple:
            multiple = format_multiple(point.prefill_multiple)
            consequences.append(f"is {multiple} the prefill on this fleet")
        if point.monthly_usd:
            price = format_usd(point.monthly_usd)
            consequences.append(f"needs {point.gpus:,} × {fleet.gpu} at {price} a month")
        if consequences:
            multiple = format_multiple(point.multiple)
            sentences.append(f"{multiple} the traffic {', and '.join(consequences)}.")
    return [" ".join(sentences)] if sentences else []


def _describe_model_error(result: PlanResult, fleet: FleetOption) -> str:
    assert result.sensitivity is not None
    slower, faster = result.sensitivity.slower, result.sensitivity.faster
    is_assumed = result.calibration.ttft_error is None
    origin = "an assumed error" if is_assumed else "the latency model's measured error"
    effect = "none of these candidates meets the target"
    if slower.peak.meets:
        effect = "this fleet still meets the target"
    elif slower.fleet:
        effect = f"it takes {format_fleet(slower.fleet)} at {format_usd(slower.fleet.monthly_usd)}"
    if faster.fleet and faster.fleet.settings != fleet.settings:
        speedup = format_percent(1 - faster.prefill_factor)
        effect += f"; if {speedup} faster, it takes {format_fleet(faster.fleet)}"
    error = format_percent(slower.prefill_factor - 1)
    return f"If prefill is {error} slower ({origin}), {effect}."


def _describe_lost_replica(result: PlanResult) -> list[str]:
    loss = next((failure for failure in result.shocks if failure.kind == "lose"), None)
    if loss is None or loss.meets:
        return []
    if loss.curve is None:
        subject = "A pool" if result.fleet and len(result.fleet.pools) > 1 else "It"
        return [f"{subject} has one replica, so losing that is an outage."]
    latency = result.target.describe_latency(loss.ttft_s, loss.tpot_s)
    return [f"With a replica lost at the peak it misses the target, with {latency}."]


def _describe_api_cost(result: PlanResult, fleet: FleetOption) -> list[str]:
    if not (models := result.break_even):
        return []
    if not result.case.workload.can_project_month:
        return ["The log is under a week, too short to compare a month on the API with this fleet."]
    cheapest, has_several = models[0], len(models) > 1
    cheaper_count = sum(model.monthly_usd < fleet.monthly_usd for model in models)
    comparison = "costs less" if cheaper_count else "costs more"
    if abs(cheapest.multiple - 1) < 0.1:
        comparison = "costs about the same"
    elif cheaper_count and has_several:
        comparison += f" on {cheaper_count} of {len(models)} models"
    price = f"{'from ' if has_several else ''}{format_usd(cheapest.monthly_usd)}"
    text = f"The API {comparison}: {price} a month on {cheapest.model}."
    if (point := _get_growth_point(result)) and point.monthly_usd:
        text += (
            f" At {format_multiple(point.multiple)} the traffic that is "
            f"{format_usd(point.multiple * cheapest.monthly_usd)}, against "
            f"{format_usd(point.monthly_usd)} for GPUs."
        )
    return [f"{text} Model quality differs, and the fleet's cost omits hosts and staff."]


def _list_inputs(result: PlanResult, fleet: FleetOption) -> list[InputRow]:
    candidate, is_given = fleet.candidate, result.case.scenario.plan.list_given("ttft", "tpot")
    return [
        ("Target", format_target(result.target), "given" if is_given else "assumed"),
        ("Replica", f"{candidate.replica.description}; {format_router_and_tier(fleet)}", "assumed"),
        *list_replica_inputs(candidate.fleet, candidate.replica),
    ]
