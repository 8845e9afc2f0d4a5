"""Fetches a server's metrics once a second, in a thread, so that a server that hangs holds nothing up."""

import threading
import time
import urllib.request
from collections import deque
from http.client import HTTPException

from autotune.secrets import redact
from autotune.serving.metrics import Metrics, Samples

_PERIOD_S, _TIMEOUT_S = 1.0, 2.5
_MOST_BYTES = 32 << 20


class Scraper:
    """The newest scrape of one URL."""

    def __init__(self, url: str, metrics: Metrics) -> None:
        self._url, self._metrics = url, metrics
        self._newest: deque[Samples] = deque(maxlen=1)
        self._is_closed = threading.Event()
        self._cause = "no answer"

    def __enter__(self) -> "Scraper":
        threading.Thread(target=self._scrape, daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._is_closed.set()

    def take(self) -> Samples | None:
        """Return a scrape that has not been taken yet, without waiting."""
        return self._newest.pop() if self._newest else None

    @property
    def trouble(self) -> str:
        """Why there is no scrape."""
        return redact(f"No metrics come from {self._url} ({self._cause}).")

    def _scrape(self) -> None:
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))  # the server is on this host
        while not self._is_closed.is_set():
            due_s = time.monotonic() + _PERIOD_S
            try:
                with opener.open(self._url, timeout=_TIMEOUT_S) as answer:
                    self._newest.append(self._metrics.parse(answer.read(_MOST_BYTES).decode(errors="replace")))
                self._cause = "no answer"
            except (OSError, HTTPException, ValueError) as error:
                self._cause = str(getattr(error, "reason", error))[:200]
            self._is_closed.wait(due_s - time.monotonic())
