"""Replays caching policies on one case, and knows what its endpoints let a client choose."""

from collections.abc import Callable
from copy import copy
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from sim.catalog.providers import ModelEndpoint
from sim.formatting import format_duration
from sim.hosted.breakpoints import assign_breakpoints
from sim.notes import Note
from sim.scenario.provider import NO_CACHING, OWN_TTL, PolicyOverride, Price, Provider
from sim.scenario.settings import join_key
from sim.scenario.toml_text import format_function
from sim.scenario.traffic import SHARED
from sim.scenario.units import HOUR_S, MAX_DURATION_S, serialize_duration
from sim.simulation.case import Case
from sim.simulation.evaluator import Changes, Evaluator, Infeasible, require_feasible
from sim.simulation.replay import Replay, replay_case
from sim.simulation.traffic import simulate_reads
from sim.studies.advise.descriptions import describe_change, describe_plan, list_prefix_parts
from sim.studies.advise.evaluation import PolicyEvaluation, ReplaySummarizer, build_request_rates
from sim.studies.advise.pauses import SessionPauses
from sim.studies.advise.policies import PolicyPlan, RequestSelector, RoutePolicy, SelectedPolicy
from sim.studies.advise.reuse import ReuseIndex
from sim.workload.columns import Flags, Ints, Longs
from sim.workload.policies import assign_policies
from sim.workload.projection import compute_monthly_weights
from sim.workload.workload import PriceModifier


class PolicyEvaluator:
    """Replays plans, and keeps every evaluation for the ranking."""

    def __init__(self, case: Case, is_partition: bool = False) -> None:
        self.case, self.is_partition = case, is_partition
        self.provider = case.scenario.provider or Provider()
        self._evaluator = Evaluator(case, "Replaying policies")
        self._replay = _replay_partition if is_partition else replay_case
        self.current_replay = replayed = self._replay(case)
        self.workload = workload = replayed.workload.replace_preserving_order(
            pings=None, request_policies=None
        )
        """As sent, without pings."""
        used = [replayed.endpoints[model] for model in np.unique(workload.requests.model)]
        self.endpoints = [endpoint for endpoint in used if endpoint.is_priced] or used
        is_monthly = workload.can_project_month
        self.weights = compute_monthly_weights(workload) if is_monthly else np.ones(len(workload))
        """How often each request occurs in the comparison period."""
        self.cost_function: Callable[[Case], float] = (
            compute_monthly_usd if is_monthly else _compute_total_usd
        )
        self.pauses = SessionPauses(workload, case.scenario.response)
        self.rates = build_request_rates(replayed)
        self._summarize_replay = ReplaySummarizer(
            workload, self.weights, self.pauses, self.rates, self.has_breakpoints
        ).summarize_replay
        self.current_plan = plan = self._infer_current_plan()
        self.current = self._summarize_replay(plan, self._describe_current_plan(), {}, replayed)
        self.bounded_usd: dict[PolicyEvaluation, list[tuple[float, float]]] = {}
        """The result of `compute_costs` under each bound of a log."""
        # A plan only approximates a policy function, so it is simulated like any other.
        self._evaluations = {} if case.scenario.policy_function else {plan: self.current}
        self._origin: PolicyEvaluator | None = None
        self._reads_without_expiry: dict[object, Ints] = {}

    def take(self, rows: Flags) -> PolicyEvaluator:
        """Return an evaluator of the selected `rows`, with the same semantic cache hits."""
        sent, answers = self.case.workload, self.workload.semantic_cache
        workload = replace(
            sent,
            requests=replace(sent.requests, answered=self.workload.requests.answered),
            semantic_cache=answers
            and replace(answers, lookup_rows=answers.lookup_rows[:0], lookups_usd=0.0),
            censored=None,
        ).take(np.flatnonzero(rows))
        case = self.case.changed({"answer_cache": None}).replace_workload(workload)
        return PolicyEvaluator(case, is_partition=True)

    def replace_current(self, evaluation: PolicyEvaluation) -> PolicyEvaluator:
        """Return an evaluator whose current policy is `evaluation`. It shares this one's
        replays."""
        other = copy(self)
        other.current_plan, other.current = evaluation.plan, evaluation
        other._evaluations, other._origin = {evaluation.plan: evaluation}, self
        return other

    def is_cheaper(self, other: PolicyEvaluation) -> bool:
        """Whether `other` lowers the current cost, both in the period and in total."""
        current = self.current
        return other.usd < current.usd * (1 - 1e-9) and other.cost.total <= current.cost.total

    def can_apply(self, policy: RoutePolicy) -> bool:
        """Whether every endpoint supports the TTLs, breakpoints and pings of `policy`."""
        ttls_s = policy.ttls_s if policy.ttl_s else []
        return (
            all(endpoint.can_use_ttl(ttl_s) for endpoint in self.endpoints for ttl_s in ttls_s)
            and (policy.markers is None or self.can_turn_off)
            and (policy.keep_alive is None or self.can_ping)
        )

    def compute_usd(self, settings: Changes, case: Case | None = None) -> float | Infeasible:
        """Return only the cost in the period. `case` defaults to the evaluator's own."""
        evaluator = Evaluator(case, self._evaluator.task) if case else self._evaluator
        return evaluator.evaluate(self.cost_function, settings)

    def describe_change(self, other: PolicyEvaluation) -> Note:
        return describe_change(other.plan, self.current_plan, self.current.name, self.prefix_parts)

    @cached_property
    def prefix_parts(self) -> list[str]:
        return list_prefix_parts(self.workload)

    @property
    def period(self) -> Note:
        if self.workload.can_project_month:
            return Note("advise.month")
        return Note("advise.covered", source=self.workload.source.kind, span_s=self.covered_s)

    @property
    def is_log_inconclusive(self) -> bool:
        censored = self.case.workload.censored
        return censored is not None and censored.is_inconclusive

    @property
    def evaluations(self) -> list[PolicyEvaluation]:
        return list(dict.fromkeys([self.current, *self._evaluations.values()]))

    @property
    def cheapest(self) -> PolicyEvaluation:
        return min(self.evaluations, key=lambda evaluation: evaluation.usd)

    def evaluate(self, plan: PolicyPlan) -> PolicyEvaluation:
        return require_feasible(self.try_evaluate(plan))

    def try_evaluate(self, plan: PolicyPlan) -> PolicyEvaluation | Infeasible:
        if plan not in self._evaluations:
            result = self._origin.try_evaluate(plan) if self._origin else self._simulate_plan(plan)
            if isinstance(result, Infeasible):
                return result
            self._evaluations[plan] = result
        return self._evaluations[plan]

    def _simulate_plan(self, plan: PolicyPlan) -> PolicyEvaluation | Infeasible:
        name = describe_plan(plan, self.current_plan, self.is_ttl_assumed)
        summarize = partial(self._summarize_replay, plan, name, settings := self.get_settings(plan))
        result = self._evaluator.evaluate(
            lambda case: summarize(self._replay(case)), settings, key=plan
        )
        if not isinstance(result, Infeasible):  # A shared memo may hold another evaluator's result.
            self.rates.write.update(result.rates.write)
            self.rates.storage.update(result.rates.storage)
        return result

    def get_settings(self, plan: PolicyPlan) -> dict[str, Any]:
        return plan.settings | self.pinned_prices

    def get_replay(self, evaluation: PolicyEvaluation) -> Replay:
        if evaluation is self.current:
            return self.current_replay
        return self._evaluator.require(self._replay, evaluation.settings)

    def simulate_without_expiry(self, policy: RoutePolicy) -> Ints:
        """Return each request's cache read under the breakpoints of `policy`, if none expired."""
        if policy.layout not in self._reads_without_expiry:
            endless = RoutePolicy(MAX_DURATION_S, policy.markers and policy.layout.markers)
            settings = self.current_plan.apply_to_all(endless).settings
            # A write price for a TTL that is no longer offered would be rejected.
            settings |= {f"{key}.write": None for key, own in self._own_prices.items() if own.write}
            self._reads_without_expiry[policy.layout] = self._evaluator.require(
                lambda case: simulate_reads(self.workload, case.scenario).astype(np.int32),
                settings | {"provider.rules.ttls": [MAX_DURATION_S]},
                key="reads without expiry",
            )
        return self._reads_without_expiry[policy.layout]

    def get_renewal_s(self, ttl_s: float) -> float:
        """Return how long a ping extends an entry with a TTL of `ttl_s`."""
        rules = next((e for e in self.endpoints if ttl_s in e.rules.ttls), self.endpoints[0]).rules
        return min(ttl_s, *rules.ttls) if rules.renewal == "shortest" else ttl_s

    @cached_property
    def reuse(self) -> ReuseIndex:
        requests = self.workload.requests
        takes_pings = np.array(list(map(_can_ping, self.current_replay.endpoints)))[requests.model]
        if not self.provider.batch:
            takes_pings &= (requests.price_modifiers & PriceModifier.BATCH.value) == 0
        return ReuseIndex(self.workload, takes_pings & ~requests.is_iteration)

    @cached_property
    def ttls_s(self) -> list[float]:
        """The TTLs that a client can request, the shortest first."""
        offered = {ttl_s for endpoint in self.endpoints for ttl_s in endpoint.rules.ttls}
        chosen = {policy.ttl_s for policy in self.current_plan.policies} - {NO_CACHING}
        if self.is_ttl_assumed:
            return [self.current_plan.main.ttl_s or min(offered)]
        if all(endpoint.takes_any_ttl for endpoint in self.endpoints):
            return sorted(offered | chosen)
        return sorted({s for e in self.endpoints if not e.takes_any_ttl for s in e.rules.ttls})

    @property
    def is_ttl_assumed(self) -> bool:
        """Whether no endpoint has a TTL setting."""
        return not self.can_turn_off and all(
            endpoint.takes_any_ttl and len(endpoint.rules.ttls) == 1 for endpoint in self.endpoints
        )

    @property
    def can_turn_off(self) -> bool:
        return any(endpoint.rules.style in ("markers", "named") for endpoint in self.endpoints)

    @property
    def is_named(self) -> bool:
        return all(endpoint.rules.style == "named" for endpoint in self.endpoints)

    @property
    def has_breakpoints(self) -> bool:
        return any(endpoint.rules.style == "markers" for endpoint in self.endpoints)

    @property
    def can_ping(self) -> bool:
        return any(map(_can_ping, self.endpoints))

    @property
    def covered_s(self) -> float:
        """The duration that a log represents, excluding outlying rows."""
        return self.workload.span_s / float(self.workload.requests.projection_weight.max())

    @property
    def requests_per_hour(self) -> float:
        requests = self.workload.requests
        request_count = requests.projection_weight.sum(where=~requests.is_iteration)
        return float(request_count / self.workload.span_s * HOUR_S)

    @cached_property
    def read_price(self) -> float:
        """As a multiple of the input price, averaged over the prompts' tokens."""
        tokens = self.workload.requests.prompt_tokens * self.weights
        return float(tokens @ self.rates.read / (tokens @ self.rates.plain or 1))

    @property
    def _own_prices(self) -> dict[str, Price]:
        return {"provider.price": self.provider.price} | {
            join_key("provider", "prices", model): own
            for model, own in self.provider.prices.items()
        }

    @cached_property
    def pinned_prices(self) -> dict[str, Any]:
        """Settings that keep a write price given without a TTL on the current TTL."""
        ttl = serialize_duration(
            self.provider.ttl or self.current_replay.endpoints[0].rules.ttls[0]
        )
        return {
            f"{key}.write": {ttl if own == OWN_TTL else own: rate for own, rate in write.items()}
            for key, price in self._own_prices.items()
            if OWN_TTL in (write := price.write or {})
        }

    @property
    def is_as_logged(self) -> bool:
        """Whether requests have their own TTLs, so that the current policy names none."""
        return any(policy.has_logged_ttl for policy in self.current_plan.policies)

    def _infer_current_plan(self) -> PolicyPlan:
        workload, requests = self.workload, self.workload.requests
        policies, policy_index = assign_policies(workload, self.provider)
        is_override = np.array([isinstance(each.policy, PolicyOverride) for each in policies])
        ttls_s, last_ttl = self._find_last_breakpoint_ttls()

        def infer_policy(rows: Flags) -> RoutePolicy:
            assigned = policies[policy_index[rows][0]]
            usual_s = ttls_s[np.bincount(last_ttl[rows], requests.prompt_tokens[rows]).argmax()]
            keep_alive = assigned.get_keep_alive(self.case.scenario)
            policy = RoutePolicy.from_setting(assigned.policy, keep_alive, usual_s, workload)
            return self._drop_unsupported(policy) if self.is_partition else policy

        tokens = np.bincount(requests.traffic, requests.prompt_tokens)
        by_traffic, is_described = {}, np.zeros(len(workload), np.bool_)
        for kind in np.argsort(-tokens, kind="stable")[: np.count_nonzero(tokens)]:
            # A kind has the policy that is no override or, if all are, the last in precedence.
            indices = np.unique(policy_index[requests.traffic == kind])
            index = indices[-1] if is_override[indices[0]] else indices[0]
            rows = (requests.traffic == kind) & (policy_index == index)
            by_traffic[workload.traffic_names[kind]] = infer_policy(rows)
            is_described |= rows
        overrides = tuple(
            SelectedPolicy(
                RequestSelector.from_override(policy), infer_policy(policy_index == index)
            )
            for index in np.unique(policy_index[~is_described])
            if isinstance(policy := policies[index].policy, PolicyOverride)
        )
        return PolicyPlan(tuple(by_traffic.items()), overrides)

    def _drop_unsupported(self, policy: RoutePolicy) -> RoutePolicy:
        """Remove the breakpoints and pings that this partition's endpoints ignore."""
        policy = policy if self.can_ping else policy.replace_pings(None)
        if policy.markers is None or self.can_apply(policy):
            return policy
        return replace(policy, markers=policy.layout.markers if self.can_turn_off else None)

    def _find_last_breakpoint_ttls(self) -> tuple[list[float], Longs]:
        """Return the TTLs in use, and for each request the index of its last breakpoint's TTL."""
        breakpoints = assign_breakpoints(
            self.workload, self.current_replay.endpoints, self.provider
        )
        last_ttl, depth = np.zeros((2, len(self.workload)), np.int64)
        for tokens, ttl in zip(breakpoints.tokens, breakpoints.ttl, strict=True):
            deeper = (ttl >= 0) & (tokens >= depth)
            last_ttl[deeper], depth[deeper] = ttl[deeper] + 1, tokens[deeper]
        return [NO_CACHING, *breakpoints.ttls_s], last_ttl

    def _describe_current_plan(self) -> Note:
        if function := self.case.scenario.policy_function:
            return Note("advise.function", function=format_function(function))
        outcome, plan = self.current_replay.outcome, self.current_plan
        written = dict(zip(outcome.ttls_s, outcome.usage.written_tokens.sum(axis=0), strict=True))
        used_s = sorted(s for s, tokens in written.items() if tokens > 0.02 * sum(written.values()))
        planned_s = {policy.ttl_s for policy in plan.all_policies}
        if self.is_as_logged and len(used_s) > 1 and not planned_s.issuperset(used_s):
            return Note("advise.mix_as_logged", ttls=list(map(format_duration, used_s)))
        return describe_plan(plan, plan, self.is_ttl_assumed)


def compute_costs(case: Case) -> tuple[float, float]:
    """Return the total and the monthly cost."""
    replayed = replay_case(case)
    return replayed.bill.cost.total, replayed.monthly_usd


def compute_monthly_usd(case: Case) -> float:
    return replay_case(case).monthly_usd


def _compute_total_usd(case: Case) -> float:
    return replay_case(case).bill.cost.total


def _replay_partition(case: Case) -> Replay:
    if case.scenario.keep_alive and not case.workload.boundaries[SHARED].tokens.any():
        case = case.changed({"keep_alive.shared": None})  # It applies to other partitions only.
    return replay_case(case)


def _can_ping(endpoint: ModelEndpoint) -> bool:
    return endpoint.rules.pings and endpoint.rules.renewal != "none"
