"""The command that prints a result, or the commands that set it: `autotune recommend`."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated

from typer import Option

from autotune.cli import options as o
from autotune.cli.console import result
from autotune.cli.results import Which, is_file, recommendation_of
from autotune.errors import InputError
from autotune.units import OBJECTIVES, one_of

if TYPE_CHECKING:
    from autotune.analysis.choices import Choice, Choices


def _choices_of(study: str, storage: str | None) -> "Choices":
    from autotune.analysis.choices import Choices

    return Choices(o.store_of(storage).study(study))


def _text(price: float | None) -> str | None:
    return None if price is None else str(price)


def _table_of(choices: "Sequence[Choice]") -> str:
    from autotune.hardware.knobs import describe

    lines = [f"  {'Choices':<24}{'EDP':>7}{'time':>8}{'energy':>8}"]
    for choice in choices:
        ratios = (choice.change.edp, choice.change.time, choice.change.energy)
        figures = " ".join(f"{each.ratio - 1:+7.1%}" for each in ratios)
        lines += [f"  {choice.aim:<24}{figures}  {choice.basis}", f"    {describe(choice.setting)}"]
    return "\n".join(lines)


def recommend(
    which: Which = None,
    form: Annotated[str, Option("--format", help="text, shell, slurm or json.")] = "text",
    objective: Annotated[
        str | None, Option(help="Predict for this objective instead: edp, ed2p, energy, time or cost.")
    ] = None,
    max_slowdown: o.MaxSlowdown = None,
    static_power: o.StaticPower = None,
    price: o.Price = None,
    gpu_hour_price: o.GpuHourPrice = None,
    output: o.Output = None,
    storage: o.Storage = None,
    as_json: o.Json = False,
) -> None:
    """Print a result beside the other choices, or the commands that set it."""
    from autotune.distributed.launcher import place_of
    from autotune.hardware.commands import sbatch_lines
    from autotune.tuner.printed import ONE_FOR_ALL, shell_script

    form, found = one_of(form, ("text", "shell", "slurm", "json"), "format"), recommendation_of(which, storage)
    goal = o.goal_of(
        objective or "edp",
        max_slowdown,
        static_power,
        price or _text(found.price),
        gpu_hour_price or _text(found.gpu_hour_price),
    )
    is_other_goal = any(option is not None for option in (objective, max_slowdown, static_power))
    choices = None
    if is_other_goal:
        choices = _choices_of(found.study, storage)
        own = found.objective if found.objective in OBJECTIVES else "edp"
        limit = found.max_slowdown if max_slowdown is None else goal.max_slowdown  # none is dropped unasked
        found = choices.recommendation(replace(goal, objective=objective or own, max_slowdown=limit))
    elif form in ("text", "json") and not is_file(which):
        with suppress(InputError):
            choices = _choices_of(found.study, storage)
    if output:
        found.save(output)
    if form in ("text", "json"):
        others = choices.side_by_side(goal) if choices else []
        document = found.as_json() | {
            "predicted": found.verdict == "advice",
            "choices": [each.as_json() for each in others],
        }
        text = f"{found}\n\n{_table_of(others)}" if others else found
        return result(text, document, as_json or form == "json", has_headline=True)
    hardware = ", ".join(dict.fromkeys(found.hardware.values()))
    about = f"{found.standing} for {found.workload} on {hardware} ({found.energy_source})"
    remarks = [ONE_FOR_ALL] if found.devices else []
    if form == "slurm":
        lines, undo = sbatch_lines(found.setting, found.start), ["Nothing: Slurm puts these back when the job ends."]
    else:
        lines, undo, remarks = shell_script(found, place_of())
    heading = [f"# {' '.join(line.split())}" for line in (about, *remarks)]
    text = "\n".join([*heading, *lines, *(["# To undo:"] if undo else []), *(f"#   {line}" for line in undo)])
    result(text, {**found.as_json(), "commands": lines, "undo": undo}, as_json)
