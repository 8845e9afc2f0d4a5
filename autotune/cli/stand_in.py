"""What the commands share that run a user's command in their place."""

import json
import os
import shutil
import signal
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from typer import Context

from autotune.cli.console import complain, drop_unwritable_output, plain, terminal
from autotune.errors import AutotuneError

_IGNORES_INTERRUPTS = signal.getsignal(signal.SIGINT) == signal.SIG_IGN  # as in a script's background job


def command_after_dashes() -> list[str]:
    """Return the words after `--`, exactly as they were given."""
    return sys.argv[sys.argv.index("--") + 1 :] if "--" in sys.argv else []


def prepare(context: Context) -> None:
    """Undo what starting Python has changed, so that the command inherits what we did."""
    from autotune.hardware.discovery import require_linux

    require_linux()

    from autotune.job.foreground import undo_locale_coercion

    undo_locale_coercion()
    context.call_on_close(drop_unwritable_output)
    if _IGNORES_INTERRUPTS:
        signal.signal(signal.SIGINT, signal.SIG_IGN)


def require_program(program: str) -> None:
    """Exit as a shell does if a program cannot be run."""
    from autotune.job.foreground import NOT_EXECUTABLE, NOT_FOUND

    if not shutil.which(program):
        status = NOT_EXECUTABLE if "/" in program and os.path.exists(program) else NOT_FOUND
        raise _exit(f"{program} is not found, or may not be run. Check its path.", status)


def own_line(text: str) -> str:
    """Mark a line as ours, among the command's."""
    return plain(f"autotune: {text}")


def _exit(message: str, status: int) -> AutotuneError:
    error = AutotuneError(message)
    error.exit_status = status
    return error


@contextmanager
def failing_as_a_shell() -> Iterator[None]:
    """Exit with 126 or 127 if the command cannot be started."""
    from autotune.job.foreground import StartError

    try:
        yield
    except StartError as error:
        raise _exit(str(error), error.shell_status) from None


def print_document(document: Mapping[str, Any]) -> None:
    """Print the document of `--json`. Failing to must not cost the command's status."""
    terminal.has_document = True
    try:
        print(json.dumps(document), flush=True)
    except OSError as error:
        if not isinstance(error, BrokenPipeError):
            complain(f"The JSON document is lost ({error.strerror}).")
