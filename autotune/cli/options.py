"""Options that several commands share, and their values."""

import math
import time
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from autotune.cli.console import say
from autotune.hardware.sudo import as_caller, drop_root
from autotune.units import OBJECTIVES, SAMPLERS, one_of, quantity

if TYPE_CHECKING:
    from autotune.runners.live import Limits
    from autotune.runners.machine import Machine
    from autotune.search.goal import Goal
    from autotune.store.store import Store

_BEGAN_S = time.monotonic()
_CLOSING_S = 2.0  # for stopping the job and saving the result

Words = Annotated[list[str] | None, Argument(metavar="SCRIPT.py [-- ARGS] | WORKLOAD | -- COMMAND", show_default=False)]
Json = Annotated[bool, Option("--json", help="Put one JSON document on standard output.")]
Objective = Annotated[str, Option(help="edp, ed2p, energy, time or cost.", autocompletion=lambda: list(OBJECTIVES))]
BudgetObjective = Annotated[
    str | None,
    Option(
        help="edp, ed2p, energy, time or cost. [default: edp; under a budget, time]",
        autocompletion=lambda: list(OBJECTIVES),
    ),
]
MaxSlowdown = Annotated[str | None, Option(metavar="PERCENT", help="The most that a step may slow down, as in 5%.")]
StaticPower = Annotated[
    str | None, Option(metavar="WATTS", help="What the node draws beyond GPU and CPU. [default: from its meter]")
]
Price = Annotated[str | None, Option(metavar="AMOUNT", help="Of one kWh, in your currency.")]
GpuHourPrice = Annotated[str | None, Option(metavar="AMOUNT", help="Of one GPU for an hour, in the same currency.")]
Track = Annotated[
    str | None, Option(metavar="NAME", help="Also log the result to mlflow, wandb, or tensorboard[:FOLDER].")
]
PowerBudget = Annotated[str | None, Option(metavar="WATTS", help="Share this total among the caps.")]
SpaceName = Annotated[str | None, Option("--space", metavar="NAME|FILE", help="A preset, or a TOML file.")]
Sampler = Annotated[str, Option(help="surrogate, tpe, random or grid.", autocompletion=lambda: list(SAMPLERS))]
Trials = Annotated[int | None, Option(min=1, help="The most measurements of the search, the start's included.")]
MaxTime = Annotated[str | None, Option(metavar="DURATION", help="A bound for the whole command, as in 10min.")]
MaxRestarts = Annotated[int, Option(min=0, help="How often the job may be started again.")]
HangTimeout = Annotated[str, Option(metavar="DURATION", help="Silence, beyond ten steps, that counts as a hang.")]
Progress = Annotated[str | None, Option(metavar="REGEX", help="Count each matching output line as a step.")]
Simulate = Annotated[str | None, Option(metavar="NAME", help="Use a modelled machine: a100, 4xa100, h100, xeon, epyc.")]
Meter = Annotated[str, Option(help="How to read CPU energy: powercap or pyrapl.")]
Name = Annotated[str | None, Option(help="Identify the job by this name instead of its content.")]
Variants = Annotated[
    list[str] | None, Option("--variant", metavar="NAME=COMMAND", help="A version of the job to compare.")
]
ProbeLimits = Annotated[bool, Option("--probe-limits", help="Also try the ends of each range. Jobs may crash.")]
RequireRobust = Annotated[bool, Option("--require-robust", help="Exit with 1 unless the result is robust.")]
Storage = Annotated[
    str | None, Option(metavar="URL", help="The study store. [default: AUTOTUNE_STORAGE, or a local one]")
]
Output = Annotated[Path | None, Option("--output", "-o", help="Also save the recommendation here.")]
StudyName = Annotated[
    str | None,
    Argument(metavar="[STUDY]", help="Its name, a unique prefix, or its job's --name. [default: the latest]"),
]
SharedCpu = Annotated[bool, Option("--shared-cpu", help="Under Slurm, also set CPU knobs that other jobs share.")]
METERS = ("powercap", "pyrapl")


def objective_of(objective: str | None, power_budget: str | None) -> str:
    """Parse `--objective`. Its default is EDP, or time under a power budget."""
    return one_of(objective or ("edp" if power_budget is None else "time"), OBJECTIVES, "objective")


def budget_of(power_budget: str | None) -> float | None:
    """Parse `--power-budget` into watts."""
    return None if power_budget is None else quantity(power_budget, "W", "--power-budget")


def goal_of(objective: str, *more: str | None) -> "Goal":
    """Parse the options that make a goal: the objective, the limit, the static power and the two prices."""
    from autotune.search.goal import Goal

    return Goal(**goal_fields_of(objective, *more))


def goal_fields_of(objective: str, *more: str | None) -> dict[str, Any]:
    """Parse the same into plain values. Defaults are in the caller's pyproject.toml."""
    from autotune import config

    with as_caller():
        return config.goal_fields(objective, *more, as_flags=True)


def deadline_of(max_time: str | None) -> float:
    """Turn `--max-time` into the moment by which measuring must end."""
    return math.inf if max_time is None else _BEGAN_S + quantity(max_time, "s", "--max-time") - _CLOSING_S


def machine_of(
    simulate: str | None = None, meter: str = "powercap", *, guarded: bool = True, deadline_s: float = math.inf
) -> "Machine":
    """Open the machine. Under sudo, this is the last thing that happens as root, whether or not it works."""
    try:
        from autotune.runners.simulated import open_machine

        return open_machine(say, simulate, one_of(meter, METERS, "meter"), guarded=guarded, deadline_s=deadline_s)
    finally:
        drop_root()


def store_of(url: str | None) -> "Store":
    """Open the store for a command that measures nothing."""
    from autotune.store.store import Store

    return Store(url, say)


def limits_of(max_time: str | None, max_restarts: int, hang_timeout: str) -> "Limits":
    """Parse the options that bound a tuning's time and restarts."""
    from autotune.runners.live import Limits

    return Limits(deadline_of(max_time), max_restarts, hang_s=quantity(hang_timeout, "s", "--hang-timeout"))
