"""A job that was running before the tuner, and that the tuner can neither start nor stop."""

from autotune.measure.feed import Event, Feed
from autotune.measure.job import Ending


class AttachedJob:
    last_words = ""

    def __init__(self, feed: Feed) -> None:
        self._feed = feed
        self._ending: Ending | None = None

    def start(self) -> None:
        pass

    def stop(self, grace_s: float = 0) -> None:
        pass

    def poll(self) -> tuple[list[Event], Ending | None]:
        events = self._feed.drain()
        for event in events:
            if event.kind == "end":
                self._ending = Ending(0, event.at_s, event.at_s)
        return events, self._ending
