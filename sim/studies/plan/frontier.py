"""The frontier of cost against latency, over the fleets that the search simulated."""

import math
from dataclasses import dataclass

from sim.simulation.evaluator import Changes
from sim.studies.plan.evaluation import FleetEvaluator
from sim.studies.plan.option import build_option
from sim.studies.plan.search import SizedFleet, compute_replica_limit
from sim.studies.plan.target import FleetEvaluation

_SIZE_MULTIPLES = (0.75, 1.5, 2.0)  # Of the planned count, which the search seldom tries.


@dataclass(frozen=True)
class FrontierPoint:
    """No other simulated fleet costs as little and is as far within its targets."""

    description: str
    router: str
    tier: str | None
    gpus: int
    monthly_usd: float
    """Without autoscaling."""
    peak: FleetEvaluation
    """With headroom, on the first seed."""
    settings: Changes


def find_frontier(evaluator: FleetEvaluator, plan: SizedFleet) -> list[FrontierPoint]:
    """Return the points by ascending cost. It must precede any run with altered step times."""
    for multiple in _SIZE_MULTIPLES:
        replicas = max(math.floor(multiple * plan.replicas), 1)
        if replicas <= compute_replica_limit(evaluator, plan.candidate):
            evaluator.evaluate_peak(plan.candidate, replicas, evaluator.design_load)
    fleets = [
        SizedFleet(candidate, replicas, peak)
        for candidate, replicas, peak in evaluator.iter_simulated_fleets()
        if not peak.overloaded and replicas <= compute_replica_limit(evaluator, candidate)
    ]
    # Threads simulate the fleets in any order, which must not break a tie in `rank`.
    fleets.sort(key=lambda f: (f.candidate.router != plan.candidate.router, _format_settings(f)))
    points, best_ratio = [], math.inf
    for fleet in sorted(fleets, key=lambda fleet: fleet.rank):
        if fleet.evaluation.target_ratio < best_ratio:
            option, best_ratio = build_option(evaluator, fleet), fleet.evaluation.target_ratio
            figures = option.gpus, option.monthly_usd, option.peak, option.settings
            points.append(FrontierPoint(option.description, option.router, option.tier, *figures))
    return points


def _format_settings(fleet: SizedFleet) -> str:
    return repr((fleet.candidate.changes, fleet.candidate.split_replicas(fleet.replicas)))
