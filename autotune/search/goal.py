"""What is minimised, as a function of time and power."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike, NDArray

from autotune.errors import InputError
from autotune.measure.reading import Reading
from autotune.units import OBJECTIVES, one_of


@dataclass(frozen=True)
class Goal:
    objective: str | Callable[[float, float], float] = "edp"
    """A name, or a positive function of one step's seconds and joules."""
    max_slowdown: float | None = None
    static_w: float = 0.0
    """The job's share of what the node draws beyond the metered parts."""
    static_source: Literal["given", "node meter"] | None = None

    def __post_init__(self) -> None:
        if not callable(self.objective):
            object.__setattr__(self, "objective", one_of(self.objective, OBJECTIVES, "objective"))

    @property
    def name(self) -> str:
        return "custom" if callable(self.objective) else self.objective

    @property
    def label(self) -> str:
        """Watts that a meter gave differ a little in each run, so they are no part of it."""
        return f"{self.name}+{self.static_w:g}W" if self.static_w and self.static_source != "node meter" else self.name

    def log_node_power(self, baseline: Reading, log_power: ArrayLike) -> NDArray[np.float64]:
        """The logarithm of the power's ratio to the baseline with the static power counted, from the metered one."""
        power_w = baseline.power_w * np.exp(log_power) + self.static_w
        return np.asarray(np.log(power_w / (baseline.power_w + self.static_w)))

    def metered_energy(self, baseline: Reading, time_ratio: float, energy_ratio: float) -> float:
        """The metered parts' ratio of energy, from the one that counts the static power."""
        return energy_ratio + (energy_ratio - time_ratio) * self.static_w / baseline.power_w

    def log_cost(self, baseline: Reading, log_time: ArrayLike, log_power: ArrayLike) -> NDArray[np.float64]:
        """The logarithm of the objective's ratio to the baseline, from those of time and metered power."""
        log_node_power = self.log_node_power(baseline, log_power)
        if not callable(self.objective):
            of_time, of_power = OBJECTIVES[self.objective]
            return np.asarray(of_time * np.asarray(log_time) + of_power * log_node_power)
        start_w = baseline.power_w + self.static_w
        time_s, power_w = baseline.time_s * np.exp(log_time), start_w * np.exp(log_node_power)
        cost = np.vectorize(self.objective, otypes=[float])
        costs, start = cost(time_s, time_s * power_w), cost(baseline.time_s, baseline.time_s * start_w)
        if not (np.all(np.isfinite(costs)) and np.all(costs > 0) and start > 0):
            raise InputError("The objective must return a positive number for any seconds and joules.")
        return np.asarray(np.log(costs / start))

    def counts_about(self, static_w: float, baseline: Reading) -> bool:
        """Whether a result that counted these watts answers this goal too."""
        return abs(static_w - self.static_w) <= 0.1 * (baseline.power_w + self.static_w)

    def allows(self, time_ratio: float) -> bool:
        return self.max_slowdown is None or time_ratio <= 1 + self.max_slowdown

    def gain_vanishes_at_w(self, baseline: Reading, time_ratio: float, energy_ratio: float) -> float | None:
        """The unmetered watts that, drawn for the longer run, cancel the gain. The ratios are those of a change."""
        if callable(self.objective) or time_ratio <= 1 or not OBJECTIVES[self.objective][1]:
            return None
        stretch: float = time_ratio ** OBJECTIVES[self.objective][0]
        metered = self.metered_energy(baseline, time_ratio, energy_ratio)
        return max(0.0, baseline.power_w * (1 - stretch * metered / time_ratio) / (stretch - 1))
