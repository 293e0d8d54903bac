"""The page of `sweep`: lines for one key, a heat map for two."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from sim.formatting import format_count
from sim.studies.sweep import SweepPoint, SweepResult
from sim.studies.sweep.estimates import MetricEstimate
from sim.studies.sweep.grid import format_value
from sim.views.basis import add_basis
from sim.views.page import Axis, Block, Chart, Fact, Heatmap, Page, Section, Series, TextTable, Unit
from sim.views.text import format_quantity

_AXES = {
    "monthly_usd": Axis("Cost a month", "usd"),
    "cost_usd": Axis("Cost of this traffic", "usd"),
    "hit_rate": Axis("Hit rate", "share"),
    "ttft_p95_s": Axis("p95 TTFT", "seconds"),
}
_NOUNS = {"monthly_usd": "monthly cost", "cost_usd": "cost", "ttft_p95_s": "p95 TTFT"}
_TITLES = {"provider": "On the hosted API", "fleet": "On the fleet"}
_NEGLIGIBLE_MARGIN = 0.001  # As a share of the value, whose rounding hides it.
_MAX_ROWS, _MAX_NOTES, _MAX_LABELS = 30, 10, 40


def build_sweep_page(result: SweepResult) -> Page:
    targets = [name for name in _TITLES if any(name in point.targets for point in result.points)]
    sections = {key.partition(".")[0] for key, values in result.vary.items() if len(values) > 1}
    views = [_TargetView(result, name) for name in targets]
    views.sort(key=lambda view: (not view.has_spread, view.target not in sections))
    verdict = views[0].format_verdict()
    if len(views) > 1 and not views[0].is_always_overloaded:
        verdict = f"{_TITLES[views[0].target]}, {verdict[0].lower()}{verdict[1:]}"
    page = Page(
        question=f"What changes with {' and '.join(result.vary) or 'the seed'}?",
        verdict=verdict,
        facts=views[0].list_facts(),
        risks=[*_describe_failures(result), *result.caveats],
        basis=[" ".join(_describe_basis(result)) or "One point."],
        sections=[*(view.build_section() for view in views), *_build_note_sections(result)],
    )
    return add_basis(page, replace(result, case=result.baseline_case), result.price_date)


class _TargetView:
    """One target's points, ranked by its headline metric."""

    def __init__(self, result: SweepResult, target: str) -> None:
        self.result, self.target, self.baseline = result, target, result.points[result.baseline]
        cost = "monthly_usd" if result.baseline_case.workload.can_project_month else "cost_usd"
        # A fleet's cost follows from its size and prices, so its latency decides if that varies.
        candidates = (cost,) if target == "provider" else ("ttft_p95_s", cost)
        self.headline = next((m for m in candidates if self._has_spread(m)), candidates[0])
        self.other_metrics = [m for m in (cost, "hit_rate", "ttft_p95_s") if m != self.headline]
        self.axis, self.ranked = _AXES[self.headline], result.rank_points(target, self.headline)
        means = [self._get_estimate(point).mean for point in self.ranked]
        self.lowest, self.highest = min(means), max(means)
        self.has_spread = self._has_spread(self.headline)
        self.is_always_overloaded = self._is_overloaded(self.ranked[0])

    def _has_spread(self, metric: str) -> bool:
        by_point = (point.targets.get(self.target) for point in self.result.points)
        means = [metrics[metric].mean for metrics in by_point if metrics]
        return min(means) < max(means)

    def _get_estimate(self, point: SweepPoint) -> MetricEstimate:
        return point.targets[self.target][self.headline]

    def _is_overloaded(self, point: SweepPoint) -> bool:
        return point.overloaded and self.target == "fleet"

    def format_verdict(self) -> str:
        (best, *others), noun, unit = self.ranked, _NOUNS[self.headline], self.axis.unit
        estimate = self._get_estimate(best)
        if self.is_always_overloaded:
            return "The fleet is overloaded at every point, so no latency is in a steady state."
        if not others:
            settings = f" with {_format_point(best)}" if best.values else ""
            return f"The {noun} is {_format_mean(estimate, unit)}{settings}."
        if not self.has_spread:
            return f"The {noun} is {_format_mean(estimate, unit)} at every point."
        lowest = format_quantity(estimate.mean, unit)
        verdict = f"The lowest {noun} is {lowest}, with {_format_point(best)}"
        other, label, gap = self.baseline, "the baseline", estimate
        if best is self.baseline:
            other, label, gap = others[0], "the next best", self._get_estimate(others[0])
        if math.isnan(gap.change):
            return f"{verdict}."
        if self._is_overloaded(other):
            return f"{verdict}; the fleet is overloaded with {_format_point(other)}."
        if gap.change == 0:
            return f"{verdict} or with {_format_point(other)}: a tie, so keep the baseline."
        verdict += f": {_format_margin(abs(gap.change), gap.change_high - gap.change, unit)}"
        if gap.change_low < 0 < gap.change_high:
            return f"{verdict} below {label}. That is within the noise, so keep the baseline."
        return f"{verdict} below {label}."

    def list_facts(self) -> list[Fact]:
        title, unit = self.axis.title, self.axis.unit
        return [
            Fact("Points", f"{len(self.result.points):,}"),
            Fact("Replications", f"{self.result.replications:,}"),
            Fact(f"{title}, lowest", format_quantity(self.lowest, unit), self.lowest, unit),
            Fact(f"{title}, highest", format_quantity(self.highest, unit), self.highest, unit),
        ]

    def build_section(self) -> Section:
        points = [point for point in self.result.points if self.target in point.targets]
        footer = []
        if len(points) > _MAX_ROWS:
            footer = [f"The lowest {_MAX_ROWS} of {len(points):,} points. --out FILE.csv has all."]
            points = self.ranked[:_MAX_ROWS]
        titles = [_AXES[metric].title for metric in self.other_metrics]
        columns = [*self.result.vary, self.axis.title, "Change", *titles]
        best_row = next(row for row, point in enumerate(points) if point is self.ranked[0])
        rows = list(map(self._format_row, points))
        table = TextTable(columns, rows, best_row if self.has_spread else None)
        return Section(_TITLES[self.target], [table, *footer], self._build_charts)

    def _format_row(self, point: SweepPoint) -> list[str]:
        estimate, unit, change = self._get_estimate(point), self.axis.unit, "–"
        if point is not self.baseline and not math.isnan(estimate.change):
            sign = "+" if estimate.change > 0 else "−" * (estimate.change < 0)
            margin = estimate.change_high - estimate.change
            change = sign + _format_margin(abs(estimate.change), margin, unit)
        return [
            *map(format_value, point.values.values()),
            _format_mean(estimate, unit) + " (overloaded)" * self._is_overloaded(point),
            change,
            *(
                _format_mean(point.targets[self.target][m], _AXES[m].unit)
                for m in self.other_metrics
            ),
        ]

    def _build_charts(self) -> list[Block]:
        result = self.result
        if not (keys := [key for key, values in result.vary.items() if len(values) > 1]):
            return []
        # Points are in the order of a grid whose last key changes fastest.
        shape = [len(result.vary[key]) for key in keys]
        baseline_index: Any = (..., *np.unravel_index(result.baseline, shape)[2:])
        grid = np.arange(len(result.points)).reshape(shape)[baseline_index]
        varying = [m for m in self.other_metrics if np.ptp(self._get_values(grid, m)) != 0]
        build_chart = self._build_line_chart if len(keys) == 1 else self._build_heatmap
        fixed = [f"{', '.join(keys[2:])}: as in the baseline."] if keys[2:] else []
        return [*fixed, *(build_chart(keys, grid, metric) for metric in (self.headline, *varying))]

    def _get_values(self, grid: np.ndarray, metric: str, field: str = "mean") -> Any:
        by_point = (point.targets.get(self.target) for point in self.result.points)
        return np.array([getattr(each[metric], field) if each else np.nan for each in by_point])[
            grid
        ]

    def _build_line_chart(self, keys: Sequence[str], grid: np.ndarray, metric: str) -> Chart:
        key, axis, values = keys[0], _AXES[metric], self.result.vary[keys[0]]
        x: Any = _format_ticks(values)
        x_axis = Axis(key, "category")
        if all(type(value) in (int, float) for value in values):
            grid, x = grid[np.argsort(values)], sorted(values)
            x_axis = Axis(key, log=x[0] > 0 and x[-1] > 50 * x[0])
        fields = ("mean", "low", "high") if self.result.confidence else ("mean",)
        series = Series(self.target, x, *(self._get_values(grid, metric, f) for f in fields))
        return Chart(f"{axis.title} by {key}", "lines", x_axis, axis, [series])

    def _build_heatmap(self, keys: Sequence[str], grid: np.ndarray, metric: str) -> Heatmap:
        (y_key, x_key), axis = keys[:2], _AXES[metric]
        rows, columns = (slice(None, None, math.ceil(count / _MAX_LABELS)) for count in grid.shape)
        return Heatmap(
            f"{axis.title} by {y_key} and {x_key}",
            Axis(x_key, "category"),
            Axis(y_key, "category"),
            axis,
            _format_ticks(self.result.vary[x_key][columns]),
            _format_ticks(self.result.vary[y_key][rows]),
            self._get_values(grid[rows, columns], metric),
        )


def _format_ticks(values: Sequence[Any]) -> list[str]:
    """Label each table by the keys in which the tables differ, since a tick has little space."""
    tables = [value for value in values if isinstance(value, dict)]

    def format_table(table: dict[str, Any]) -> str:
        keys = [key for key in table if any(other.get(key) != table[key] for other in tables)]
        return ", ".join(f"{key} {format_value(table[key])}" for key in keys) or format_value(table)

    return [format_table(v) if isinstance(v, dict) else format_value(v) for v in values]


def _format_point(point: SweepPoint) -> str:
    return ", ".join(f"{key} = {format_value(value)}" for key, value in point.values.items())


def _format_margin(value: float, margin: float, unit: Unit) -> str:
    if not margin > _NEGLIGIBLE_MARGIN * abs(value):
        return format_quantity(value, unit)
    return f"{format_quantity(value, unit)} ± {format_quantity(float(f'{margin:.2g}'), unit)}"


def _format_mean(estimate: MetricEstimate, unit: Unit) -> str:
    margin = max(estimate.high - estimate.mean, estimate.mean - estimate.low)
    return _format_margin(estimate.mean, margin, unit)


def _describe_failures(result: SweepResult) -> Iterator[str]:
    total = format_count(len(result.points), "point")
    if result.failed:
        yield f"{result.failed:,} of {total} failed."
    if count := sum(point.overloaded for point in result.points):
        yield (
            f"The fleet is overloaded at {count:,} of {total}: the queue keeps growing, so latency "
            "there depends on the length of the run."
        )


def _describe_basis(result: SweepResult) -> Iterator[str]:
    if result.vary:
        yield f"The baseline is {_format_point(result.points[result.baseline])}."
    if result.confidence:
        yield f"± is a {result.confidence:.0%} confidence interval."
    if result.resumed_runs:
        yield f"{format_count(result.resumed_runs, 'run')} came from the checkpoint."


def _build_note_sections(result: SweepResult) -> Iterator[Section]:
    """Print each error and note once, after the points that have it."""
    errors = [(point, point.error) for point in result.points if point.error]
    notes = [(point, note) for point in result.points for note in point.notes]
    for title, pairs in (("Failed points", errors), ("Notes on single points", notes)):
        points_by_text: dict[str, list[SweepPoint]] = {}
        for point, text in pairs:
            points_by_text.setdefault(text, []).append(point)
        lines = [
            f"{_format_point(first)}{f' and {len(others):,} more' if others else ''}: {text}"
            for text, (first, *others) in points_by_text.items()
        ]
        if len(lines) > _MAX_NOTES:
            lines[_MAX_NOTES:] = [f"And {len(lines) - _MAX_NOTES:,} more, which --json lists."]
        if lines:
            yield Section(title, lines)
