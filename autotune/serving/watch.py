"""Pairs each scrape of a server's metrics with what its devices have done since the last one."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

from autotune.clock import Clock
from autotune.hardware.inventory import Inventory
from autotune.hardware.knobs import part_of
from autotune.measure.counters import CounterMeans
from autotune.measure.energy import EnergyLog
from autotune.measure.traffic import Traffic
from autotune.serving.doubts import Doubts
from autotune.serving.limits import LatencyLimit
from autotune.serving.metrics import Metrics, Samples, remembered, waiting_in

_POLL_S, _STALE_S = 0.1, 3.0
_LONGEST_TICK_S, _METER_LATE_S = 5.0, 0.7


class Source(Protocol):
    """Where scrapes come from."""

    def take(self) -> Samples | None:
        """Return a new scrape, if there is one."""

    @property
    def trouble(self) -> str:
        """Why there is none."""


@dataclass(frozen=True)
class Tick:
    """About one second of serving."""

    traffic: Traffic
    """Empty if its energy is unknown."""
    waiting: float | None = None
    trouble: str | None = None
    """Why nothing can be decided from it."""
    is_counted: bool = False
    """Whether its requests are known."""


def tuned_part(found: Inventory) -> str:
    """Return the part of the machine that does a server's work, and whose joules count."""
    return "gpu" if found.gpus else "cpu"


class Watch:
    """The ticks of one server."""

    def __init__(self, source: Source, metrics: Metrics, limits: Sequence[LatencyLimit], clock: Clock) -> None:
        self._source, self._metrics, self._limits, self._clock = source, metrics, limits, clock
        self.samples: Samples | None = None
        """The latest scrape, unless it is stale."""
        self._known: Samples = {}
        self._doubts = Doubts(limits)
        self._energy, self._counters = EnergyLog([]), CounterMeans([])
        self._began_s, self._joules = clock.now(), dict[str, float]()

    def meter(self, found: Inventory) -> None:
        """Follow these devices from now on."""
        own = [meter for meter in found.meters if part_of(meter.domain) == tuned_part(found)]
        self._energy.use(own or [meter for meter in found.meters if meter.domain in found.shared_by])
        self._counters = CounterMeans(found.gauges)

    def next(self, is_over: Callable[[], bool]) -> Tick:
        """Wait for the next scrape, but no longer than it takes the last one to go stale."""
        while True:
            self._clock.sleep(_POLL_S)
            self._energy.poll(self._clock.now())
            self._counters.poll()
            samples = self._source.take()
            if samples is not None or self._clock.now() > self._began_s + _STALE_S or is_over():
                return self._close(samples)

    def _close(self, samples: Samples | None) -> Tick:
        now_s, counters = self._clock.now(), self._counters.means()
        seconds, joules = now_s - self._began_s, self._joules_until(now_s)
        served, self._began_s = self._served_until(samples), now_s
        self._counters.reset()
        if joules is None:
            return Tick(Traffic(), trouble="The energy counter gives no reading.")
        busy_s, memory_busy_s = seconds * counters.get("gpu_busy", 1), seconds * counters.get("mem_busy", 0)
        device = Traffic(seconds=seconds, joules=joules, busy_s=busy_s, memory_busy_s=memory_busy_s)
        if samples is None:
            return Tick(device, trouble=self._source.trouble)
        trouble = self._metrics.obstacle(samples, self._limits)
        if served is None or seconds > _LONGEST_TICK_S:
            gap = "The metrics have a gap, or keep starting anew. --metrics must lead to one server."
            return Tick(device, trouble=trouble or gap)
        traffic = device.plus(served)
        return Tick(traffic, waiting_in(samples), trouble or self._doubts.about(traffic), is_counted=True)

    def _served_until(self, samples: Samples | None) -> Traffic | None:
        """Take in a scrape, and return what was served since the last. None after a gap or a restart."""
        had_gap, self.samples = not self.samples, samples
        if not samples:
            return None
        served = self._metrics.between(self._known, samples)
        self._known = samples if served is None else remembered(self._known, samples)
        return None if had_gap else served

    def _joules_until(self, now_s: float) -> float | None:
        """Return the energy since the last tick, or None if a meter has failed."""
        energy = self._energy
        before, self._joules = (
            self._joules,
            {each.meter.domain: each.joules[-1] for each in energy.traces if each.joules},
        )
        energy.thin(0, now_s)
        has_failed = energy.lagging(now_s - _METER_LATE_S - 2 * energy.tick_s) or energy.broken(self._began_s)
        if has_failed or not before or not before.keys() >= self._joules.keys():
            self._joules = {} if has_failed else self._joules
            return None
        return sum(joules - before[domain] for domain, joules in self._joules.items())
