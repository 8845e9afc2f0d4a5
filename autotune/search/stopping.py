"""Rules that end a search before its strategy is done.

A new rule is one subclass. Pass it to `Search`, or to a whole tuning: `tune_session(session, store, Policy([rule]))`.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Progress:
    """How far a search has come."""

    trials: int
    """Measurements so far, the baseline included."""
    objective_ratios: Sequence[float]
    """Of each trial that worked, against the start."""
    windows_left: float
    """About how many more measurements there is time for."""


class StoppingRule(ABC):
    """Asked before each trial. A search that it stops early is reported as unfinished."""

    @abstractmethod
    def reason_to_stop(self, progress: Progress) -> str | None:
        """Return the words that complete "Stopped at trial 3: ...", or None to go on."""


@dataclass(frozen=True)
class TrialLimit(StoppingRule):
    """Stops after a number of trials."""

    most_trials: int

    def reason_to_stop(self, progress: Progress) -> str | None:
        return "that is the limit on trials" if progress.trials >= self.most_trials else None


@dataclass(frozen=True)
class TimeReserve(StoppingRule):
    """Stops while there is still time for this many windows, which the confirmation needs."""

    windows: float

    def reason_to_stop(self, progress: Progress) -> str | None:
        is_short = progress.windows_left < self.windows + 1
        return "--max-time or --max-restarts left room only for the confirmation" if is_short else None
