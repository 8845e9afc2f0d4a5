"""The commands that interpret results: `report`, `explain` and `compare`."""

import unicodedata
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

import autotune
from autotune.cli import options as o
from autotune.cli.console import result, table, write_file
from autotune.cli.results import prices_for
from autotune.errors import InputError
from autotune.units import quantity

if TYPE_CHECKING:
    from autotune.analysis.compare import Difference
    from autotune.analysis.explain import Explanation
    from autotune.analysis.subject import Subject

Side = Annotated[str, Argument(metavar="STUDY|SWEEP.csv:WORKLOAD")]


def _subjects(which: str | None, workload: str | None, storage: str | None) -> "list[Subject]":
    from autotune.analysis.subject import subjects_named

    file, separator, named = (which or "").partition(".csv:")
    composed = unicodedata.normalize("NFC", named or workload or "") or None  # as the names in a sweep are
    return subjects_named(f"{file}.csv" if separator else which, composed, lambda: o.store_of(storage))


def _explanation_text(found: "Explanation") -> str:
    parts = [f"{found.sentence} ({found.energy_source})"]
    if len(found.resources.get("time", ())) > 1:  # one alone has nothing to stand out from
        rows = ([name, *(f"{each[name]:.2f}" for each in found.resources.values())] for name in found.resources["time"])
        parts.append(table([["significance for", *found.resources], *rows]))
    if found.importance:
        curves = {
            name: ", ".join(f"{watts:.0f} W at {value:.4g}" for value, watts in points)
            for name, points in found.dependence.items()
        }
        rows = ([name, f"{growth:+.1%}", curves.get(name, "")] for name, growth in list(found.importance.items())[:6])
        parts.append(table([["power depends on", "error if shuffled", "partial dependence"], *rows]))
    if found.similar:
        parts.append("Most similar: " + ", ".join(f"{name} ({share:.0%})" for name, share in found.similar.items()))
    parts.append("\n".join(f"Too little data: {why}." for why in found.too_little_data))
    return "\n\n".join(filter(None, [*parts, f"What to do: {found.advice}"]))


def _difference_text(found: "Difference", name_a: str, name_b: str) -> str:
    busier = "not measured" if found.utilisation_change is None else f"{100 * found.utilisation_change:+.1f} points"
    rows = [
        ("time", f"{found.time_ratio - 1:+.1%}"),
        ("energy", f"{found.energy_ratio - 1:+.1%}"),
        ("utilisation", busier),
    ]
    lines = [f"{name_b} against {name_a}, at {found.settings} shared settings ({found.energy_source})", table(rows)]
    return "\n".join([*lines, *found.findings(name_a, name_b)])


def explain(
    which: Annotated[str | None, Argument(metavar="[STUDY|SWEEP.csv]", help="[default: the latest study]")] = None,
    workload: Annotated[str | None, Option(help="One workload of a sweep. [default: a sentence for each]")] = None,
    storage: o.Storage = None,
    as_json: o.Json = False,
) -> None:
    """Say what limits a job, and so why it got its setting."""
    from autotune.analysis import explain

    subjects = _subjects(which, workload, storage)
    if len(subjects) > 1:
        leads = [explain.headline(subject) for subject in subjects]
        text = "\n".join([*(lead.sentence for lead in leads), "Name one with --workload for its evidence."])
        return result(text, {"schema": 1, "workloads": [asdict(lead) for lead in leads]}, as_json)
    found = explain.explain(subjects[0])
    result(_explanation_text(found), {"schema": 1, **asdict(found), "advice": found.advice}, as_json)


def compare(a: Side, b: Side, storage: o.Storage = None, as_json: o.Json = False) -> None:
    """Say what changed from A to B, and which resources account for it."""
    from autotune.analysis.compare import compare

    sides = [_subjects(which, None, storage) for which in (a, b)]
    if any(len(side) > 1 for side in sides):
        raise InputError("A sweep has several workloads. Name one, as in sweep.csv:gemm.")
    (first,), (second,) = sides
    found = compare(first, second)
    names = (a, b) if first.name == second.name else (first.name, second.name)
    result(
        _difference_text(found, *names), {"schema": 1, **asdict(found), "advice": found.findings(*names)[-1]}, as_json
    )


def report(
    study: o.StudyName = None,
    output: Annotated[Path, Option("--output", "-o", help="The HTML file.")] = Path("report.html"),
    run_length: Annotated[str, Option(metavar="DURATION", help="Of the untuned run, for the savings.")] = "24h",
    price: o.Price = None,
    gpu_hour_price: o.GpuHourPrice = None,
    co2: Annotated[float | None, Option(min=0, help="Grams of CO2 for one kWh.")] = None,
    storage: o.Storage = None,
    as_json: o.Json = False,
) -> None:
    """Write a study as one HTML file that works offline."""
    from autotune.report.page import Rates, render

    hours, store = quantity(run_length, "s", "--run-length") / 3600, o.store_of(storage)
    found = store.named_or_latest(study)
    priced = o.goal_of("edp", None, None, *prices_for(found.recommendation, price, gpu_hour_price))
    rates = Rates(hours, priced.price, co2, priced.gpu_hour_price)
    write_file(output, render(found, store, rates, autotune.__version__))
    result(f"Wrote {output}", {"schema": 1, "study": found.name, "file": str(output)}, as_json)
