"""Learns how a step's time follows the size of its batch, so that windows of unlike batches can be compared."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from autotune.measure.tracks import Mark

_FEWEST_STEPS = 8
_SMALLEST_EXPLAINED = 0.5  # of the variance of the steps' times
_SMALLEST_WORK = 0.05


@dataclass(frozen=True)
class WorkBySize:
    """A step of the mean size is one unit of work. With a slope of 0, every step is."""

    mean_size: float = 0.0
    slope: float = 0.0

    @classmethod
    def fit(cls, marks: Sequence[Mark]) -> "WorkBySize":
        """Fit a line of time over size. It is flat unless size explains most of the differences between steps."""
        steps = [(mark.size, mark.at_s - last.at_s) for last, mark in pairwise(marks) if mark.clean]
        sizes, lengths_s = np.array(steps, dtype=float).reshape(-1, 2).T
        if len(steps) < _FEWEST_STEPS or not (np.ptp(sizes) and np.ptp(lengths_s)):
            return cls()
        correlation = float(np.corrcoef(sizes, lengths_s)[0, 1])
        if correlation < _SMALLEST_EXPLAINED**0.5:
            return cls()
        return cls(float(sizes.mean()), float(correlation * lengths_s.std() / sizes.std() / lengths_s.mean()))

    def weigh(self, marks: Sequence[Mark]) -> Sequence[Mark]:
        """Give each mark the work that its size stands for."""
        if not self.slope:
            return marks
        return [m._replace(work=max(_SMALLEST_WORK, 1 + self.slope * (m.size - self.mean_size))) for m in marks]
