"""The command that prints a result, or the commands that set it: `autotune recommend`."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated

from typer import Option

from autotune.cli import options as o
from autotune.cli.console import result
from autotune.cli.results import Which, is_file, prices_for, recommendation_of
from autotune.errors import InputError
from autotune.units import OBJECTIVES, one_of

if TYPE_CHECKING:
    from autotune.analysis.choices import Choice, Choices
    from autotune.search.goal import Goal


def _choices_of(study: str, storage: str | None) -> "Choices":
    from autotune.analysis.choices import Choices

    return Choices(o.store_of(storage).study(study))


def _table_of(choices: "Sequence[Choice]", goal: "Goal") -> str:
    from autotune.analysis.choices import NEAR_THE_TRIALS
    from autotune.hardware.knobs import describe

    lines = [f"  {'Choices':<24}{'EDP':>7}{'time':>8}{'energy':>8}"]
    for choice in choices:
        ratios = (choice.change.edp, choice.change.time, choice.change.energy)
        figures = " ".join(f"{each.ratio - 1:+7.1%}" for each in ratios)
        lines += [f"  {choice.aim:<24}{figures}  {choice.basis}", f"    {describe(choice.setting)}"]
    counted = f" They count {goal.static_w:g} W of static power." if goal.static_w else ""
    priced = f" Cost is at {goal.price:g} a kWh and {goal.gpu_hour_price:g} a GPU-hour." if choices[4:] else ""
    return "\n".join([*lines, f"{NEAR_THE_TRIALS}{counted}{priced}"])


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
    # What is not named stays as the study had it, so that no limit is dropped unasked.
    name = objective or (found.objective if found.objective in OBJECTIVES else "edp")
    goal = o.goal_of(name, max_slowdown, static_power, *prices_for(found, price, gpu_hour_price))
    if max_slowdown is None:
        goal = replace(goal, max_slowdown=found.max_slowdown)
    if static_power is None:
        goal = replace(goal, static_w=found.static_power_w, static_source=found.static_power_source)
    asked = objective, max_slowdown, static_power, *((price, gpu_hour_price) if name == "cost" else ())
    choices, why_none = None, ""
    if any(option is not None for option in asked):
        choices = _choices_of(found.study, storage)
        found = choices.recommendation(goal)
    elif form in ("text", "json") and not is_file(which):
        try:
            choices = _choices_of(found.study, storage)
        except InputError as error:
            why_none = f"\nThere are no other choices: {error}"
    if output:
        found.save(output)
    if form in ("text", "json"):
        others = choices.side_by_side(goal) if choices else []
        document = found.as_json() | {
            "predicted": found.verdict == "advice",
            "choices": [each.as_json() for each in others],
        }
        text = f"{found}\n\n{_table_of(others, goal)}" if others else f"{found}{why_none}"
        return result(text, document, as_json or form == "json", has_headline=True)
    hardware = ", ".join(dict.fromkeys(found.hardware.values()))
    about = f"{found.standing} for {found.workload} on {hardware} ({found.energy_source})"
    remarks = [ONE_FOR_ALL] if found.devices else []
    if form == "slurm":
        lines, undo = sbatch_lines(found.setting, found.start), ["Nothing: Slurm puts these back when the job ends."]
    else:
        lines, undo, remarks = shell_script(found, place_of())
    caution = (found.without_devices() if ONE_FOR_ALL in remarks else found).caution
    heading = [f"# {' '.join(line.split())}" for line in (about, caution, *remarks) if line]
    text = "\n".join([*heading, *lines, *(["# To undo:"] if undo else []), *(f"#   {line}" for line in undo)])
    result(text, {**found.as_json(), "commands": lines, "undo": undo}, as_json)
