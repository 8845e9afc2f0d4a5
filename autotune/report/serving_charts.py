"""Draws a server's joules and latencies, against the setting and over time."""

from collections.abc import Callable
from datetime import UTC, datetime
from html import escape

import plotly.graph_objects as go

from autotune.hardware.knobs import UNITS, Value, describe
from autotune.report.charts import BLUE, ORANGE, figure_of
from autotune.store.serving import Point, ServingResult

_FROM_ZERO: dict[str, object] = {"rangemode": "tozero"}
_ESTIMATED = "from buckets"
Quantity = Callable[[Point], Value | None]


def _knobs(served: ServingResult) -> list[str]:
    named = {name for point in (*served.tried, *served.timeline) for name in point.setting}
    return [name for name in UNITS if name in named]


def _value_of(served: ServingResult, knob: str) -> Quantity:
    return lambda point: point.setting.get(knob, served.start.get(knob))


def _joules_each(point: Point) -> float | None:
    return point.power_w / point.load if point.load else None


def _latency_ms(statistic: str) -> Quantity:
    return lambda point: 1e3 * point.latencies_s[statistic] if statistic in point.latencies_s else None


def _joules_and_latencies(
    served: ServingResult, source: str, draw: Callable[[str, str, Quantity], go.Figure]
) -> list[go.Figure]:
    figures = [draw(f"Joules a {served.unit}", source, _joules_each)]
    for statistic, limit_s in served.limits_s.items():
        figure = draw(f"{escape(statistic)} in ms", _ESTIMATED, _latency_ms(statistic))
        figures.append(figure.add_hline(1e3 * limit_s, line={"color": ORANGE, "dash": "dash"}, annotation_text="limit"))
    return figures


def by_setting(served: ServingResult, source: str) -> list[go.Figure]:
    """Draw what each setting did. A point's colour is its load, and its area the time for which it was held."""
    longest_s = max((point.seconds for point in served.tried), default=1) or 1
    marker = {
        "color": [point.load for point in served.tried],
        "colorscale": "Viridis",
        "colorbar": {"title": {"text": f"{served.unit}s a second", "side": "right"}, "thickness": 10},
        "size": [6 + 14 * (point.seconds / longest_s) ** 0.5 for point in served.tried],
    }
    knob = next(iter(_knobs(served)), None)
    x = list(map(_value_of(served, knob), served.tried)) if knob else ["start"] * len(served.tried)

    def draw(title: str, how: str, quantity: Quantity) -> go.Figure:
        text = [f"{describe(point.setting)}, {point.seconds:.0f} s" for point in served.tried]
        figure = figure_of(title, how, {"title": knob}, _FROM_ZERO)
        return figure.add_scatter(x=x, y=list(map(quantity, served.tried)), text=text, mode="markers", marker=marker)

    return _joules_and_latencies(served, source, draw)


def over_time(served: ServingResult, source: str) -> list[go.Figure]:
    """Draw the latest run."""
    times = [datetime.fromtimestamp(point.at_s, UTC) for point in served.timeline]

    def draw(title: str, how: str, quantity: Quantity) -> go.Figure:
        figure = figure_of(title, how, {"title": "UTC"}, _FROM_ZERO)
        return figure.add_scatter(
            x=times, y=list(map(quantity, served.timeline)), line={"color": BLUE, "shape": "hv"}, mode="lines"
        )

    return [
        draw(f"{served.unit.capitalize()}s a second", source, lambda point: point.load),
        *(draw(knob, "held longest", _value_of(served, knob)) for knob in _knobs(served)),
        *_joules_and_latencies(served, source, draw),
    ]
