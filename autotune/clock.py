"""Time, behind an interface that tests can drive."""

import time


class Clock:
    def now(self) -> float:
        """Seconds on the monotonic clock, which all processes of a host share."""
        return time.monotonic()

    def sleep(self, seconds: float) -> None:
        time.sleep(seconds)
