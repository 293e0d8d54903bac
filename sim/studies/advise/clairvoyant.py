"""The clairvoyant baseline: a client that knows when each prompt is next needed.

It writes nothing that is never read, chooses each prompt's TTL by its pause, and sends only the
pings that pay. It is replayed like any policy, under the provider's rules.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from sim.scenario.provider import NO_CACHING
from sim.scenario.traffic import PROMPT, SHARED
from sim.simulation.case import Case
from sim.simulation.evaluator import Evaluator
from sim.studies.advise.evaluation import PolicyEvaluation
from sim.studies.advise.evaluator import PolicyEvaluator, compute_costs
from sim.studies.advise.ping_estimate import list_ping_intervals_s
from sim.studies.advise.policies import DEFAULT_BREAKPOINTS, RoutePolicy
from sim.studies.advise.reuse import ReuseGaps, find_first_indices
from sim.workload.columns import Flags, Floats, Longs
from sim.workload.pings import count_pings_within
from sim.workload.workload import NO_INDEX, BreakpointColumn, PingSchedule, Workload

_NAMED_TTLS = 24  # Each one is a column of the outcome.
_CONCURRENT_S = 0.5


@dataclass(frozen=True)
class ClairvoyantCost:
    cost_usd: float
    monthly_usd: float
    best_is_above_by: float
    """The share by which the best policy costs more."""


def compute_clairvoyant_cost(evaluator: PolicyEvaluator, best: PolicyEvaluation) -> ClairvoyantCost:
    """Return the minimum cost over a few clairvoyant clients and `best`."""
    cleared = dict.fromkeys(evaluator.current_plan.settings)
    case = evaluator.case.changed(cleared | evaluator.pinned_prices)
    if evaluator.is_named:
        cases = _iter_named_cache_cases(evaluator, case)
    else:
        cases = _ClairvoyantClient(evaluator, best).iter_cases(case)
    costs = [Evaluator(each).require(compute_costs) for each in cases]
    usd, monthly_usd = np.min([(best.cost.total, best.monthly_usd), *costs], axis=0).tolist()
    return ClairvoyantCost(
        usd, monthly_usd, best.monthly_usd / monthly_usd - 1 if monthly_usd else 0.0
    )


@dataclass(frozen=True)
class _KeepAliveChoices:
    """How each request's entry is kept alive until it is next needed, if that pays."""

    pays: Flags
    ttl_s: Floats
    pings: Longs


class _ClairvoyantClient:
    def __init__(self, evaluator: PolicyEvaluator, best: PolicyEvaluation) -> None:
        self._evaluator, self._workload = evaluator, evaluator.workload
        self._shared = self._workload.boundaries[SHARED]
        self._prompt = self._workload.boundaries[PROMPT]
        has_own = self._workload.logged_breakpoints and evaluator.has_breakpoints
        policy = RoutePolicy(best.plan.main.ttl_s, DEFAULT_BREAKPOINTS if has_own else None)
        self._reads = evaluator.simulate_without_expiry(policy)
        self._session_gaps = self._find_gaps(self._reads > self._shared.tokens, self._reads)
        rows, gap_s = self._session_gaps.writer_rows, self._session_gaps.gap_s
        # Only the gaps of one writer must be in order, and most writers have one.
        has_several = np.bincount(rows)[rows] > 1
        several = np.flatnonzero(has_several)
        by_gap = several[np.argsort(gap_s[several], kind="stable")]
        self._gap_order = np.append(np.flatnonzero(~has_several), by_gap)
        lengths = self._workload.requests.prompt_tokens[rows], self._prompt.tokens[rows]
        self._ping_usd = evaluator.rates.compute_ping_usd(rows, *lengths)
        self._ping_counts: dict[float, Longs] = {}
        has_shared_prefix = (self._reads > 0) & (self._shared.tokens > 0)
        self._prefix_gaps = self._find_gaps(
            has_shared_prefix, np.minimum(self._reads, self._shared.tokens)
        )

    def iter_cases(self, case: Case) -> Iterator[Case]:
        ttls_s = self._evaluator.ttls_s
        if self._evaluator.has_breakpoints:
            for offered_s in dict.fromkeys([(ttls_s[0],), tuple(ttls_s)]):
                yield case.replace_workload(self._build_workload(offered_s))
        else:  # Without breakpoints, one TTL applies to all requests.
            for ttl_s in ttls_s:
                yield case.changed({"provider.ttl": ttl_s}).replace_workload(
                    self._build_workload((ttl_s,))
                )

    def _get_ping_interval_s(self, ttl_s: float) -> float:
        return list_ping_intervals_s(self._evaluator.get_renewal_s(ttl_s))[-1]

    def _find_gaps(self, chosen: Flags, tokens: np.ndarray) -> ReuseGaps:
        rows = np.flatnonzero(chosen)
        return self._evaluator.reuse.find_gaps(rows, tokens[rows], _CONCURRENT_S)

    def _build_workload(self, ttls_s: tuple[float, ...]) -> Workload:
        # Whether a long TTL pays depends on how much is written, and so on the pause before.
        own = self._choose_keep_alive(ttls_s, np.maximum(self._reads, self._shared.tokens))
        own = self._choose_keep_alive(
            ttls_s, np.maximum(self._count_cached_tokens(own), self._shared.tokens)
        )
        caches_prefix, shared_every_s = self._choose_prefix_keep_alive(ttls_s[-1])
        every_s = {ttl_s: self._get_ping_interval_s(ttl_s) for ttl_s in ttls_s}
        pings = PingSchedule(
            np.interp(own.ttl_s, list(every_s), list(every_s.values())),
            (own.pings * own.pays).astype(np.int32),
            shared_every_s,
        )
        breakpoints = (
            self._build_breakpoints(own, caches_prefix, ttls_s)
            if self._evaluator.has_breakpoints
            else ()
        )
        pinging = pings.at_most.any() or shared_every_s.any()
        return self._evaluator.case.workload.replace_preserving_order(
            logged_breakpoints=breakpoints, pings=pings if pinging else None
        )

    def _choose_keep_alive(
        self, ttls_s: tuple[float, ...], cached_tokens: np.ndarray
    ) -> _KeepAliveChoices:
        rates, writer_rows = self._evaluator.rates, self._session_gaps.writer_rows
        saving_usd = self._sum_savings_usd(ttls_s[0])
        written = np.maximum(self._prompt.tokens - cached_tokens, 0)[writer_rows]
        best_usd = np.full(len(writer_rows), -np.inf)
        best_s, best_pings = np.full(len(writer_rows), ttls_s[0]), self._count_pings(ttls_s[0])
        # A prompt that is read within the shortest TTL is written, since many reads may follow.
        needs_no_ping = best_pings == 0
        for ttl_s in ttls_s:
            needed = self._count_pings(ttl_s)
            premium_usd = rates.write[ttl_s][writer_rows] - rates.plain[writer_rows]
            net_usd = saving_usd - needed * self._ping_usd - written * premium_usd
            is_better = (needed != NO_INDEX) & (net_usd > best_usd)
            np.copyto(best_usd, net_usd, where=is_better)
            np.copyto(best_s, ttl_s, where=is_better)
            best_pings = np.where(is_better, needed, best_pings)
        rows = len(self._workload)
        chosen = _KeepAliveChoices(
            np.zeros(rows, bool), np.full(rows, ttls_s[0]), np.zeros(rows, np.int64)
        )
        pays = (best_usd > 0) | needs_no_ping
        kept = self._gap_order[pays[self._gap_order]]  # The last, and so longest, gap decides.
        kept_rows = writer_rows[kept]
        chosen.pays[kept_rows] = True
        chosen.ttl_s[kept_rows], chosen.pings[kept_rows] = best_s[kept], best_pings[kept]
        return chosen

    def _sum_savings_usd(self, ttl_s: float) -> Floats:
        """Return for each gap what all readers of its writer save, against writing for `ttl_s`."""
        rates, gaps = self._evaluator.rates, self._session_gaps
        tokens = (self._reads - self._shared.tokens)[gaps.reader_rows]
        saving_usd = tokens * (rates.write[ttl_s][gaps.reader_rows] - rates.read[gaps.reader_rows])
        return np.asarray(np.bincount(gaps.writer_rows, saving_usd)[gaps.writer_rows], float)

    def _count_pings(self, ttl_s: float) -> Longs:
        if ttl_s not in self._ping_counts:
            timing_s = ttl_s, self._evaluator.get_renewal_s(ttl_s), self._get_ping_interval_s(ttl_s)
            reuse = self._evaluator.reuse
            self._ping_counts[ttl_s] = reuse.count_required_pings(self._session_gaps, *timing_s)
        return self._ping_counts[ttl_s]

    def _count_cached_tokens(self, own: _KeepAliveChoices) -> np.ndarray:
        tokens, reader_rows = np.zeros_like(self._reads), self._session_gaps.reader_rows
        tokens[reader_rows] = self._reads[reader_rows] * own.pays[self._session_gaps.writer_rows]
        return tokens

    def _choose_prefix_keep_alive(self, ttl_s: float) -> tuple[Flags, Floats]:
        """Return which requests cache the shared prefix, and the interval at which they ping it."""
        rates, gaps = self._evaluator.rates, self._prefix_gaps
        every_s = self._get_ping_interval_s(ttl_s)
        writer_rows, tokens = gaps.writer_rows, self._shared.tokens[gaps.writer_rows]
        sent = count_pings_within(self._evaluator.reuse.shared_idle_s[writer_rows], every_s)
        saving_usd = tokens * (rates.write[ttl_s][writer_rows] - rates.read[writer_rows])
        lasts = gaps.gap_s < ttl_s
        pinged = ~lasts & (sent * rates.compute_ping_usd(writer_rows, tokens, tokens) < saving_usd)
        pinged &= sent * every_s + self._evaluator.get_renewal_s(ttl_s) > gaps.gap_s
        is_cached, shared_every_s = (
            np.zeros(len(self._workload), bool),
            np.zeros(len(self._workload)),
        )
        is_cached[writer_rows[lasts | pinged]] = is_cached[gaps.reader_rows[lasts | pinged]] = True
        shared_every_s[writer_rows[pinged]] = every_s
        return is_cached, shared_every_s

    def _build_breakpoints(
        self, own: _KeepAliveChoices, caches_prefix: Flags, ttls_s: tuple[float, ...]
    ) -> tuple[BreakpointColumn, ...]:
        """A request whose prompt is never needed again has its breakpoint where its read ends."""
        read_position, gaps = self._prompt.position.copy(), self._session_gaps
        read_position[gaps.reader_rows] = self._prompt.position[gaps.writer_rows]
        end_tokens = np.where(own.pays, self._prompt.tokens, self._count_cached_tokens(own))
        end_position = np.where(own.pays, self._prompt.position, read_position)
        prefix_tokens, ttl_s = (
            self._shared.tokens * caches_prefix,
            np.full(len(own.pays), ttls_s[-1]),
        )
        return (
            BreakpointColumn(prefix_tokens, self._shared.position, ttl_s),
            BreakpointColumn(end_tokens.astype(np.int32), end_position, own.ttl_s),
        )


def _iter_named_cache_cases(evaluator: PolicyEvaluator, case: Case) -> Iterator[Case]:
    """A cache is held across the gaps that cost less than creating it again, if its uses pay."""
    workload, rates = evaluator.workload, evaluator.rates
    shared, arrival_s = workload.boundaries[SHARED], workload.requests.arrival_s
    rows = np.flatnonzero((shared.tokens > 0) & ~workload.requests.answered)
    if len(rows) == 0:
        return
    ttl_s, storage = next(iter(rates.storage.items()))
    held_usd, creation_usd = storage / ttl_s, rates.write[ttl_s] - rates.read
    gaps = evaluator.reuse.find_gaps(rows, shared.tokens[rows])
    bridged = gaps.gap_s * held_usd[gaps.reader_rows] < creation_usd[gaps.reader_rows]
    first = np.arange(len(workload))
    first[gaps.reader_rows[bridged]] = gaps.writer_rows[bridged]
    first = find_first_indices(first)
    needed_s = np.zeros(len(workload))
    np.maximum.at(needed_s, first, arrival_s - arrival_s[first])
    grid_s = np.unique(np.ceil(np.geomspace(60, needed_s.max() + 61, _NAMED_TTLS)))
    grid_index = np.searchsorted(grid_s, needed_s, "right")[first]
    saved_usd = np.bincount(first, minlength=len(first))[first] * (rates.plain - rates.read)
    pays = saved_usd > creation_usd + grid_s[grid_index] * held_usd
    # Settings choose a TTL by kind of traffic, so each TTL of the grid becomes a kind.
    policies = {f"{ttl_s:.0f}": {"ttl": ttl_s} for ttl_s in [NO_CACHING, *grid_s.tolist()]}
    sent = case.workload
    requests = replace(sent.requests, traffic=((grid_index + 1) * pays).astype(np.int32))
    by_grid_index = sent.replace_preserving_order(requests=requests, traffic_names=tuple(policies))
    yield case.changed({"provider.traffic": policies}).replace_workload(by_grid_index)
