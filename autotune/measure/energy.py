"""Energy as a function of time, from the moments at which each counter advances."""

from bisect import bisect_left
from collections.abc import Sequence

from autotune.hardware.meters import CounterBroke, Meter

_LONGEST_POLL_GAP_S = 0.06  # after a longer gap we cannot tell when a slow counter advanced
_SHORTEST_PAUSE_S, _EARLY_S, _LONGEST_PAUSE_S = 0.012, 0.024, 0.04
_MOST_PLAUSIBLE_W = 5000.0


class Trace:
    """One meter's ticks. Between two of them, power is taken as constant."""

    def __init__(self, meter: Meter) -> None:
        self.meter = meter
        self.times_s: list[float] = []
        self.joules: list[float] = []
        self.broke_s: float | None = None
        """When the counter last jumped or lost energy."""
        self._polled: tuple[float, float] | None = None

    def poll(self, now_s: float) -> None:
        try:
            joules = self.meter.read()
        except CounterBroke:
            self.broke_s, joules = now_s, None
        if joules is None:
            return
        before, self._polled = self._polled, (now_s, joules)
        if before is None or joules == before[1]:
            return
        gap_s = now_s - before[0]
        if joules - before[1] > _MOST_PLAUSIBLE_W * (gap_s + 2 * self.meter.tick_s + 1):
            self.broke_s = now_s
        if min(gap_s, self.meter.tick_s) < _LONGEST_POLL_GAP_S:
            self.times_s.append(now_s - min(gap_s, self.meter.tick_s) / 2)
            self.joules.append(joules)

    def at(self, at_s: float) -> float:
        i = min(max(bisect_left(self.times_s, at_s), 1), len(self.times_s) - 1)
        share = (at_s - self.times_s[i - 1]) / (self.times_s[i] - self.times_s[i - 1])
        return self.joules[i - 1] + share * (self.joules[i] - self.joules[i - 1])

    def thin(self, start_s: float, end_s: float) -> None:
        """Forgets the ticks between two moments, but for those on either side of each."""
        cut = slice(bisect_left(self.times_s, start_s) + 2, max(0, bisect_left(self.times_s, end_s) - 2))
        del self.times_s[cut], self.joules[cut]


class EnergyLog:
    def __init__(self, meters: Sequence[Meter]) -> None:
        self.traces = [Trace(meter) for meter in meters]
        self.tick_s = max((meter.tick_s for meter in meters), default=0.0)

    def poll(self, now_s: float) -> None:
        for trace in self.traces:
            trace.poll(now_s)

    def pause_s(self, now_s: float) -> float:
        """How long no meter needs a poll. Only the moments before a slow counter's next tick need close watching."""
        due_s = (
            t.times_s[-1] + t.meter.tick_s - _EARLY_S - now_s if t.times_s else 0
            for t in self.traces
            if t.meter.tick_s > _EARLY_S
        )
        return min(max(min(due_s, default=_EARLY_S), _SHORTEST_PAUSE_S), _LONGEST_PAUSE_S)

    def lagging(self, at_s: float) -> list[str]:
        """The domains whose counters have not yet advanced past this moment."""
        return [t.meter.domain for t in self.traces if len(t.times_s) < 2 or t.times_s[-1] < at_s]

    def all_ticked_s(self, after_s: float) -> float:
        """When every counter had first advanced after a moment. Energy before that may be of an earlier setting."""
        return max((trace.times_s[bisect_left(trace.times_s, after_s)] for trace in self.traces), default=after_s)

    def broken(self, since_s: float) -> list[str]:
        return [t.meter.domain for t in self.traces if t.broke_s is not None and t.broke_s >= since_s]

    def between(self, start_s: float, end_s: float) -> dict[str, float]:
        """Joules by domain."""
        return {trace.meter.domain: trace.at(end_s) - trace.at(start_s) for trace in self.traces}

    def thin(self, start_s: float, end_s: float) -> None:
        for trace in self.traces:
            trace.thin(start_s, end_s)
