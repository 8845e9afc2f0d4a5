"""Builds the shell commands that write sysfs files."""

import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Protocol, runtime_checkable

from autotune.hardware.drivers import sysfs
from autotune.hardware.values import Value


@runtime_checkable
class HasCommands(Protocol):
    """A device's knob that knows more exact commands than its `KnobSpec`, which must suit any machine."""

    def commands(self, value: Value) -> tuple[str, str]:
        """Return the command that sets a value, and the one that brings back what the device holds now."""


def tee(content: object, path: str) -> str:
    """Return the command that writes a file as root. The shell expands `path`."""
    return f"echo {shlex.quote(str(content))} | sudo tee {path}"


def file_commands(writes: Sequence[tuple[Path, int]]) -> tuple[str, str]:
    """Return the command that writes these files in order, and the one that puts back what they hold now."""
    places = {path: shlex.quote(f"/sys/{path.relative_to(sysfs.root())}") for path, _ in writes}
    make = (tee(content, places[path]) for path, content in writes)
    undo = (tee(sysfs.text(path), places[path]) for path in reversed(places))
    return " && ".join(make), " && ".join(undo)
