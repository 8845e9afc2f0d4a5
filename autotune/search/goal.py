"""What a search minimises, as a function of time and power, and the limits that it must keep."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike, NDArray

from autotune.errors import InputError
from autotune.measure.reading import Reading
from autotune.search.constraints import Constraint, SlowdownLimit
from autotune.units import OBJECTIVES, one_of

_FAR_WITHIN = -50.0


@dataclass(frozen=True)
class Goal:
    """An objective, the power that counts in it beyond the metered parts, and the constraints."""

    objective: str | Callable[[float, float], float] = "edp"
    """A name, or a positive function of one step's seconds and joules."""
    max_slowdown: float | None = None
    static_w: float = 0.0
    """The job's share of what the node draws beyond the metered parts."""
    static_source: Literal["given", "node meter"] | None = None
    constraints: Sequence[Constraint] = ()
    """Beside the slowdown limit."""

    def __post_init__(self) -> None:
        if not callable(self.objective):
            object.__setattr__(self, "objective", one_of(self.objective, OBJECTIVES, "objective"))

    @property
    def name(self) -> str:
        return "custom" if callable(self.objective) else self.objective

    @property
    def label(self) -> str:
        """The goal in a study's name. Watts from a meter differ a little in each run, so they are left out."""
        return f"{self.name}+{self.static_w:g}W" if self.static_w and self.static_source != "node meter" else self.name

    def log_node_power(self, baseline: Reading, log_power: ArrayLike) -> NDArray[np.float64]:
        """Turn the logarithm of the metered power's ratio into that of the ratio which counts the static power."""
        power_w = baseline.power_w * np.exp(log_power) + self.static_w
        return np.asarray(np.log(power_w / (baseline.power_w + self.static_w)))

    def metered_energy(self, baseline: Reading, time_ratio: float, energy_ratio: float) -> float:
        """Turn a ratio of energy that counts the static power into that of the metered parts alone."""
        return energy_ratio + (energy_ratio - time_ratio) * self.static_w / baseline.power_w

    def log_cost(self, baseline: Reading, log_time: ArrayLike, log_power: ArrayLike) -> NDArray[np.float64]:
        """Return the logarithm of the objective's ratio to the baseline, from those of time and metered power."""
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

    @property
    def limits(self) -> list[Constraint]:
        """All that a setting must keep."""
        return [*self.constraints, *([] if self.max_slowdown is None else [SlowdownLimit(self.max_slowdown)])]

    def log_excess(self, baseline: Reading, log_time: ArrayLike, log_power: ArrayLike) -> NDArray[np.float64]:
        """Return the logarithm of how far the tightest limit is exceeded. It is negative where all are kept."""
        excess = np.full(np.shape(log_time), _FAR_WITHIN)
        for limit in self.limits:
            excess = np.maximum(excess, limit.log_excess(baseline, log_time, log_power))
        return excess

    def allows(self, baseline: Reading, log_time: float, log_power: float) -> bool:
        """Tell whether a setting with these logarithms of its ratios keeps every limit."""
        return bool(self.log_excess(baseline, log_time, log_power) <= 0)

    def allows_time(self, time_ratio: float) -> bool:
        """Tell whether a ratio of time keeps the slowdown limit."""
        return self.max_slowdown is None or time_ratio <= 1 + self.max_slowdown

    def gain_vanishes_at_w(self, baseline: Reading, time_ratio: float, energy_ratio: float) -> float | None:
        """Return the unmetered watts that, drawn for the longer run, cancel the gain of a `Change`'s ratios."""
        if callable(self.objective) or time_ratio <= 1 or not OBJECTIVES[self.objective][1]:
            return None
        stretch: float = time_ratio ** OBJECTIVES[self.objective][0]
        metered = self.metered_energy(baseline, time_ratio, energy_ratio)
        return max(0.0, baseline.power_w * (1 - stretch * metered / time_ratio) / (stretch - 1))
