"""The choice of a policy: for each partition of the traffic, and as a fixed point."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from sim.studies.advise.bounds import CostBounds
from sim.studies.advise.evaluation import PolicyEvaluation
from sim.studies.advise.evaluator import PolicyEvaluator
from sim.studies.advise.intervals import IntervalEstimator
from sim.studies.advise.partitions import TrafficPartition, combine_plans, split_traffic
from sim.studies.advise.policies import PolicyPlan
from sim.studies.advise.ranking import NEGLIGIBLE_SHARE, PolicyRanking
from sim.studies.advise.search import PolicySearch
from sim.studies.advise.tenants import add_tenant_overrides
from sim.studies.advise.validation import compute_held_out_savings, is_overfitted
from sim.workload.columns import encode_pairs


@dataclass(frozen=True)
class PartitionAdvice:
    partition: TrafficPartition
    best: PolicyEvaluation
    """On the partition's own requests, as is `best_by_ttl_alone`."""
    best_by_ttl_alone: PolicyEvaluation


@dataclass(frozen=True)
class PolicyDecision:
    ranking: PolicyRanking
    best: PolicyEvaluation
    is_made: bool
    """False if a log's bounds favour different policies; `best` then saves under both."""
    bounds: CostBounds | None
    """Of every candidate, if the choice depends on them."""
    by_partition: Sequence[PartitionAdvice]

    @property
    def best_by_ttl_alone(self) -> PolicyEvaluation:
        current = self.ranking.evaluator.current
        if self.is_made:
            return self.ranking.best_by_ttl_alone
        return self.best if self.best.plan.is_ttl_alone(current.plan) else current

    def compute_held_out_saving(self) -> float | None:
        """Return the saving of a log's mix of policies if each session's policy is chosen without
        it. The candidates are the advised policies and the TTLs."""
        whole, plan = self.ranking.evaluator, self.best.plan
        if whole.workload.source.kind != "log" or self.best is whole.current or not plan.is_mixed:
            return None
        has_tenants = any(each.selector.tenant for each in plan.overrides)
        partitions = [each.partition.evaluator for each in self.by_partition]
        saving_usd = 0.0
        for evaluator in partitions if plan.overrides and not has_tenants else [whole]:
            candidates_usd = (
                each.row_usd
                for each in evaluator.evaluations
                if {*each.plan.all_policies} <= {*plan.all_policies}
                or (each.plan.is_ttl_alone(evaluator.current_plan) and each.plan.main.ttl_s)
            )
            requests = evaluator.workload.requests
            group = encode_pairs(requests.traffic, requests.tenant * has_tenants)
            saving_usd += compute_held_out_savings(
                evaluator.current.row_usd, candidates_usd, group, requests.session
            ).sum()
        return float(saving_usd)


def choose_policy(evaluator: PolicyEvaluator) -> PolicyDecision:
    """Apply the best policy and search again until it no longer changes.

    Complexity is relative to the current policy, so one round is not enough. Each round lowers the
    cost, and reuses the earlier replays.
    """
    whole = _SearchState.start(evaluator)
    whole_best, is_made = _choose_uniform(whole.ranking)
    partitions = split_traffic(evaluator) if is_made else []
    first_parts = parts = [_SearchState.start(each.evaluator) for each in partitions]
    intervals = whole.ranking.intervals
    while True:
        best, part_evaluations = _choose_by_partition(whole, whole_best, partitions, parts)
        if best is whole.evaluator.current:
            break
        whole = whole.apply(best)
        parts = [part.apply(own) for part, own in zip(parts, part_evaluations, strict=True)]
        whole_best, _ = _choose_uniform(whole.ranking)

    by_partition = [
        PartitionAdvice(partition, part.evaluator.current, first.ranking.best_by_ttl_alone)
        for partition, part, first in zip(partitions, parts, first_parts, strict=True)
    ]
    if by_partition:  # Evaluated here so that the ranking can list it.
        plans = [advice.best_by_ttl_alone.plan for advice in by_partition]
        evaluator.evaluate(combine_plans(evaluator.current_plan, partitions, plans))
    if is_made and len(evaluator.workload.tenant_names) > 1:
        ranking = PolicyRanking(evaluator, intervals, advised=best)
        add_tenant_overrides(ranking, ranking.best_by_ttl_alone, is_ttl_alone=True)
        best = add_tenant_overrides(ranking, best)
    ranking = PolicyRanking(evaluator, intervals, advised=best)
    return PolicyDecision(ranking, best, is_made, _compute_bounds(ranking), by_partition)


@dataclass(frozen=True)
class _SearchState:
    """The search and the ranking, relative to one current policy."""

    ranking: PolicyRanking
    search: PolicySearch

    @classmethod
    def start(cls, evaluator: PolicyEvaluator, earlier: _SearchState | None = None) -> Self:
        """Run the search. `earlier` is a state on the same traffic, whose estimates are reused."""
        search = PolicySearch(evaluator, earlier.search if earlier else None)
        search.run()
        intervals = earlier.ranking.intervals if earlier else IntervalEstimator(evaluator)
        return cls(PolicyRanking(evaluator, intervals), search)

    @property
    def evaluator(self) -> PolicyEvaluator:
        return self.ranking.evaluator

    def apply(self, evaluation: PolicyEvaluation) -> Self:
        if evaluation is self.evaluator.current:
            return self
        return self.start(self.evaluator.replace_current(evaluation), self)


def _compute_bounds(ranking: PolicyRanking) -> CostBounds | None:
    if not ranking.evaluator.is_log_inconclusive:
        return None
    policies = [*ranking.candidates, ranking.best_by_ttl_alone]
    return CostBounds.from_evaluations(ranking.evaluator, policies)


def _choose_uniform(ranking: PolicyRanking) -> tuple[PolicyEvaluation, bool]:
    """Return the best policy for all partitions together, and whether the input decides it."""
    evaluator, best, bounds = ranking.evaluator, ranking.choose_best(), _compute_bounds(ranking)
    if bounds is None or best in (robust := bounds.list_robust()):
        return best, True
    if robust:
        allowed = [
            each for each in robust if each is evaluator.current or evaluator.is_cheaper(each)
        ]
        return min(allowed, key=ranking.get_preference_key, default=evaluator.current), True
    safest = bounds.find_maximin(evaluator.current)
    return safest if evaluator.is_cheaper(safest) else evaluator.current, False


def _choose_by_partition(
    whole: _SearchState,
    uniform: PolicyEvaluation,
    partitions: Sequence[TrafficPartition],
    parts: Sequence[_SearchState],
) -> tuple[PolicyEvaluation, list[PolicyEvaluation]]:
    """Return `uniform` or a combination of the partitions' policies, and those policies."""
    evaluator, current = whole.evaluator, whole.evaluator.current
    accepted = [_check_uniform(part, uniform, evaluator) for part in parts]
    if None not in accepted:
        return uniform, list(filter(None, accepted))
    chosen = list[PolicyEvaluation]()
    for common, part in zip(accepted, parts, strict=True):
        own = _choose_own(part, [each.plan for each in chosen])
        # A partition too small for a significant saving takes `uniform`, if that is cheaper.
        chosen.append(common if common and own is part.evaluator.current else own)
    combined = evaluator.evaluate(combine_plans(current.plan, partitions, [c.plan for c in chosen]))
    is_worthwhile = uniform is not current or whole.ranking.is_significantly_cheaper(
        combined, current
    )
    if evaluator.is_log_inconclusive:
        bounds = CostBounds.from_evaluations(evaluator, [current, combined])
        is_worthwhile &= bounds is None or min(bounds.compute_savings(combined, current)) >= 0
    if is_worthwhile and evaluator.is_cheaper(combined):
        return combined, chosen
    return current, [part.evaluator.current for part in parts]


def _choose_own(part: _SearchState, chosen: Sequence[PolicyPlan]) -> PolicyEvaluation:
    """Return the partition's best policy, preferring one of `chosen` that costs about the same."""
    evaluator, best = part.evaluator, part.ranking.choose_best()
    if is_overfitted(evaluator, evaluator.current):
        return evaluator.current
    kinds = [kind for kind, _ in best.plan.by_traffic]
    for plan in dict.fromkeys(chosen):
        is_alike = plan.shape == best.plan.shape and [kind for kind, _ in plan.by_traffic] == kinds
        if is_alike and best is not evaluator.current:
            other = evaluator.evaluate(plan)
            if evaluator.is_cheaper(other) and other.usd <= best.usd * (1 + NEGLIGIBLE_SHARE):
                return other
    return best


def _check_uniform(
    part: _SearchState, uniform: PolicyEvaluation, whole: PolicyEvaluator
) -> PolicyEvaluation | None:
    """Evaluate `uniform` on `part`. Return None if it raises the cost, or another is cheaper."""
    evaluator, result = part.evaluator, part.evaluator.current
    own_best = part.ranking.choose_best()
    if uniform is not whole.current:
        plan = PolicyPlan(tuple((k, uniform.plan.get_policy(k)) for k, _ in result.plan.by_traffic))
        if abs(evaluator.evaluate(plan).usd - result.usd) > 1e-9 * result.usd:
            result = evaluator.evaluate(plan)
            if not (evaluator.is_cheaper(result) and all(map(evaluator.can_apply, plan.policies))):
                return None
    is_beaten = part.ranking.is_significantly_cheaper(own_best, result)
    return None if is_beaten and not is_overfitted(evaluator, result) else result
