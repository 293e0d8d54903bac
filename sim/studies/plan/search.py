"""Finding the cheapest fleets by branch and bound.

A candidate is first simulated with the most replicas that would keep it among the cheapest so far.
Most fail there, in one run. The others are narrowed to the fewest replicas that meet the target.
"""

import math
from bisect import bisect_right
from collections import deque
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from operator import attrgetter

from sim import limits, progress
from sim.fleet.capacity import count_sized_blocks
from sim.fleet.tier import resolve_tier
from sim.studies.plan.background import iter_overlapped
from sim.studies.plan.candidate import AFFINITY_ROUTERS, FleetCandidate
from sim.studies.plan.evaluation import FleetEvaluator
from sim.studies.plan.target import FleetEvaluation

SEARCH_SHARE = 0.4  # Of a plan's progress.
_TASK = "Sizing candidates"
_TYPICAL_UTILIZATION = 0.4  # The share of time in prefill of a fleet within its target.
_MAX_RUNNER_UP_COST = 2  # As a multiple of the best fleet's. One replica is always allowed.
_FIRST_STEP = 0.1  # As a share of the initial count. Each further step doubles.
_MIN_GAIN = 0.02  # The search ends if four times the replicas change the latency by less.


@dataclass(frozen=True)
class SizedFleet:
    candidate: FleetCandidate
    replicas: int
    evaluation: FleetEvaluation

    @property
    def monthly_usd(self) -> float:
        return self.candidate.compute_monthly_usd(self.replicas)

    @property
    def rank(self) -> tuple[float, float]:
        """Lower is better: by cost, then by latency."""
        return round(self.monthly_usd, 2), self.evaluation.target_ratio


def evaluate_size(
    evaluator: FleetEvaluator, candidate: FleetCandidate, replicas: int
) -> SizedFleet:
    return SizedFleet(candidate, replicas, evaluator.evaluate_fleet(candidate, replicas))


def find_cheapest_fleets(
    evaluator: FleetEvaluator, candidates: Sequence[FleetCandidate], count: int = 1
) -> list[SizedFleet]:
    """Return the best fleet, then the runners-up: the best on each other hardware or, if all
    candidates have the same hardware, the best size of each other candidate."""
    has_one_hardware = len({candidate.hardware_key for candidate in candidates}) == 1
    best: dict[Hashable, SizedFleet] = {}
    with progress.report_stage(_TASK, 0.0):
        estimates = {
            candidate: estimate_replica_count(evaluator, candidate, evaluator.design_load)
            for candidate in candidates
            if evaluator.estimate_lower_bound(candidate).meets
        }
    by_cost = sorted(estimates, key=lambda each: each.compute_monthly_usd(estimates[each]))
    get_group: Callable[[FleetCandidate], Hashable] = (
        (lambda each: each) if has_one_hardware else attrgetter("hardware_key")
    )

    def iter_searches() -> Iterator[Callable[[], SizedFleet | None]]:
        for candidate in remaining:
            max_count = _bound_replica_count(candidate, best, get_group(candidate), count)
            yield partial(
                find_min_fleet, evaluator, candidate, max_count or estimates[candidate], max_count
            )

    def record_fleet(fleet: SizedFleet | None) -> None:
        if fleet and fleet.rank < best.setdefault(get_group(fleet.candidate), fleet).rank:
            best[get_group(fleet.candidate)] = fleet

    remaining = deque(by_cost)
    with progress.report_stage(_TASK, 0.0):
        while remaining and not best:  # The other searches need a bound.
            candidate = remaining.popleft()
            record_fleet(find_min_fleet(evaluator, candidate, estimates[candidate]))
    for fleet in iter_overlapped(iter_searches(), len(remaining), _TASK, SEARCH_SHARE):
        record_fleet(fleet)
    ranked = sorted(best.values(), key=lambda fleet: fleet.rank)[:count]
    return [f for f in ranked if f.replicas <= _bound_runner_up(f.candidate, ranked[0].monthly_usd)]


def _bound_replica_count(
    candidate: FleetCandidate, best: Mapping[Hashable, SizedFleet], group: Hashable, count: int
) -> int:
    """Return the most replicas with which `candidate` would be among the `count` best so far."""
    costs_usd = sorted(fleet.monthly_usd for fleet in best.values())
    limits_usd = costs_usd[count - 1 : count] + ([best[group].monthly_usd] if group in best else [])
    counts = [_count_affordable(candidate, usd) for usd in limits_usd]
    return min([_bound_runner_up(candidate, costs_usd[0]), *counts])


def _bound_runner_up(candidate: FleetCandidate, best_usd: float) -> int:
    return max(_count_affordable(candidate, _MAX_RUNNER_UP_COST * best_usd), 1)


def _count_affordable(candidate: FleetCandidate, monthly_usd: float) -> int:
    counts = range(1, limits.get_limits().replicas + 2)
    return bisect_right(counts, monthly_usd * (1 + 1e-9), key=candidate.compute_monthly_usd)


def find_min_fleet(
    evaluator: FleetEvaluator, candidate: FleetCandidate, initial: int, max_count: int | None = None
) -> SizedFleet | None:
    """Return the fewest replicas, up to `max_count`, that pass `evaluate_fleet`."""
    limit, count = compute_replica_limit(evaluator, candidate), None
    if 0 in (max_count, limit) or not evaluator.estimate_lower_bound(candidate).meets:
        return None
    if max_count is None or max_count > limit or evaluator.can_meet_target(candidate, max_count):
        max_count = min(max_count or limit, limit)
        # One seed finds a lower bound, and only fleets that pass it run on the other seeds.
        evaluate_first = partial(evaluator.evaluate_peak, candidate, load=evaluator.design_load)
        if count := find_min_replica_count(evaluate_first, initial, max_count):
            evaluate_all = partial(evaluator.evaluate_fleet, candidate)
            count = find_min_replica_count(evaluate_all, count, max_count, count - 1)
    # Without affinity each added replica loses hits, so one replica may pass where several fail.
    has_affinity = candidate.router in AFFINITY_ROUTERS
    if count != 1 and not has_affinity and evaluator.can_meet_target(candidate, 1):
        count = 1 if evaluator.evaluate_fleet(candidate, 1).meets else count
    return evaluate_size(evaluator, candidate, count) if count else None


def compute_replica_limit(evaluator: FleetEvaluator, candidate: FleetCandidate) -> int:
    """Return the most replicas that `plan.max_replicas` and the simulator's limits allow."""
    replica, allowed = candidate.replica, limits.get_limits()
    blocks = count_sized_blocks(replica, replica.pool_tokens // replica.block_tokens)
    tier, plan = candidate.fleet.tier, evaluator.case.scenario.plan
    tier_blocks = count_sized_blocks(replica, resolve_tier(tier, replica).blocks)
    shared_blocks = tier_blocks if tier and tier.shared else 0
    max_ranks = (allowed.pool_blocks - shared_blocks) // (blocks + tier_blocks - shared_blocks)
    max_count = max(min(allowed.replicas, max_ranks) // replica.data_parallel, 1)
    spare_count = candidate.spare_replicas * len(candidate.pool_replicas)
    return max(min(plan.max_replicas, max_count) - spare_count, 0)


def find_min_replica_count(
    evaluate: Callable[[int], FleetEvaluation],
    initial: int,
    max_count: int,
    failing: int = 0,
    tolerance: float = 0.0,
) -> int | None:
    """Return the lowest count up to `max_count` that meets the target, assuming monotonicity.

    The count `failing` is known to fail. The result may be too high by the share `tolerance`.
    """
    results: dict[int, FleetEvaluation] = {}
    passing, count = 0, max(min(initial, max_count), 1)
    step = math.ceil(_FIRST_STEP * count)
    while True:
        result = results[count] = evaluate(count)
        passing, failing = (count, failing) if result.meets else (passing, count)
        if passing and passing - failing <= max(1, tolerance * passing):
            return passing
        if not passing and (count == max_count or _has_stalled(results)):
            return None
        if not passing:
            extrapolated = round(count * min(result.target_ratio, 1.42) ** 2)
            count = min(max(count + step, extrapolated), max_count)
        elif failing not in results:
            count = max(passing - step, failing + 1)
        else:
            # Latency is convex in the replica count, so its inverse is interpolated.
            low, high = (1 / max(results[n].target_ratio, 0.01) for n in (failing, passing))
            share = min(max((1 - low) / (high - low), 0.2), 0.8)
            count = failing + round((passing - failing) * share)
            count = min(max(count, failing + 1), passing - 1)
        step *= 2


def _has_stalled(failures: Mapping[int, FleetEvaluation]) -> bool:
    """Whether more replicas no longer help. Overloaded fleets have equal TPOT, yet more do."""
    max_count = max(failures)
    ratio = failures[max_count].target_ratio
    if math.isinf(ratio) or failures[max_count].overloaded:
        return math.isinf(ratio)
    smaller = [result for count, result in failures.items() if 4 * count <= max_count][-1:]
    return any(abs(ratio / result.target_ratio - 1) < _MIN_GAIN for result in smaller)


def estimate_replica_count(
    evaluator: FleetEvaluator, candidate: FleetCandidate, load: float
) -> int:
    """Return the replicas whose joint ideal pool gives a typical utilization, and whose misses
    alone stay within the TTFT target."""
    peak, replica, target = evaluator.peaks.get_peak(load), candidate.replica, evaluator.target
    tier, replicas = candidate.fleet.tier, 1
    tier_tokens = resolve_tier(tier, replica).blocks * replica.block_tokens
    while replicas < evaluator.case.scenario.plan.max_replicas:
        ranks = replicas * replica.data_parallel
        tier_count = 1 if tier and tier.shared else ranks
        cache_tokens = max(ranks * replica.pool_tokens, tier_count * tier_tokens)
        read_tokens = peak.compute_read_tokens(cache_tokens)
        prefill_s = replica.step.compute_marginal_prefill_s(read_tokens, peak.prompt_tokens)
        is_in_time = target.compute_percentile(prefill_s) <= (target.ttft_s or math.inf)
        if is_in_time and prefill_s.sum() <= _TYPICAL_UTILIZATION * ranks * peak.length_s:
            break
        replicas = math.ceil(1.15 * replicas)
    return replicas
