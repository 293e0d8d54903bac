"""Analytic estimates of how each ping policy changes a replayed cost.

They select the policies to replay, and are never shown. Pings can recover the tokens that a replay
without pings missed and a replay without expiry read.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from sim.scenario.traffic import SHARED
from sim.studies.advise.evaluation import PolicyEvaluation
from sim.studies.advise.evaluator import PolicyEvaluator
from sim.studies.advise.policies import PingPolicy
from sim.studies.advise.reuse import ReuseGaps
from sim.workload.columns import Flags, Floats, Longs
from sim.workload.pings import count_pings_within

MAX_PINGS = 1000
_SHARES_OF_TTL = (0.8, 0.9, 0.95)
_MARGINS_S = (60, 5)  # For a ping to be sent and to arrive.
_ROUND_SIZES = np.outer(10 ** np.arange(3, 8), [1, 1.5, 2, 2.5, 3, 4, 5, 6, 8]).ravel().astype(int)


def list_ping_intervals_s(ttl_s: float) -> list[float]:
    """Return the candidate ping intervals, the shortest first."""
    safe_s = [float(f"{share * ttl_s:.4g}") for share in _SHARES_OF_TTL]
    return safe_s + [ttl_s - margin_s for margin_s in _MARGINS_S if ttl_s - margin_s > safe_s[-1]]


@dataclass(frozen=True)
class _ExpiryMisses:
    """The misses from expiry up to one breakpoint, and their cost above a cache read."""

    gaps: ReuseGaps
    usd: Floats
    ttl_s: float
    renewal_s: float
    is_shared: Flags


class PingEstimator:
    """Estimates pings on top of `base`, a policy without pings for all traffic."""

    def __init__(self, evaluator: PolicyEvaluator, base: PolicyEvaluation) -> None:
        self._evaluator, self._base, self._policy = evaluator, base, base.plan.main
        self._workload, self._reuse = evaluator.workload, evaluator.reuse
        self._kind_count = len(self._workload.traffic_names)
        self._tables: dict[tuple[float, bool], Floats] = {}

    def iter_best(
        self, kind: int | None, threshold_usd: float
    ) -> Iterator[tuple[PingPolicy, float]]:
        """Yield the best basic ping policy, then those whose extras save `threshold_usd` more.

        Each comes with its change of the cost of traffic `kind`, or of all traffic if that is None.
        """
        min_usd = np.inf
        for shared in (False, True):
            for by_size in (False, True):
                pings, usd = self._find_best(kind, shared, by_size, threshold_usd)
                if pings and usd < min_usd - threshold_usd and (usd < 0 or not shared | by_size):
                    min_usd = usd
                    yield pings, usd

    def estimate_by_count(self, pings: PingPolicy) -> Floats:
        """Return the cost change of `pings` for each value of `at_most`."""
        table = self._get_cost_changes(pings.every_s, pings.shared).sum(axis=0)
        return np.asarray(table[np.searchsorted(self._sizes, pings.min_tokens)])

    def _find_best(
        self, kind: int | None, shared: bool, by_size: bool, threshold_usd: float
    ) -> tuple[PingPolicy | None, float]:
        found: list[tuple[PingPolicy, float]] = []
        for every_s in self._list_intervals_s(shared):
            tables = self._get_cost_changes(every_s, shared)
            table = tables.sum(axis=0) if kind is None else tables[kind]
            min_count = 0 if shared else 1
            table = table[: None if by_size else 1, min_count:]
            if table.size:
                size, count = np.unravel_index(table.argmin(), table.shape)
                at_most = int(count) + min_count
                pings = PingPolicy(every_s, at_most, int(self._sizes[size]) * (at_most > 0), shared)
                found.append((pings, float(table[size, count])))
        if not found:
            return None, 0.0
        min_usd = min(usd for _, usd in found)
        return next(pair for pair in found if pair[1] <= min_usd + threshold_usd)

    def _list_intervals_s(self, shared: bool) -> list[float]:
        if not shared:
            return list_ping_intervals_s(self._evaluator.get_renewal_s(self._policy.ttl_s))
        if not any(miss.is_shared.any() for miss in self._misses):
            return []
        renewals_s = {self._evaluator.get_renewal_s(ttl_s) for ttl_s in self._policy.ttls_s}
        return [
            every_s
            for renewal_s in sorted(renewals_s)
            for every_s in list_ping_intervals_s(renewal_s)
        ]

    @cached_property
    def _sizes(self) -> Longs:
        prompt_tokens = self._workload.requests.prompt_tokens
        dividing = (prompt_tokens.min() < _ROUND_SIZES) & (prompt_tokens.max() >= _ROUND_SIZES)
        return np.append(0, _ROUND_SIZES[dividing])

    @cached_property
    def _cell(self) -> Longs:
        requests = self._workload.requests
        size = np.searchsorted(self._sizes, requests.prompt_tokens, "right") - 1
        return np.asarray(requests.traffic * len(self._sizes) + size)

    @cached_property
    def _misses(self) -> list[_ExpiryMisses]:
        policy, boundaries, rates = self._policy, self._workload.boundaries, self._evaluator.rates
        *earlier, last = policy.breakpoints
        max_read = np.minimum(
            self._evaluator.simulate_without_expiry(policy), self._base.cached_tokens
        )
        misses, done = [], self._base.read_tokens
        for point in [*(each for each in earlier if each.after in boundaries), last]:
            end = (
                max_read if point is last else np.minimum(max_read, boundaries[point.after].tokens)
            )
            rows, ttl_s = np.flatnonzero(end > done), point.ttl_s or policy.ttl_s
            gaps = self._reuse.find_gaps(rows, end[rows], together_s=ttl_s)
            rows = gaps.reader_rows
            usd = (end - done)[rows] * (rates.write[ttl_s][rows] - rates.read[rows])
            is_shared = end[rows] <= boundaries[SHARED].tokens[rows]
            usd *= (gaps.gap_s >= ttl_s) * self._evaluator.weights[rows]
            misses.append(
                _ExpiryMisses(gaps, usd, ttl_s, self._evaluator.get_renewal_s(ttl_s), is_shared)
            )
            done = np.maximum(done, end)
        return misses

    def _get_cost_changes(self, every_s: float, shared: bool) -> Floats:
        """Return the cost change by kind of traffic, `min_tokens` and `at_most`."""
        if (every_s, shared) not in self._tables:
            table = self._estimate_session_pings(every_s, shared)
            if shared:
                table = table + self._estimate_prefix_pings(every_s)[:, None, None]
            self._tables[every_s, shared] = table
        return self._tables[every_s, shared]

    def _estimate_session_pings(self, every_s: float, besides_shared: bool) -> Floats:
        if every_s >= self._policy.ttl_s:
            return np.zeros((self._kind_count, len(self._sizes), 1))
        gains = []
        for miss in self._misses:
            needed = self._reuse.count_required_pings(
                miss.gaps, miss.ttl_s, miss.renewal_s, every_s
            )
            kept = (needed > 0) & (needed <= MAX_PINGS) & ~(miss.is_shared & besides_shared)
            gains.append((miss.gaps.writer_rows[kept], needed[kept], miss.usd[kept]))
        writer_rows, needed, usd = map(np.concatenate, zip(*gains, strict=True))
        max_count = int(needed.max(initial=1))
        rows = np.flatnonzero(self._reuse.idle_s > every_s)
        sent = np.minimum(count_pings_within(self._reuse.idle_s[rows], every_s), max_count)
        price = self._evaluator.weights[rows] * self._evaluator.rates.compute_ping_usd(
            rows, self._workload.requests.prompt_tokens[rows], self._base.cached_tokens[rows]
        )
        # The nth ping is sent after every request that stays idle for n pings or more.
        nth_usd = _sum_suffixes(self._sum_by_cell(rows, sent, price, max_count), axis=2)
        nth_usd[:, :, 0] = 0
        by_count = np.cumsum(
            nth_usd - self._sum_by_cell(writer_rows, needed, usd, max_count), axis=2
        )
        return _sum_suffixes(by_count, axis=1)

    def _sum_by_cell(self, rows: np.ndarray, count: Longs, usd: Floats, max_count: int) -> Floats:
        shape = (self._kind_count, len(self._sizes), max_count + 1)
        cells = np.bincount(self._cell[rows] * (max_count + 1) + count, usd, int(np.prod(shape)))
        return cells.reshape(shape).astype(float)

    def _estimate_prefix_pings(self, every_s: float) -> Floats:
        traffic, tokens = self._workload.requests.traffic, self._workload.boundaries[SHARED].tokens
        rows = np.flatnonzero(self._reuse.shared_idle_s > every_s)
        cached = np.minimum(tokens[rows], self._base.cached_tokens[rows])
        price = self._evaluator.weights[rows] * self._evaluator.rates.compute_ping_usd(
            rows, tokens[rows], cached
        )
        sent = count_pings_within(self._reuse.shared_idle_s[rows], every_s)
        usd = np.bincount(traffic[rows], price * sent, self._kind_count).astype(float)
        for miss in self._misses:
            writer_rows = miss.gaps.writer_rows
            lasts = (
                self._reuse.shared_idle_s[writer_rows] + miss.renewal_s - every_s > miss.gaps.gap_s
            )
            saved = miss.usd * (miss.is_shared & lasts & (every_s < miss.renewal_s))
            usd -= np.bincount(traffic[writer_rows], saved, self._kind_count)
        return usd


def _sum_suffixes(values: Floats, axis: int) -> Floats:
    return np.flip(np.cumsum(np.flip(values, axis), axis), axis)
