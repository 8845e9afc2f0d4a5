"""Carries events to the tuner, from threads of its own.

Each line on the socket is a JSON list of events `[kind, monotonic time, detail]`.
"""

from __future__ import annotations

import atexit
import json
import queue
import socket
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress

from autotune.probe.completion import waiter

_FLUSH_S = 0.03
_MOST_UNSENT = 100_000  # beyond this the oldest events go, so that a stalled tuner costs the job no memory


class Channel:
    """Sends the job's events to the tuner in order, without ever blocking the job."""

    def __init__(self, tuner: str | socket.socket) -> None:
        """Start sending to `tuner`: its address, or a socket that leads to it."""
        self.open = True
        self._address = tuner if isinstance(tuner, str) else None
        self._socket = socket.socket(socket.AF_UNIX) if isinstance(tuner, str) else tuner
        self._done: deque[tuple[str, float, object]] = deque(maxlen=_MOST_UNSENT)
        self._unfinished: queue.SimpleQueue[tuple[str, object, Callable[[], object] | None]] = queue.SimpleQueue()
        self._queued = self._finished = 0
        self._closing = threading.Event()
        self._sender = threading.Thread(target=self._send, name="autotune-sender", daemon=True)
        self._sender.start()
        threading.Thread(target=self._watch, name="autotune-watcher", daemon=True).start()
        atexit.register(self.close)

    def step(self, result: object, work: float) -> None:
        """Report a step, once its result is ready."""
        self.emit("step", work, None if result is None or not self.open else waiter(result))

    def emit(self, kind: str, detail: object = None, wait: Callable[[], object] | None = None) -> None:
        """Report an event once `wait` returns, and never before the events that came earlier."""
        if not self.open:
            return
        if wait is None and self._queued == self._finished:
            self._done.append((kind, time.monotonic(), detail))
        else:
            self._queued += 1
            self._unfinished.put((kind, detail, wait))

    def close(self) -> None:
        """Send what is left. It waits for the watcher thread, which would crash Python at exit inside a framework."""
        self.open = False
        deadline = time.monotonic() + 5
        while self._finished < self._queued and time.monotonic() < deadline:
            time.sleep(0.002)
        self._closing.set()
        self._unfinished.put(("", None, None))
        self._sender.join(0.5)
        atexit.unregister(self.close)

    def abandon(self) -> None:
        """Drop the channel in a forked child, which has no threads and must not keep the parent's connection open."""
        self.open = False
        self._socket.close()
        atexit.unregister(self.close)

    def _watch(self) -> None:
        while True:
            kind, detail, wait = self._unfinished.get()
            if not kind:
                return
            if wait:
                with suppress(Exception):  # the job meets its own errors on its own thread
                    wait()
            self._done.append((kind, time.monotonic(), detail))
            del wait
            self._finished += 1

    def _send(self) -> None:
        with self._socket, suppress(OSError):
            if self._address:
                self._socket.connect(self._address)
            while True:
                last = self._closing.wait(_FLUSH_S)
                if events := [self._done.popleft() for _ in range(len(self._done))]:
                    line = json.dumps(events, default=_plain).encode() + b"\n"
                    self._socket.sendall(line, getattr(socket, "MSG_NOSIGNAL", 0))
                if last:
                    break
        self.open = False


def _plain(value: object) -> float | None:
    """Convert a framework's scalar, such as a step's work, for JSON."""
    try:
        return float(value)  # type: ignore[arg-type]
    except Exception:
        return None
