"""Where a tuning stands, as far as its updates have told."""

import math
from dataclasses import dataclass

from autotune.progress import roughly


@dataclass
class Status:
    """The phase, the best setting so far, and when the phase should end on the monotonic clock."""

    phase: str = ""
    best: str = ""
    due_s: float = math.nan

    def left(self, now_s: float) -> str:
        """Say how much time is left, if an estimate still stands."""
        return f"{roughly(self.due_s - now_s)} left" if now_s < self.due_s else ""

    def line(self, now_s: float) -> str:
        """Say it all in one line."""
        return f"{', '.join(filter(None, (self.phase, self.left(now_s))))}. {self.best}".strip()
