"""`autotune exec`, `apply` and `recommend`."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Exit, Option

from autotune.cli import options as o
from autotune.cli.console import result, say
from autotune.errors import InputError
from autotune.units import one_of

if TYPE_CHECKING:
    from autotune.store.recommendation import Recommendation

Which = Annotated[str | None, Argument(metavar="[RECOMMENDATION]", help="A file or a study. [default: the latest]")]
_PASSED_ON = ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2")


def recommendation_of(which: str | None, storage: str | None) -> "Recommendation":
    """Load the recommendation in a file or a study; by default, the latest in the store."""
    from autotune.hardware.sudo import drop_root
    from autotune.store.recommendation import Recommendation

    drop_root()
    if which and (os.path.isfile(which) or which.endswith(".json")):
        return Recommendation.load(which)
    store = o.store_of(storage)
    studies = [store.study(which)] if which else store.studies() or [store.latest()]
    if not (results := [study.recommendation for study in studies if study.recommendation]):
        raise InputError(f"{which or store.shown} has no recommendation. Make one with `autotune run`.")
    return max(results, key=lambda each: each.origin.at)


def _from_terminal(number: int) -> bool:
    """Tell whether the terminal sent a signal, and so to the command too. A second Ctrl-C may mean "do not save"."""
    try:
        with open("/dev/tty") as terminal:
            return number in (signal.SIGINT, signal.SIGQUIT) and os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    except OSError:
        return False


def _run(command: list[str], *, quiet_stdout: bool) -> int:
    """Run a command, passing our signals on to it, and return its status as a shell would."""
    numbers = [getattr(signal, name) for name in _PASSED_ON]
    early: list[int] = []  # they may come before the command's process is known
    for number in numbers:
        if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup, which the command must inherit
            signal.signal(number, lambda n, _: early.append(n))
    try:
        child = subprocess.Popen(command, stdout=sys.stderr if quiet_stdout else None, close_fds=False)
    except OSError as error:
        raise InputError(f"{command[0]} cannot be started ({error.strerror}). Check its path.") from None
    for number in numbers:
        signal.signal(number, lambda n, _: None if _from_terminal(n) else child.send_signal(n))
    for number in early:
        child.send_signal(number)
    status = child.wait()
    return 128 - status if status < 0 else status


def exec_(
    words: Annotated[list[str] | None, Argument(metavar="[RECOMMENDATION] -- COMMAND", show_default=False)] = None,
    shared_cpu: o.SharedCpu = False,
    storage: o.Storage = None,
    as_json: o.Json = False,
) -> None:
    """Hold a recommended setting for one command."""
    from autotune.hardware.knobs import describe
    from autotune.tuner.hold import holding

    command = sys.argv[sys.argv.index("--") + 1 :] if "--" in sys.argv else []
    which = (words or [])[: -len(command)]
    if not command or len(which) > 1:
        raise InputError("Put the command after `--`, as in `autotune exec best.json -- python train.py`.")
    with o.machine_of() as machine:
        machine.shared_cpu |= shared_cpu
        recommendation = recommendation_of(which[0] if which else None, storage)
        with holding(machine, recommendation, lambda error: say(f"autotune: {error} The command goes on.")):
            say(f"Holding {describe(recommendation.setting)}, found for {recommendation.workload}.")
            if recommendation.standing == "open question":
                say(f"{recommendation.headline} Run `autotune run` again to settle it.")
            status = _run(command, quiet_stdout=as_json)
    if as_json:
        print(json.dumps({"schema": 1, "setting": recommendation.setting, "status": status}))
    raise Exit(status)


def apply(
    which: Which = None,
    setting: Annotated[
        str | None, Option(metavar="KNOB=VALUE,...", help="Instead of a recommendation; only lowers.")
    ] = None,
    shared_cpu: o.SharedCpu = False,
    storage: o.Storage = None,
    as_json: o.Json = False,
) -> None:
    """Set a recommended setting until `autotune restore`."""
    from autotune.hardware.knobs import describe
    from autotune.tuner.hold import lock_for, typed_recommendation

    with o.machine_of() as machine:
        machine.shared_cpu |= shared_cpu
        recommendation = (
            recommendation_of(which, storage) if setting is None else typed_recommendation(setting, machine)
        )
        if "cpu_cores" in recommendation.setting:
            raise InputError("cpu_cores belongs to one job, not to the machine. Use `autotune exec -- COMMAND`.")
        lock_for(machine, recommendation)
        machine.apply(recommendation.setting)
        if machine.guard:
            machine.guard.hold()
    text = f"Set {describe(recommendation.setting)}. Undo it with `autotune restore`."
    document = {"schema": 1, "setting": recommendation.setting}
    result(text if recommendation.setting else "The recommendation is to change nothing.", document, as_json)


def recommend(
    which: Which = None,
    form: Annotated[str, Option("--format", help="text, shell, slurm or json.")] = "text",
    output: Annotated[Path | None, Option(help="Also save the recommendation here.")] = None,
    storage: o.Storage = None,
    as_json: o.Json = False,
) -> None:
    """Print a recommendation, or the commands that make it, with their undo."""
    from autotune.hardware.commands import sbatch_lines, shell_commands

    form, found = one_of(form, ("text", "shell", "slurm", "json"), "format"), recommendation_of(which, storage)
    if output:
        found.save(output)
    if form in ("text", "json"):
        return result(found, found.as_json(), as_json or form == "json")
    about = f"{found.standing} for {found.workload} on {', '.join(found.hardware.values())} ({found.energy_source})"
    if form == "slurm":
        lines, undo = sbatch_lines(found.setting), ["Nothing: Slurm puts these back when the job ends."]
    else:
        visible = os.environ.get("CUDA_VISIBLE_DEVICES", "").replace(",", " ").split()
        gpus = found.gpus if found.gpus and len(visible) != len(found.gpus) else visible
        lines, undo = shell_commands(found.setting, found.start, gpus)
    text = "\n".join(
        [f"# {' '.join(about.split())}", *lines, *(["# To undo:"] if undo else []), *(f"#   {line}" for line in undo)]
    )
    result(text, {**found.as_json(), "commands": lines, "undo": undo}, as_json)
