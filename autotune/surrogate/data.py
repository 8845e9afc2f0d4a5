"""The surrogate's inputs: a job's first window, its trials, and earlier studies."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from autotune.hardware.effects import CoreCap, CoreClock, domain_of
from autotune.hardware.knobs import Setting, knobs_with, part_of

Array = NDArray[np.float64]
Parameters = Mapping[str, Mapping[str, float]]
"""Fitted physical parameters by name, for "gpu" and "cpu"."""
_FREE_BELOW, _THROTTLED_ABOVE = 0.87, 0.97  # draw over cap
_BUSY_WHEN_WORKING = 0.05
_BUSY_WITHOUT_WAITS = 0.95  # the gaps between kernels


@dataclass(frozen=True)
class Observation:
    """Time and power at one setting, as logarithms of their ratios to the start."""

    setting: Setting
    log_time: float
    log_power: float
    time_error: float
    power_error: float
    error_correlation: float = 0.0
    signals: Mapping[str, float] = field(default_factory=dict)
    """The same of the counters that the physics predicts."""


@dataclass(frozen=True)
class Situation:
    """A job's first window, and the limits of its machine."""

    start: Setting
    limits: Mapping[str, tuple[float, float]]
    time_s: float
    watts: Mapping[str, float]
    counters: Mapping[str, float] = field(default_factory=dict)
    powersave_pins: bool = True
    """Whether the powersave governor holds the lowest frequency."""

    @cached_property
    def parts(self) -> list[str]:
        """The parts of the machine that have a knob or a meter: "cpu", "gpu" or both."""
        return sorted({part_of(name) for name in (*self.limits, *self.start, *self.watts) if name != "total"})

    @property
    def has_host(self) -> bool:
        """Whether the CPU only feeds a GPU that does the work."""
        return len(self.parts) == 2 and self.counters.get("gpu_busy", 1) > _BUSY_WHEN_WORKING

    @property
    def gpu_waits(self) -> float:
        """The share of the time in which the job's GPUs have nothing to do."""
        return max(0.0, 1 - self.counters.get("gpu_busy", 1) / _BUSY_WITHOUT_WAITS)

    def share(self, part: str) -> float:
        """Return a part's share of the metered power. One total for two parts is taken to be mostly the GPU's."""
        if "total" in self.watts:
            if len(self.parts) == 1:
                return 1.0
            return 0.75 if part == "gpu" else 0.25
        return sum(w for domain, w in self.watts.items() if part_of(domain) == part) / sum(self.watts.values())

    def device_w(self, kind: str) -> float | None:
        """Return the highest draw of any one "gpu", "cpu" or "dram", since caps are set for each device."""
        if "total" in self.watts and kind != "dram":
            return self.watts["total"] * self.share(kind)
        return max((w for domain, w in self.watts.items() if domain.startswith(domain_of(kind))), default=None)

    def load(self, part: str) -> float | None:
        """Return a part's draw as a share of the cap in force, if both are known."""
        caps_w = [float(self.start[name]) for name in knobs_with(CoreCap, part) if name in self.start]
        cap_w, draw_w = min(caps_w, default=None), self.device_w(part)
        return draw_w / cap_w if cap_w and draw_w else None

    def throttled(self, part: str) -> float:
        """Return how surely the cap in force already holds a part back, from 0 to 1."""
        return min(1.0, max(0.0, ((self.load(part) or 0) - _FREE_BELOW) / (_THROTTLED_ABOVE - _FREE_BELOW)))

    def top_mhz(self, part: str) -> float | None:
        """Return the highest core clock that is known of a part."""
        tops = [self.limits[name][1] for name in knobs_with(CoreClock, part) if name in self.limits]
        return max([*tops, seen_mhz(self.counters, part) or 0]) or None


def seen_mhz(counters: Mapping[str, float], part: str) -> float | None:
    """Return the core clock that a part was seen to run at."""
    return counters.get(f"{part}_clock_seen_mhz") or counters.get(f"{part}_clock_mhz")


@dataclass(frozen=True, eq=False)
class Experience:
    """An earlier, measured study."""

    situation: Situation
    observations: Sequence[Observation]
    parameters: Parameters = field(default_factory=dict)
    machine: str = ""
    family: str = ""
