"""A page's charts as Plotly figures.

They are plain dictionaries, which a report needs no import of Plotly to write, and which
`plotly.io.show` and `plotly.graph_objects.Figure` accept. Backgrounds are clear and lines are a
translucent grey, so that one figure serves light and dark pages.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from sim.formatting import format_tokens
from sim.views.axes import (
    INK,
    RULE,
    Spec,
    build_category_axis,
    build_number_axis,
    build_tick_labels,
    escape_label,
    format_axis_value,
    to_float_array,
    to_json_list,
)
from sim.views.colors import HEAT, REFERENCES, assign_colors
from sim.views.page import Axis, Chart, Figure, Heatmap, ReferenceLine, Series, Strip

_SERIES_LABELS = frozendict(
    plain="uncached", read="cache read", write="cache write", written="cache write"
)
CONFIG = {"displayModeBar": False, "responsive": True}
MAX_POINTS = 1000  # In one series, whatever the size of the traffic behind it.
_CLEAR = "rgba(0,0,0,0)"
_HEIGHT_PX, _LINE_PX = 264, 15
_ROW_LABEL_WIDTH = 26  # Characters. A longer line leaves a phone no width for the bars.
_MARGIN = {"l": 8, "r": 28, "t": 22, "b": 8}
# The explorer brings the first, and a report takes the reader's own.
_FONTS = "'Source Sans', -apple-system, 'Segoe UI', Inter, Roboto, Arial, sans-serif"


def build_figure(
    described: Figure, known_colors: dict[str, str] | None = None, height_px: int = _HEIGHT_PX
) -> Spec:
    """Draw a chart. Its title is left to the page, where it can wrap."""
    known_colors = {} if known_colors is None else known_colors
    match described:
        case Chart():
            data, layout = _build_chart(described, known_colors)
        case Heatmap():
            data, layout = _build_heatmap(described)
        case Strip():
            data, layout = _build_strip(described)
    base = {
        "template": {},
        "height": height_px,
        "margin": _MARGIN,
        "font": {"size": 12, "color": INK, "family": _FONTS},
        "paper_bgcolor": _CLEAR,
        "plot_bgcolor": _CLEAR,
        "hovermode": "closest",
        "legend": {
            "orientation": "h",
            "x": 0,
            "y": 1,
            "yanchor": "top",
            "xref": "container",
            "yref": "container",
            "traceorder": "normal",
        },
    }
    return {"data": data, "layout": base | layout}


def _build_chart(chart: Chart, known_colors: dict[str, str]) -> tuple[list[Spec], Spec]:
    has_names = chart.x.unit == "category" or any(
        np.asarray(series.x).dtype.kind in "UO" for series in chart.series
    )
    names = [str(x) for series in chart.series for x in np.asarray(series.x)] if has_names else []
    categories = list(dict.fromkeys(names))
    data: list[Spec] = []
    palette = assign_colors([series.name for series in chart.series], known_colors)
    for series, color in zip(chart.series, palette, strict=True):
        data += _build_traces(chart, series, color, categories)
    is_rows = chart.style == "rows"
    if categories:
        x_axis = build_category_axis(
            chart.x, categories, _ROW_LABEL_WIDTH if is_rows else _get_wrap_width(categories)
        )
    else:
        x_values = [*(series.x for series in chart.series), [mark.x for mark in chart.marks]]
        x_axis = build_number_axis(chart.x, x_values, from_zero=False)
        x_axis |= {"showgrid": False, "ticks": "outside", "ticklen": 4, "tickcolor": RULE}
    y_axis = build_number_axis(chart.y, _list_y_values(chart), from_zero=True)
    side_by_side = chart.style == "bars" and len(names) != len(categories)
    layout = {
        "xaxis": x_axis,
        "yaxis": y_axis,
        "showlegend": len(chart.series) > 1,
        "barmode": "group" if side_by_side else "relative",
        "bargap": 0.3 if is_rows else 0.12,
        **_build_marks(chart.marks, chart),
    }
    if is_rows:
        is_wrapped = max(map(len, names), default=0) > _ROW_LABEL_WIDTH
        height_px = 80 + len(categories) * (46 if is_wrapped else 32)
        layout |= {
            "xaxis": y_axis | {"range": None},
            "yaxis": x_axis | {"autorange": "reversed", "title": None},
        }
        layout["height"] = height_px + layout["margin"]["t"] - _MARGIN["t"]
        layout["annotations"] += _build_total_labels(chart, categories)
    return data, layout


def _get_wrap_width(categories: Sequence[str]) -> int:
    """A chart of a few categories may be given half of a page's width."""
    return (56 if len(categories) <= 5 else 100) // len(categories)


def _build_total_labels(chart: Chart, categories: list[str]) -> list[Spec]:
    """Label each row with its total, unless it has error bars."""
    if any(series.high is not None for series in chart.series):
        return []
    totals = dict.fromkeys(categories, 0.0)
    for series in chart.series:
        for name, length in zip(np.asarray(series.x), to_float_array(series.y), strict=True):
            totals[str(name)] += length
    note = {"showarrow": False, "xanchor": "left", "xshift": 3}
    return [
        note
        | {"text": escape_label(format_axis_value(total, chart.y)), "x": max(total, 0), "y": row}
        for row, total in enumerate(totals.values())
        if math.isfinite(total) and not chart.y.log
    ]


def _list_y_values(chart: Chart) -> list[Any]:
    """Return the values that the y axis must reach."""
    heights: list[Any] = [[mark.y for mark in chart.marks]]
    stacks: dict[Any, float] = {}
    for series in chart.series:
        heights += [part for part in (series.y, series.low, series.high) if part is not None]
        if chart.style in ("areas", "columns", "rows"):
            for x, y in zip(np.asarray(series.x).tolist(), to_float_array(series.y), strict=True):
                stacks[x] = stacks.get(x, 0.0) + max(y, 0.0)
    return [*heights, list(stacks.values())]


def _build_traces(chart: Chart, series: Series, color: str, categories: list[str]) -> list[Spec]:
    kept = slice(None, None, math.ceil(np.size(series.y) / MAX_POINTS) or 1)
    y = to_float_array(series.y)[kept]
    if categories:
        x_texts = [str(x) for x in np.asarray(series.x)[kept]]
        x = to_float_array([categories.index(text) for text in x_texts])
    else:
        x = to_float_array(series.x)[kept]
        x_texts = [format_axis_value(value, chart.x) for value in x]
    trace: Spec = {
        "name": _format_series_name(series.name),
        "x": to_json_list(x),
        "y": to_json_list(y),
        "hoverinfo": "text",
        "hovertext": [
            f"{escape_label(index)}<br>{escape_label(series.name)}: "
            f"{escape_label(format_axis_value(value, chart.y))}"
            for index, value in zip(x_texts, y, strict=True)
        ],
    } | _build_style(chart.style, series.name, color, max(np.size(s.y) for s in chart.series))
    if len(y) == 1 and trace.get("mode") == "lines":
        trace["mode"] = "lines+markers"
    traces = [trace]
    if series.low is not None and series.high is not None:
        low, high = to_float_array(series.low)[kept], to_float_array(series.high)[kept]
        if chart.style == "lines" and len(y) > 1:
            traces.insert(0, _build_band(x, low, high, color))
        else:
            trace["error_x" if chart.style == "rows" else "error_y"] = _build_error_bars(
                y, low, high
            )
    if chart.style == "rows":
        trace |= {"x": trace["y"], "y": trace["x"], "orientation": "h"}
    return traces


def _build_style(style: str, name: str, color: str, points: int) -> Spec:
    is_reference = name.lower() in REFERENCES
    if style in ("bars", "columns", "rows"):
        return {"type": "bar", "marker": {"color": color}}
    if style == "points":
        size, opacity = (8, 0.9) if points < 40 else (5, 0.6)
        marker = {"color": color, "size": size, "opacity": opacity}
        return {"type": "scatter", "mode": "markers", "marker": marker}
    if style == "areas" and not is_reference:
        line: Spec = {"color": color, "width": 0}
        return {"type": "scatter", "mode": "lines", "stackgroup": "all", "line": line} | {
            "fillcolor": _add_opacity(color, 0.85)
        }
    line = {"color": color, "width": 2.2, "dash": "dash" if is_reference else "solid"}
    has_dots = points <= 16 and not is_reference
    return {"type": "scatter", "mode": "lines+markers" if has_dots else "lines", "line": line}


def _add_opacity(color: str, opacity: float) -> str:
    red, green, blue = bytes.fromhex(color[1:])
    return f"rgba({red},{green},{blue},{opacity})"


def _build_band(x: Any, low: Any, high: Any, color: str) -> Spec:
    known = np.isfinite(low) & np.isfinite(high)
    return {
        "type": "scatter",
        "mode": "none",
        "x": to_json_list(np.r_[x[known], x[known][::-1]]),
        "y": to_json_list(np.r_[high[known], low[known][::-1]]),
        "fill": "toself",
        "fillcolor": _add_opacity(color, 0.18),
        "hoverinfo": "skip",
        "showlegend": False,
    }


def _build_error_bars(y: Any, low: Any, high: Any) -> Spec:
    above, below = to_json_list(high - y), to_json_list(y - low)
    return {"array": above, "arrayminus": below, "color": INK, "thickness": 1.2, "width": 3}


def _build_marks(marks: Sequence[ReferenceLine], chart: Chart) -> Spec:
    """Labels of upright marks stand above the plot, where no bar or line can cross them."""
    shapes, annotations, uprights = [], [], 0
    for mark in sorted(marks, key=lambda mark: (mark.x or 0, mark.y or 0)):
        for value, axis, is_upright in (
            (mark.x, chart.x, chart.style != "rows"),
            (mark.y, chart.y, chart.style == "rows"),
        ):
            if value is None or not math.isfinite(value) or (axis.log and value <= 0):
                continue
            on, across = ("x", "y") if is_upright else ("y", "x")
            position = {f"{on}ref": on, f"{across}ref": "paper"}
            ends = {f"{on}0": value, f"{on}1": value, f"{across}0": 0, f"{across}1": 1}
            line = {"color": INK, "width": 1.2, "dash": "dot"}
            shapes.append({"type": "line", "line": line} | position | ends)
            # Adjacent labels alternate between two levels, so that they do not overlap.
            anchors = (
                {"y": 1, "xanchor": "center", "yshift": _LINE_PX * (uprights % 2)}
                if is_upright
                else {"x": 0, "xanchor": "left"}
            )
            uprights += is_upright
            index = {
                on: math.log10(value) if axis.log else value
            }  # Unlike shapes, in powers of ten.
            note = {"text": escape_label(mark.label), "showarrow": False, "yanchor": "bottom"}
            annotations.append(note | position | anchors | index)
    top_px = _LINE_PX * (1 + (len(chart.series) > 1) + min(uprights, 2)) + 4
    margin = _MARGIN | {"t": top_px} | ({"r": 64} if chart.style == "rows" else {})
    return {"shapes": shapes, "annotations": annotations, "margin": margin}


def _build_heatmap(heatmap: Heatmap) -> tuple[list[Spec], Spec]:
    values = to_float_array(heatmap.values)
    texts = [[escape_label(format_axis_value(value, heatmap.z)) for value in row] for row in values]
    trace = {
        "type": "heatmap",
        "z": [to_json_list(row) for row in values],
        "text": texts,
        "texttemplate": "%{text}" if values.shape[1] <= 12 and len(values) <= 16 else "",
        "hoverinfo": "text",
        "hovertext": [
            [
                f"{escape_label(x)}, {escape_label(y)}: {text}"
                for x, text in zip(heatmap.x_labels, row, strict=True)
            ]
            for y, row in zip(heatmap.y_labels, texts, strict=True)
        ],
        "textfont": {"color": "#12202e"},
        "colorscale": HEAT,
        "xgap": 2,
        "ygap": 2,
        "colorbar": {
            "title": {"text": escape_label(heatmap.z.title), "side": "right", "font": {"size": 12}},
            "thickness": 10,
            "outlinewidth": 0,
        }
        | build_tick_labels(heatmap.z, values[np.isfinite(values)]),
    }
    layout = {
        "xaxis": build_category_axis(heatmap.x, heatmap.x_labels, 100 // len(heatmap.x_labels)),
        "yaxis": build_category_axis(heatmap.y, heatmap.y_labels, 24 if len(values) <= 24 else 4),
        "height": min(max(200, 90 + 26 * len(values)), 560),
    }
    return [trace], layout


def _build_strip(strip: Strip) -> tuple[list[Spec], Spec]:
    """Give each part a row, and start it where the one before it ends: a clock of 12 tokens
    then has a label as legible as that of the handbook behind it."""
    tokens = np.array([to_float_array(series.y) for series in strip.series])
    sizes = tokens.sum(axis=0)
    starts = np.cumsum(sizes) - sizes
    labels = [f"{part} ({format_tokens(n)})" for part, n in zip(strip.parts, sizes, strict=True)]
    # A tiny part keeps a minimum width. The hover gives its true size.
    widths = tokens * np.maximum(1, sizes.sum() / 250 / np.maximum(sizes, 1e-9))
    bases = starts + np.cumsum(widths, axis=0) - widths
    palette = assign_colors([series.name for series in strip.series], {})
    data = [
        {
            "type": "bar",
            "orientation": "h",
            "name": _format_series_name(series.name),
            "y": list(range(len(sizes))),
            "x": to_json_list(widths[row]),
            "base": to_json_list(bases[row]),
            "marker": {"color": palette[row]},
            "hoverinfo": "text",
            "hovertext": [
                escape_label(f"{part}: {format_tokens(count)} tokens {series.name}")
                for part, count in zip(strip.parts, tokens[row], strict=True)
            ],
        }
        for row, series in enumerate(strip.series)
    ]
    along = Axis("Position in the mean prompt (tokens)", "tokens")
    layout = {
        "barmode": "overlay",
        "bargap": 0.18,
        "xaxis": build_number_axis(along, [[sizes.sum()]], from_zero=True),
        "yaxis": build_category_axis(Axis(""), labels, 34) | {"autorange": "reversed"},
        "height": 100 + 30 * len(sizes),
    }
    return data, layout


def _format_series_name(name: str) -> str:
    return escape_label(_SERIES_LABELS.get(name, name))
