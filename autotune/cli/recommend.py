"""The command that prints a result, or the commands that set it: `autotune recommend`."""

from typing import Annotated

from typer import Option

from autotune.cli import options as o
from autotune.cli.console import result
from autotune.cli.results import Which, recommendation_of
from autotune.units import one_of


def recommend(
    which: Which = None,
    form: Annotated[str, Option("--format", help="text, shell, slurm or json.")] = "text",
    output: o.Output = None,
    storage: o.Storage = None,
    as_json: o.Json = False,
) -> None:
    """Print a recommendation, or the commands that make it, with their undo."""
    from autotune.distributed.launcher import place_of
    from autotune.hardware.commands import sbatch_lines
    from autotune.tuner.printed import ONE_FOR_ALL, shell_script

    form, found = one_of(form, ("text", "shell", "slurm", "json"), "format"), recommendation_of(which, storage)
    if output:
        found.save(output)
    if form in ("text", "json"):
        return result(found, found.as_json(), as_json or form == "json")
    about = f"{found.standing} for {found.workload} on {', '.join(found.hardware.values())} ({found.energy_source})"
    remarks = [ONE_FOR_ALL] if found.devices else []
    if form == "slurm":
        lines, undo = sbatch_lines(found.setting, found.start), ["Nothing: Slurm puts these back when the job ends."]
    else:
        lines, undo, remarks = shell_script(found, place_of())
    heading = [f"# {' '.join(line.split())}" for line in (about, *remarks)]
    text = "\n".join([*heading, *lines, *(["# To undo:"] if undo else []), *(f"#   {line}" for line in undo)])
    result(text, {**found.as_json(), "commands": lines, "undo": undo}, as_json)
