"""`autotune.tuning`: the job's side. It starts the tuner beside the job, and loads nothing heavy itself."""

import json
import os
import socket
import subprocess
import sys
import threading
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from autotune import config, probe
from autotune.errors import InputError
from autotune.library.trouble import Trouble, say
from autotune.paths import module_command
from autotune.probe.channel import Channel
from autotune.units import OBJECTIVES, one_of, quantity

if TYPE_CHECKING:
    from autotune.store.recommendation import Recommendation

_FAREWELL_S = 5.0
_FRAMEWORKS = ("jax", "tensorflow", "torch", "keras")


def frameworks_loaded() -> dict[str, str]:
    return {name: str(getattr(sys.modules[name], "__version__", "")) for name in _FRAMEWORKS if name in sys.modules}


def goal_options(max_slowdown: float | str | None, static_power: float | str | None) -> dict[str, Any]:
    limit = None if max_slowdown is None else quantity(max_slowdown, "%", "max_slowdown")
    static_w = config.static_power_w() if static_power is None else quantity(static_power, "W", "static_power")
    return {"max_slowdown": limit, "static_w": static_w or 0.0, "static_source": None if static_w is None else "given"}


class Tuner:
    """What `with autotune.tuning(...)` gives."""

    def __init__(self, options: dict[str, Any], strict: bool) -> None:
        self._options, self._trouble = options, Trouble(strict)
        self._channel: Channel | None = None
        self._result: dict[str, Any] | None = None
        self._leaving = False

    def step(self, result: object = None, work: float = 1) -> None:
        """Marks the end of one step, like `autotune.step`."""
        if self._channel:
            self._channel.step(result, work)
        else:
            probe.step(result, work)
        if self._trouble.pending:
            self._trouble.raise_pending()

    @property
    def recommendation(self) -> "Recommendation | None":
        """The latest result; None until the search has one."""
        from autotune.store.recommendation import Recommendation

        return Recommendation.model_validate(self._result) if self._result else None

    def __enter__(self) -> "Tuner":
        if os.environ.get("AUTOTUNE_TUNING") == "1":  # `autotune run` is tuning this job already
            return self
        try:
            self._start()
        except Exception as error:
            self._trouble.report(error)
            self._trouble.raise_pending()
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        if self._channel and os.getpid() == self._pid:
            self._leaving = True
            self._channel.emit("end")
            self._channel.close()
            self._listener.join(_FAREWELL_S)
            self._process.kill()
            self._listener.join(_FAREWELL_S)
            self._channel = None
        if not error_type:
            self._trouble.raise_pending()

    def _start(self) -> None:
        from autotune.hardware.discovery import require_linux

        require_linux()
        self._pid, self._cpus = os.getpid(), os.sched_getaffinity(0)
        job = {"pid": self._pid, "argv": [sys.executable, *sys.orig_argv[1:]], "frameworks": frameworks_loaded()}
        ours, theirs = socket.socketpair()
        with theirs:
            self._process = subprocess.Popen(
                module_command("autotune.library.sidecar", str(theirs.fileno())),
                env=os.environ | {"OPENBLAS_NUM_THREADS": "1", "OMP_NUM_THREADS": "1"},
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        self._channel = Channel(ours)
        self._channel.emit("options", self._options | job)
        self._listener = threading.Thread(target=self._listen, name="autotune-listener", daemon=True)
        self._listener.start()

    def _listen(self) -> None:
        """The guard shares this pipe, so its end means that the settings are back."""
        assert self._process.stdout
        other_lines: deque[str] = deque(maxlen=1)
        pinned = False
        with self._process.stdout as lines:
            for line in lines:
                try:
                    kind, detail = json.loads(line)
                except (ValueError, TypeError):
                    other_lines.append(line.decode(errors="replace").strip())
                    continue
                pinned |= kind == "pinning"
                if kind == "result":
                    self._result = detail
                elif kind != "pinning":
                    (say if kind == "note" else self._trouble.report)(detail)
        if status := self._process.wait():
            for thread in Path("/proc/self/task").glob("*") if pinned else []:
                with suppress(OSError):
                    os.sched_setaffinity(int(thread.name), self._cpus)
            how = "did not end in time" if self._leaving else f"ended with status {status}"
            self._trouble.report(f"The tuner {how}; the old settings are back. {''.join(other_lines)}".strip())


def tuning(
    objective: str = "edp",
    total_steps: int | None = None,
    *,
    max_slowdown: float | str | None = None,
    static_power: float | str | None = None,
    space: str | os.PathLike[str] | None = None,
    name: str | None = None,
    batch_shape: Sequence[int] | None = None,
    storage: str | None = None,
    simulate: str | None = None,
    strict: bool = False,
) -> Tuner:
    """Searches during the first steps of a real training, holds the winner, and restores at the end of the block.

    With `total_steps`, it explores only while that pays on the steps that remain. `batch_shape` tells a stored
    result for this job from one for other batches.
    """
    if total_steps is not None and not total_steps > 0:
        raise InputError(f"total_steps cannot be {total_steps!r}. Give the run's number of steps, or None.")
    options = {
        "goal": {"objective": one_of(objective, OBJECTIVES, "objective"), **goal_options(max_slowdown, static_power)},
        "total_steps": total_steps and float(total_steps),
        "space": space and os.fspath(space),
        "name": name,
        "shapes": [str(list(batch_shape))] if batch_shape is not None else [],
        "storage": storage,
        "simulate": simulate,
    }
    return Tuner(options, strict)
