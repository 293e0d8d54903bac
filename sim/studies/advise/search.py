"""The policy search: replay each TTL, estimate the pings on top, and replay the best estimates."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np

from sim.scenario.provider import NO_CACHING
from sim.scenario.traffic import PROMPT, SHARED
from sim.scenario.units import HOUR_S, MAX_DURATION_S, MINUTE_S
from sim.simulation.evaluator import Infeasible
from sim.studies.advise.evaluation import PolicyEvaluation
from sim.studies.advise.evaluator import PolicyEvaluator
from sim.studies.advise.ping_estimate import PingEstimator
from sim.studies.advise.policies import (
    DEFAULT_BREAKPOINTS,
    PolicyBreakpoint,
    PolicyPlan,
    RoutePolicy,
)
from sim.studies.advise.validation import validate_by_traffic

_MIN_SAVING_SHARE = 0.0005  # Of the bill. A smaller saving justifies no replay or longer interval.
_ESTIMATE_ERROR = 0.005
_MAX_FINALISTS, _MAX_LAYOUTS, _MAX_STEPS = 6, 4, 4
_NAMED_TTLS_S = (
    *(minutes * MINUTE_S for minutes in (1, 5, 15)),
    *(hours * HOUR_S for hours in (1, 4, 8, 12, 24)),
)


@dataclass(frozen=True)
class _PolicyEstimate:
    policy: RoutePolicy
    usd: float


class PolicySearch:
    """Its output is `evaluator.evaluations`."""

    def __init__(self, evaluator: PolicyEvaluator, earlier: PolicySearch | None = None) -> None:
        """`earlier` is a search of the same traffic, whose ping estimators are reused."""
        self._evaluator = evaluator
        self._estimators: dict[RoutePolicy, PingEstimator] = earlier._estimators if earlier else {}
        self._bases: list[PolicyEvaluation] = []

    def run(self) -> None:
        evaluator = self._evaluator
        self._evaluate_base(RoutePolicy(NO_CACHING))
        if evaluator.is_named:
            self._search_named()
        else:
            for policy in self._iter_base_policies():
                self._evaluate_base(policy)
        self._replay_finalists()
        if len(evaluator.current_plan.by_traffic) > 1:
            for ttl_alone in (True, False):
                evaluator.evaluate(self._choose_by_traffic(ttl_alone))

    @property
    def _threshold_usd(self) -> float:
        return _MIN_SAVING_SHARE * self._evaluator.cheapest.usd

    def _evaluate(self, policy: RoutePolicy) -> PolicyEvaluation | None:
        """Return None if the provider rejects its breakpoints, or its pings exceed the limit."""
        result = self._evaluator.try_evaluate(self._evaluator.current_plan.apply_to_all(policy))
        return None if isinstance(result, Infeasible) else result

    def _evaluate_base(self, policy: RoutePolicy) -> None:
        if not (base := self._evaluate(policy)):
            return
        self._bases.append(base)
        if policy.ttl_s and self._evaluator.can_ping and policy not in self._estimators:
            self._estimators[policy] = PingEstimator(self._evaluator, base)

    def _iter_base_policies(self) -> Iterator[RoutePolicy]:
        evaluator = self._evaluator
        automatic = RoutePolicy(NO_CACHING, as_sent=evaluator.current_plan.main.as_sent)
        layouts = self._list_layouts() if evaluator.has_breakpoints else [automatic]
        yield from (replace(each, ttl_s=ttl_s) for each in layouts for ttl_s in evaluator.ttls_s)
        if evaluator.has_breakpoints:
            for breakpoints in dict.fromkeys(each.breakpoints for each in layouts):
                yield from self._iter_prefix_variants(breakpoints)

    def _list_layouts(self) -> list[RoutePolicy]:
        """Return the current breakpoint layouts and the default one."""
        has_own = bool(self._evaluator.workload.logged_breakpoints)
        usual = RoutePolicy(NO_CACHING, DEFAULT_BREAKPOINTS)
        layouts = [policy.layout for policy in self._evaluator.current_plan.policies][:_MAX_LAYOUTS]
        return [
            replace(each, markers=None) if each.as_sent or (each == usual and not has_own) else each
            for each in dict.fromkeys([*layouts, usual])
        ]

    def _iter_prefix_variants(
        self, breakpoints: tuple[PolicyBreakpoint, ...]
    ) -> Iterator[RoutePolicy]:
        """Give the breakpoints before the history a longer TTL, or keep only those."""
        evaluator, boundaries = self._evaluator, self._evaluator.workload.boundaries
        prefix = [point for point in breakpoints[:-1] if point.after in boundaries]
        if not any(boundaries[point.after].tokens.any() for point in prefix):
            return
        for ttls_s in dict.fromkeys(tuple(sorted(e.rules.ttls)) for e in evaluator.endpoints):
            for short_s, long_s in pairwise(ttls_s):
                longer = (replace(b, ttl_s=long_s) if b in prefix else b for b in breakpoints)
                yield RoutePolicy(short_s, tuple(longer))
        if breakpoints[-1].after == PROMPT and self._can_prefix_only_win(prefix[-1]):
            yield from (RoutePolicy(ttl_s, tuple(prefix)) for ttl_s in evaluator.ttls_s)

    def _can_prefix_only_win(self, last: PolicyBreakpoint) -> bool:
        """Whether always reading up to `last`, and no more, is cheapest for a kind of traffic."""
        evaluator = self._evaluator
        workload, rates = evaluator.workload, evaluator.rates
        max_saving_usd = (
            workload.boundaries[last.after].tokens * (rates.plain - rates.read) * evaluator.weights
        )
        floor = self._bases[0].usd_by_traffic - np.bincount(
            workload.requests.traffic, max_saving_usd, len(workload.traffic_names)
        )
        min_by_traffic = np.min([base.usd_by_traffic for base in self._bases], axis=0)
        return bool((floor < min_by_traffic - self._threshold_usd).any())

    def _search_named(self) -> None:
        """A named cache takes any TTL, so bisect around the best TTL of a grid."""
        evaluator = self._evaluator
        if not evaluator.workload.boundaries[SHARED].tokens.any():
            return
        throughout_s = (np.ptp(evaluator.workload.requests.arrival_s) // HOUR_S + 1) * HOUR_S
        grid_s = {float(min(ttl_s, throughout_s)) for ttl_s in (*_NAMED_TTLS_S, MAX_DURATION_S)}
        for ttl_s in sorted(grid_s | set(evaluator.ttls_s)):
            self._evaluate_base(RoutePolicy(ttl_s))
        for _ in range(_MAX_STEPS):
            cached = sorted(self._bases[1:], key=lambda base: base.plan.main.ttl_s)
            index = int(np.argmin([base.usd for base in cached]))
            best_s, tried_s = cached[index].plan.main.ttl_s, [b.plan.main.ttl_s for b in cached]
            for other in cached[max(index - 1, 0) : index + 2]:
                ttl_s = _round_ttl_s((best_s * other.plan.main.ttl_s) ** 0.5)
                if ttl_s not in tried_s and other.usd - cached[index].usd > self._threshold_usd:
                    self._evaluate_base(RoutePolicy(ttl_s))

    def _iter_estimates(self, kind: int | None) -> Iterator[_PolicyEstimate]:
        for base in self._bases:
            policy = base.plan.main
            usd = base.usd if kind is None else float(base.usd_by_traffic[kind])
            yield _PolicyEstimate(policy, usd)
            if estimator := self._estimators.get(policy):
                for ping_policy, change_usd in estimator.iter_best(kind, self._threshold_usd):
                    yield _PolicyEstimate(policy.replace_pings(ping_policy), usd + change_usd)

    def _replay_finalists(self) -> None:
        current = self._evaluator.current_plan
        basic, finalists = dict[float, _PolicyEstimate](), list[_PolicyEstimate]()
        for estimate in sorted(self._iter_estimates(None), key=self._get_simplicity_key):
            if estimate.policy.keep_alive and not self._is_dominated(estimate, finalists):
                finalists.append(estimate)
                if current.apply_to_all(estimate.policy).is_basic(current):
                    basic.setdefault(estimate.policy.ttl_s, estimate)
        # The result lists basic pings for each TTL, and their replays check the estimates.
        for estimate in basic.values():
            self._replay(estimate)
        for estimate in sorted(finalists, key=lambda each: each.usd)[:_MAX_FINALISTS]:
            if estimate.usd < (1 + _ESTIMATE_ERROR) * self._evaluator.cheapest.usd:
                self._replay(estimate)

    def _replay(self, estimate: _PolicyEstimate) -> None:
        evaluation = self._evaluate(estimate.policy)
        if evaluation and abs(evaluation.usd - estimate.usd) > 2 * self._threshold_usd:
            self._refine_ping_count(evaluation)

    def _get_simplicity_key(self, estimate: _PolicyEstimate) -> tuple[int, float]:
        return estimate.policy.compute_complexity(self._evaluator.current_plan.main), estimate.usd

    def _is_dominated(self, estimate: _PolicyEstimate, simpler: list[_PolicyEstimate]) -> bool:
        """Whether one of `simpler` has the same TTL and pings, and about the same cost."""
        return any(
            (other.policy.ttl_s, other.policy.keep_alive)
            == (estimate.policy.ttl_s, estimate.policy.keep_alive)
            and other.usd < estimate.usd + self._threshold_usd
            for other in simpler
        )

    def _refine_ping_count(self, evaluation: PolicyEvaluation) -> None:
        """Replay the next best ping counts, after an inaccurate estimate."""
        policy = evaluation.plan.main
        ping_policy = policy.keep_alive
        assert ping_policy is not None
        by_count = self._estimators[policy.replace_pings(None)].estimate_by_count(ping_policy)
        ranked = [int(count) for count in np.argsort(by_count, kind="stable") if count]
        for count in [count for count in ranked if count != ping_policy.at_most][:_MAX_STEPS]:
            if evaluation.usd <= (1 + _ESTIMATE_ERROR) * self._get_target_usd(evaluation):
                other = self._evaluate(policy.replace_pings(replace(ping_policy, at_most=count)))
                evaluation = min(evaluation, other or evaluation, key=lambda each: each.usd)

    def _get_target_usd(self, evaluation: PolicyEvaluation) -> float:
        """A basic policy competes only with basic ones, since the best of those is reported."""
        current, others = self._evaluator.current_plan, self._evaluator.evaluations
        has_extras = not evaluation.plan.is_basic(current)
        return min(each.usd for each in others if has_extras or each.plan.is_basic(current))

    def _choose_by_traffic(self, ttl_alone: bool) -> PolicyPlan:
        """Choose for each kind of traffic separately, since their costs barely interact."""
        evaluator, policies = self._evaluator, dict[str, RoutePolicy]()
        for name, before in evaluator.current_plan.by_traffic:
            estimates = list(self._iter_estimates(evaluator.workload.traffic_names.index(name)))
            estimates = [each for each in estimates if each.policy.ttl_s or evaluator.can_turn_off]
            if ttl_alone:
                estimates = [
                    each for each in estimates if not each.policy.compute_complexity(before)
                ]
            min_usd = min(estimate.usd for estimate in estimates)
            near = [each for each in estimates if each.usd <= min_usd + self._threshold_usd]
            taken = [each for each in near if each.policy in policies.values()]
            policies[name] = min(taken or near, key=self._get_simplicity_key).policy
        return PolicyPlan.from_policies(policies | self._find_overfitted_kinds(ttl_alone))

    def _find_overfitted_kinds(self, ttl_alone: bool) -> dict[str, RoutePolicy]:
        """Return the best common policy for each kind of traffic in a log whose own choice costs
        more than that on held-out sessions."""
        evaluator, current = self._evaluator, self._evaluator.current_plan
        if evaluator.workload.source.kind != "log":
            return {}
        candidates = [
            each
            for each in evaluator.evaluations
            if not each.plan.is_mixed
            and (each.plan.main.ttl_s or evaluator.can_turn_off)
            and (not ttl_alone or each.plan.is_ttl_alone(current))
        ]
        if not (common := min(candidates, key=lambda each: each.usd, default=None)):
            return {}
        saving_usd = validate_by_traffic(evaluator, common, candidates)
        names = evaluator.workload.traffic_names
        return {names[kind]: common.plan.main for kind in np.flatnonzero(saving_usd < 0)}


def _round_ttl_s(ttl_s: float) -> float:
    unit_s = HOUR_S if ttl_s >= 4 * HOUR_S else MINUTE_S
    return float(max(round(ttl_s / unit_s), 1) * unit_s)
