"""What the loop needs of a machine with a job on it: live, simulated or replayed."""

import math
from typing import Protocol

from autotune.hardware.knobs import Setting
from autotune.measure.reading import Reading


class SettingFailedError(Exception):
    """The job crashes or hangs at this setting, and not at the start."""


class BudgetExhaustedError(Exception):
    """No more can be measured: the time, the restarts or the job have run out."""


class TrialRunner(Protocol):
    def measure(self, setting: Setting, hopeless_s: float = math.inf) -> Reading:
        """One fresh window. It may be cut short if a step takes longer than `hopeless_s`."""

    def windows_left(self) -> float:
        """About how many more there is room for."""
