"""Finds the power setting that gives a workload the lowest energy-delay product."""

from autotune.errors import AutotuneError, AutotuneWarning
from autotune.probe import step

TYPE_CHECKING = False  # importing typing would double the time that this import takes
if TYPE_CHECKING:
    from autotune.library.applied import applied
    from autotune.library.function import tune
    from autotune.library.training import tuning
    from autotune.probe.regions import region
    from autotune.store.recommendation import Recommendation

__version__ = "0.1.0"
__all__ = ["AutotuneError", "AutotuneWarning", "Recommendation", "applied", "region", "step", "tune", "tuning"]
_LAZY = {
    "applied": "library.applied",
    "region": "probe.regions",
    "tune": "library.function",
    "tuning": "library.training",
    "Recommendation": "store.recommendation",
}


def __getattr__(name: str) -> object:
    if name not in _LAZY:
        raise AttributeError(f"module 'autotune' has no attribute {name!r}")
    return getattr(__import__(f"autotune.{_LAZY[name]}", fromlist=[name]), name)
