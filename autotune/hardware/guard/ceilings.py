"""Keeps each device at or below the value at which it was found, which may be an administrator's limit."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass

from autotune.errors import MachineError
from autotune.hardware.drivers import nvml
from autotune.hardware.effects import ClockSwitch, MemoryClock
from autotune.hardware.inventory import Inventory
from autotune.hardware.knobs import SPECS, Knob, State, Value

_CORE_CLOCK, _MEMORY_CLOCK = 0, 2  # NVML's numbers
_RESTING_SHARE = 0.25  # of its highest clock: an idle GPU runs below this


def is_above(name: str, value: Value, other: Value) -> bool:
    """Tell whether one value of a knob lets a device run faster than another. Of words, only turbo's have an order."""
    effect = SPECS[name].effect
    if isinstance(effect, ClockSwitch):
        return effect.ratios.get(value, 1) > effect.ratios.get(other, 1)
    return not isinstance(value, str) and value > float(other)


def _state_of(knob: Knob) -> State | None:
    with suppress(MachineError):
        return knob.read()
    return None


class Ceilings:
    """The value at which each device was found, kept up to date when someone else changes it."""

    def __init__(self, knobs: Iterable[Knob], discover: Callable[[], Inventory]) -> None:
        self._discover = discover
        self._states = {knob: _state_of(knob) for knob in knobs}
        self.found = {knob: knob.range.start for knob in self._states}

    def refresh(self, untouched: Iterable[Knob]) -> None:
        """Look again at knobs that hold no value of ours."""
        if changed := [knob for knob in untouched if _state_of(knob) != self._states[knob]]:
            self._states |= {knob: _state_of(knob) for knob in changed}
            starts = {(knob.device, knob.name): knob.range.start for knob in self._discover().knobs}
            self.found |= {knob: starts.get((knob.device, knob.name), self.found[knob]) for knob in changed}

    def share_out(self, knobs: list[Knob], value: Value) -> dict[Knob, Value]:
        """Return what each device of one knob gets of a value. A device that it would raise is left out.

        No search goes above the highest start by itself. So a value above it was named by the user, and holds for all.
        """
        name = knobs[0].name
        targets = {knob: knob.range.nearest(value) for knob in knobs}
        if all(is_above(name, value, start) for knob in knobs for start in (knob.range.start, self.found[knob])):
            return targets
        return {
            knob: target
            for knob, target in targets.items()
            if not is_above(name, value, self.found[knob]) and not is_above(name, target, self.found[knob])
        }


@dataclass(frozen=True)
class SlowClock:
    """A GPU's clock that is below its highest, and above where it rests. That is all that shows of a lock."""

    knob: str
    device: str
    seen_mhz: int
    is_idle: bool
    """Without load, it means a lock. Under load the GPU may just be unable to go faster."""

    def __str__(self) -> str:
        if self.is_idle:
            return f"{self.device} runs at {self.seen_mhz} MHz while idle, so its clock seems to be locked already"
        return f"{self.device} runs at {self.seen_mhz} MHz under load, which may be a lock"


def slow_clocks(found: Inventory) -> list[SlowClock]:
    """Look for clocks that someone may have locked. Setting such a clock to any value would lose the lock."""
    locks = [knob for knob in found.knobs if isinstance(knob, nvml.ClockLock)]
    gpus = {gpu.uuid: gpu for gpu in nvml.all_gpus() if gpu} if locks else {}
    slow = []
    for knob in locks:
        if not (gpu := gpus.get(knob.device)):
            continue
        if gpu.get("PersistenceMode") == 0 and not gpu.processes():
            continue  # a lock would not have lasted, and a driver that has just loaded runs the clock at any speed
        clock = _MEMORY_CLOCK if isinstance(SPECS[knob.name].effect, MemoryClock) else _CORE_CLOCK
        seen_mhz, top_mhz = gpu.get("ClockInfo", clock) or 0, float(knob.range.start)
        is_default = seen_mhz == gpu.get("DefaultApplicationsClock", clock)
        if _RESTING_SHARE * top_mhz < seen_mhz < top_mhz - 1 and not is_default:
            rates = gpu.get("UtilizationRates")
            is_idle = rates is not None and not rates.gpu and not gpu.processes()
            slow.append(SlowClock(knob.name, knob.device, seen_mhz, is_idle))
    return slow
