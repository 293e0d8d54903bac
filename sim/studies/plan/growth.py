"""The planned fleet under more traffic: its latency, its capacity and its bottleneck."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal

from sim.studies.plan.candidate import FleetCandidate
from sim.studies.plan.evaluation import FleetEvaluator
from sim.studies.plan.search import (
    SizedFleet,
    compute_replica_limit,
    estimate_replica_count,
    find_min_replica_count,
)
from sim.studies.plan.target import FleetEvaluation

type Resource = Literal["pool", "prefill", "decode"]

GROWTH_MULTIPLE = 5  # Loads up to this multiple of the traffic are always sized.
_CAPACITY_LOADS = (2.0, 5.0, 10.0, 20.0, 50.0, 100.0)
_TOLERANCE = 0.05
_MAX_OPTIONAL_REQUESTS = 100_000  # In a run at a load that `plan.loads` does not list.


@dataclass(frozen=True)
class LoadPoint:
    multiple: float
    peak: FleetEvaluation
    """On the planned fleet."""
    prefill_multiple: float
    """The prefill load on that fleet, as a multiple of today's."""
    sized: bool
    """Whether the replica count was searched for, which takes several runs at that load."""
    replicas: int | None
    """Of the planned hardware, to meet the target with headroom: on one seed, and within 5%."""
    gpus: int | None
    monthly_usd: float | None


@dataclass(frozen=True)
class CapacityLimit:
    """Multiples of today's traffic."""

    holds_to: float
    fails_at: float | None
    """None if the fleet met the target at the highest load that could be simulated."""


def evaluate_loads(evaluator: FleetEvaluator, plan: SizedFleet) -> Iterator[LoadPoint]:
    """Yield today's load and each of `plan.loads` that can be simulated, in ascending order."""
    multiples = sorted({1.0, *evaluator.case.scenario.plan.loads})
    candidate, previous = plan.candidate, (1.0, plan.replicas)
    today = evaluator.evaluate_peak(candidate, plan.replicas, 1.0)
    for multiple in filter(evaluator.can_simulate_load, multiples):
        peak = evaluator.evaluate_peak(candidate, plan.replicas, multiple)
        is_sized = multiple == 1 or _can_size_load(evaluator, multiple)
        replicas = _find_replica_count(evaluator, plan, multiple, *previous) if is_sized else None
        previous = (multiple, replicas) if replicas else (1.0, plan.replicas)
        lookups_usd = multiple * evaluator.peaks.monthly_lookups_usd
        yield LoadPoint(
            multiple=multiple,
            peak=peak,
            prefill_multiple=peak.prefill_tokens_per_s / (today.prefill_tokens_per_s or math.nan),
            sized=is_sized,
            replicas=replicas and candidate.count_replicas(replicas),
            gpus=replicas and candidate.count_gpus(replicas),
            monthly_usd=candidate.compute_monthly_usd(replicas) + lookups_usd if replicas else None,
        )


def simulate_highest_load(evaluator: FleetEvaluator, plan: SizedFleet) -> None:
    """Memoize the longest run of `evaluate_loads`, which would reach it last."""
    loads = evaluator.case.scenario.plan.loads
    if max(loads) > GROWTH_MULTIPLE and evaluator.can_simulate_load(max(loads)):
        evaluator.evaluate_peak(plan.candidate, plan.replicas, max(loads))


def _can_size_load(evaluator: FleetEvaluator, multiple: float) -> bool:
    load = multiple * evaluator.design_load
    is_requested = multiple <= GROWTH_MULTIPLE or evaluator.case.scenario.plan.list_given("loads")
    return bool(is_requested or _is_fast(evaluator, load)) and evaluator.can_simulate_load(load)


def _is_fast(evaluator: FleetEvaluator, load: float) -> bool:
    return load * len(evaluator.peaks.today.workload) <= _MAX_OPTIONAL_REQUESTS


def _find_replica_count(
    evaluator: FleetEvaluator,
    plan: SizedFleet,
    multiple: float,
    known_multiple: float,
    known_replicas: int,
) -> int | None:
    """Search from an estimate that is corrected by its error at `known_multiple`."""
    if multiple == 1:
        return plan.replicas
    estimate, known_estimate = (
        estimate_replica_count(evaluator, plan.candidate, each * evaluator.design_load)
        for each in (multiple, known_multiple)
    )
    return find_min_replica_count(
        partial(evaluator.probe_peak, plan.candidate, load=multiple * evaluator.design_load),
        initial=round(estimate * known_replicas / known_estimate),
        max_count=compute_replica_limit(evaluator, plan.candidate)
        if multiple > 1
        else plan.replicas,
        failing=plan.replicas - 1 if multiple > 1 else 0,
        tolerance=_TOLERANCE,
    )


def find_capacity_limit(evaluator: FleetEvaluator, plan: SizedFleet) -> CapacityLimit:
    def can_serve(load: float) -> bool:
        is_reported = load in evaluator.case.scenario.plan.loads
        evaluate = evaluator.evaluate_peak if is_reported else evaluator.probe_peak
        return evaluate(plan.candidate, plan.replicas, load).meets

    passing = evaluator.design_load
    for failing in (load for load in _CAPACITY_LOADS if load > passing):
        is_affordable = failing <= 10 or _is_fast(evaluator, failing)
        if not (is_affordable and evaluator.can_simulate_load(failing)):
            return CapacityLimit(passing, None)
        if not can_serve(failing):
            break
        passing = failing
    else:
        return CapacityLimit(passing, None)
    while failing > passing * (1 + _TOLERANCE):
        middle = round(math.sqrt(passing * failing), 2)
        passing, failing = (middle, failing) if can_serve(middle) else (passing, middle)
    return CapacityLimit(passing, failing)


def find_limiting_resource(evaluator: FleetEvaluator, plan: SizedFleet, load: float) -> Resource:
    """Return the resource whose doubling lowers the latency most at `load`."""
    candidate = plan.candidate
    doubled: dict[Resource, FleetCandidate] = {
        "prefill": candidate.scale_step_time(prefill=0.5, decode=1),
        "decode": candidate.scale_step_time(prefill=1, decode=0.5),
        "pool": candidate.map_replicas(
            lambda each: replace(each, pool_tokens=2 * each.pool_tokens)
        ),
    }
    results = {
        name: evaluator.evaluate_peak(doubled[name], plan.replicas, load) for name in doubled
    }
    return min(results, key=lambda name: results[name].target_ratio)
