"""Policy costs under a log's two bounds: the prefix changed in every censored gap, or in none."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self

from sim.simulation.case import Case
from sim.simulation.evaluator import Evaluator
from sim.simulation.logs import build_bound_cases
from sim.studies.advise.evaluation import PolicyEvaluation
from sim.studies.advise.evaluator import PolicyEvaluator, compute_costs
from sim.studies.advise.ranking import NEGLIGIBLE_SHARE


@dataclass(frozen=True)
class BoundedCost:
    """The cost if the prefix changed in all of a log's censored gaps, and in none."""

    all_broke: float
    none_broke: float


@dataclass(frozen=True)
class CostBounds:
    usd: Mapping[PolicyEvaluation, BoundedCost]
    """In the comparison period."""
    total_usd: Mapping[PolicyEvaluation, BoundedCost]

    @classmethod
    def from_evaluations(
        cls, evaluator: PolicyEvaluator, policies: Sequence[PolicyEvaluation]
    ) -> Self | None:
        """Return None if the traffic is not a log with censored gaps."""
        known = evaluator.bounded_usd
        if missing := [each for each in dict.fromkeys(policies) if each not in known]:
            if (cases := build_bound_cases(evaluator.case)) is None:
                return None
            known |= {each: [_replay_bound(evaluator, each, c) for c in cases] for each in missing}
        total, monthly = (
            {each: BoundedCost(*(costs[index] for costs in known[each])) for each in policies}
            for index in (0, 1)
        )
        return cls(monthly if evaluator.workload.can_project_month else total, total)

    @property
    def cheapest_by_bound(self) -> tuple[PolicyEvaluation, PolicyEvaluation]:
        return (
            min(self.usd, key=lambda evaluation: self.usd[evaluation].all_broke),
            min(self.usd, key=lambda evaluation: self.usd[evaluation].none_broke),
        )

    def list_robust(self) -> list[PolicyEvaluation]:
        """Return the policies that cost nearly the minimum under both bounds."""
        if_all, if_none = (self.usd[evaluation] for evaluation in self.cheapest_by_bound)
        return [
            evaluation
            for evaluation, usd in self.usd.items()
            if usd.all_broke <= if_all.all_broke * (1 + 2 * NEGLIGIBLE_SHARE)
            and usd.none_broke <= if_none.none_broke * (1 + 2 * NEGLIGIBLE_SHARE)
        ]

    def compute_savings(
        self, other: PolicyEvaluation, current: PolicyEvaluation
    ) -> tuple[float, float]:
        """Return the saving of `other` if the prefix never changed, and if it always did."""
        before, after = self.usd[current], self.usd[other]
        return before.none_broke - after.none_broke, before.all_broke - after.all_broke

    def find_maximin(self, current: PolicyEvaluation) -> PolicyEvaluation:
        """Return the policy with the largest worst-case saving, or `current` if negligible."""
        savings = {each: min(self.compute_savings(each, current)) for each in self.usd}
        best = max(savings, key=savings.__getitem__)
        return best if savings[best] > NEGLIGIBLE_SHARE * current.usd else current


def _replay_bound(
    evaluator: PolicyEvaluator, policy: PolicyEvaluation, case: Case
) -> tuple[float, float]:
    if case is evaluator.case:
        return policy.cost.total, policy.monthly_usd
    return Evaluator(case, "Replaying policies").require(compute_costs, policy.settings)
