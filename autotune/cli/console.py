"""Prints results to standard output, and progress and errors to standard error."""

import json
import math
import os
import re
import sys
import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, TextIO

from autotune import paths
from autotune.cli.status import Status
from autotune.errors import MachineError
from autotune.progress import Update, is_warning

if TYPE_CHECKING:
    from autotune.cli.live import LiveView

_LONGEST_SILENCE_S = 30.0
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def plain(text: object) -> str:
    """Replace control characters, so that text from a job or a store cannot steer the terminal."""
    return _CONTROL.sub("?", str(text))


def _is_terminal(stream: TextIO | None) -> bool:
    return bool(stream and stream.isatty()) and os.environ.get("TERM") != "dumb"


def _is_watched() -> bool:
    """Tell whether standard error is a terminal, and we are not a background job that would draw over its prompt."""
    with suppress(OSError, AttributeError):
        return _is_terminal(sys.stderr) and os.tcgetpgrp(sys.stderr.fileno()) == os.getpgrp()
    return False


class Terminal:
    """What this command has shown so far, and how much its user wants to see."""

    def __init__(self) -> None:
        self.is_verbose = self.is_quiet = self.has_document = False
        self._status, self._printed_s = Status(), time.monotonic()
        self._view: LiveView | None = None

    def say(self, text: str) -> None:
        """Show a line of progress: in the live view, as a plain line, or not at all."""
        if self.is_quiet and not is_warning(text):
            return
        if not isinstance(text, Update):
            return self.print(text)
        self.show(text)
        if self.is_verbose or not (text.is_detail or (text.phase and self._view)):
            self.print(text)
        elif not self._view and self._status.phase and time.monotonic() > self._printed_s + _LONGEST_SILENCE_S:
            self.print(self._status.line(time.monotonic()))

    def show(self, update: Update) -> None:
        """Bring the live view up to date, if there is to be one."""
        status = self._status
        if update.phase:
            status.phase, status.due_s = plain(update.phase), math.nan
        if update.left_s is not None:
            status.due_s = time.monotonic() + update.left_s
        if update.best is not None:
            status.best = plain(update.best)
        if self.is_quiet or not _is_watched():
            self.close_view()
        elif status.phase and not self._view:
            from autotune.cli.live import LiveView

            self._view = LiveView(status)

    def print(self, text: str) -> None:
        """Print a line on standard error."""
        self._printed_s = time.monotonic()
        with suppress(OSError):  # a terminal that has hung up must not stop the clean-up
            if self._view:
                self._view.print(plain(text), is_warning=is_warning(text))
            elif _is_watched():
                from autotune.cli.live import print_line

                print_line(plain(text), is_warning=is_warning(text))
            elif sys.stderr:  # where it is closed, print would fall back on standard output
                print(plain(text), file=sys.stderr, flush=True)

    def close_view(self) -> None:
        """Remove the live view, until the next update."""
        view, self._view = self._view, None
        if view:
            view.close()


terminal = Terminal()
say = terminal.say


def complain(text: object) -> None:
    """Print an error or a remark under our name, which tells it from a job's output."""
    terminal.close_view()
    terminal.print(f"autotune: {text}")


def result(text: object, document: object, as_json: bool, *, has_headline: bool = False) -> None:
    """Print a command's result. With `as_json` that is the document, and the text goes to standard error."""
    terminal.close_view()
    if as_json:
        say(str(text))
        terminal.has_document = True
        print(json.dumps(document, indent=2))
    elif has_headline and _is_terminal(sys.stdout):
        from autotune.cli.live import print_result

        print_result(plain(text))
    else:
        print(plain(text), flush=True)


def drop_unwritable_output() -> None:
    """Before we exit, discard what a closed pipe or a full disk will not take. Python would exit with 120 over it."""
    for stream in filter(None, (sys.stdout, sys.stderr)):
        try:
            stream.flush()
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def write_file(path: Path, text: str) -> None:
    """Write a file that the user asked for."""
    try:
        paths.write_output(path, text)
    except OSError as error:
        raise MachineError(f"{path} cannot be written ({error.strerror}). Choose another path.") from None


def table(rows: Iterable[Sequence[object]]) -> str:
    """Return the rows as text in aligned columns."""
    cells = [[str(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)
