"""Decides whether a loss that a job prints as NaN speaks against the setting in force."""

from collections.abc import Callable

from autotune.measure.observer import Observer

_ACTING_S = 1.0  # for the start to be back in force


class NanJudge:
    """Tells a NaN that a setting may have caused from one that the job prints anyway."""

    def __init__(self, observer: Observer, wait_at_start: Callable[[Callable[[], bool]], None]) -> None:
        self._observer, self._wait_at_start = observer, wait_at_start
        self._own: set[str] = set()

    def accept_those_so_far(self) -> None:
        """Take the losses that were NaN so far for the job's own."""
        self._own |= self._observer.steps.nans.keys()

    def is_failure(self, *, at_start: bool) -> bool:
        """Judge the NaNs that are new. A loss that was never a number is watched at the start, without a relaunch."""
        steps = self._observer.steps
        if not (new := steps.nans.keys() - self._own):
            return False
        if new & steps.turned_nan or not (at_start or self._recurs_at_start(new)):
            return True
        self.accept_those_so_far()
        return False

    def _recurs_at_start(self, losses: set[str]) -> bool:
        """Wait for as long as the job has run, since it printed these within that time. Its end clears them too."""
        steps, clock = self._observer.steps, self._observer.clock
        acting_s = clock.now() + _ACTING_S
        self._wait_at_start(lambda: clock.now() > acting_s)
        before, until_s = steps.nans.copy(), 2 * clock.now() - (self._observer.started_s or 0)

        def recurs() -> bool:
            return all(steps.nans[loss] > before[loss] for loss in losses)

        self._wait_at_start(lambda: recurs() or clock.now() > until_s)
        return recurs() or not self._observer.running
