"""Follows a server's load, and notices within seconds when it jumps."""

import math
from collections import deque
from dataclasses import dataclass

from autotune.measure.traffic import Traffic

_LEVELS_A_DOUBLING = 2
_MEMORY_S, _MEMORY_REQUESTS = 60.0, 200
_JUMP = 2.0
_EVIDENCE = 6.0  # a logarithm of odds
_REQUESTS_FOR_SIZE, _TICKS_FOR_BURSTINESS = 400, 120
_MOST_TICKS = 1800
_SILENT_GAPS, _SHORTEST_SILENCE_S = 10, 3.0


def level_of(load: float) -> int:
    """Number the band that a load lies in. Each is 41% above the last."""
    return round(_LEVELS_A_DOUBLING * math.log2(load))


def load_of(level: float) -> float:
    """Return the load in the middle of a band."""
    return float(2 ** (level / _LEVELS_A_DOUBLING))


@dataclass
class _Cusum:
    """Page's test for a change in the rate of arrivals by some factor."""

    factor: float
    evidence: float = 0.0
    ticks: int = 0
    """Since the change, if there was one."""

    def add(self, requests: float, expected: float, burstiness: float) -> None:
        log_odds = requests * math.log(self.factor) - expected * (self.factor - 1)
        self.evidence = max(0.0, self.evidence + log_odds / burstiness)
        self.ticks = self.ticks + 1 if self.evidence else 0


class LoadTracker:
    """The load since its last jump: the present rate of requests, times their usual size."""

    def __init__(self) -> None:
        self._ticks: deque[tuple[float, float]] = deque()
        self.seconds = self.requests = 0.0
        """That the estimate rests on."""
        self._work = self._sized_requests = 0.0
        self._burstiness, self._last_requests = 1.0, 0.0
        self._tests = _Cusum(_JUMP), _Cusum(1 / _JUMP)
        self._silent_s = 0.0

    @property
    def rate(self) -> float:
        """Requests a second."""
        return max(self.requests, 0.5) / self.seconds

    @property
    def load(self) -> float:
        """Work a second."""
        return self.rate * (self._work / self._sized_requests if self._work and self._sized_requests else 1)

    @property
    def error(self) -> float:
        """The relative standard error of the load."""
        return math.sqrt(max(1.0, self._burstiness) / max(self.requests, 1))

    @property
    def is_silent(self) -> bool:
        """Whether nothing has been counted for longer than the load explains."""
        gap_s = max(1.0, self._burstiness) / self.rate
        return self.requests < 1 or self._silent_s > max(_SHORTEST_SILENCE_S, _SILENT_GAPS * gap_s)

    def add(self, tick: Traffic) -> int:
        """Take in the latest second or so. Return 1 if the load has jumped up, -1 if down, and else 0."""
        self._silent_s = 0.0 if tick.requests or tick.work else self._silent_s + tick.seconds
        if self._silent_s and self._ticks and self.is_silent and self.requests >= 1:
            self._forget_until(0)
        jump = self._jump_in(tick) if self._ticks else 0
        kept = math.exp(-tick.requests / _REQUESTS_FOR_SIZE)
        self._work, self._sized_requests = kept * self._work + tick.work, kept * self._sized_requests + tick.requests
        if not self.requests:  # the silence before the first request is no part of the load
            self._forget_until(1)
        self._ticks.append((tick.seconds, tick.requests))
        self.seconds, self.requests = self.seconds + tick.seconds, self.requests + tick.requests
        while (self.seconds > _MEMORY_S and self.requests > _MEMORY_REQUESTS) or len(self._ticks) > _MOST_TICKS:
            self._forget_until(len(self._ticks) - 1)
        return jump

    def _jump_in(self, tick: Traffic) -> int:
        expected = self.rate * tick.seconds
        for test, direction in zip(self._tests, (1, -1), strict=True):
            test.add(tick.requests, expected * (1 + direction * self.error / 2), max(1.0, self._burstiness))
        # From successive ticks, so that a jump counts once. It is 1 where requests come independently.
        scatter = (tick.requests - self._last_requests) ** 2 / max(1.0, 2 * expected)
        self._burstiness += (min(scatter, 10 * max(1.0, self._burstiness)) - self._burstiness) / _TICKS_FOR_BURSTINESS
        self._last_requests = tick.requests
        for test, direction in zip(self._tests, (1, -1), strict=True):
            if test.evidence > _EVIDENCE:
                self._forget_until(test.ticks - 1)
                self._tests = _Cusum(_JUMP), _Cusum(1 / _JUMP)
                return direction
        return 0

    def _forget_until(self, ticks_left: int) -> None:
        while len(self._ticks) > ticks_left:
            seconds, requests = self._ticks.popleft()
            self.seconds, self.requests = self.seconds - seconds, self.requests - requests
