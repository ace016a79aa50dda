"""Draws the reports' charts as SVG.

leather draws them: it is pure Python, so it loads at once and brings no NumPy into a user's image.
"""

from collections.abc import Mapping, Sequence
from decimal import Decimal

import leather
from leather import theme

from kfp_trainjob.launcher.metric_history import MetricHistory

_BLUE, _GREEN, _RED = "#2563eb", "#0b9a4e", "#d92d20"
_WIDTH = 900

theme.background_color, theme.margin = "#fff", 0.025
theme.label_color = theme.legend_color = theme.axis_title_color = "#616e7c"
theme.tick_font_family = theme.legend_font_family = theme.axis_title_font_family = "sans-serif"
theme.tick_font_size = theme.legend_font_size = theme.axis_title_font_size = 12
theme.tick_font_char_width = theme.legend_font_char_width = 7


def curve(history: MetricHistory, metric: str, name: str) -> str:
    """Draw one metric over the steps, with a break at each restart."""
    series = history.series[metric].points
    points = [(point.step, _drawable(point.value)) for point in series]
    line: list[tuple[int | None, float | None]] = []
    for index, point in enumerate(series):
        if index and point.attempt != series[index - 1].attempt:
            line.append((None, None))
        line.append(points[index])
    low, high = _span([value for _, value in points])
    marked = [*history.saves.steps, *history.restarts.steps]

    chart = leather.Chart()
    chart.add_x_scale(0, max(4, *marked, *(step for step, _ in points)))
    chart.add_y_scale(low, high)
    chart.add_x_axis(tick_formatter=_tick, name="step")
    chart.add_y_axis(tick_formatter=_tick)
    if len(points) > 1:
        chart.add_line(line, name=name, stroke_color=_BLUE)
    else:
        chart.add_dots(points, name=name, fill_color=_BLUE)
    if saves := history.saves.steps:
        dots = [(step, min(points, key=lambda p: abs(p[0] - step))[1]) for step in saves]
        chart.add_dots(dots, name="saved", fill_color=_GREEN, radius=4 if len(dots) < 30 else 2)
    if restarts := history.restarts.steps:
        rules = [end for step in restarts for end in ((step, low), (step, high), (None, None))]
        chart.add_line(rules, name="restarted", stroke_color=_RED, width=1, stroke_dasharray="4")
    return str(chart.to_svg(width=_WIDTH, height=280))


def bars(values: Mapping[str, float], name: str) -> str:
    chart, values = leather.Chart(), {label: _drawable(value) for label, value in values.items()}
    chart.add_x_scale(*_span(list(values.values())))
    chart.add_x_axis(tick_formatter=_tick, name=name)
    chart.add_bars([(value, label) for label, value in values.items()], fill_color=_BLUE)
    return str(chart.to_svg(width=_WIDTH, height=100 + 28 * len(values)))


def _drawable(value: float) -> float:
    """Limit a value to what leather can draw: its ticks have 28 digits."""
    return max(-1e18, min(value, 1e18))


def _span(values: Sequence[float]) -> tuple[float, float]:
    low, high = min(0, *values), max(0, *values)
    return low, high if high > low else 1


def _tick(value: Decimal, _index: int, _count: int) -> str:
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e12 else f"{float(value):.3g}"
