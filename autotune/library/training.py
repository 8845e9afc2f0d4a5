"""`autotune.tuning`: the job's side. It starts the tuner beside the job, and loads nothing heavy itself."""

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
from autotune.library.messages import Reply, is_tuned_from_outside
from autotune.library.trackers import Figures, Tracker, figures_of, tracker_named
from autotune.library.trouble import Trouble, check_settings, say
from autotune.paths import module_command
from autotune.probe.channel import Channel

if TYPE_CHECKING:
    from autotune.store.recommendation import Recommendation

_FAREWELL_S = 5.0
_MOST_UNLOGGED = 200
_FRAMEWORKS = ("jax", "tensorflow", "torch", "keras")


def frameworks_loaded() -> dict[str, str]:
    """Return the version of each framework that this process has imported."""
    return {name: str(getattr(sys.modules[name], "__version__", "")) for name in _FRAMEWORKS if name in sys.modules}


class Tuner:
    """The training's handle on a tuning that runs beside it, as `with autotune.tuning(...)` gives it."""

    def __init__(self, options: dict[str, Any], strict: bool, trackers: Sequence[Tracker] = ()) -> None:
        self.trackers = list(trackers)
        self._unlogged: deque[Figures] = deque(maxlen=_MOST_UNLOGGED)
        self._steps = 0
        self._options, self._trouble = options, Trouble(strict)
        self._channel: Channel | None = None
        self._result: dict[str, Any] | None = None
        self._leaving = False

    def step(self, result: object = None, work: float = 1) -> None:
        """Mark the end of one step, once `result` is ready. `work` is the step's size, such as its tokens."""
        if self._channel:
            self._channel.step(result, work)
        else:
            probe.step(result, work)
        self._steps += 1
        if self._unlogged and self.trackers:
            for figures in self.take_figures():
                for tracker in self.trackers:
                    tracker.log(figures, self._steps)
        if self._trouble.pending:
            self._trouble.raise_pending()

    def take_figures(self) -> list[Figures]:
        """Return the figures that have come in since the last call. This is for the callbacks, and is not public."""
        return [self._unlogged.popleft() for _ in range(len(self._unlogged))]

    @property
    def recommendation(self) -> "Recommendation | None":
        """The latest result; None until the search has one."""
        from autotune.store.recommendation import Recommendation

        return Recommendation.model_validate(self._result) if self._result else None

    def __enter__(self) -> "Tuner":
        if is_tuned_from_outside():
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
            if self._listener.is_alive():
                self._trouble.report("The guard has not ended, so its settings may remain. Run `autotune restore`.")
            self._channel = None
            for tracker in self.trackers:
                tracker.finish(self._result, self._steps)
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
        """Pass on the sidecar's messages. The guard shares this pipe, so at its end both have ended."""
        assert self._process.stdout
        other_lines: deque[str] = deque(maxlen=1)
        pinned = False
        with self._process.stdout as lines:
            for line in lines:
                if not (reply := Reply.parse(line)):
                    other_lines.append(line.decode(errors="replace").strip())
                elif reply.kind == "pinning":
                    pinned = True
                elif reply.kind == "result":
                    self._result = reply.detail
                    self._unlogged.append(figures_of(reply.detail))
                elif reply.kind == "window":
                    self._unlogged.append(reply.detail)
                elif reply.kind == "note":
                    say(reply.detail)
                else:
                    self._trouble.report(reply.detail)
        if status := self._process.wait():
            for thread in Path("/proc/self/task").glob("*") if pinned else []:
                with suppress(OSError):
                    os.sched_setaffinity(int(thread.name), self._cpus)
            how = "did not end in time" if self._leaving else f"ended with status {status}"
            self._trouble.report(f"The tuner {how}; {check_settings()} {''.join(other_lines)}".strip())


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
    price: float | None = None,
    gpu_hour_price: float | None = None,
    track: str | None = None,
) -> Tuner:
    """Tune during the first steps of a real training, hold the winner, and restore at the end of the block.

    Trouble gives one `AutotuneWarning` and the old settings, and the training goes on.

    Args:
        objective: "edp", "ed2p", "energy", "time" or "cost".
        total_steps: The length of the run. With it, a trial is made only while the remaining steps repay it.
        max_slowdown: The most that the training may slow down, such as "5%".
        static_power: Watts that the node draws beyond GPU and CPU. By default, `[tool.autotune]` or a meter tells.
        space: The name of a preset, or a TOML file of knobs and their values.
        name: Identifies the job in the store, in place of the script and its arguments.
        batch_shape: Tells a stored result for this job from one for other batches.
        storage: The store's path or URL.
        simulate: The name of a modelled machine, such as "a100", to use in place of this one.
        strict: Raise `AutotuneError` in place of the warning.
        price: Of one kWh, for the objective "cost".
        gpu_hour_price: Of one GPU for an hour, in the same currency.
        track: Also log to "mlflow", "wandb", "tensorboard" or "tensorboard:FOLDER".

    Example:
        with autotune.tuning("edp", total_steps=len(batches)) as tuner:
            for batch in batches:
                state, loss = train_step(state, batch)
                tuner.step(loss)
        print(tuner.recommendation)
    """
    if total_steps is not None and not total_steps > 0:
        raise InputError(f"total_steps cannot be {total_steps!r}. Give the run's number of steps, or None.")
    options = {
        "goal": config.goal_fields(str(objective), max_slowdown, static_power, price, gpu_hour_price),
        "total_steps": total_steps and float(total_steps),
        "space": space and os.fspath(space),
        "name": name,
        "shapes": [str(list(batch_shape))] if batch_shape is not None else [],
        "storage": storage,
        "simulate": simulate,
    }
    return Tuner(options, strict, [tracker_named(track)] if track else [])
