"""Limits that a recommended setting must keep. A new kind is one subclass, passed to `Goal`."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray

from autotune.measure.reading import Reading


class Constraint(ABC):
    """A limit on a setting's time and power. The sampler steers by it, and the confirmation proves it."""

    @abstractmethod
    def log_excess(self, baseline: Reading, log_time: ArrayLike, log_power: ArrayLike) -> NDArray[np.float64]:
        """Return the logarithm of the limited quantity over its limit, so that 0 or less is allowed.

        The arguments are the logarithms of the ratios of time and metered power to the baseline.
        """


@dataclass(frozen=True)
class SlowdownLimit(Constraint):
    """The job may take at most this share longer than at the start."""

    share: float

    def log_excess(self, baseline: Reading, log_time: ArrayLike, log_power: ArrayLike) -> NDArray[np.float64]:
        return np.asarray(np.asarray(log_time) - math.log1p(self.share))
