"""Notices metrics that answer, and yet do not tell what the server does."""

from collections.abc import Sequence

from autotune.measure.traffic import Traffic
from autotune.serving.limits import LatencyLimit

_MANY_REQUESTS = 50
_LUMP_REQUESTS, _SILENCE_S, _BUSY, _REMEMBERED_S = 8, 3.0, 0.1, 31.0


class Doubts:
    """Checks each tick against the ones before it."""

    def __init__(self, limits: Sequence[LatencyLimit]) -> None:
        self._unjudged = dict.fromkeys(limits, 0.0)
        """For each limit, the requests since its histogram last counted one."""
        self._requests_while_idle = self._lumpy_for_s = 0.0
        self._silence = Traffic()

    def about(self, tick: Traffic) -> str | None:
        """Take in a tick, and say why nothing can be decided from it, if that is so."""
        for limit, requests in self._unjudged.items():
            self._unjudged[limit] = 0 if limit.samples_in(tick) else requests + tick.requests
        self._requests_while_idle = 0 if tick.busy_s else self._requests_while_idle + tick.requests
        worked_unseen = self._silence.seconds >= _SILENCE_S and self._silence.busy > _BUSY
        is_lump = worked_unseen and tick.requests >= _LUMP_REQUESTS
        self._lumpy_for_s = _REMEMBERED_S if is_lump else self._lumpy_for_s - tick.seconds
        self._silence = Traffic() if tick.requests or tick.work else self._silence.plus(tick)

        if stale := next((limit for limit, requests in self._unjudged.items() if requests > _MANY_REQUESTS), None):
            return f"Requests come, but the histogram for {stale} counts none."
        if self._requests_while_idle > _MANY_REQUESTS:
            return "The server works while these GPUs are idle. Check --gpus."
        if self._lumpy_for_s > 0:
            return "The metrics move only every few seconds, which is too slow to steer by. Is a cache in between?"
        return None
