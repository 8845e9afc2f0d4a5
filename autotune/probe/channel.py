"""Carries events to the tuner, from threads of its own.

Each line on the socket is a JSON list of events `[kind, monotonic time, detail]`.
"""

from __future__ import annotations

import _thread
import atexit
import json
import queue
import socket
import threading
import time
from collections import deque
from contextlib import suppress
from typing import NamedTuple

from autotune.probe.completion import Wait, wait_of

_FLUSH_S, _BUSY_FLUSH_S = 0.03, 0.2  # waking takes the interpreter from the job, which matters if its steps are short
_BUSY_EVENTS_A_SECOND = 100
_MOST_UNSENT = 100_000  # beyond this the oldest events go, so that a stalled tuner costs the job no memory
_LONGEST_WAIT_S = 5.0


class _Unfinished(NamedTuple):
    """An event that waits for its own result, or behind one that does."""

    kind: str
    detail: object
    wait: Wait | None


class Channel:
    """Sends the job's events to the tuner in order, without ever blocking the job."""

    def __init__(self, tuner: str | socket.socket) -> None:
        """Start sending to `tuner`: its address, or a socket that leads to it."""
        self.open = True
        self._address = tuner if isinstance(tuner, str) else None
        self._socket = socket.socket(socket.AF_UNIX) if isinstance(tuner, str) else tuner
        self.unsent: deque[tuple[str, float, object]] = deque(maxlen=_MOST_UNSENT)
        """The events that have happened."""
        self._unfinished: queue.SimpleQueue[_Unfinished] = queue.SimpleQueue()
        self._queued = self._finished = 0
        self._has_failed_to_wait = False
        self._closing, self._sent = threading.Event(), threading.Event()
        # Unknown to `threading`, since a script may list its threads, and join them all.
        _thread.start_new_thread(self._send, ())
        _thread.start_new_thread(self._watch, ())
        atexit.register(self.close)

    def step(self, result: object, work: float) -> None:
        """Report a step, once its result is ready."""
        self.emit("step", work, result)

    def emit(self, kind: str, detail: object = None, result: object = None) -> None:
        """Report an event once `result` is ready, and never before the events that came earlier."""
        if not self.open:
            return
        wait = None
        try:
            wait = None if result is None else wait_of(result)
        except Exception as error:  # the probe must never be the reason that a job fails
            self._report_failed_wait(error)
        if wait is None and self._queued == self._finished:
            self.unsent.append((kind, time.monotonic(), detail))
        else:
            self._queued += 1
            self._unfinished.put(_Unfinished(kind, detail, wait))

    def finish_waits(self) -> None:
        """Wait, for a few seconds at most, until the results of all events so far are ready."""
        deadline = time.monotonic() + _LONGEST_WAIT_S
        while self._finished < self._queued and time.monotonic() < deadline:
            time.sleep(0.002)

    def close(self) -> None:
        """Send what is left. It waits for the watcher thread, which would crash Python at exit inside a framework."""
        self.open = False
        self.finish_waits()
        self._closing.set()
        self._unfinished.put(_Unfinished("", None, None))
        self._sent.wait(0.5)
        atexit.unregister(self.close)

    def abandon(self) -> None:
        """Drop the channel in a forked child, which has no threads and must not keep the parent's connection open."""
        self.open = False
        self._socket.close()
        atexit.unregister(self.close)

    def _report_failed_wait(self, error: Exception) -> None:
        if not self._has_failed_to_wait:
            self._has_failed_to_wait = True
            self.unsent.append(("failed wait", time.monotonic(), f"{type(error).__name__}: {error}"[:200]))

    def _watch(self) -> None:
        while (first := self._unfinished.get()).kind:
            events = [first]
            if first.wait and first.wait.drains_queue:
                events += [self._unfinished.get() for _ in range(self._queued - self._finished - 1)]
            self._finish(events)
            count = len(events)
            del first, events  # they hold the device's memory
            self._finished += count

    def _finish(self, events: list[_Unfinished]) -> None:
        """Wait once for events that end together, and share the time evenly among those that had work."""
        began_s, waits = time.monotonic(), [event.wait for event in events if event.wait]
        try:
            if waits:
                waits[-1].until_ready()
        except Exception as error:  # if it is the job's own, the job meets it on its own thread
            self._report_failed_wait(error)
        at_s, each_s = began_s, (time.monotonic() - began_s) / max(1, len(waits))
        for event in events:
            at_s += each_s if event.wait else 0
            self.unsent.append((event.kind, at_s, event.detail))

    def _send(self) -> None:
        with self._socket, suppress(OSError):
            if self._address:
                self._socket.connect(self._address)
            pause_s = _FLUSH_S
            while True:
                last = self._closing.wait(pause_s)
                pause_s = _BUSY_FLUSH_S if len(self.unsent) > _BUSY_EVENTS_A_SECOND * pause_s else _FLUSH_S
                if events := [self.unsent.popleft() for _ in range(len(self.unsent))]:
                    line = json.dumps(events, default=_plain).encode() + b"\n"
                    self._socket.sendall(line, getattr(socket, "MSG_NOSIGNAL", 0))
                if last:
                    break
        self.open = False
        self._sent.set()


def _plain(value: object) -> float | None:
    """Convert a framework's scalar, such as a step's work, for JSON."""
    try:
        return float(value)  # type: ignore[arg-type]
    except Exception:
        return None
