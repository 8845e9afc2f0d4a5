"""A job that was running before the tuner, and that the tuner can neither start nor stop."""

from autotune.job.child import Ending
from autotune.job.listener import Event, ProbeListener


class AttachedJob:
    last_words = ""

    def __init__(self, listener: ProbeListener) -> None:
        self._listener = listener
        self._ending: Ending | None = None

    def start(self) -> None:
        pass

    def stop(self, grace_s: float = 0) -> None:
        pass

    def poll(self) -> tuple[list[Event], Ending | None]:
        events = self._listener.drain()
        for event in events:
            if event.kind == "end":
                self._ending = Ending(0, event.at_s, event.at_s)
        return events, self._ending
