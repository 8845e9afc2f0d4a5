"""Prints results to standard output, and progress and errors to standard error."""

import json
import os
import re
import sys
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

from autotune import paths
from autotune.errors import MachineError

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def plain(text: object) -> str:
    """Replace control characters, so that text from a job or a store cannot steer the terminal."""
    return _CONTROL.sub("?", str(text))


def say(text: str) -> None:
    """Print a line of progress."""
    if sys.stderr is None:  # it is closed, and print would fall back on standard output
        return
    with suppress(OSError):  # a terminal that has hung up must not stop the clean-up
        print(plain(text), file=sys.stderr, flush=True)


def complain(text: object) -> None:
    """Print an error or a remark under our name, which tells it from a job's output."""
    say(f"autotune: {text}")


def result(text: object, document: object, as_json: bool) -> None:
    """Print a command's result. With `as_json` that is the document, and the text goes to standard error."""
    if as_json:
        say(str(text))
    print(json.dumps(document, indent=2) if as_json else plain(text))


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
