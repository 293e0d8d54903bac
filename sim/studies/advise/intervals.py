"""Confidence intervals of the saving of one policy against another."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

import numpy as np

from sim.errors import InputError
from sim.scenario.distributions import create_rng
from sim.simulation.case import Case
from sim.simulation.evaluator import require_feasible
from sim.studies.advise.evaluation import PolicyEvaluation
from sim.studies.advise.evaluator import PolicyEvaluator
from sim.workload.columns import Floats, Longs
from sim.workload.workload import NO_INDEX, SessionStage

CONFIDENCE = 0.95
_SEEDS, _T_OF_SEEDS = 12, 2.201  # Student's t for that confidence and 11 degrees of freedom.
_MAX_RESEEDED_REQUESTS, _FEW_SESSIONS = 50_000, 100
_MIN_BATCHES, _MAX_BATCHES, _UNITS_PER_BATCH, _RESAMPLES = 20, 200, 8, 1000


@dataclass(frozen=True)
class SavingInterval:
    low: float
    high: float
    over: Literal["seeds", "sessions", "turns"]


class IntervalEstimator:
    """Bootstraps the paired differences of sessions.

    If those are few or inconclusive and the traffic is a scenario, it is regenerated with other
    seeds.
    """

    def __init__(self, evaluator: PolicyEvaluator) -> None:
        self._evaluator, self._workload = evaluator, evaluator.workload
        self._is_weighted = evaluator.weights > 0
        self._session_count = len(np.unique(self._workload.requests.session[self._is_weighted]))
        self._by_seed: dict[PolicyEvaluation, Floats] = {}
        self._by_batch: dict[PolicyEvaluation, Floats] = {}

    def estimate_saving(
        self, before: PolicyEvaluation, after: PolicyEvaluation
    ) -> SavingInterval | None:
        """Return the interval of what `after` saves in the comparison period.

        It always contains the replayed saving. A log of a few requests has none.
        """
        workload, usd = self._workload, before.usd - after.usd
        can_reseed = workload.source.kind == "scenario" and len(workload) <= _MAX_RESEEDED_REQUESTS
        can_reseed &= not self._evaluator.is_partition
        found = self._bootstrap_saving(before, after)
        is_inconclusive = found is None or found.low <= 0 <= found.high
        is_inconclusive |= self._session_count < _FEW_SESSIONS
        if can_reseed and is_inconclusive and before is not after:
            found = self._estimate_over_seeds(before, after)
        return found and replace(found, low=min(found.low, usd), high=max(found.high, usd))

    def _estimate_over_seeds(
        self, before: PolicyEvaluation, after: PolicyEvaluation
    ) -> SavingInterval:
        saved = self._evaluate_seeds(before) - self._evaluate_seeds(after)
        mean, margin = float(saved.mean()), _T_OF_SEEDS * float(saved.std(ddof=1)) / _SEEDS**0.5
        return SavingInterval(mean - margin, mean + margin, "seeds")

    def _bootstrap_saving(
        self, before: PolicyEvaluation, after: PolicyEvaluation
    ) -> SavingInterval | None:
        if self._unit.max() + 1 < _MIN_BATCHES:
            return None
        saved = self._sum_by_batch(before) - self._sum_by_batch(after)
        ends = [(1 - CONFIDENCE) / 2, (1 + CONFIDENCE) / 2]
        low, high = np.quantile(saved[self._draws].sum(axis=1), ends).tolist()
        return SavingInterval(
            low, high, "sessions" if self._session_count >= _MIN_BATCHES else "turns"
        )

    @cached_property
    def _unit(self) -> Longs:
        """Each request's session or turn, numbered by the time at which its session began."""
        requests, order = self._workload.requests, self._workload.in_time_order
        first_s = np.full(requests.session.max() + 1, np.inf)
        np.minimum.at(
            first_s, requests.session, np.where(self._is_weighted, requests.arrival_s, np.inf)
        )
        # Sessions without weight add nothing, so they join the last one that has any.
        rank = np.argsort(np.argsort(first_s, kind="stable")).clip(max=self._session_count - 1)
        rank = rank[requests.session]
        if self._session_count >= _MIN_BATCHES:
            return rank
        rows = order[np.argsort(rank[order], kind="stable")]
        turn = np.empty_like(rank)
        turn[rows] = np.cumsum(
            ((requests.stage != SessionStage.IN_TURN) & self._is_weighted)[rows]
        ).clip(1)
        return np.asarray(turn - turn.min())

    @cached_property
    def _batch(self) -> Longs:
        """Consecutive sessions cache the shared prefix for each other, so they form a batch."""
        units = int(self._unit.max()) + 1
        batches = min(max(units // _UNITS_PER_BATCH, _MIN_BATCHES), _MAX_BATCHES)
        return self._unit * batches // units

    @cached_property
    def _ping_batch(self) -> Longs:
        """Pings belong with the request that they were sent for."""
        following = self._workload.next_request
        return np.where(following == NO_INDEX, self._batch, self._batch[following])

    def _sum_by_batch(self, evaluation: PolicyEvaluation) -> Floats:
        if evaluation not in self._by_batch:
            usd = np.bincount(self._batch, evaluation.request_usd).astype(float)
            self._by_batch[evaluation] = usd + np.bincount(
                self._ping_batch, evaluation.ping_usd, len(usd)
            )
        return self._by_batch[evaluation]

    @cached_property
    def _draws(self) -> Longs:
        batches = int(self._batch.max()) + 1
        return create_rng(0, "resampling").integers(batches, size=(_RESAMPLES, batches))

    @cached_property
    def _reseeded(self) -> list[Case]:
        return list(_iter_reseeded_cases(self._evaluator.case))

    def _evaluate_seeds(self, policy: PolicyEvaluation) -> Floats:
        if policy not in self._by_seed:
            costs = (self._evaluator.compute_usd(policy.settings, case) for case in self._reseeded)
            usd = [policy.usd, *map(require_feasible, costs)]
            self._by_seed[policy] = np.pad(usd, (0, _SEEDS - len(usd)))
        return self._by_seed[policy]


def _iter_reseeded_cases(case: Case) -> Iterator[Case]:
    for step in range(1, _SEEDS):
        with suppress(InputError):  # A seed without any session costs 0.
            other = case.changed({"seed": case.scenario.seed + step})
            yield other.replace_workload(other.workload)
