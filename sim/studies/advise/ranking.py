"""The ranking of policies. The best is the simplest without a significantly cheaper one."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

from sim.studies.advise.evaluation import PolicyEvaluation
from sim.studies.advise.evaluator import PolicyEvaluator
from sim.studies.advise.intervals import IntervalEstimator

# A saving below this share of the bill justifies no change, even if it is significant.
NEGLIGIBLE_SHARE = 0.003
# A policy that is not basic (`PolicyPlan.is_basic`) must save this share on the best basic one.
MIN_EXTRAS_SAVING = 0.03
# A scenario's sampling error shrinks with its duration, so a tie may cost at most this share.
_MAX_TIE_SHARE = 0.004


@dataclass(frozen=True)
class PolicyRanking:
    evaluator: PolicyEvaluator
    intervals: IntervalEstimator
    advised: PolicyEvaluation | None = None
    """A policy that is always listed."""

    @property
    def current(self) -> PolicyEvaluation:
        return self.evaluator.current

    @cached_property
    def contenders(self) -> list[PolicyEvaluation]:
        """The cheapest policy of each shape and the current one, the cheapest first."""
        current, by_shape = self.current, dict[object, PolicyEvaluation]()
        for each in sorted(self._explicit, key=self._get_cost_key):
            by_shape.setdefault(each.plan.shape, current if self._is_current(each) else each)
        listed = dict.fromkeys([current, *by_shape.values(), self.advised or current])
        return sorted(listed, key=self._get_cost_key)

    @cached_property
    def candidates(self) -> list[PolicyEvaluation]:
        """The contenders, without those whose extras save less than `MIN_EXTRAS_SAVING`."""
        max_usd, listed = (
            self.best_basic.usd * (1 - MIN_EXTRAS_SAVING),
            (self.current, self.advised),
        )
        return [p for p in self.contenders if p in listed or self._is_basic(p) or p.usd < max_usd]

    @cached_property
    def undominated(self) -> list[PolicyEvaluation]:
        # The recent weeks of a log may favour a policy that loses money on the whole log.
        allowed = [
            each
            for each in filter(self._is_available, self.candidates)
            if each.usd >= self.current.usd or each.cost.total <= self.current.cost.total
        ]
        return [p for p in allowed if not any(self.is_significantly_cheaper(q, p) for q in allowed)]

    @cached_property
    def best_basic(self) -> PolicyEvaluation:
        return self._choose_simplest(filter(self._is_basic, self._explicit))

    @cached_property
    def best_by_ttl_alone(self) -> PolicyEvaluation:
        """The best policy that needs neither pings nor other breakpoints."""
        current = self.current.plan
        return self._choose_simplest(p for p in self.contenders if p.plan.is_ttl_alone(current))

    def choose_best(self) -> PolicyEvaluation:
        """Return the current policy, or one that costs less."""
        current, get_key = self.current, self.get_preference_key
        tied = [p for p in self.undominated if p is current or self.evaluator.is_cheaper(p)]
        if self.evaluator.workload.source.kind == "scenario":
            tied = [each for each in tied if each.usd <= tied[0].usd * (1 + _MAX_TIE_SHARE)]
        justified = [
            each
            for each in tied
            if get_key(each) <= get_key(current) or self.is_significantly_cheaper(each, current)
        ]
        return min(justified or tied, key=get_key, default=current)

    def find_cheaper_with_extras(self, best: PolicyEvaluation) -> PolicyEvaluation | None:
        """Return a policy that is significantly cheaper than `best`, but is no candidate."""
        excluded = [each for each in self.contenders if each not in self.candidates]
        cheaper = [each for each in excluded if self.is_significantly_cheaper(each, best)]
        return self._choose_simplest(cheaper) if cheaper else None

    def is_significantly_cheaper(self, policy: PolicyEvaluation, other: PolicyEvaluation) -> bool:
        if other.usd - policy.usd <= NEGLIGIBLE_SHARE * policy.usd:
            return False
        saving = self.intervals.estimate_saving(other, policy)
        return saving is None or saving.low > 0

    def list_ties(self, best: PolicyEvaluation) -> list[PolicyEvaluation]:
        return [p for p in self.undominated if p is not best and not self._is_redundant(p, best)]

    def list_alternatives(self, best: PolicyEvaluation) -> list[PolicyEvaluation]:
        """Return the costlier ones of the current policy and each TTL with and without pings."""
        ttls_s, by_family = self.evaluator.ttls_s, dict[object, PolicyEvaluation]()
        for each in self.list_shown(best) if self._is_basic(best) else self.contenders:
            by_family.setdefault(each.plan.family, each)
        by_family.pop(best.plan.family, None)
        if len(ttls_s) > 1 and best.plan.main.ttl_s == ttls_s[-1]:
            by_family.pop((ttls_s[-1], True), None)  # Pings only extend the longest TTL.
        others = filter(self._is_available, dict.fromkeys([self.current, *by_family.values()]))
        return [each for each in others if each.usd > best.usd * (1 + NEGLIGIBLE_SHARE)]

    def list_shown(self, best: PolicyEvaluation) -> list[PolicyEvaluation]:
        """Return the policies that the advice names, and each TTL with and without pings."""
        return [
            each
            for each in self.contenders
            if each in (best, self.current, self.best_by_ttl_alone)
            or (
                self._is_basic(each)
                and not (each.usd < best.usd and self._is_redundant(each, best))
            )
        ]

    def get_complexity(self, policy: PolicyEvaluation) -> int:
        return policy.plan.compute_complexity(self.current.plan)

    def get_preference_key(self, policy: PolicyEvaluation) -> tuple[int, bool, float]:
        return self.get_complexity(policy), policy is not self.current, policy.usd

    def _get_cost_key(self, policy: PolicyEvaluation) -> tuple[float, int, bool]:
        return float(f"{policy.usd:.10g}"), self.get_complexity(policy), policy is not self.current

    @property
    def _explicit(self) -> list[PolicyEvaluation]:
        """The evaluations, without the current one if that uses each request's logged TTL."""
        return self.evaluator.evaluations[int(self.evaluator.is_as_logged) :]

    def _choose_simplest(self, policies: Iterable[PolicyEvaluation]) -> PolicyEvaluation:
        ranked = sorted(filter(self._is_available, policies), key=self._get_cost_key)
        near = [each for each in ranked if each.usd <= ranked[0].usd * (1 + NEGLIGIBLE_SHARE)]
        return min(near, key=self.get_preference_key, default=self.current)

    def _is_basic(self, policy: PolicyEvaluation) -> bool:
        return policy.plan.is_basic(self.current.plan)

    def _is_current(self, policy: PolicyEvaluation) -> bool:
        """Whether `policy` only makes the current policy explicit."""
        current = self.current
        is_same = (policy.plan.effect, policy.name.kind) == (current.plan.effect, current.name.kind)
        return is_same and abs(policy.usd - current.usd) <= NEGLIGIBLE_SHARE / 10 * policy.usd

    def _is_available(self, policy: PolicyEvaluation) -> bool:
        """An automatic cache cannot be turned off, so "no caching" is only a baseline there."""
        return self.evaluator.can_turn_off or bool(policy.plan.main.ttl_s) or policy is self.current

    def _is_redundant(self, policy: PolicyEvaluation, simpler: PolicyEvaluation) -> bool:
        """Whether `policy` is `simpler` with extras that change the cost negligibly."""
        return (
            policy is not self.current
            and policy.plan.main.ttl_s == simpler.plan.main.ttl_s
            and self.get_complexity(policy) > self.get_complexity(simpler)
            and abs(policy.usd - simpler.usd) <= NEGLIGIBLE_SHARE * min(policy.usd, simpler.usd)
        )
