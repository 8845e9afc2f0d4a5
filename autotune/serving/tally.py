"""Adds up a run of any length in flat memory: its totals, its five-minute spans and its timeline."""

from collections import Counter, deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import reduce

from autotune.hardware.knobs import Setting
from autotune.measure.traffic import Traffic
from autotune.serving.limits import SPAN_S, LatencyLimit
from autotune.space.space import Key, key_of
from autotune.store.serving import Point

_FIRST_STRETCH_S, _MOST_STRETCHES = 5.0, 240
_RECENT_TICKS = 10


def point_of(setting: Setting, traffic: Traffic, limits: Sequence[LatencyLimit], **more: float | None) -> Point:
    """Sum up some traffic under a setting."""
    latencies_s = {limit.statistic: limit.value_s(seen) for limit in limits if (seen := limit.samples_in(traffic))}
    figures = {"seconds": traffic.seconds, "load": traffic.load, "power_w": traffic.power_w, "latencies_s": latencies_s}
    return Point.model_validate({"setting": setting, **figures, **more})


@dataclass
class _Stretch:
    at_s: float
    traffic: Traffic = field(default_factory=Traffic)
    held_s: Counter[Key] = field(default_factory=Counter)

    def add(self, other: "_Stretch") -> "_Stretch":
        self.traffic = self.traffic.plus(other.traffic)
        self.held_s += other.held_s
        return self

    @property
    def setting(self) -> Setting:
        return dict(self.held_s.most_common(1)[0][0])


class Tally:
    """What a server has done, and used, so far."""

    def __init__(self, limits: Sequence[LatencyLimit]) -> None:
        self._limits = limits
        self.total, self.saved_j = Traffic(), 0.0
        self.spans = self.spans_missed = 0
        self.misses = dict.fromkeys((limit.statistic for limit in limits), 0)
        """Of spans, for each limit."""
        self._span: _Stretch | None = None
        self._stretches: list[_Stretch] = []
        self._stretch_s = _FIRST_STRETCH_S
        self._recent: deque[_Stretch] = deque(maxlen=_RECENT_TICKS)

    def add(self, tick: Traffic, setting: Setting, power_ratio: float, now_s: float) -> Point | None:
        """Count a tick, whose power is estimated at `power_ratio` times the start's. Returns the span that it ends."""
        if not tick.seconds:
            return None
        self.total = self.total.plus(tick)
        self.saved_j += tick.joules * (1 / power_ratio - 1)
        held_s: Counter[Key] = Counter({key_of(setting): tick.seconds})
        latest = _Stretch(now_s - tick.seconds, tick, held_s)
        self._extend_timeline(latest)
        self._recent.append(latest)
        self._span = (self._span or _Stretch(latest.at_s)).add(latest)
        return self.close_span() if self._span.traffic.seconds >= SPAN_S else None

    def close_span(self) -> Point | None:
        """Judge the present span, and return it. One that has no latencies for some limit does not count."""
        span, self._span = self._span, None
        if not span or not all(limit.samples_in(span.traffic) for limit in self._limits):
            return None
        missed = {limit.statistic for limit in self._limits if limit.is_missed_in(span.traffic)}
        self.spans, self.spans_missed = self.spans + 1, self.spans_missed + (1 if missed else 0)
        for statistic in missed:
            self.misses[statistic] += 1
        return point_of(span.setting, span.traffic, self._limits, at_s=span.at_s)

    def _extend_timeline(self, latest: _Stretch) -> None:
        if not self._stretches or self._stretches[-1].traffic.seconds >= self._stretch_s:
            if len(self._stretches) == _MOST_STRETCHES:
                pairs = zip(self._stretches[::2], self._stretches[1::2], strict=True)
                self._stretches, self._stretch_s = [first.add(second) for first, second in pairs], 2 * self._stretch_s
            self._stretches.append(_Stretch(latest.at_s))
        self._stretches[-1].add(latest)

    def latest(self) -> Point | None:
        """Return the last few ticks as one point, if there have been any."""
        if not self._recent:
            return None
        recent = reduce(_Stretch.add, self._recent, _Stretch(self._recent[0].at_s))
        return point_of(recent.setting, recent.traffic, self._limits)

    def timeline(self) -> list[Point]:
        """Return the whole run in at most 240 points."""
        return [point_of(each.setting, each.traffic, self._limits, at_s=each.at_s) for each in self._stretches]
