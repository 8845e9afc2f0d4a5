"""Follows a job that was running before the tuner."""

from autotune.job.child import Ending
from autotune.job.listener import Event, ProbeListener


class AttachedJob:
    """A job whose events we receive, but which we can neither start nor stop."""

    last_words = ""

    def __init__(self, listener: ProbeListener) -> None:
        self._listener = listener
        self._ending: Ending | None = None

    def start(self) -> None:
        """Do nothing: the job is already running."""

    def stop(self, grace_s: float = 0) -> None:
        """Do nothing: the job is not ours to stop."""

    def poll(self) -> tuple[list[Event], Ending | None]:
        """Return the new events, and the job's ending once it has reported one."""
        events = self._listener.drain()
        for event in events:
            if event.kind == "end":
                self._ending = Ending(0, event.at_s, event.at_s)
        return events, self._ending
