"""`plan`: the search for a fleet, then its tests under load, failures and model error."""

from collections.abc import Mapping
from concurrent.futures import Future
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
lazy import pandas as pd

from sim import progress
from sim.catalog.replica import CalibrationStatus
from sim.errors import InputError
from sim.notes import Note
from sim.reuse.pool import IdealPool
from sim.scenario.disaggregation import ROLES
from sim.simulation.case import Input, load
from sim.simulation.evaluator import Infeasible
from sim.studies.offers import HostedComparison, HostedOption, compare_hosted_models
from sim.studies.plan.background import run_in_background
from sim.studies.plan.break_even import BreakEven, compute_break_even
from sim.studies.plan.candidate import build_candidate
from sim.studies.plan.evaluation import FleetEvaluator
from sim.studies.plan.failures import FailureScenario, simulate_failures
from sim.studies.plan.frontier import FrontierPoint, find_frontier
from sim.studies.plan.growth import (
    CapacityLimit,
    LoadPoint,
    Resource,
    evaluate_loads,
    find_capacity_limit,
    find_limiting_resource,
    simulate_highest_load,
)
from sim.studies.plan.launch import LaunchCommand, build_replay_commands, list_launch_commands
from sim.studies.plan.option import FleetOption, build_option, project_monthly_tokens
from sim.studies.plan.profile import PeakProfile, build_peak_profile
from sim.studies.plan.search import SEARCH_SHARE, evaluate_size
from sim.studies.plan.selection import FINALIST_COUNT, FleetSelection
from sim.studies.plan.sensitivity import (
    FleetVariant,
    LatencySensitivity,
    evaluate_sensitivity,
    evaluate_variants,
)
from sim.studies.plan.target import FleetEvaluation, LatencyTarget
from sim.studies.result import Result, exclude_from_json, to_frame
from sim.workload.columns import Floats

_LOADS_TASK, _HOSTED_TASK = "Simulating more traffic", "Pricing hosted models"


@dataclass(frozen=True, kw_only=True)
class PlanResult(Result):
    target: LatencyTarget
    peak: PeakProfile
    candidates: int
    """Combinations of GPU, engine, parallel layout, router and tier."""
    replications: int
    calibration: CalibrationStatus
    fleet: FleetOption | None = None
    """None if nothing meets the target. Then `reason` says why, and the rest is empty."""
    reason: Note | None = None
    runners_up: tuple[FleetOption, ...] = ()
    launch: tuple[LaunchCommand, ...] = ()
    """For each role of the planned fleet. Empty if the fleet is given by its speeds alone."""
    replay: tuple[tuple[str, ...], ...] = ()
    """The commands that export the traffic, and send it to the deployed fleet."""
    frontier: tuple[FrontierPoint, ...] = ()
    current: FleetOption | None = None
    """The scenario's own fleet, if it sets `fleet.replicas`. It may miss the target."""
    from_cold: FleetEvaluation | None = None
    """The planned fleet on all the traffic, as `run` simulates it."""
    worst_period: FleetEvaluation | None = None
    """The period of all the traffic that comes closest to missing the target."""
    loads: tuple[LoadPoint, ...] = ()
    curve: Mapping[float, FleetEvaluation] = exclude_from_json(default_factory=dict)
    """The planned fleet at those loads, and at each that the search for `limit` simulated."""
    limit: CapacityLimit | None = None
    gives_out: Resource | None = None
    """The resource whose doubling helps most at `limit.fails_at`."""
    levers: tuple[FleetVariant, ...] = ()
    shocks: tuple[FailureScenario, ...] = ()
    sensitivity: LatencySensitivity | None = None
    break_even: tuple[BreakEven, ...] = ()
    """For each hosted model, by ascending cost."""
    hosted: tuple[HostedOption, ...] = exclude_from_json(default=())
    evaluator: FleetEvaluator = exclude_from_json()

    @property
    def frame(self) -> pd.DataFrame:
        """A row for the planned fleet and for each runner-up."""
        options = [self.fleet, *self.runners_up] if self.fleet else []
        return to_frame(replace(option, settings={}) for option in options)

    @property
    def load_frame(self) -> pd.DataFrame:
        """A row for each multiple of the traffic."""
        return to_frame(self.loads)

    @property
    def lever_frame(self) -> pd.DataFrame:
        return to_frame(replace(variant, settings={}) for variant in self.levers)

    @property
    def shock_frame(self) -> pd.DataFrame:
        return to_frame(self.shocks)

    def estimate_eviction_ages_s(self, multiple: float, pool_tokens: Floats) -> Floats:
        """Return the eviction age of one ideal pool of each size, at a multiple of the traffic.

        It is infinite for a pool that never fills.
        """
        assert self.fleet is not None
        workload = self.evaluator.peaks.get_peak(multiple).workload
        pool = IdealPool(workload, self.fleet.candidate.replica.block_tokens, count_output=True)
        return np.array([pool.estimate_survival(size).eviction_age_s for size in pool_tokens])


def plan(*inputs: Input, settings: Mapping[str, Any] | None = None) -> PlanResult:
    """Find the cheapest fleet that meets the targets of `[plan]` in every period, and test it."""
    case = load(*inputs, settings=settings)
    _ = case.workload  # Built once, before two threads need it.
    compare_models = partial(compare_hosted_models, case, include_others=False, shares=(0, 1))
    with run_in_background(compare_models, _HOSTED_TASK, SEARCH_SHARE) as hosted:
        selection = FleetSelection(case, FINALIST_COUNT)
    evaluator = selection.evaluator
    candidate = selection.fleets[0].candidate if selection.fleets else selection.candidates[0]
    result = PlanResult(
        case=case,
        notes=tuple(selection.list_notes()),
        target=evaluator.target,
        peak=build_peak_profile(evaluator.peaks.today, evaluator.peaks.whole.workload),
        candidates=len(selection.candidates) + len(selection.disaggregated_candidates),
        replications=evaluator.replications,
        calibration=candidate.replica.calibration,
        evaluator=evaluator,
    )
    if not selection.fleets:
        current = _evaluate_current_fleet(evaluator)
        return replace(result, current=current, reason=selection.explain_failure())
    best = selection.fleets[0]
    fleet, *runners_up = selection.options
    with progress.report_stage("Finding the frontier", SEARCH_SHARE):
        frontier = tuple(find_frontier(evaluator, best))
    launch = list_launch_commands(fleet, evaluator.peaks.whole.workload)
    result = replace(
        result,
        fleet=fleet,
        runners_up=tuple(runners_up),
        launch=launch,
        replay=build_replay_commands(case, launch),
        frontier=frontier,
        current=_evaluate_current_fleet(evaluator),
    )
    with (
        run_in_background(partial(simulate_highest_load, evaluator, best), _LOADS_TASK, 0.8),
        run_in_background(
            lambda: tuple(evaluate_loads(evaluator, best)), _LOADS_TASK, 0.8
        ) as loads,
    ):
        result = _add_hosted_models(_add_tests(result, selection), hosted)
    skipped = set(case.scenario.plan.loads) - {point.multiple for point in loads.result()}
    notes = [Note("plan.load_skipped", multiple=multiple) for multiple in sorted(skipped)]
    curve = evaluator.get_load_history(best.candidate, best.replicas)
    return replace(result, notes=(*result.notes, *notes), loads=loads.result(), curve=curve)


def _evaluate_current_fleet(evaluator: FleetEvaluator) -> FleetOption | None:
    fleet = evaluator.case.scenario.fleet
    if not fleet or fleet.autoscale:
        return None
    pools = fleet.list_pools()
    if not any(pool.list_given("replicas") for pool in pools):
        return None
    changes = {"fleet.events": None}
    if fleet.is_disaggregated:
        changes |= {f"fleet.{role}": evaluator.case.settings["fleet"][role] for role in ROLES}
    with progress.report_stage("Simulating the current fleet", SEARCH_SHARE):
        candidate = build_candidate(evaluator, changes)
        if isinstance(candidate, Infeasible):  # Only the plan's candidates must hold the model.
            return None
        # The given counts include the spares, as far as they leave one replica.
        spare_count = min(candidate.spare_replicas, *(pool.replicas - 1 for pool in pools))
        counts = (pool.replicas - spare_count for pool in pools)
        sized = replace(candidate, spare_replicas=spare_count).resize_pools(*counts)
        option = build_option(evaluator, evaluate_size(evaluator, *sized))
    return replace(option, spare_replicas=spare_count)


def _add_tests(result: PlanResult, selection: FleetSelection) -> PlanResult:
    evaluator, best, deployed = selection.evaluator, selection.fleets[0], selection.deployments[0]
    with progress.report_stage("Pricing single changes", SEARCH_SHARE):
        variants = tuple(evaluate_variants(evaluator, best))
    with progress.report_stage("Restarting and losing replicas", 0.45):
        failures = tuple(simulate_failures(evaluator, best))
        whole_run = evaluator.evaluate_whole_run(
            *deployed.candidate.include_spares(deployed.replicas)
        )
    with progress.report_stage("Varying the latency model", 0.5):
        sensitivity = evaluate_sensitivity(evaluator, selection.fleets)
    with progress.report_stage("Finding the fleet's capacity", 0.55):
        limit = find_capacity_limit(evaluator, best)
        resource = (
            find_limiting_resource(evaluator, best, limit.fails_at) if limit.fails_at else None
        )
    return replace(
        result,
        from_cold=whole_run.overall,
        worst_period=whole_run.worst_period,
        limit=limit,
        gives_out=resource,
        levers=variants,
        shocks=failures,
        sensitivity=sensitivity,
    )


def _add_hosted_models(result: PlanResult, comparison: Future[HostedComparison]) -> PlanResult:
    case, fleet, limit = result.case, result.fleet, result.limit
    assert fleet is not None
    assert limit is not None
    try:
        hosted = comparison.result()
    except InputError as error:
        if case.scenario.provider or case.scenario.list_given("compare"):
            raise
        return replace(result, notes=(*result.notes, Note("plan.no_hosted", error=str(error))))
    tokens = project_monthly_tokens(case)
    return replace(
        result,
        notes=(*result.notes, *hosted.notes),
        hosted=hosted.rows,
        break_even=tuple(compute_break_even(row, fleet, limit, tokens) for row in hosted.rows),
    )
