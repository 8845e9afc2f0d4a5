"""The interface through which a search measures settings, on a live, simulated or recorded machine."""

import math
from typing import Protocol

from autotune.hardware.knobs import Setting
from autotune.measure.reading import Reading


class SettingFailedError(Exception):
    """The job crashes or hangs at this setting, and not at the start."""


class BudgetExhaustedError(Exception):
    """No more can be measured: the time, the restarts or the job have run out. The message says which."""


class TrialRunner(Protocol):
    """Measures a job at one setting at a time."""

    def measure(self, setting: Setting, hopeless_s: float = math.inf) -> Reading:
        """Measure one fresh window. It may be cut short if a step takes longer than `hopeless_s`."""

    def windows_left(self) -> float:
        """Estimate how many more windows there is time for."""
