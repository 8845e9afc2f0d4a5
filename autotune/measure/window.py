"""Pace between step ends and power between counter ticks, over one window."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import numpy as np

from autotune.measure.energy import EnergyLog
from autotune.measure.reading import Reading
from autotune.measure.rhythm import Pause, Step
from autotune.measure.series import Series, error_of_sum, period_of, shift_in

_SHORTEST_BATCH_S = 0.04  # shorter steps are timed in groups: their ends are seen with a few milliseconds of jitter
_SHORTEST_POWER_BATCH_S = 0.2
_POWER_BATCHES = 4
_SMALLEST_ERROR = 0.003
_SMALLEST_SHIFT = 0.03
_NOISY_ERROR = 0.02


class Window:
    """Whole cycles of a job's steps. Only rare pauses are left out; the oldest steps go if a cycle is incomplete."""

    def __init__(self, steps: Sequence[Step], pauses: Sequence[Pause] = ()) -> None:
        for pause in pauses:
            if steps and pause.end_s > steps[0].start_s:
                steps = [step for step in steps if not pause.start_s < step.end_s <= pause.end_s]
        self.steps_seen = len(steps)
        starts_s, ends_s, work = np.array(steps, dtype=float).reshape(-1, 3).T
        lengths_s = ends_s - starts_s
        self.period = period_of(lengths_s - work * lengths_s.sum() / work.sum()) if steps else 1
        first = len(steps) % self.period
        self.steps, self._lengths_s, self._work = steps[first:], lengths_s[first:], work[first:]
        self.length_s = float(self._lengths_s.sum())

    def _batch(self, shortest_s: float) -> int:
        """Count the steps of as many whole cycles as last this long."""
        cycles = len(self.steps) // self.period
        return self.period * max(1, math.ceil(shortest_s * cycles / self.length_s))

    @property
    def batches(self) -> int:
        return len(self.steps) // self._batch(_SHORTEST_BATCH_S) if self.length_s else 0

    @property
    def time_s(self) -> float:
        return self.length_s / float(self._work.sum())

    @cached_property
    def time_error(self) -> float:
        """Needs two batches."""
        misses_s = self._lengths_s - self.time_s * self._work
        return error_of_sum(misses_s, self._batch(_SHORTEST_BATCH_S)) / self.length_s

    def _joules(self, energy: EnergyLog, first: int, end: int) -> dict[str, float]:
        """Add up the energy of some steps, without what lies between them."""
        steps = self.steps[first:end]
        joules = energy.between(steps[0].start_s, steps[-1].end_s)
        for before, after in pairwise(steps):
            if after.start_s > before.end_s:
                gap = energy.between(before.end_s, after.start_s)
                joules = {domain: joules[domain] - gap[domain] for domain in joules}
        return joules

    def _powers_w(self, energy: EnergyLog, edges: Sequence[int]) -> Series:
        joules = [sum(self._joules(energy, first, end).values()) for first, end in pairwise(edges)]
        return np.asarray(joules / np.diff(np.r_[0, self._lengths_s.cumsum()][list(edges)]))

    def _paces_s(self, edges: Sequence[int]) -> Series:
        seconds, work = (np.diff(np.r_[0, each.cumsum()][list(edges)]) for each in (self._lengths_s, self._work))
        return np.asarray(seconds / work)

    def settled_s(self, energy: EnergyLog) -> float | None:
        """Find when pace or power moved to a new level, if either did."""
        fine = range(0, len(self.steps) + 1, self._batch(_SHORTEST_BATCH_S))
        coarse = range(0, len(self.steps) + 1, self._batch(_SHORTEST_POWER_BATCH_S))
        for edges, values in ((fine, self._paces_s(fine)), (coarse, self._powers_w(energy, coarse))):
            if (shift := shift_in(values)) and shift.size > _SMALLEST_SHIFT:
                return self.steps[edges[shift.first]].start_s
        return None

    def reading(self, energy: EnergyLog, counters: Mapping[str, float]) -> Reading:
        """Sum the window up. It needs two batches, and energy counters that have advanced past the last."""
        watts = {domain: joules / self.length_s for domain, joules in self._joules(energy, 0, len(self.steps)).items()}
        cycles = len(self.steps) // self.period
        parts = min(_POWER_BATCHES, cycles)
        powers_w = self._powers_w(energy, [self.period * (cycles * i // parts) for i in range(parts + 1)])
        power_error = float(powers_w.std(ddof=1) / math.sqrt(parts) / (powers_w.mean() or 1))
        power_error = math.hypot(power_error, math.sqrt(2) * energy.timing_error_s / self.length_s)
        paces_s = self._lengths_s / self._work
        return Reading(
            self.time_s,
            watts,
            max(self.time_error, _SMALLEST_ERROR),
            max(power_error, _SMALLEST_ERROR),
            counters=counters,
            duration_s=self.length_s,
            spread=float(paces_s.std() / paces_s.mean()),
        )


@dataclass(frozen=True)
class Sizing:
    """A window is as long as the noise demands, between two bounds. Long steps and cycles stretch it to hold a few."""

    shortest_s: float = 1.0
    longest_s: float = 3.0
    """Twice this where it would leave an error of over 2%."""
    time_error: float = 0.007

    def suffices(self, window: Window, cycle_steps: int = 1) -> bool:
        """Tell whether a window is long enough. The job is known to have a cycle of `cycle_steps`."""
        is_cyclic = window.period > 1
        fewest_batches = 2 if is_cyclic or window.length_s > 4 * self.longest_s else 3
        if window.length_s < self.shortest_s or window.batches < fewest_batches or window.steps_seen < 2 * cycle_steps:
            return False
        if window.time_error <= self.time_error:
            return True
        longest_s = self.longest_s * (2 if window.time_error > _NOISY_ERROR else 1)
        holds_enough = is_cyclic or window.steps_seen >= max(6, 4 * cycle_steps) or window.length_s > 30
        return window.length_s >= longest_s and holds_enough
