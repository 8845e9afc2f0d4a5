"""Tells from the clocks that a GPU shows whether someone has locked them.

A lock cannot be read, and setting the clock to any value loses it. The sign of one is a clock that is below its highest
and does not follow the load. Before a job, there is only one look to go by; a search also has its baseline.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from autotune.hardware.drivers import nvml
from autotune.hardware.effects import Clock, MemoryClock
from autotune.hardware.gpu_use import CountersByGpu
from autotune.hardware.inventory import Inventory
from autotune.hardware.knobs import SPECS, Knob, knobs_with

_CORE_CLOCK, _MEMORY_CLOCK = 0, 2  # NVML's numbers
_RESTING_SHARE = 0.25  # of its highest clock: an idle GPU runs below this
_MEMORY_TOP_SHARE = 0.93  # a GeForce computes one step below its highest memory clock
# Unlocked, a server card works near its highest clock. Cards that list more than 2 GHz may never come near theirs.
_SERVER_CEILING_BELOW, _FAST_CEILING_BELOW, _FAST_MHZ = 0.88, 0.75, 2050
_THROTTLES = ("gpu_power_throttled", "gpu_thermal_throttled", "gpu_power_braked", "gpu_hardware_slowed")
_RARELY = 0.05


@dataclass(frozen=True)
class SeenClock:
    """One clock of one GPU, as its counters show it."""

    knob: Knob
    seen_mhz: float
    counters: Mapping[str, float]

    @property
    def share(self) -> float:
        """The share of the highest clock at which it runs."""
        return self.seen_mhz / float(self.knob.range.start)

    @property
    def is_of_memory(self) -> bool:
        """Whether it is the memory's clock, and not the cores'."""
        return isinstance(SPECS[self.knob.name].effect, MemoryClock)

    @property
    def is_below_top(self) -> bool:
        """Whether it runs slower than it could."""
        if self.is_of_memory:
            return self.share < _MEMORY_TOP_SHARE
        return self.seen_mhz < float(self.knob.range.start) - 1

    @property
    def is_idle(self) -> bool:
        """Whether the GPU has no work, and no process that keeps its clock up between two steps."""
        return self.counters.get("gpu_busy", 1) < _RARELY and not self.counters.get("gpu_processes")

    def __str__(self) -> str:
        seen = f"{self.knob.device} runs at {self.seen_mhz:.0f} MHz"
        if self.is_idle:
            return f"{seen} while idle, so its clock seems to be locked already"
        return f"{seen} under load, which may be a lock"


def _seen_clocks(found: Inventory, by_gpu: CountersByGpu) -> Iterator[SeenClock]:
    for uuid, counters in by_gpu.items():
        for name, effect in knobs_with(Clock).items():
            if seen_mhz := counters.get(effect.seen_counter or ""):
                own = (knob for knob in found.knobs if knob.name == name and found.gpu_of.get(knob.device) == uuid)
                yield from (SeenClock(knob, seen_mhz, counters) for knob in own)


def _has_other_cause(clock: SeenClock, gpu: nvml.Gpu) -> bool:
    """Tell whether something other than a lock explains why a clock is not at rest."""
    # Without persistence mode a lock would not have lasted, and a driver that has just loaded runs at any speed.
    has_just_loaded = gpu.get("PersistenceMode") == 0 and not clock.counters.get("gpu_processes")
    default_mhz = gpu.get("DefaultApplicationsClock", _MEMORY_CLOCK if clock.is_of_memory else _CORE_CLOCK)
    return bool(has_just_loaded or clock.seen_mhz == default_mhz or (clock.is_idle and gpu.get("DisplayActive")))


def slow_clocks(found: Inventory) -> list[SeenClock]:
    """List the NVIDIA clocks that are neither at rest nor at their highest now.

    On an idle GPU that means a lock. A busy one may just be unable to go faster.
    """
    if not any(isinstance(knob, nvml.ClockLock) for knob in found.knobs):
        return []
    gpus = {gpu.uuid: gpu for gpu in nvml.all_gpus() if gpu}
    return [
        clock
        for clock in _seen_clocks(found, {gauge.uuid: gauge() for gauge in found.gauges})
        if clock.knob.device in gpus
        and clock.share > _RESTING_SHARE
        and clock.is_below_top
        and not _has_other_cause(clock, gpus[clock.knob.device])
    ]


def locked_under_load(found: Inventory, before: CountersByGpu, loaded: CountersByGpu) -> list[str]:
    """Name the clocks that look locked on any GPU, from its counters before a job and their means while it runs."""
    idle_mhz = {clock.knob: clock.seen_mhz for clock in _seen_clocks(found, before) if clock.is_idle}
    locked = (clock for clock in _seen_clocks(found, loaded) if _looks_locked(clock, idle_mhz.get(clock.knob, 0)))
    return list(dict.fromkeys(clock.knob.name for clock in locked))


def _looks_locked(clock: SeenClock, idle_mhz: float) -> bool:
    """Tell whether a clock that nothing throttles is low under load, and either the same when idle or far too low."""
    if any(clock.counters.get(name, 0) > _RARELY for name in _THROTTLES):
        return False
    busy = clock.counters.get("gpu_busy", 0)
    if busy > 0.3 and abs(clock.seen_mhz - idle_mhz) < 1 and clock.is_below_top:
        return True
    shows_throttling = "gpu_power_throttled" in clock.counters
    ceiling_below = _FAST_CEILING_BELOW if float(clock.knob.range.start) > _FAST_MHZ else _SERVER_CEILING_BELOW
    return shows_throttling and busy > 0.5 and clock.share < ceiling_below
