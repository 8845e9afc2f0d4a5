"""What a sidecar tells the process that started it, one JSON line at a time. That loads nothing heavy to read it."""

import json
import os
import sys
import threading
import time
from contextlib import suppress
from typing import Any, Literal, NamedTuple, get_args

Kind = Literal["note", "trouble", "result", "window", "pinning", "ready", "summary"]
OUTPUT_HEADER = "Bd"
"""Precedes a piece of the job's output on its way to the sidecar: the stream's number, and the time."""
TUNED_FROM_OUTSIDE = "AUTOTUNE_EXEC"
"""Is set for a job of `exec --tune`. AUTOTUNE_TUNING is not, since a script may skip its saving on seeing that."""


class Reply(NamedTuple):
    """Progress, a failure, a recommendation, a window's figures, or the warning that the job's affinity will change.

    For `exec --tune` also that the job may start, and the summary of its run.
    """

    kind: Kind
    detail: Any = None

    def line(self) -> str:
        """Encode the reply."""
        return json.dumps(self) + "\n"

    @classmethod
    def parse(cls, line: bytes) -> "Reply | None":
        """Decode a line. None if it is other output of the sidecar, such as a traceback."""
        try:
            reply = cls(*json.loads(line))
        except (ValueError, TypeError):
            return None
        return reply if reply.kind in get_args(Kind) else None


def send(kind: Kind, detail: object) -> None:
    """As the sidecar, send a reply."""
    with suppress(OSError):
        sys.stdout.write(Reply(kind, detail).line())
        sys.stdout.flush()


def die_with(parent: int) -> None:
    """End this sidecar when its parent has ended, whatever it is busy with. That closes the guard's pipe."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.1)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


def is_tuned_from_outside() -> bool:
    """Tell whether `run` or `exec --tune` is tuning this process, whose calls of the library then only mark steps."""
    return "1" in (os.environ.get("AUTOTUNE_TUNING"), os.environ.get(TUNED_FROM_OUTSIDE))
