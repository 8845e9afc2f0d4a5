"""The ways in which a knob can act on its part of the machine.

A knob declares one of these. From it the surrogate knows how to model the knob, the space in which stage to search
it, and the runner how to tell that a device ignores it.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from autotune.hardware.values import Value


class Effect:
    """What a knob does to the GPU if its name begins with "gpu", and otherwise to the CPU."""


@dataclass(frozen=True)
class Clock(Effect):
    """Scales a clock in proportion to the knob's value."""

    seen_counter: str | None = None
    """The GPU counter that shows the clock reached. A reading well above the value means that the knob is ignored."""


class CoreClock(Clock):
    """Scales the clock of the cores."""


class MemoryClock(Clock):
    """Scales the clock of the memory, or of the path to it."""


@dataclass(frozen=True)
class Cap(Effect):
    """Limits the watts of each device of one kind."""

    device: str
    """The kind of device: "gpu", "cpu" or "dram"."""
    peak_over_mean: float = 1.0
    """How far the device's peaks may lie above its mean draw while it works. A cap above them does nothing."""

    @property
    def domain(self) -> str:
        """How the names of the capped energy domains begin."""
        return domain_of(self.device)


class CoreCap(Cap):
    """Holds its limit by lowering the core clock. A draw well above the value means that the knob is ignored."""


class MemoryCap(Cap):
    """Holds its limit by slowing the memory."""


class CoreCount(Effect):
    """Limits the number of cores that the job runs on."""


@dataclass(frozen=True)
class ClockSwitch(Effect):
    """A choice of words, each of which scales the core clock."""

    ratios: Mapping[Value, float] = field(default_factory=dict)
    """The factor for each word. One that is left out has a factor of 1, and its trials alone show what it does."""


class Governor(Effect):
    """A choice of words that says how the core clock follows the load. See `pins_lowest`."""


@dataclass(frozen=True)
class Preference(Effect):
    """A choice of words that lie on one scale, so that a trial of one tells about all."""

    scale: Mapping[Value, float]
    """The place of each word. One that is left out lies at 0."""


def domain_of(device: str) -> str:
    """Return how the names of the energy domains of a "gpu", "cpu" or "dram" begin."""
    return "package" if device == "cpu" else device


def pins_lowest(governor: Value | None, offered: Iterable[Value]) -> bool:
    """Tell whether a governor holds the lowest frequency.

    The generic powersave governor does. Drivers that offer only powersave and performance scale under both.
    """
    return governor == "powersave" and set(offered) != {"performance", "powersave"}
