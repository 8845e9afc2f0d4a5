"""What a search minimises, as a function of time and power, and the limits that it must keep."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike, NDArray

from autotune.errors import InputError
from autotune.hardware.knobs import part_of
from autotune.measure.reading import Reading
from autotune.search.constraints import Constraint, SlowdownLimit
from autotune.units import OBJECTIVES, one_of, require_prices

_FAR_WITHIN = -50.0


def gpus_in(domains: Iterable[str]) -> int:
    """Count the GPUs that are paid for by the hour. A job without any counts as one."""
    return max(1, sum(part_of(domain) == "gpu" for domain in domains))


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
    price: float | None = None
    gpu_hour_price: float | None = None
    """Of one kWh and of one GPU's hour, in any one currency. They count only in the objective "cost"."""

    def __post_init__(self) -> None:
        if not callable(self.objective):
            object.__setattr__(self, "objective", one_of(self.objective, OBJECTIVES, "objective"))
        require_prices(self.name, self.price, self.gpu_hour_price)

    @property
    def name(self) -> str:
        return "custom" if callable(self.objective) else self.objective

    @property
    def label(self) -> str:
        """The goal in a study's name. Watts from a meter differ a little in each run, so they are left out."""
        name = f"cost-{self.price:g}-{self.gpu_hour_price:g}" if self.name == "cost" else self.name
        return f"{name}+{self.static_w:g}W" if self.static_w and self.static_source != "node meter" else name

    def time_price_w(self, baseline: Reading) -> float:
        """Return the watts that cost as much as the job's GPUs do by the hour. Cost is energy with those added."""
        if self.name != "cost" or not (self.price and self.gpu_hour_price):
            return 0.0
        return 1e3 * gpus_in(baseline.watts) * self.gpu_hour_price / self.price

    def exponents(self, baseline: Reading) -> tuple[float, float]:
        """Return the objective's exponents of time and of the node's power, near the start. EDP's, for a function."""
        of_time, of_power = OBJECTIVES.get(self.name, OBJECTIVES["edp"])
        node_w, time_w = baseline.power_w + self.static_w, self.time_price_w(baseline)
        return of_time, of_power * node_w / (node_w + time_w) if time_w else of_power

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
            if time_w := self.time_price_w(baseline):
                log_node_power = replace(self, static_w=self.static_w + time_w).log_node_power(baseline, log_power)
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
        vanishes_w = baseline.power_w * (1 - stretch * metered / time_ratio) / (stretch - 1)
        return max(0.0, vanishes_w - self.time_price_w(baseline))
