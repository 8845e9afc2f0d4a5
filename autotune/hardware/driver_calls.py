"""Calls drivers that may be slow, or may never return.

Nothing interrupts a thread that is inside a driver, so such calls are made in threads that can be left behind.
"""

import math
import os
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any, Generic, TypeVar

from autotune.errors import MachineError

Device = TypeVar("Device")
Answer = TypeVar("Answer")
READING_S = 3.0
"""How long a reading may take. The lease with the guard outlasts it."""
OPENING_S = 60.0
"""How long finding the devices may take: a driver that has unloaded takes seconds for each GPU."""
_WAKE_EVERY_S = 0.25
_IDLE_S = 2.0


class DriverHungError(MachineError):
    """A call to a driver has not returned."""

    def __str__(self) -> str:
        return "A device's driver does not answer. Look for the cause in `dmesg`; a GPU may need a reset."


class _Call(Generic[Answer]):
    """A function that runs in another thread."""

    def __init__(self, function: Callable[[], Answer]) -> None:
        self._function = function
        self._answer: Answer
        self._error: BaseException | None = None
        self.done = threading.Event()
        try:
            inbox = _idle.pop()
        except IndexError:
            inbox = SimpleQueue()
            threading.Thread(target=_work, args=(inbox,), name="autotune-read", daemon=True).start()
        inbox.put(self)

    def run(self) -> None:
        try:
            self._answer = self._function()
        except BaseException as error:
            self._error = error

    def result(self) -> Answer:
        if self._error:
            raise self._error
        return self._answer


_idle: list[SimpleQueue[_Call[Any]]] = []
_overdue: list[_Call[Any]] = []
_this_thread = threading.local()
if hasattr(os, "register_at_fork"):  # a forked child has none of the threads
    os.register_at_fork(after_in_child=_idle.clear)
    os.register_at_fork(after_in_child=_overdue.clear)


def call_in_place() -> None:
    """Have this thread make its calls itself, because another thread or process bounds the wait for it."""
    _this_thread.calls_in_place = True


def _calls_in_place() -> bool:
    return getattr(_this_thread, "calls_in_place", False)


def _work(inbox: SimpleQueue[_Call[Any]]) -> None:
    """Run calls, until none has come for a while."""
    call_in_place()
    while True:
        try:
            call = inbox.get(timeout=_IDLE_S)
        except Empty:
            with suppress(ValueError):  # a caller has just taken this thread
                _idle.remove(inbox)
                return
        else:
            call.run()
            _idle.append(inbox)
            call.done.set()


def is_hung() -> bool:
    """Tell whether a call that was given up has still not returned. Until it does, no other is made."""
    return any(not call.done.is_set() for call in _overdue)


def _run_all(
    functions: Sequence[Callable[[], Answer]], patience_s: float, deadline_s: float = math.inf
) -> list[Answer]:
    """Run functions side by side. The time is counted in short waits, so that none passes under Ctrl-Z."""
    if is_hung():
        raise DriverHungError
    calls, waited_s = [_Call(function) for function in functions], 0.0
    for call in calls:
        while not call.done.wait(_WAKE_EVERY_S):
            waited_s += _WAKE_EVERY_S
            if waited_s >= patience_s or (waited_s >= READING_S and time.monotonic() >= deadline_s):
                _overdue[:] = calls
                raise DriverHungError
    return [call.result() for call in calls]


def reading(read: Callable[[], Answer]) -> Answer:
    """Return what a quick function reads from drivers, or raise DriverHungError. Calls within it cost nothing more."""
    return read() if _calls_in_place() else _run_all([read], READING_S)[0]


def opening(find: Callable[[], Answer], deadline_s: float = math.inf) -> Answer:
    """Like `reading`, for a function that may have to load a driver. A monotonic deadline shortens the wait."""
    return find() if _calls_in_place() else _run_all([find], OPENING_S, deadline_s)[0]


def side_by_side(ask: Callable[[Device], Answer], devices: Sequence[Device]) -> list[Answer]:
    """Ask devices in parallel, and return their answers in order. While a driver hangs, there are none."""
    with suppress(DriverHungError):
        return _run_all([partial(ask, device) for device in devices], READING_S)
    return []
