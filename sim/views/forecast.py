"""The page of `forecast`."""

from collections.abc import Iterator

import numpy as np

from sim.formatting import format_count, format_number, format_percent, format_usd
from sim.studies.forecast import ForecastMonth, ForecastResult
from sim.views.basis import add_basis
from sim.views.page import Axis, Block, Chart, Fact, Page, Section, Series, TextTable

_NOT_MODELLED = ("Changes in prices, prompts or session lengths. Growth only adds sessions.",)

_Lines = dict[str, dict[int, float | None]]


def build_forecast_page(result: ForecastResult) -> Page:
    today, last = result.months[0], result.months[-1]
    totals = {
        "Today, a month": today.monthly_usd,
        f"Month {last.month}": last.monthly_usd,
        f"Months 1 to {last.month}": result.total_usd,
        "The same with the best policies": result.best_total_usd,
    }
    page = Page(
        "What will this traffic cost as it grows?",
        " ".join(_format_verdict(result)),
        [
            Fact(label, format_usd(usd), usd, "usd")
            for label, usd in totals.items()
            if usd is not None
        ],
        sections=[Section("Month by month", [_build_table(result)], lambda: _build_charts(result))],
        not_modelled=_NOT_MODELLED,
    )
    return add_basis(page, result, result.price_date)


def _format_verdict(result: ForecastResult) -> Iterator[str]:
    today, last = result.months[0], result.months[-1]
    growth = f"At {format_percent(result.case.scenario.forecast.growth)} growth a month"
    if today.monthly_usd is None or last.monthly_usd is None:
        month = next(month.month for month in result.months if month.monthly_usd is None)
        yield f"{growth}, no fleet meets the targets in month {month}. `cachecast plan` says why."
        return
    yield (
        f"{growth}, the monthly cost goes from {format_usd(today.monthly_usd)} to "
        f"{format_usd(last.monthly_usd)} in {format_count(last.month, 'month')}."
    )
    if today.best:
        changed = result.months[result.policy_change_month or 0]
        if today.best.settings:
            yield f"Today, “{today.best.name}” would cost {format_usd(today.best.monthly_usd)}."
        if changed.month and changed.best and changed.best.name == today.best.name:
            yield f"In month {changed.month} its best ping settings change."
        elif changed.month and changed.best:
            yield f"In month {changed.month} the best policy changes to “{changed.best.name}”."
        else:
            yield f"{'It' if today.best.settings else 'The current policy'} stays the best."
    if today.best and any(month.fleet for month in result.months):
        options = ["the API is", "your own GPUs are"][:: -1 if today.is_fleet_cheaper else 1]
        if result.fleet_change_month:
            yield f"From month {result.fleet_change_month}, {options[1]} cheaper."
        else:
            yield f"Throughout, {options[0]} cheaper."


def _format_row(month: ForecastMonth) -> dict[str, str]:
    row = {"Month": str(month.month), "Traffic": f"{format_number(month.scale)}×"}
    if month.monthly_usd is not None and month.hit_rate is not None:
        row |= {"Cost": format_usd(month.monthly_usd), "Hit rate": format_percent(month.hit_rate)}
    if month.best:
        row |= {"Best policy": month.best.name, "Its cost": format_usd(month.best.monthly_usd)}
    if month.fleet:
        row["Fleet"] = month.fleet.description
    if month.fleet and month.best:
        row["Fleet cost"] = format_usd(month.fleet.monthly_usd)
    return row


def _build_table(result: ForecastResult) -> TextTable:
    rows = [_format_row(month) for month in result.months]
    columns = max((list(row) for row in rows), key=len)
    return TextTable(columns, [[row.get(column, "–") for column in columns] for row in rows])


def _build_charts(result: ForecastResult) -> list[Block]:
    months = result.months
    costs_usd: _Lines = {
        "current policy": {m.month: m.monthly_usd for m in months if m.best},
        "best policy": {m.month: m.best.monthly_usd for m in months if m.best},
        "own GPUs": {m.month: m.fleet.monthly_usd for m in months if m.fleet},
    }
    hit_rates: _Lines = {
        "hit rate": {m.month: m.hit_rate for m in months if m.hit_rate is not None}
    }
    return [
        Chart(title, "lines", Axis("Month"), axis, series)
        for title, axis, lines in (
            ("Cost by month", Axis("Cost a month", "usd"), costs_usd),
            ("Hit rate by month", Axis("Hit rate", "share"), hit_rates),
        )
        if (
            series := [
                Series(name, [*line], np.array([*line.values()], float))
                for name, line in lines.items()
                if line
            ]
        )
    ]
