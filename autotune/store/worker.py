"""Makes a store's calls in a thread of their own, so that the caller can stop waiting for one that hangs.

No driver's timeout can do that: a stopped server still accepts data, and SQLite waits for its locks deaf to Ctrl-C.
"""

import math
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import Any, TypeVar

T = TypeVar("T")
_POLL_S = 0.05
_LAST_CHANCE_S = 0.5
_this_thread = threading.local()


def note_progress(*_: object) -> None:
    """Tell this thread's worker that its call is getting on, so that a long call is not taken for one that hangs."""
    if worker := getattr(_this_thread, "worker", None):
        worker.progress_s = time.monotonic()


class Worker:
    """A thread that makes the store's calls in order, so that a caller can stop waiting for one that hangs.

    It ends when no call is left, and never delays an exit.
    """

    def __init__(self) -> None:
        self.progress_s = math.inf
        """When the current call last showed progress. Infinite while there is none."""
        self._calls: deque[tuple[Callable[[], Any], Future[Any]]] = deque()
        self._lock = threading.Lock()

    @property
    def silent_s(self) -> float:
        """For how long the current call has shown no progress."""
        return max(0.0, time.monotonic() - self.progress_s)

    def submit(self, call: Callable[[], T]) -> Future[T]:
        """Queue a call, and return at once."""
        future: Future[T] = Future()
        with self._lock:
            self._calls.append((call, future))
            if self.progress_s == math.inf:
                self.progress_s = time.monotonic()
                threading.Thread(target=self._work, name="autotune-store", daemon=True).start()
        return future

    def call(self, call: Callable[[], T], patience_s: float, until_s: float = math.inf) -> T:
        """Make a call and return its result. From a worker's own thread, whose caller bounds the wait, it is direct.

        Raises:
            TimeoutError: There was no progress for `patience_s`, or the monotonic clock has reached `until_s`.
        """
        if hasattr(_this_thread, "worker"):
            return call()
        future = self.submit(call)
        try:
            while not wait([future], _POLL_S).done:
                if self.silent_s > patience_s or time.monotonic() > until_s:
                    raise TimeoutError
        except (KeyboardInterrupt, SystemExit):
            wait([future], _LAST_CHANCE_S)  # a write that is cut off would leave its lock file behind
            raise
        finally:
            future.cancel()
        return future.result()

    def _work(self) -> None:
        _this_thread.worker = self
        while True:
            with self._lock:
                if not self._calls:
                    self.progress_s = math.inf
                    return
                call, future = self._calls.popleft()
            note_progress()
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(call())
                except Exception as error:
                    future.set_exception(error)
