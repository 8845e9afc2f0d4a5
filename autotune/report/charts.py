"""Draws the report's charts. They hold numbers and validated settings only, never a user's text."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import plotly.graph_objects as go

from autotune.analysis.subject import Subject
from autotune.hardware.knobs import UNITS, Setting, describe, tidy
from autotune.search.goal import Goal
from autotune.space.space import without_start
from autotune.store.recommendation import Recommendation
from autotune.store.records import Trial
from autotune.surrogate.data import Observation
from autotune.tuner.pooling import reading_of
from autotune.tuner.verdict import change_at

BLUE, ORANGE, GREY = "#2563a8", "#d9730d", "#7b8490"
_PERCENT = {"tickformat": "+.0%"}


class _Point(NamedTuple):
    """A setting's relative changes in time and in energy."""

    time: float
    energy: float
    label: str


def figure_of(title: str, source: str, x: dict[str, object], y: dict[str, object]) -> go.Figure:
    """Begin a chart in the report's style. `source` says where its figures come from."""
    layout = {"title": {"text": f"{title} ({source})", "font": {"size": 14}, "x": 0.02}, "xaxis": x, "yaxis": y}
    legend = {"orientation": "h", "y": -0.25}
    return go.Figure(
        layout={
            **layout,
            "template": "plotly_white",
            "height": 350,
            "legend": legend,
            "margin": {"l": 60, "r": 15, "t": 45},
        }
    )


def pareto(subject: Subject, seen: Sequence[Observation], found: Recommendation | None) -> go.Figure:
    """Draw each setting's time against its energy, with the Pareto front, the start and the choice."""
    figure = figure_of(
        "Time against energy", subject.source, {"title": "Time", **_PERCENT}, {"title": "Energy", **_PERCENT}
    )
    points = [_Point(0.0, 0.0, describe({}))]
    points += [_Point(np.expm1(o.log_time), np.expm1(o.log_time + o.log_power), describe(o.setting)) for o in seen]
    points.sort()
    front = [point for i, point in enumerate(points) if all(point.energy < faster.energy for faster in points[:i])]

    def at(setting: Setting | None) -> list[_Point]:
        return [point for point in points if setting is not None and point.label == describe(setting)]

    def draw(name: str, shown: Sequence[_Point], **style: object) -> None:
        x, y, labels = [p.time for p in shown], [p.energy for p in shown], [p.label for p in shown]
        figure.add_scatter(name=name, x=x, y=y, text=labels, **style)

    draw("Pareto front", front, mode="lines", line={"color": BLUE})
    draw("Trials", points, mode="markers", marker={"color": GREY})
    draw("Start", at({}), mode="markers", marker={"color": "black", "symbol": "square", "size": 11})
    choice = []
    if found:  # as it was proved, which its one trial may not show
        change = found.whole_change
        choice = [_Point(change.time.ratio - 1, _metered_energy(found) - 1, describe(found.whole_setting))]
    draw("Choice", choice, mode="markers", marker={"color": ORANGE, "symbol": "star", "size": 16})
    return figure


def _metered_energy(found: Recommendation) -> float:
    """Return a result's ratio of energy without the static power, as the trials are drawn."""
    change = found.whole_change
    if not (found.baseline and found.static_power_source):
        return change.energy.ratio
    goal = Goal(static_w=found.static_power_w)
    return goal.metered_energy(reading_of(found.baseline), change.time.ratio, change.energy.ratio)


def knob_curve(subject: Subject, name: str) -> go.Figure:
    """Draw EDP against one knob.

    The model's curve has the other knobs at the choice. Trials that differ in those too are hollow.
    """
    assert subject.experience
    situation, chosen = subject.experience.situation, dict(subject.chosen or {})
    held = [{**situation.start, **o.setting} for o in subject.experience.observations]
    values = sorted({setting[name] for setting in (situation.start, *held) if name in setting})
    if UNITS[name]:
        values = [tidy(round(v)) for v in np.linspace(float(values[0]), float(values[-1]), 25)]
    settings = [without_start({**chosen, name: value}, situation.start) for value in values]
    prior, seen = subject.prior_over(settings)
    belief = prior.updated(seen, Observation({}, 0, 0, 0.005, 0.005))
    edp = [change_at(belief, prior.column(setting) or 0).edp for setting in settings]
    figure = figure_of(f"EDP against {name}", subject.source, {"title": name}, {"title": "EDP", **_PERCENT})
    band = [r.high - 1 for r in edp] + [r.low - 1 for r in edp[::-1]]
    figure.add_scatter(
        name="Model, 95% band",
        x=values + values[::-1],
        y=band,
        fill="toself",
        fillcolor="rgba(37,99,168,.15)",
        mode="none",
    )
    figure.add_scatter(
        x=values, y=[r.ratio - 1 for r in edp], mode="lines", line={"color": BLUE}, showlegend=False, name="Model"
    )

    def on_curve(setting: Setting) -> bool:
        return {**setting, name: 0} == {**chosen, name: 0}

    everything = [o for o in (Observation({}, 0, 0, 0, 0), *seen) if name in {**situation.start, **o.setting}]
    for label, symbol, on in (("Trials", "circle", True), ("With other knobs changed", "circle-open", False)):
        if own := [o for o in everything if on_curve(o.setting) == on]:
            figure.add_scatter(
                name=label,
                x=[{**situation.start, **o.setting}[name] for o in own],
                y=[np.expm1(2 * o.log_time + o.log_power) for o in own],
                text=[describe(o.setting) for o in own],
                mode="markers",
                marker={"color": GREY, "symbol": symbol, "size": 8},
            )
    return figure


def progress(trials: Sequence[Trial], source: str) -> go.Figure:
    """Draw each trial's EDP in the order of the search, with the best so far."""
    own = [(t.measured, t) for t in trials if t.measured and t.phase != "confirm"]
    edp = [(m.time_s / t.baseline.time_s) ** 2 * m.power_w / t.baseline.power_w - 1 for m, t in own]
    figure = figure_of(
        "The search's progress", source, {"title": "Trial", "tickformat": "d"}, {"title": "EDP", **_PERCENT}
    )
    figure.add_scatter(
        name="Best so far", x0=1, y=np.minimum.accumulate(edp), mode="lines", line={"color": BLUE, "shape": "hv"}
    )
    figure.add_scatter(
        name="Trials",
        x0=1,
        y=edp,
        text=[describe(t.setting) for _, t in own],
        mode="markers",
        marker={"color": GREY, "size": 8},
    )
    return figure


def power(trials: Sequence[Trial], source: str) -> go.Figure:
    """Draw the power of the latest run over time, with one level for each window."""
    began = max((place for place, trial in enumerate(trials) if trial.phase == "baseline"), default=0)
    own = [(t.measured, t) for t in trials[began:] if t.measured and t.origin.host == trials[began].origin.host]
    seconds = np.cumsum([0, *(m.duration_s or m.time_s for m, _ in own)])
    figure = figure_of(
        "Power over time", source, {"title": "Seconds of measurement"}, {"title": "Watts", "rangemode": "tozero"}
    )
    watts, settings = [m.power_w for m, _ in own], [describe(t.setting) for _, t in own]
    return figure.add_scatter(
        x=seconds, y=watts + watts[-1:], text=settings, mode="lines", line={"color": BLUE, "shape": "hv"}
    )
