"""Records energy as a function of time, from its ticks: the moments at which a counter advances."""

import math
import time
from bisect import bisect_left
from collections import deque
from collections.abc import Callable, Sequence
from statistics import fmean

from autotune.hardware.driver_calls import side_by_side
from autotune.hardware.meters import CounterJumpedError, Meter, SlowMeter

_FINE_BRACKET_S = 0.06  # a tick that is placed within this long is always worth keeping
_BRACKET_GROWTH = 1.25
_RECENT_TICKS = 30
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
        self.unmetered_s = 0.0
        """About how much time those jumps have hidden."""
        self._false_j = 0.0
        self._polled: tuple[float, float] | None = None
        self._last_bracket_s = 0.0
        self._kept_brackets_s: deque[float] = deque(maxlen=_RECENT_TICKS)

    def poll(self, now: Callable[[], float]) -> None:
        """Read the meter, and record a tick if it has advanced. `now` is asked once the answer is in."""
        try:
            joules = self.meter.read()
        except CounterJumpedError:
            self.broke_s, joules = now(), None
            self.unmetered_s += self.meter.tick_s
        if joules is None:
            return
        now_s = now()
        before, self._polled = self._polled, (now_s, joules)
        if before is None or joules == before[1]:
            return
        gap_s = now_s - before[0]
        if joules - before[1] > _MOST_PLAUSIBLE_W * (gap_s + 2 * self.meter.tick_s + 1):
            self.broke_s = now_s
            self.unmetered_s += max(gap_s, self.meter.tick_s)
            self._false_j += joules - before[1]
        bracket_s = min(gap_s, self.meter.tick_s)  # the tick came at some moment within this long before now
        # After one late poll, the next tick is placed better. Where all are late, coarse ticks must do.
        if bracket_s < max(_FINE_BRACKET_S, _BRACKET_GROWTH * self._last_bracket_s):
            self.times_s.append(now_s - bracket_s / 2)
            self.joules.append(joules - self._false_j)
            self._kept_brackets_s.append(bracket_s)
        self._last_bracket_s = bracket_s

    @property
    def timing_error_s(self) -> float:
        """The standard error of a recent tick's time, which is equally likely anywhere in its bracket."""
        return math.sqrt(fmean(bracket_s**2 for bracket_s in self._kept_brackets_s or [0.0]) / 12)

    def at(self, at_s: float) -> float:
        """Return the counter's joules at a moment, interpolated between ticks."""
        i = min(max(bisect_left(self.times_s, at_s), 1), len(self.times_s) - 1)
        share = (at_s - self.times_s[i - 1]) / (self.times_s[i] - self.times_s[i - 1])
        return self.joules[i - 1] + share * (self.joules[i] - self.joules[i - 1])

    def thin(self, start_s: float, end_s: float) -> None:
        """Forget the ticks between two moments, except those on either side of each."""
        cut = slice(bisect_left(self.times_s, start_s) + 2, max(0, bisect_left(self.times_s, end_s) - 2))
        del self.times_s[cut], self.joules[cut]


class EnergyLog:
    """The ticks of all of a machine's meters."""

    def __init__(self, meters: Sequence[Meter]) -> None:
        self.traces: list[Trace] = []
        self.use(meters)

    def use(self, meters: Sequence[Meter]) -> None:
        """Follow these meters from now on. Those that were followed before keep their ticks."""
        known = {id(trace.meter): trace for trace in self.traces}
        self.traces = [known.get(id(meter)) or Trace(meter) for meter in meters]
        self.tick_s = max((meter.tick_s for meter in meters), default=0.0)

    def poll(self, now_s: float) -> None:
        """Read every meter. Slow ones are read side by side, and each is stamped with the time of its own answer."""
        began_s = time.monotonic()
        slow = [trace for trace in self.traces if isinstance(trace.meter, SlowMeter)]
        for trace in self.traces:
            if trace not in slow:
                trace.poll(lambda: now_s)
        if slow:
            side_by_side(lambda trace: trace.poll(lambda: now_s + time.monotonic() - began_s), slow)

    @property
    def timing_error_s(self) -> float:
        """The standard error of a tick's time, for the meter whose recent ticks are placed worst.

        Mean power over a stretch has two such ends, so its relative error is `sqrt(2) * timing_error_s / length_s`.
        """
        return max((trace.timing_error_s for trace in self.traces), default=0.0)

    def pause_s(self, now_s: float) -> float:
        """Return how long no meter needs a poll. Only the moments before a slow counter's next tick need watching."""
        due_s = (
            t.times_s[-1] + t.meter.tick_s - _EARLY_S - now_s if t.times_s else 0
            for t in self.traces
            if t.meter.tick_s > _EARLY_S
        )
        return min(max(min(due_s, default=_EARLY_S), _SHORTEST_PAUSE_S), _LONGEST_PAUSE_S)

    def lagging(self, at_s: float) -> list[str]:
        """Return the domains whose counters have not yet advanced past this moment."""
        return [t.meter.domain for t in self.traces if len(t.times_s) < 2 or t.times_s[-1] < at_s]

    def all_ticked_s(self, after_s: float) -> float:
        """Return when every counter had advanced after a moment. Earlier energy may be of an earlier setting."""
        return max((trace.times_s[bisect_left(trace.times_s, after_s)] for trace in self.traces), default=after_s)

    def broken(self, since_s: float) -> list[str]:
        """Return the domains whose counters have jumped or lost energy since a moment."""
        return [t.meter.domain for t in self.traces if t.broke_s is not None and t.broke_s >= since_s]

    def between(self, start_s: float, end_s: float) -> dict[str, float]:
        """Return the joules used between two moments, by domain."""
        return {trace.meter.domain: trace.at(end_s) - trace.at(start_s) for trace in self.traces}

    def thin(self, start_s: float, end_s: float) -> None:
        """Forget every meter's ticks between two moments, to keep memory flat."""
        for trace in self.traces:
            trace.thin(start_s, end_s)
