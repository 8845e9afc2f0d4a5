"""One measurement of one setting."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field


@dataclass(frozen=True)
class GpuReading:
    """What one of the job's GPUs showed in a window."""

    uuid: str
    power_w: float
    counters: Mapping[str, float] = field(default_factory=dict)
    is_settable: bool = True
    """Whether it can be given a setting of its own."""


@dataclass(frozen=True)
class Reading:
    """The time and power that a job showed under one setting, with their errors."""

    time_s: float
    """For one unit of work: a step, or a whole run."""
    watts: Mapping[str, float]
    """Mean power by domain."""
    time_error: float = 0.01
    power_error: float = 0.01
    """Standard errors, relative to the value."""
    error_correlation: float = 0.0
    counters: Mapping[str, float] = field(default_factory=dict)
    duration_s: float = 0.0
    spread: float | None = None
    """The standard deviation of step times over their mean."""
    regions: Mapping[str, "Reading"] = field(default_factory=dict)
    gpus: Sequence[GpuReading] = ()
    """By position in the job. Empty unless each GPU has a meter of its own."""

    @property
    def power_w(self) -> float:
        """The total over all domains."""
        return sum(self.watts.values())

    @property
    def energy_j(self) -> float:
        """The energy of one unit of work."""
        return self.power_w * self.time_s
