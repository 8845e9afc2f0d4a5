"""The interface that every energy meter implements, and the two ways to build one."""

import time
from collections.abc import Callable
from typing import Literal, Protocol, TypeVar

EnergySource = Literal["measured", "estimated", "simulated", "replayed"]
T = TypeVar("T")
_TRICKLE_W = 1e-6  # stands in for a rail that is switched off, so that its meter is seen to be alive


def reading_of(read: Callable[[], T]) -> T | None:
    """Ask a driver for a reading. Whatever it raises, the reading is merely missing."""
    try:
        return read()
    except Exception:
        return None


class Meter(Protocol):
    """Measures the energy of one part of the machine."""

    domain: str
    """The part of the machine that it covers. No two meters of a machine overlap."""
    method: str
    tick_s: float
    """How often the reading advances."""

    def read(self) -> float | None:
        """Return the joules since some fixed moment, or None when this reading failed or cannot be trusted."""


class CounterMeter:
    """A hardware energy counter. It must be read at least once between two wraps."""

    def __init__(
        self, domain: str, method: str, read_j: Callable[[], float | None], tick_s: float, wrap_j: float | None = None
    ) -> None:
        self.domain, self.method, self.tick_s = domain, method, tick_s
        self._read_j, self._wrap_j = read_j, wrap_j
        self._last_j: float | None = None
        self._total_j = 0.0

    def read(self) -> float | None:
        if not (now_j := reading_of(self._read_j)):  # drivers under load answer with a spurious zero
            return None
        last_j, self._last_j = self._last_j, now_j
        rise_j = 0.0 if last_j is None else now_j - last_j
        if rise_j < 0:
            if not self._wrap_j:  # reset, or wrapped at an unknown range: what was used meanwhile is unknown
                raise CounterJumpedError(self.domain)
            rise_j += self._wrap_j
        self._total_j += rise_j
        return self._total_j


class SlowMeter:
    """Marks a meter whose driver may take milliseconds to answer, or hang. Such meters are read side by side."""

    def __init__(self, meter: Meter) -> None:
        self.domain, self.method, self.tick_s = meter.domain, meter.method, meter.tick_s
        self._meter = meter

    def read(self) -> float | None:
        return self._meter.read()


class CounterJumpedError(Exception):
    """The energy between the last reading and this one is unknown. Later readings are good again."""


class PowerMeter:
    """Integrates a power sensor where there is no energy counter. Zero is a failure, unless it `may_read_zero`."""

    tick_s = 0.06  # NVML answers with zeros and errors when power is asked for more often than every 50 ms

    def __init__(
        self,
        domain: str,
        method: str,
        read_w: Callable[[], float | None],
        now: Callable[[], float] = time.monotonic,
        *,
        may_read_zero: bool = False,
    ) -> None:
        self.domain, self.method = domain, method
        self._read_w, self._now = read_w, now
        self._least_w = _TRICKLE_W if may_read_zero else 0.0
        self._asked_s = -self.tick_s
        self._last: tuple[float, float] | None = None
        self._total_j = 0.0

    def read(self) -> float | None:
        if (now_s := self._now()) - self._asked_s >= self.tick_s:
            self._asked_s = now_s
            power_w = reading_of(self._read_w)
            if power_w is None or not (power_w := max(power_w, self._least_w)):
                return None
            if self._last:
                self._total_j += (now_s - self._last[0]) * (power_w + self._last[1]) / 2
            self._last = now_s, power_w
        return self._total_j if self._last else None
