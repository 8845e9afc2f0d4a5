"""Asks several devices at once, because a driver may take milliseconds over each answer."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

Device = TypeVar("Device")
Answer = TypeVar("Answer")
_MOST_THREADS = 16


class SideBySide:
    """Asks devices in parallel, in threads that start when first needed and end with this object."""

    def __init__(self) -> None:
        self._pool = ThreadPoolExecutor(_MOST_THREADS, "autotune-read")

    def map(self, ask: Callable[[Device], Answer], devices: Sequence[Device]) -> list[Answer]:
        """Returns every device's answer, in the order of the devices."""
        if len(devices) < 2:
            return [ask(device) for device in devices]
        return list(self._pool.map(ask, devices))
