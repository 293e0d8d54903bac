"""Break-even analysis: the input values at which another policy costs as little as the best."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import compress
from typing import Literal, NamedTuple

import numpy as np

from sim.errors import InputError
from sim.scenario.provider import NO_CACHING
from sim.simulation.case import Case
from sim.simulation.evaluator import require_feasible
from sim.studies.advise.evaluation import PolicyEvaluation
from sim.studies.advise.evaluator import PolicyEvaluator
from sim.studies.advise.variations import SAMPLE_REQUESTS, TrafficSample, sample_sessions
from sim.studies.result import exclude_from_json
from sim.workload.columns import Floats

BreakEvenQuantity = Literal[
    "return_rate", "median_pause_s", "read_price", "early_loss", "requests_per_hour"
]

type _Variation = Callable[[float], Case]

_SHORTEST_PAUSE_S, _LONGEST_PAUSE_TTLS = 5, 8
_STEP, _TRAFFIC_STEPS = 3.0, 6
_MAX_REFINEMENTS, _PRECISION, _CLOSE = 7, 0.02, 0.05
_CLOSE_MARGIN = 0.005
_TIE_RATIO = 0.9999  # An alternative with an equal cost does not reverse the verdict.
_SAMPLE_ERROR = 0.1
_MIN_SESSIONS, _MAX_ALTERNATIVES = 30, 4
_MAX_READ_PRICE = 0.5  # The highest read price of any provider, as a multiple of its input price.


@dataclass(frozen=True)
class PolicyBreakEven:
    quantity: BreakEvenQuantity
    """`read_price` is a multiple of the input price."""
    now: float
    value: float | None
    """None if no tested value reverses the verdict."""
    rival: str | None
    """The name of the policy that is cheaper beyond `value`."""
    alternative: PolicyEvaluation | None = exclude_from_json(default=None)


class _MarginPoint(NamedTuple):
    value: float
    margins: Floats
    """The share by which each alternative costs more than the best policy."""


class _Crossing(NamedTuple):
    value: float
    alternative: PolicyEvaluation


class BreakEvenSearch:
    """Varies one quantity at a time, until one of `others` costs no more than `best`."""

    def __init__(
        self, evaluator: PolicyEvaluator, best: PolicyEvaluation, others: Sequence[PolicyEvaluation]
    ) -> None:
        self._evaluator, self._best, self._alternatives = evaluator, best, others
        self._replayed_alternatives = _select_alternatives(others, evaluator.ttls_s[0])

    def find_break_evens(self) -> list[PolicyBreakEven]:
        evaluator = self._evaluator
        if not self._alternatives:
            return []
        if evaluator.is_named:  # It stores no history, and its minimum request rate is a formula.
            found = []
        elif len(evaluator.pauses.returning):
            found = [*self._search_return_rate(), *self._search_pause(), *self._search_early_loss()]
        else:
            found = self._search_request_rate()
        return [*found, *self._solve_read_price()]

    def _search_return_rate(self) -> list[PolicyBreakEven]:
        pauses = self._evaluator.pauses
        if lower := self._find_crossing(self._sample.scale_returns, 1.0, [0.5, 0.0]):
            ordinals = pauses.accumulate_by_session(pauses.pause_s > 0)[pauses.returning]
            return_count = float((lower.value**ordinals).sum())
            lower = lower._replace(value=pauses.compute_return_rate(return_count))
        crossings = [lower, self._search_higher_return_rate()]
        return _build_break_evens("return_rate", pauses.compute_return_rate(), crossings)

    def _search_higher_return_rate(self) -> _Crossing | None:
        """Reweight the replayed sessions by exponential tilting of their return counts.

        Turns cannot be added to a session, but tilting maps one geometric turn count to another.
        """
        session, pauses = self._evaluator.workload.requests.session, self._evaluator.pauses
        returns = np.bincount(session, pauses.pause_s > 0)
        ends = np.bincount(session, pauses.never_returned)
        best_usd = self._best.row_usd
        saved = np.array(
            [np.bincount(session, each.row_usd - best_usd) for each in self._alternatives]
        )
        for tilt in np.geomspace(1e-3, 3, 120):
            weight = np.exp(tilt * (returns - returns.max()))
            if weight.sum() ** 2 < _MIN_SESSIONS * (weight**2).sum():
                break
            if (margins := (saved * weight).sum(axis=1)).min() < 0:
                rate = (weight * returns).sum() / (weight * (returns + ends)).sum()
                return _Crossing(float(rate), self._alternatives[int(margins.argmin())])
        return None

    def _search_pause(self) -> list[PolicyBreakEven]:
        now_s = self._evaluator.pauses.median_s
        longest_s = _LONGEST_PAUSE_TTLS * max(self._evaluator.ttls_s)
        factors = min(_SHORTEST_PAUSE_S / now_s, 1), max(longest_s / now_s, 1)
        found = self._search_factors(self._sample.scale_pauses, factors)
        return _build_break_evens("median_pause_s", now_s, found, unit=now_s)

    def _search_request_rate(self) -> list[PolicyBreakEven]:
        now = self._evaluator.requests_per_hour
        factors = _STEP**-_TRAFFIC_STEPS, _STEP**_TRAFFIC_STEPS
        found = self._search_factors(self._sample.scale_request_rate, factors)
        return _build_break_evens("requests_per_hour", now, found, unit=now)

    def _search_factors(self, vary: _Variation, ends: Iterable[float]) -> list[_Crossing | None]:
        return [self._find_crossing(vary, 1.0, _list_geometric_steps(end)) for end in ends]

    def _search_early_loss(self) -> list[PolicyBreakEven]:
        def set_early_loss(chance: float) -> Case:
            return self._sample.case.changed({"provider.early_loss": chance})

        now = self._evaluator.provider.early_loss
        found = [
            self._find_crossing(set_early_loss, now, [end]) for end in (0.0, 1.0) if end != now
        ]
        return _build_break_evens("early_loss", now, found)

    def _solve_read_price(self) -> list[PolicyBreakEven]:
        """The cost is linear in the read price, so each crossing is exact."""
        now, best = self._evaluator.read_price, self._best
        crossings = [
            _Crossing(now * (1 + (each.usd - best.usd) / extra_reads_usd), each)
            for each in self._alternatives
            if (extra_reads_usd := best.all_reads_usd - each.all_reads_usd)
        ]
        crossings.sort(key=lambda crossing: abs(crossing.value - now))
        nearest = [
            next((each for each in crossings if low < each.value < high), None)
            for low, high in ((now / 100, now), (now, min(max(_MAX_READ_PRICE, 2 * now), 1)))
        ]
        return _build_break_evens("read_price", now, nearest)

    @cached_property
    def _sample(self) -> TrafficSample:
        """The smallest sample whose margins are within `_SAMPLE_ERROR` of the full traffic's."""
        case, alternatives = self._evaluator.case, self._replayed_alternatives
        expected, request_count = self._get_current_margins(alternatives), SAMPLE_REQUESTS
        while request_count < len(case.workload) / 2:
            sample = sample_sessions(case, request_count)
            margins = self._evaluate_margins(sample.case, alternatives)
            if np.allclose(margins, expected, _SAMPLE_ERROR, atol=0):
                return sample
            request_count *= 2
        return sample_sessions(case, len(case.workload))

    def _get_current_margins(self, alternatives: Sequence[PolicyEvaluation]) -> Floats:
        return np.array([each.usd / self._best.usd - _TIE_RATIO for each in alternatives])

    def _evaluate_margins(self, case: Case, alternatives: Sequence[PolicyEvaluation]) -> Floats:
        case = case.replace_workload(case.workload)
        best, *others = (
            require_feasible(self._evaluator.compute_usd(evaluation.settings, case))
            for evaluation in (self._best, *alternatives)
        )
        return np.array([usd / best - _TIE_RATIO for usd in others])

    def _find_crossing(
        self, vary: _Variation, now: float, steps: Iterable[float]
    ) -> _Crossing | None:
        """Try `steps` until an alternative costs no more, then refine that bracket."""
        alternatives = self._replayed_alternatives
        near = _MarginPoint(now, self._get_current_margins(alternatives))
        for value in steps:
            try:
                far = _MarginPoint(value, self._evaluate_margins(vary(value), alternatives))
            except InputError:  # The varied traffic exceeds a limit.
                return None
            if far.margins.min() <= 0:
                return self._refine_crossing(vary, near, far)
            near = far
        return None

    def _refine_crossing(
        self, vary: _Variation, near: _MarginPoint, far: _MarginPoint
    ) -> _Crossing:
        crossed = far.margins <= 0
        alternatives = list(compress(self._replayed_alternatives, crossed))
        near, far = (_MarginPoint(point.value, point.margins[crossed]) for point in (near, far))
        close = min(_CLOSE * self._get_current_margins(alternatives).min(), _CLOSE_MARGIN)
        error, stalled = np.inf, False
        for _ in range(_MAX_REFINEMENTS):
            # Bisect if the margin is discontinuous, as it is with constant pauses.
            value = (near.value + far.value) / 2 if stalled else _interpolate_root(near, far)[0]
            point = _MarginPoint(value, self._evaluate_margins(vary(value), alternatives))
            near, far = (point, far) if point.margins.min() > 0 else (near, point)
            last_error, error = error, abs(point.margins.min())
            stalled = bool(error > last_error / 2)
            is_narrow = abs(far.value - near.value) < _PRECISION * value
            if is_narrow or 2 * (1 - _TIE_RATIO) < error < close:
                break
        value, first = _interpolate_root(near, far)
        return _Crossing(value, alternatives[first])


def _select_alternatives(
    alternatives: Sequence[PolicyEvaluation], shortest_s: float
) -> list[PolicyEvaluation]:
    """Return the cheapest of each family. Omit no caching if the shortest TTL is cheaper."""
    by_family = {r.plan.family: r for r in sorted(alternatives, key=lambda r: -r.usd)}
    shortest, off = by_family.get((shortest_s, False)), by_family.get((NO_CACHING, False))
    if shortest and off and shortest.usd < off.usd:
        del by_family[off.plan.family]
    return sorted(by_family.values(), key=lambda r: (r.pings > 0, r.usd))[:_MAX_ALTERNATIVES]


def _interpolate_root(near: _MarginPoint, far: _MarginPoint) -> tuple[float, int]:
    """Return the first root of the linearly interpolated margins, and that margin's index."""
    parts = [
        before / (before - after) if after <= 0 else np.inf
        for before, after in zip(near.margins, far.margins, strict=True)
    ]
    return float(near.value + (far.value - near.value) * min(parts)), int(np.argmin(parts))


def _build_break_evens(
    quantity: BreakEvenQuantity, now: float, crossings: Iterable[_Crossing | None], unit: float = 1
) -> list[PolicyBreakEven]:
    return [
        PolicyBreakEven(quantity, now, value * unit, alternative.name, alternative)
        for value, alternative in filter(None, crossings)
    ] or [PolicyBreakEven(quantity, now, None, None)]


def _list_geometric_steps(end: float) -> list[float]:
    steps = int(np.ceil(abs(np.log(end)) / np.log(_STEP) - 1e-9))
    return [float(_STEP ** (step * np.sign(end - 1))) for step in range(1, steps + 1)]
