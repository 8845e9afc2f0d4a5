"""Lets a job name its parts, so that each is measured and may get its own setting."""

from __future__ import annotations

from contextlib import ContextDecorator
from contextvars import ContextVar

from autotune import probe

_path: ContextVar[str] = ContextVar("autotune_region", default="")


class region(ContextDecorator):
    """Names a part of the job, as a `with` block or a decorator. It does nothing in a plain run.

    Args:
        name: The region's name. A region inside another is reported by its path, as in "train/forward".

    Example:
        with autotune.region("load"):
            batch = next(batches)

        @autotune.region("solve")
        def solve(batch): ...
    """

    def __init__(self, name: str) -> None:
        self._name = str(name).replace("/", "_") or "_"

    def __enter__(self) -> None:
        _path.set(f"{_path.get()}/{self._name}".lstrip("/"))
        probe.emit("enter", _path.get())

    def __exit__(self, *_: object) -> None:
        probe.emit("leave", _path.get())
        _path.set(_path.get().rpartition("/")[0])
