"""The command that goes in front of the real run: `autotune exec`."""

import json
import os
import signal
import subprocess
import sys
from typing import Annotated

from typer import Argument, Exit

from autotune.cli import options as o
from autotune.cli.console import say
from autotune.cli.results import recommendation_of
from autotune.errors import InputError

_PASSED_ON = ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2")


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
