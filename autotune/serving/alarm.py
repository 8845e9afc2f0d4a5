"""Tells, second by second, when a server must go back to its starting setting."""

import math
from collections.abc import Sequence

from autotune.measure.traffic import Traffic
from autotune.serving.limits import SPAN_S, TAIL_OVER_MEAN, LatencyLimit

_LATE_REQUESTS, _LATE_S = 3.0, 2.0
_RECENT_S = 200.0
_FEWEST_ALLOWED = 10.0  # late requests, over which the allowance is spread where traffic is thin
_BURN_BEFORE = 0.3  # that is assumed of the time before the first request
_SPENT, _CALM_S, _BURN_WHEN_SPENT = 0.9, 10.0, 0.15
_BAD_SPELL, _LEAST_USABLE = 25.0, 0.2  # late samples; a queue makes them come in clusters
_MOST_BURN, _THRIFT = 1.5, 1.2  # a limit whose allowance has been spared can afford more for a while
_LONGEST_BACKLOG_S, _SHORTEST_QUEUE = 2.0, 3


class _Allowance:
    """One limit's account of late requests: over the last minutes, and in the present spell.

    Where too little has been seen for a fair ratio, assumed requests with a modest burn make up the rest.
    """

    def __init__(self, limit: LatencyLimit) -> None:
        self.limit = limit
        self._excess = 0.0
        """Late requests beyond those allowed, in the present spell."""
        self._allowed = self._used = 0.0
        self._rate = 0.0
        """Samples a second. A gap between tokens is one, so a limit on those has little need of a reserve."""
        self._unseen, self._calm_s = 1.0, 0.0
        self.burn = _BURN_BEFORE
        """How much of its allowance the last minutes have used."""
        self.usable = 1.0
        """The share of what the limit allows that may be planned for. The rest is kept for one bad spell."""

    def add(self, tick: Traffic, rate: float) -> bool:
        """Take in a tick, and tell whether requests are running late now."""
        seen, share = self.limit.samples_in(tick), self.limit.allowed_share
        allowed, burn = (share * max(1.0, tick.requests), self.limit.burn(seen)) if seen else (0.0, 0.0)
        self._calm_s = 0.0 if burn > (0 if self.limit.level else 1) else self._calm_s + tick.seconds
        samples_each = max(1.0, seen.count / max(1.0, tick.requests)) if seen else 1.0
        self._rate += (rate * samples_each - self._rate) * min(1, tick.seconds / _RECENT_S)
        if self.limit.level:
            self.usable = max(_LEAST_USABLE, 1 / (1 + (_BAD_SPELL / (share * max(rate, self._rate) * SPAN_S)) ** 2))
        kept = math.exp(-tick.seconds / _RECENT_S)
        self._allowed, self._used = kept * self._allowed + allowed, kept * self._used + allowed * burn / self.usable
        self._unseen *= kept if self._allowed else 1
        assumed = max(self._unseen * share * rate * _RECENT_S, _FEWEST_ALLOWED - self._allowed)
        recent = (self._used + _BURN_BEFORE * assumed) / (self._allowed + assumed)
        self.burn = recent if self.limit.level else recent**TAIL_OVER_MEAN
        most = max(_LATE_REQUESTS, share * rate * _LATE_S)
        self._excess = self._excess + allowed * (burn - 1) if burn > 1 else self._excess / 2
        is_late = self._excess >= most * (1 - share)
        self._excess = min(self._excess, most)
        return is_late and burn > 1

    @property
    def is_spent(self) -> bool:
        return self.burn > _SPENT and self._calm_s < _CALM_S

    @property
    def affordable_burn(self) -> float:
        if self.burn > _SPENT:  # only a setting that makes next to no request late
            return self.usable * _BURN_WHEN_SPENT
        return self.usable * _MOST_BURN * math.exp(-_THRIFT * self.burn**2)


class Alarm:
    """Watches the limits and the queue."""

    def __init__(self, limits: Sequence[LatencyLimit]) -> None:
        self._allowances = [_Allowance(limit) for limit in limits]
        self._backlog_s = min([_LONGEST_BACKLOG_S, *(limit.limit_s for limit in limits if limit.kind != "itl")])

    def rings(self, tick: Traffic, waiting: float | None, rate: float) -> bool:
        """Take in a tick, and tell whether latency or the queue has risen. `rate` is in requests a second."""
        late = [allowance.add(tick, rate) for allowance in self._allowances]
        return any(late) or (waiting or 0) >= max(_SHORTEST_QUEUE, rate * self._backlog_s)

    @property
    def is_spent(self) -> bool:
        """Whether some limit can afford no more late requests, and has just had some."""
        return any(allowance.is_spent for allowance in self._allowances)

    @property
    def affordable_burns(self) -> list[float]:
        """For each limit, how much of what it allows the next window may use."""
        return [allowance.affordable_burn for allowance in self._allowances]
