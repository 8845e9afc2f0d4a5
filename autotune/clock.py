"""Tells the time, behind an interface that tests can replace."""

import time


class Clock:
    """The real clock."""

    def now(self) -> float:
        """Return seconds on the monotonic clock, which all processes of a host share."""
        return time.monotonic()

    def sleep(self, seconds: float) -> None:
        """Let this much time pass."""
        time.sleep(seconds)
