"""The base of the callbacks for all frameworks."""

import atexit
import os
import sys
from collections.abc import Callable, Sequence
from types import FrameType
from typing import TYPE_CHECKING, Any

from autotune.library.trackers import Figures, Tracker
from autotune.library.training import Tuner, tuning

if TYPE_CHECKING:
    from autotune.store.recommendation import Recommendation

_LOCAL_RANKS = (
    "LOCAL_RANK",  # torchrun, Accelerate, DeepSpeed and Lightning's own launchers
    "SLURM_LOCALID",
    "OMPI_COMM_WORLD_LOCAL_RANK",
    "MPI_LOCALRANKID",  # MPICH and Intel MPI
    "MV2_COMM_WORLD_LOCAL_RANK",
    "JSM_NAMESPACE_LOCAL_RANK",  # jsrun
)


def _is_first_on_node() -> bool:
    """Tell whether every launcher counts this process as its node's first. They nest, as torchrun does in srun."""
    ranks = (os.environ.get(name, "") for name in _LOCAL_RANKS)
    return not any(rank.isdecimal() and int(rank) > 0 for rank in ranks)


def peers() -> list[Any]:
    """Return the training's other callbacks, from within a hook. Keras and Transformers hand them to no hook."""
    frame: FrameType | None = sys._getframe(1)
    while frame:
        caller = frame.f_locals.get("self")
        if type(caller).__name__ in ("CallbackList", "CallbackHandler"):
            return list(getattr(caller, "callbacks", ()))
        frame = frame.f_back
    return []


class FrameworkLogger(Tracker):
    """A logger of the training's framework."""

    def __init__(self, log: Callable[[Figures, int], None]) -> None:
        super().__init__()
        self._write = log

    def _log(self, figures: Figures, step: int) -> None:
        self._write(figures, step)


class TuningHooks:
    """Opens and closes one `autotune.tuning` block from a framework's hooks."""

    def __init__(self, objective: str = "edp", **options: Any) -> None:
        super().__init__()
        self._tuning_options = {"objective": objective, **options}
        self._tuner: Tuner = tuning(**self._tuning_options)  # a wrong option shows now, not in the training
        self._begun = False

    @property
    def recommendation(self) -> "Recommendation | None":
        """The result of the search, or None until there is one."""
        return self._tuner.recommendation

    def _begin(self, total_steps: float | None, batch_shape: Sequence[int] | None) -> None:
        self._end()
        if _is_first_on_node():  # one tuner for a node's GPUs
            known: dict[str, Any] = {
                "total_steps": total_steps if total_steps and total_steps > 0 else None,
                "batch_shape": batch_shape,
            }
            self._tuner = tuning(**known | self._tuning_options).__enter__()
            atexit.register(self._end)  # not every framework has a hook for a training that raises
        self._begun = True

    def _log_with(self, log: Callable[[Figures, int], None]) -> None:
        """Have the figures logged by a function of the framework's, from within our next steps."""
        self._tuner.trackers.append(FrameworkLogger(log))

    def _end(self) -> None:
        if self._begun:
            self._begun = False
            atexit.unregister(self._end)
            self._tuner.__exit__(None)
