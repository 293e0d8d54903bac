"""The busiest period of the traffic, with the warm-up that precedes it."""

from dataclasses import dataclass, replace
from functools import cached_property
from math import inf

import numpy as np

from sim.catalog.step_time import StepTime
from sim.errors import InputError
from sim.reuse.pool import IdealPool
from sim.scenario.units import HOUR_S, MINUTE_S, MONTH_S
from sim.simulation.case import Case
from sim.simulation.traffic import project_monthly_lookups_usd
from sim.studies.plan.periods import MIN_PERIOD_REQUESTS, compute_max_rate, extend_to_steady_state
from sim.workload.columns import Flags, Floats
from sim.workload.period import slice_period
from sim.workload.projection import project_monthly
from sim.workload.rescaling import scale_sessions
from sim.workload.workload import NO_INDEX, Workload

_MAX_PEAK_REQUESTS = 30_000  # For speed.
_MIN_PEAK_S = 10 * MINUTE_S
_MAX_REBUILT_REQUESTS = 1_500_000  # Above this, only the peak is scaled and not all the traffic.
_COOL_DOWN_S = MINUTE_S  # Later requests still slow the last ones of the peak.
_MIN_WARM_UP_REQUESTS = 5000
_MAX_COLD_START_SHARE = 0.2  # Of a short trace, which may be used only to warm the cache.


@dataclass(frozen=True)
class Peak:
    workload: Workload
    """The warm-up, the peak and a minute more, from time zero."""
    start_s: float
    """When the peak starts in the whole traffic."""
    warm_up_s: float
    length_s: float

    @cached_property
    def measured(self) -> Flags:
        """The requests of the peak itself that reach the fleet."""
        requests = self.workload.requests
        offset_s = requests.arrival_s - self.warm_up_s
        return (offset_s >= 0) & (offset_s <= self.length_s) & ~requests.answered

    def compute_read_tokens(self, pool_tokens: float = inf) -> Floats:
        """Return what each request of the peak would read from one ideal pool, without pings."""
        return _compute_read_tokens(self.workload, self._pool, pool_tokens)[self.measured]

    @cached_property
    def prompt_tokens(self) -> Floats:
        return self.workload.requests.prompt_tokens[self.measured].astype(float)

    @property
    def workload_at_peak_rate(self) -> Workload:
        """Averaged with a quiet warm-up, an overloaded peak would be classified as a burst."""
        span_s = self.length_s * len(self.workload) / max(len(self.prompt_tokens), 1)
        return replace(self.workload, span_s=min(span_s, self.workload.span_s))

    @cached_property
    def _pool(self) -> IdealPool:
        return _build_ideal_pool(self.workload)


class Peaks:
    """The peak at any multiple of a case's traffic and on any seed, each of the same length."""

    def __init__(self, case: Case, step: StepTime) -> None:
        if case.scenario.trace.clients:
            raise InputError(
                "trace.clients: a plan needs the trace's arrival times, which this setting "
                "discards. Remove it, or use `cachecast run`."
            )
        self.case, self.step = extend_to_steady_state(case), step
        workload = self.case.build_sent_workload()
        if workload.requests.answered.all():
            raise InputError("answer_cache: it answers every request, so no fleet is needed.")
        self.monthly_lookups_usd = project_monthly_lookups_usd(workload)
        pool = _build_ideal_pool(workload)
        work_s = _estimate_work_s(workload, pool, step)
        self.length_s = case.scenario.plan.peak or _choose_peak_length_s(workload, work_s)
        self.warm_up_s = _choose_warm_up_s(workload, pool, work_s, self.length_s)
        self.today = self._slice_peak(workload, work_s)
        self.whole = _wrap_as_peak(workload)
        self.as_run = self.whole if self.case is case else _wrap_as_peak(case.build_sent_workload())
        """The traffic that `run` simulates, which `duration` may end before its peak."""
        self.longest = _extract_longest_request(workload)
        """A replica must have room for it, even if it is outside the peak."""
        self._peaks = {(1.0, 0): self.today}

    def get_peak(self, multiple: float, replication: int = 0) -> Peak:
        if (multiple, replication) not in self._peaks:
            self._peaks[multiple, replication] = self._build_peak(multiple, replication)
        return self._peaks[multiple, replication]

    def build_whole(self, multiple: float, replication: int) -> Peak:
        """Return all the traffic at a multiple, on a seed."""
        if (multiple, replication) == (1, 0):
            return self.whole
        return _wrap_as_peak(self._build_workload(multiple, replication))

    def _build_workload(self, multiple: float, replication: int) -> Workload:
        scenario = self.case.scenario
        # Another seed reads the files again.
        reseeded = {"seed": scenario.seed + replication} if replication else {}
        case = self.case.changed({"scale": scenario.scale * multiple, **reseeded})
        return case.build_sent_workload()

    def _build_peak(self, multiple: float, replication: int) -> Peak:
        seed = self.case.scenario.seed + replication
        if multiple * len(self.case.workload) > _MAX_REBUILT_REQUESTS:
            scaled = scale_sessions(self.today.workload, multiple, seed)
            # Copies of a session would wait for each other's responses, so none waits.
            planned = replace(scaled.requests, waits_for=np.full(len(scaled), NO_INDEX, np.int32))
            return replace(
                self.today, workload=replace(scaled, requests=planned, semantic_cache=None)
            )
        workload = self._build_workload(multiple, replication)
        return self._slice_peak(
            workload, _estimate_work_s(workload, _build_ideal_pool(workload), self.step)
        )

    def _slice_peak(self, workload: Workload, work_s: Floats) -> Peak:
        arrival_s = workload.requests.arrival_s
        first_s, last_s = float(arrival_s.min()), float(arrival_s.max())
        warm_s = first_s + _choose_cold_start_s(workload, self.warm_up_s)
        start_s = _find_busiest_start_s(workload, work_s, self.length_s, warm_s)
        # If all requests arrive at once, the peak lasts as long as the whole traffic.
        length_s = min(self.length_s, last_s - start_s or workload.span_s)
        from_s = max(start_s - self.warm_up_s, first_s)
        period = slice_period(workload, from_s, start_s + length_s + _COOL_DOWN_S)
        return Peak(period, start_s, start_s - from_s, length_s)


def _wrap_as_peak(workload: Workload) -> Peak:
    return Peak(workload, 0.0, 0.0, max(float(workload.requests.arrival_s.max()), workload.span_s))


def count_request_tokens(workload: Workload) -> Floats:
    """Return the prompt and output tokens of each request that reaches the fleet."""
    requests = workload.requests
    return np.where(requests.answered, 0.0, requests.prompt_tokens + requests.output_tokens)


def _extract_longest_request(workload: Workload) -> Workload:
    longest = workload.take(count_request_tokens(workload).argmax(keepdims=True))
    no_index = np.full(1, NO_INDEX, np.int32)
    independent = replace(longest.requests, wave=no_index, waits_for=no_index)
    return replace(longest, requests=independent, pings=None, semantic_cache=None)


def _build_ideal_pool(workload: Workload) -> IdealPool:
    return IdealPool(workload.replace_preserving_order(pings=None), 1, count_output=True)


def _compute_read_tokens(workload: Workload, pool: IdealPool, pool_tokens: float) -> Floats:
    rows = workload.in_time_order
    read_tokens = workload.requests.prompt_tokens.astype(float)
    read_tokens[rows[~workload.requests.answered[rows]]] = pool.compute_read_tokens(pool_tokens)
    return read_tokens


def _estimate_work_s(workload: Workload, pool: IdealPool, step: StepTime) -> Floats:
    """Weight requests by GPU time. By count or by tokens, an hour of cached prompts would
    outweigh a more expensive batch of uncached ones."""
    requests = workload.requests
    prompt_tokens = requests.prompt_tokens.astype(float)
    token_s = step.compute_marginal_decode_s(prompt_tokens)
    work_s = step.compute_marginal_prefill_s(
        _compute_read_tokens(workload, pool, inf), prompt_tokens
    )
    return np.where(requests.answered, 0, work_s + requests.output_tokens * token_s + 1e-9)


def _find_busiest_start_s(
    workload: Workload, work_s: Floats, length_s: float, from_s: float = 0
) -> float:
    """Return the start, from `from_s` on, of the period of this length with the most work."""
    rows = workload.in_time_order
    time_s, cumulative_s = workload.requests.arrival_s[rows], np.append(0, work_s[rows].cumsum())
    first = int(np.searchsorted(time_s, from_s))
    ends = np.searchsorted(time_s, time_s[first:] + length_s, side="right")
    start_s = time_s[first + (cumulative_s[ends] - cumulative_s[first:-1]).argmax()]
    return float(max(min(start_s, time_s[-1] - length_s), time_s[first]))


def _count_peak_requests(workload: Workload, work_s: Floats, length_s: float) -> int:
    offset_s = workload.requests.arrival_s - _find_busiest_start_s(workload, work_s, length_s)
    return int(np.count_nonzero((offset_s >= 0) & (offset_s <= length_s)))


def _choose_peak_length_s(workload: Workload, work_s: Floats) -> float:
    # A shorter scenario would be diluted by the time in which its last sessions finish.
    length_s, extent_s = float(min(HOUR_S, workload.span_s)), np.ptp(workload.requests.arrival_s)
    count = _count_peak_requests(workload, work_s, length_s)
    if count > _MAX_PEAK_REQUESTS:
        minutes = min(length_s, extent_s) * _MAX_PEAK_REQUESTS / count // MINUTE_S
        return float(max(minutes * MINUTE_S, min(length_s, _MIN_PEAK_S)))
    average_work = project_monthly(workload, work_s) / MONTH_S
    while count < MIN_PERIOD_REQUESTS and length_s < extent_s:
        if compute_max_rate(workload, work_s, 2 * length_s) < average_work:
            break  # A longer window would dilute the peak to below the long-run average.
        length_s *= 2
        count = _count_peak_requests(workload, work_s, length_s)
    return length_s


def _choose_warm_up_s(
    workload: Workload, pool: IdealPool, work_s: Floats, length_s: float
) -> float:
    """Return the reuse horizon: dropping all older entries adds at most 5% to the prefill.
    Heavy traffic evicts them sooner from any pool, so its warm-up is shorter."""
    ages_s = _MIN_PEAK_S * 1.5 ** np.arange(25)
    load = pool.compute_hit_rates([inf], [*ages_s.tolist(), inf]).prefill_tokens_per_s[:, 0]
    horizon_s = ages_s[np.count_nonzero(load[:-2] > 1.05 * load[-1])]
    peak_count = max(3, _MIN_WARM_UP_REQUESTS / _count_peak_requests(workload, work_s, length_s))
    return float(min(1.25 * horizon_s, peak_count * length_s))


def _choose_cold_start_s(workload: Workload, warm_up_s: float) -> float:
    """Return the initial time that only warms the cache: zero if that part is clearly the
    busiest, or if too few requests would remain."""
    requests = workload.requests
    offset_s = requests.arrival_s - requests.arrival_s.min()
    cold_s = min(warm_up_s, _MAX_COLD_START_SHARE * float(offset_s.max()))
    early = offset_s < cold_s
    if np.count_nonzero(~early) < MIN_PERIOD_REQUESTS / 5 or not early.any():
        return 0.0
    tokens = requests.prompt_tokens.astype(float) + requests.output_tokens
    max_later_tokens = np.bincount((offset_s[~early] // cold_s).astype(int), tokens[~early]).max()
    return 0.0 if tokens[early].sum() > 1.5 * max_later_tokens else cold_s
