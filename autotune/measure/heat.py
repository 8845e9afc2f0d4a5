"""What a GPU will draw once its temperature has settled, from windows that are far shorter than that takes.

A warm chip leaks more. Windows that alternate within seconds share one temperature, so they miss the part of a
gain that comes from running cooler.
"""

import math
from collections import defaultdict, deque
from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np

from autotune.hardware.knobs import Setting, part_of
from autotune.measure.reading import Reading

TEMPERATURE = "gpu_temperature_c"
_MOST_SAMPLES = 1000
_SMALLEST_SWING_C = 3.0
_SLOWEST_COOLING_S = 120.0
_LARGEST_FEEDBACK = 0.2  # of a change in power, the most that can come back as leakage


def gpu_watts(reading: Reading) -> float:
    """Add up the power of a reading's GPUs."""
    return sum(watts for domain, watts in reading.watts.items() if part_of(domain) == "gpu")


@dataclass(frozen=True)
class Warming:
    """The GPUs settle at `idle_c + rise_c_per_w` times their watts, and each degree adds `leak_w_per_c`."""

    idle_c: float
    rise_c_per_w: float
    leak_w_per_c: float

    def settled(self, reading: Reading) -> Reading:
        """Correct a reading to the temperature that its own power leads to."""
        if TEMPERATURE not in reading.counters or not (now_w := gpu_watts(reading)):
            return reading
        to_come_c = self.idle_c + self.rise_c_per_w * now_w - reading.counters[TEMPERATURE]
        scale = 1 + self.leak_w_per_c * to_come_c / (1 - self.leak_w_per_c * self.rise_c_per_w) / now_w
        watts = {domain: w * (scale if part_of(domain) == "gpu" else 1) for domain, w in reading.watts.items()}
        return replace(reading, watts=watts)


class HeatLog:
    """The GPUs' mean temperature beside their energy, over the last minutes."""

    def __init__(self) -> None:
        self._samples: deque[tuple[float, float, float]] = deque(maxlen=_MOST_SAMPLES)

    def add(self, at_s: float, celsius: float, joules: float) -> None:
        """Note the temperature, and the energy counter's value, at one moment."""
        self._samples.append((at_s, celsius, joules))

    def warmings(self, windows: Iterable[tuple[Setting, Reading]]) -> list[Warming]:
        """Fit the warming: the likeliest, then the extremes. None if the temperature does not follow the power."""
        if not (cooling := self._cooling()) or not (leak := _leak_w_per_c(windows)):
            return []
        (idle_c, rise_c_per_w), (likeliest, error) = cooling, leak
        leaks = np.clip([likeliest, likeliest - 2 * error, likeliest + 2 * error], 0, _LARGEST_FEEDBACK / rise_c_per_w)
        # A slope that is lost in noise moves only the interval.
        leaks[0] *= likeliest > 2 * error
        return [Warming(idle_c, rise_c_per_w, float(each)) for each in leaks]

    def _cooling(self) -> tuple[float, float] | None:
        """Fit Newton's law of cooling in its integral form, which whole degrees do not upset."""
        times_s, celsius, joules = np.array(self._samples).reshape(-1, 3).T
        if len(times_s) < 20 or np.ptp(celsius) < _SMALLEST_SWING_C:
            return None
        degree_seconds = np.r_[0, np.cumsum(np.diff(times_s) * (celsius[1:] + celsius[:-1]) / 2)]
        causes = np.c_[np.ones_like(times_s), times_s - times_s[0], joules - joules[0], -degree_seconds]
        _, by_time, by_energy, per_s = np.linalg.lstsq(causes, celsius, rcond=None)[0]
        if by_energy <= 0 or per_s < 1 / _SLOWEST_COOLING_S:
            return None
        return float(by_time / per_s), float(by_energy / per_s)


def _leak_w_per_c(windows: Iterable[tuple[Setting, Reading]]) -> tuple[float, float] | None:
    """Fit the slope of power over temperature among windows of the same setting, with its standard error."""
    groups: dict[object, list[tuple[float, float]]] = defaultdict(list)
    for setting, reading in windows:
        if TEMPERATURE in reading.counters:
            groups[frozenset(setting.items())].append((reading.counters[TEMPERATURE], gpu_watts(reading)))
    freedom = sum(len(group) - 1 for group in groups.values()) - 1
    if freedom < 2:
        return None
    celsius, watts = np.vstack([np.array(group) - np.mean(group, axis=0) for group in groups.values()]).T
    if not (spread := float(celsius @ celsius)):
        return None
    slope = float(celsius @ watts) / spread
    return slope, math.sqrt(float(np.sum((watts - slope * celsius) ** 2)) / freedom / spread)
