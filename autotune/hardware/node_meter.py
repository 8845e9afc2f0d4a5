"""The interface of a meter for the whole node, and the thread that reads a slow one."""

import math
import threading
import time
from collections.abc import Callable
from typing import Protocol

from autotune.errors import MachineError

_MOST_PLAUSIBLE_W = 50_000.0  # firmware answers "unknown" with 0xFFFF or 0xFFFFFFFF
_STALE_S = 10.0
_UNWATCHED_S = 5.0
_LONGEST_RETRY_S = 60.0


class NodeMeter(Protocol):
    """Measures the power of the whole node."""

    name: str
    interval_s: float
    """The time over which a reading is averaged, as far as the meter tells."""
    trouble: str | None
    """The cause and the remedy, while the meter fails."""

    def read(self) -> float | None:
        """Return the node's latest watts, or None when there is no recent reading. Never blocks or raises."""


class LastingMeterError(MachineError):
    """A failure that asking again cannot cure. Repeating a wrong password could lock the account."""


class BackgroundMeter:
    """Reads a meter in a thread, which starts with the first `read` and ends when nobody reads any more.

    `fetch_w` may block. It returns None when it has nothing new, and raises MachineError when it fails.
    """

    def __init__(self, name: str, interval_s: float, fetch_w: Callable[[], float | None], period_s: float) -> None:
        self.name, self.interval_s = name, interval_s
        self.trouble: str | None = None
        self._fetch_w, self._period_s = fetch_w, period_s
        self._latest = (-math.inf, 0.0)
        self._wanted_s = -math.inf
        self._given_up = False
        self._thread: threading.Thread | None = None

    def read(self) -> float | None:
        self._wanted_s = time.monotonic()
        if not self._given_up and not (self._thread and self._thread.is_alive()):
            self._thread = threading.Thread(target=self._watch, name="autotune-node-meter", daemon=True)
            self._thread.start()
        taken_s, watts = self._latest
        return watts if self.trouble is None and self._wanted_s - taken_s < _STALE_S else None

    def _watch(self) -> None:
        pause_s = self._period_s
        while not self._given_up and time.monotonic() - self._wanted_s < _UNWATCHED_S:
            try:
                self._fetch()
                pause_s = self._period_s
            except Exception as error:
                unforeseen = f"The node meter ({self.name}) failed ({type(error).__name__}). Give --static-power."
                self.trouble = str(error) if isinstance(error, MachineError) else unforeseen
                self._given_up = isinstance(error, LastingMeterError)
                pause_s = min(2 * pause_s, _LONGEST_RETRY_S)
            time.sleep(pause_s)

    def _fetch(self) -> None:
        if (watts := self._fetch_w()) is None:
            return
        if not 0 < watts < _MOST_PLAUSIBLE_W:
            raise MachineError(
                f"The node meter ({self.name}) reads {watts:g} W, which cannot be true. "
                "Turn on power monitoring in the firmware, or give --static-power."
            )
        self._latest = time.monotonic(), watts
        self.trouble = None


def await_reading(meter: NodeMeter, timeout_s: float) -> float | None:
    """Waits for the meter's watts. Gives None as soon as it fails, or when time is up."""
    deadline_s = time.monotonic() + timeout_s
    while (watts := meter.read()) is None and not meter.trouble and time.monotonic() < deadline_s:
        time.sleep(0.02)
    return watts
