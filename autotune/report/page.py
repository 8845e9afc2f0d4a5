"""Fills the report's template."""

import shlex
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import jinja2
from markupsafe import Markup
from plotly.graph_objects import Figure
from plotly.offline import get_plotlyjs

from autotune.analysis.choices import NEAR_THE_TRIALS, Choice, Choices
from autotune.analysis.explain import explain
from autotune.analysis.subject import of_study
from autotune.errors import InputError
from autotune.hardware.knobs import UNITS, describe
from autotune.report import charts, serving_charts
from autotune.search.goal import Goal, gpus_in
from autotune.store.location import resolve
from autotune.store.recommendation import Recommendation
from autotune.store.serving import ServingResult
from autotune.store.store import Store
from autotune.store.study import Study


@dataclass(frozen=True)
class Rates:
    """What turns a relative gain into kWh, money and CO₂."""

    hours: float
    """Of the run, untuned."""
    price: float | None = None
    co2_g: float | None = None
    """Both for one kWh."""
    gpu_hour_price: float | None = None


def savings_of(found: Recommendation | None, rates: Rates) -> list[tuple[str, str]]:
    """Return the rows of the table of savings. There are none unless the result changes a setting."""
    if not (found and found.whole_setting and found.baseline):
        return []
    counted_w = found.static_power_w if found.static_power_source else 0
    untuned_kwh = (found.baseline.power_w + counted_w) * rates.hours / 1e3
    energy, longer_h = found.whole_change.energy, rates.hours * (found.whole_change.time.ratio - 1)
    uncounted_kwh = (found.static_power_w - counted_w) * longer_h / 1e3
    kwh, most, least = (untuned_kwh * (1 - r) - uncounted_kwh for r in (energy.ratio, energy.low, energy.high))
    rows = [("Energy saved", f"{kwh:.3g} kWh ({least:.3g} to {most:.3g})"), ("The run takes", f"{longer_h:+.2g} h")]
    if rates.price is not None:
        rows.append(("Money saved on energy", f"{kwh * rates.price:.2f} at {rates.price:g} a kWh"))
    if rates.gpu_hour_price is not None:
        gpu_hours = longer_h * gpus_in(found.baseline.watts)
        spent = gpu_hours * rates.gpu_hour_price
        rows.append(("Money spent on time", f"{spent:.2f}, for {gpu_hours:.3g} GPU-hours at {rates.gpu_hour_price:g}"))
        if rates.price is not None:
            net = kwh * rates.price - spent
            rows.append(("In all", f"{abs(net):.2f} {'saved' if net >= 0 else 'lost: see the choice of least cost'}"))
    elif rates.price is not None and longer_h > 0:
        rows.append(("Money spent on time", "not counted: give --gpu-hour-price"))
    if rates.co2_g is not None:
        rows.append(("CO₂ avoided", f"{kwh * rates.co2_g / 1e3:.3g} kg at {rates.co2_g:g} g a kWh"))
    return rows


def render(study: Study, store: Store, rates: Rates, version: str) -> str:
    """Return a study's report as one HTML page."""
    if study.served:
        return _render_serving(study, study.served, version)
    subject, trials, source = of_study(study, store), store.uniform_trials(study.name), study.identity.energy_source
    seen = subject.experience.observations if subject.experience else []
    knobs = [name for name in UNITS if any(name in each.setting for each in seen)]
    figures = [
        charts.pareto(subject, seen, study.recommendation),
        *(charts.knob_curve(subject, name) for name in knobs),
    ]
    figures += [charts.progress(trials, source), charts.power(trials, source)]
    found = study.recommendation
    return _template("page.html", study, version).render(
        found=found,
        steps=found and found.steps,
        start=found and found.start,
        named=shlex.join([study.name, *([] if store.url == resolve(None) else ["--storage", store.shown])]),
        near_the_trials=NEAR_THE_TRIALS,
        rates=rates,
        choices=_choices_of(study, rates),
        savings=savings_of(found, rates),
        charts=_drawn(figures),
        explanation=explain(subject),
    )


def _choices_of(study: Study, rates: Rates) -> list[Choice]:
    with suppress(InputError):
        return Choices(study).side_by_side(Goal(price=rates.price, gpu_hour_price=rates.gpu_hour_price))
    return []


def _render_serving(study: Study, served: ServingResult, version: str) -> str:
    source = study.identity.energy_source
    return _template("serving.html", study, version).render(
        served=served,
        steps=None,
        start=served.start,
        by_setting=_drawn(serving_charts.by_setting(served, source)),
        over_time=_drawn(serving_charts.over_time(served, source)),
    )


def _drawn(figures: Iterable[Figure]) -> list[Markup]:
    options = {"displayModeBar": False, "responsive": True}
    return [Markup(figure.to_html(full_html=False, include_plotlyjs=False, config=options)) for figure in figures]


def _template(name: str, study: Study, version: str) -> jinja2.Template:
    """Load a page, with what all pages show."""
    loader = jinja2.FileSystemLoader(Path(__file__).parent)
    environment = jinja2.Environment(loader=loader, autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    common = {"study": study, "about": study.identity, "origin": study.origin, "describe": describe, "version": version}
    return environment.get_template(name, globals={**common, "plotly": Markup(get_plotlyjs())})
