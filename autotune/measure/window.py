"""Pace between step ends and power between counter ticks, over one window."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from statistics import fmean, median, pstdev, stdev
from typing import NamedTuple

from autotune.measure.energy import EnergyLog
from autotune.measure.reading import Reading
from autotune.measure.steps import Mark

_SHORTEST_SPAN_S = 0.04  # shorter steps are timed in groups: their ends are seen with a few milliseconds of jitter
_PAUSE_FACTOR = 3.0
_POWER_BATCHES = 4
_SMALLEST_ERROR = 0.003


class Span(NamedTuple):
    start_s: float
    end_s: float
    work: float

    @property
    def length_s(self) -> float:
        return self.end_s - self.start_s


class Window:
    """The stretches of plain steps among some marks. Pauses, such as checkpoints, are left out."""

    def __init__(self, marks: Sequence[Mark]) -> None:
        spans: list[Span] = []
        start_s, work = (marks[0].at_s if marks else 0.0), 0.0
        for mark in marks[1:]:
            work += mark.work
            if mark.clean and mark.at_s - start_s >= _SHORTEST_SPAN_S:
                spans.append(Span(start_s, mark.at_s, work))
            elif mark.clean:
                continue
            start_s, work = mark.at_s, 0.0
        typical = median(span.length_s / span.work for span in spans) if spans else 0.0
        self.spans = [span for span in spans if span.length_s / span.work <= _PAUSE_FACTOR * typical]
        self.length_s = sum(span.length_s for span in self.spans)
        self._marks = marks

    @property
    def time_s(self) -> float:
        return self.length_s / sum(span.work for span in self.spans)

    @property
    def time_error(self) -> float:
        time_s = self.time_s
        misses = [span.length_s - time_s * span.work for span in self.spans]
        return stdev(misses) * math.sqrt(len(misses)) / self.length_s

    def reading(self, energy: EnergyLog, counters: Mapping[str, float]) -> Reading:
        """Needs two spans, and counters that have advanced past the last one."""
        joules = [energy.between(span.start_s, span.end_s) for span in self.spans]
        watts = {domain: sum(each[domain] for each in joules) / self.length_s for domain in joules[0]}
        batches = min(_POWER_BATCHES, len(joules))
        edges = pairwise(len(joules) * i // batches for i in range(batches + 1))
        powers_w = [
            sum(sum(each.values()) for each in joules[a:b]) / sum(span.length_s for span in self.spans[a:b])
            for a, b in edges
        ]
        steps_s = [(mark.at_s - last.at_s) / mark.work for last, mark in pairwise(self._marks) if mark.clean]
        return Reading(
            self.time_s,
            watts,
            max(self.time_error, _SMALLEST_ERROR),
            max(stdev(powers_w) / math.sqrt(batches) / (fmean(powers_w) or 1), _SMALLEST_ERROR),
            counters=counters,
            duration_s=self.length_s,
            spread=pstdev(steps_s) / fmean(steps_s),
        )


@dataclass(frozen=True)
class Sizing:
    """A window is as long as the noise demands, between two bounds. Long steps stretch it to hold a few."""

    shortest_s: float = 1.0
    longest_s: float = 3.0
    time_error: float = 0.007

    def suffices(self, window: Window) -> bool:
        if window.length_s < self.shortest_s or len(window.spans) < (2 if window.length_s > 4 * self.longest_s else 3):
            return False
        long_enough = window.length_s >= self.longest_s and (len(window.spans) >= 6 or window.length_s > 30)
        return long_enough or window.time_error <= self.time_error
