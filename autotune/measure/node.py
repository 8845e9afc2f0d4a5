"""Learns from a node meter what the node draws beyond the parts that we meter, and the job's share of that."""

import math
import os
from bisect import bisect_left
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from statistics import median

from autotune.clock import Clock
from autotune.hardware.inventory import slurm_job
from autotune.hardware.knobs import part_of
from autotune.hardware.node_meter import NodeMeter
from autotune.measure.energy import EnergyLog
from autotune.measure.node_fit import Rest, Sample, fit_rest, timings_for

_LEAD_S = 0.8  # a reading that comes sooner than this after a full interval mostly shows what went before
_FIRST_ESTIMATE_S = 2.0  # after a full interval
_LONGEST_PENDING_S = 6.0
_NEIGHBOURS_PERIOD_S = 0.25
_LONGEST_POLL_GAP_S = 0.5
_MOST_SAMPLES = 64
_STEADY_W, _MOVED_W, _MOVED_SHARE = 15.0, 30.0, 0.05
_STUCK_S = 8.0
_GOOD_ERROR_W, _USABLE_ERROR_W, _USABLE_ERROR_SHARE = 5.0, 15.0, 0.2


class _History:
    """The recent energy of all metered parts together. The energy log itself is thinned too soon for a slow meter."""

    def __init__(self, start_s: float, keep_s: float) -> None:
        self.start_s, self._keep_s = start_s, keep_s
        self._times_s, self._joules = [start_s], [0.0]

    @property
    def end_s(self) -> float:
        return self._times_s[-1]

    def extend(self, end_s: float, joules: float) -> None:
        self._times_s.append(end_s)
        self._joules.append(self._joules[-1] + joules)
        while self._times_s[1] < end_s - self._keep_s:
            del self._times_s[0], self._joules[0]

    def mean_w(self, end_s: float, window_s: float) -> float:
        """Return the mean power in a window. One that begins before the history does is moved up to its start."""
        start_s = max(end_s - window_s, self._times_s[0])
        end_s = min(start_s + window_s, self.end_s)
        return (self._at(end_s) - self._at(start_s)) / (end_s - start_s)

    def _at(self, at_s: float) -> float:
        i = max(bisect_left(self._times_s, at_s), 1)
        share = (at_s - self._times_s[i - 1]) / (self._times_s[i] - self._times_s[i - 1])
        return self._joules[i - 1] + share * (self._joules[i] - self._joules[i - 1])


@dataclass
class _Held:
    """The value that the meter shows, and the range of the metered power since it appeared."""

    node_w: float
    low_w: float = math.inf
    high_w: float = -math.inf
    moved_s: float = math.inf
    """When the metered power had moved so far that the value should have changed."""
    overdue_s: float = 0.0
    """For how long after that the value was still shown."""

    def note(self, at_s: float, metered_w: float) -> None:
        self.low_w, self.high_w = min(self.low_w, metered_w), max(self.high_w, metered_w)
        if self.high_w - self.low_w > max(_MOVED_W, _MOVED_SHARE * self.node_w):
            self.moved_s = min(self.moved_s, at_s)
            self.overdue_s = at_s - self.moved_s


def _slurm_cpu_share() -> float | None:
    """Return the job's part of the node's CPUs, in a Slurm job that does not have them all."""
    if not slurm_job():
        return None
    given = os.environ.get("SLURM_CPUS_ON_NODE", "")
    cpus = int(given) if given.isdecimal() else len(os.sched_getaffinity(0))  # sudo drops Slurm's variables
    share = cpus / (os.cpu_count() or 1)
    return share if 0 < share < 1 else None


class NodeDraw:
    """Watches a node meter beside the job's own meters. Call `poll` many times a second while the job runs.

    `neighbours` gives the count and the summed watts of other people's busy GPUs. It is asked four times a second.
    """

    def __init__(
        self, meter: NodeMeter, energy: EnergyLog, clock: Clock, neighbours: Callable[[], tuple[int, float]]
    ) -> None:
        self.meter = meter
        self._energy, self._clock, self._neighbours = energy, clock, neighbours
        self._timings = timings_for(meter.interval_s)
        self._cpu_share = _slurm_cpu_share()
        self._neighbour_count, self._neighbour_w, self._neighbours_asked_s = 0, 0.0, -math.inf
        self._polled_s = -math.inf
        self._shown_w: float | None = None
        self._start_afresh([], clock.now())

    def poll(self) -> None:
        """Take in the meter's reading and the metered energy since the last call."""
        now_s = self._clock.now()
        if (domains := [trace.meter.domain for trace in self._energy.traces]) != self._domains:
            self._start_afresh(domains, now_s)
        if now_s - self._neighbours_asked_s >= _NEIGHBOURS_PERIOD_S:
            self._neighbour_count, self._neighbour_w = self._neighbours()
            self._neighbours_asked_s = now_s
        if (node_w := self.meter.read()) is not None:
            watched = self._shown_w is not None and now_s - self._polled_s < _LONGEST_POLL_GAP_S
            self._readings.append((now_s, node_w, watched and node_w != self._shown_w))
        self._shown_w, self._polled_s = node_w, now_s
        self._extend_history(now_s)
        while self._readings and self._readings[0][0] <= self._history.end_s:
            self._take(*self._readings.popleft())

    def share_w(self) -> float | None:
        """Return the job's share of the unmetered watts. None while it is unknown, or the meter is implausible."""
        rest = self._rest()
        return rest.watts * self._share() if rest and not self.trouble else None

    def error_w(self) -> float:
        """Return the standard error of `share_w`, which is infinite while there is no estimate."""
        rest = self._rest()
        return rest.error_w * self._share() if rest and not self.trouble else math.inf

    @property
    def pending(self) -> bool:
        """Whether waiting a few more seconds should give a first estimate."""
        quick = self.meter.interval_s + _FIRST_ESTIMATE_S < _LONGEST_PENDING_S
        return quick and self._young() and not self.meter.trouble and self.trouble is not None

    @property
    def trouble(self) -> str | None:
        """Why there is no estimate. None when there is one."""
        if cause := self._why_unknown():
            return self.meter.trouble or f"The node meter ({self.meter.name}) {cause}"
        return None

    def _start_afresh(self, domains: list[str], now_s: float) -> None:
        self._domains, self._began_s = domains, now_s
        self._samples: deque[Sample] = deque(maxlen=_MOST_SAMPLES)
        self._fitted: Rest | None = None
        self._held: _Held | None = None
        self._seen_change = self._settled = False
        self._restart_history(now_s)

    def _restart_history(self, now_s: float) -> None:
        reach_s = max(timing.lag_s + timing.window_s for timing in self._timings)
        self._history, self._next_s = _History(now_s, reach_s + 1), now_s
        self._readings: deque[tuple[float, float, bool]] = deque(maxlen=100)
        """When, the watts, and whether they had just changed. Each waits until the history reaches it."""

    def _extend_history(self, now_s: float) -> None:
        """Add the time up to an earlier poll, once every energy counter has advanced past that."""
        start_s, end_s = self._history.end_s, self._next_s
        if self._energy.broken(start_s):
            self._restart_history(now_s)
        elif not self._energy.lagging(end_s):
            if end_s > start_s:
                own_j = sum(self._energy.between(start_s, end_s).values())
                self._history.extend(end_s, own_j + self._neighbour_w * (end_s - start_s))
            self._next_s = now_s

    def _take(self, at_s: float, node_w: float, changed: bool) -> None:
        """Make a sample of a reading whose age is known, or does not matter."""
        interval_s = self.meter.interval_s
        if at_s - self._history.start_s < interval_s + _LEAD_S:
            return
        if not self._held or self._held.node_w != node_w:
            self._held = _Held(node_w)
        self._held.note(at_s, self._history.mean_w(at_s, max(interval_s, 1.0)))
        if changed and not self._seen_change:
            self._seen_change = True
            self._forget_if_stale(self._sample(at_s, node_w))
        since_s = at_s - self._samples[-1].at_s if self._samples else math.inf
        if changed:
            due = since_s >= max(0.4, interval_s / 20)
        else:  # a value that stays may be an old one, which is as good only while the power is steady
            due = since_s >= 1.2 * max(interval_s, 1.0) and self._held.high_w - self._held.low_w < _STEADY_W
        if due or not self._samples:
            self._samples.append(self._sample(at_s, node_w))
            self._fitted = None
            if self._young() and len(self._samples) > 1 and (rest := self._rest()):
                self._settled |= rest.error_w <= _GOOD_ERROR_W

    def _sample(self, at_s: float, node_w: float) -> Sample:
        return Sample(at_s, node_w, [self._history.mean_w(at_s - t.lag_s, t.window_s) for t in self._timings])

    def _forget_if_stale(self, first_fresh: Sample) -> None:
        """Drop the samples of the meter's first value, whose age is unknown, if no timing reconciles the next."""
        if not self._samples:
            return
        last = self._samples[-1]
        rises_w = (after_w - before_w for before_w, after_w in zip(last.metered_w, first_fresh.metered_w, strict=True))
        if all(abs(first_fresh.node_w - last.node_w - rise_w) > _STEADY_W for rise_w in rises_w):
            self._samples.clear()
            self._settled = False

    def _rest(self) -> Rest | None:
        """Estimate the unmetered watts. The fit is made on demand, so that polling stays cheap."""
        if self._samples and not self._fitted:
            self._fitted = fit_rest(list(self._samples), self._timings, self.meter.interval_s)
        return self._fitted

    def _young(self) -> bool:
        return self._clock.now() - self._began_s < _LONGEST_PENDING_S

    def _patience_s(self) -> float:
        """Return how long a value may outlast a change of power before the meter counts as stuck."""
        gaps_s = [after.at_s - before.at_s for before, after in pairwise(self._samples)]
        return max(_STUCK_S + self.meter.interval_s, 2 * median(gaps_s or [0]))

    def _why_unknown(self) -> str | None:
        instead = "Give --static-power instead."
        needed_s = self.meter.interval_s + _FIRST_ESTIMATE_S
        if self._clock.now() - self._began_s < needed_s:
            return f"needs to see about {needed_s:.0f} s of the job. Let it run longer, or give --static-power."
        if not (rest := self._rest()):
            return f"has given no reading to compare with the job's. {instead}"
        if self._held and self._held.overdue_s > self._patience_s():
            return f"is stuck at {self._held.node_w:.0f} W while the job's power changes. {instead}"
        if not rest.follows:
            return f"does not rise and fall with the job's power. {instead}"
        if self._young() and not self._settled:
            return "has not settled yet. Let the job run longer, or give --static-power."
        if rest.error_w > max(_USABLE_ERROR_W, _USABLE_ERROR_SHARE * abs(rest.watts)):
            return f"is too unsteady: it leaves {rest.watts:.0f} W, give or take {rest.error_w:.0f} W. {instead}"
        if rest.watts <= 0:
            return f"reads {-rest.watts:.0f} W less than the metered parts, so it misses some of the node. {instead}"
        return None

    def _share(self) -> float:
        """Return the job's part of the node. A job without a GPU counts as one beside the neighbours' GPUs."""
        own_gpus = max(1, sum(part_of(domain) == "gpu" for domain in self._domains))
        return self._cpu_share or own_gpus / (own_gpus + self._neighbour_count)
