"""Sorts a job's long steps into those that belong to its cycle and rare pauses, such as checkpoints."""

from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import NamedTuple

from autotune.measure.tracks import Mark

_LONG_FACTOR = 3.0
_SHORTEST_PAUSE_S = 0.15
_REACH_S, _REACH_STEPS = 4.0, 8  # a long step that comes again within either belongs to the cycle
_SAME_EVENT_STEPS = 3
_START_UP_STEPS = 5
_LARGEST_RARE_SHARE, _LONGEST_CYCLE_S = 1 / 3, 20.0  # pauses that take more of the time are measured as a cycle
_LAPSE_CYCLES = 6
_PACE_MEMORY = 0.95


class Step(NamedTuple):
    """The time between two step ends, and the work done in it."""

    start_s: float
    end_s: float
    work: float

    @property
    def length_s(self) -> float:
        return self.end_s - self.start_s


def steps_between(marks: Sequence[Mark]) -> list[Step]:
    """List the steps that marks enclose. Start-up and compilation are no part of the job."""
    return [Step(last.at_s, mark.at_s, mark.work) for last, mark in pairwise(marks) if mark.clean]


@dataclass
class Pace:
    """All the steps of one kind that a job has taken, with their pauses."""

    work: float = 0.0
    seconds: float = 0.0

    def add(self, steps: Sequence[Step]) -> None:
        """Count more steps."""
        self.work += sum(step.work for step in steps)
        self.seconds += sum(step.length_s for step in steps)

    @property
    def step_s(self) -> float | None:
        """The mean time of one unit of work."""
        return self.seconds / self.work if self.work else None


@dataclass
class Pause:
    """One rare event, with the steps that it fell in."""

    start_s: float
    end_s: float
    extra_s: float
    """Beyond what those steps usually take."""
    first_step: int
    last_step: int
    work_before: float
    """All that the job had done by then."""
    watts: Mapping[str, float] = field(default_factory=dict)
    """Empty until the energy counters have advanced past it."""
    activity: Mapping[str, float] = field(default_factory=dict)
    """Each domain's watts over those of the steps before it."""


class Rhythm:
    """What is known of a job's long steps. It hears of every step, inside a window or not."""

    def __init__(self) -> None:
        self.left_out: list[Pause] = []
        """The pauses, and slow steps at start-up."""
        self.cycle_steps = 1
        """How far apart the long steps of the cycle are."""
        self.work = 0.0
        self._count = self._last_long = 0
        self._long_s = self._pace_s = 0.0
        self._reach_s = _REACH_S
        self._first: list[Step] = []
        self._recent: deque[Step] = deque()
        self._longest: deque[Step] = deque()  # the recent steps that no later one outlasts

    @property
    def pauses(self) -> list[Pause]:
        return [pause for pause in self.left_out if pause.first_step > _START_UP_STEPS and pause.watts]

    @property
    def long_share(self) -> float:
        """Of the cycle's time, about what its long step takes."""
        if self.cycle_steps == 1:
            return 0.0
        quick_s = min(step.length_s for step in self._recent)
        return self._long_s / (self._long_s + (self.cycle_steps - 1) * quick_s)

    def is_in_doubt(self, since_s: float) -> bool:
        """Tell whether a pause since this moment is of a new kind, and may yet prove to be part of a cycle."""
        if not self._is_recent() or self.left_out[-1].end_s < since_s:
            return False
        *earlier, last = self.left_out
        return not any(0.5 < pause.extra_s / last.extra_s < 2 for pause in earlier)

    def add(self, step: Step) -> None:
        """Take in the job's next step. The first few wait until they show what a usual one takes."""
        if len(self._first) == _START_UP_STEPS:
            self._sort(step)
            return
        self._first.append(step)
        if len(self._first) == _START_UP_STEPS:
            typical = sorted(self._first, key=lambda each: each.length_s)[_START_UP_STEPS // 2]
            self._pace_s = typical.length_s / typical.work
            self._longest.append(typical)
            for each in self._first:
                self._sort(each)

    def _sort(self, step: Step) -> None:
        self._count += 1
        self._forget_before(step.start_s - self._reach_s)
        is_long = step.length_s > max(_LONG_FACTOR * self._pace_s * step.work, _SHORTEST_PAUSE_S)
        if is_long and step.length_s > _LONG_FACTOR * self._longest[0].length_s:
            self._begin_pause(step)
        elif is_long and self._is_recent() and step.length_s > self.left_out[-1].extra_s / _LONG_FACTOR:
            self._follow_pause(step)
        else:
            self._pace_s += (1 - _PACE_MEMORY) * (step.length_s / step.work - self._pace_s)
            if step.length_s > self._long_s / _LONG_FACTOR:
                self._last_long = self._count
            elif self._count - self._last_long > _LAPSE_CYCLES * self.cycle_steps:
                self.cycle_steps = 1
        self._remember(step)

    def _is_recent(self) -> bool:
        return bool(self.left_out) and self._recent[0].start_s < self.left_out[-1].end_s

    def _remember(self, step: Step) -> None:
        self.work += step.work
        self._recent.append(step)
        while self._longest and self._longest[-1].length_s <= step.length_s:
            self._longest.pop()
        self._longest.append(step)

    def _forget_before(self, at_s: float) -> None:
        while len(self._recent) > _REACH_STEPS and self._recent[0].end_s < at_s:
            if self._recent.popleft() is self._longest[0]:
                self._longest.popleft()

    def _begin_pause(self, step: Step) -> None:
        extra_s = step.length_s - self._pace_s * step.work
        if self.left_out:
            last = self.left_out[-1]
            apart_s = step.end_s - last.end_s
            if apart_s < _LONGEST_CYCLE_S and min(extra_s, last.extra_s) > _LARGEST_RARE_SHARE * apart_s:
                self._reach_s = 2 * apart_s
                self._take_into_cycle(step)
                return
        self.left_out.append(Pause(step.start_s, step.end_s, extra_s, self._count, self._count, self.work))

    def _follow_pause(self, step: Step) -> None:
        """Sort a second long step: more of the same event, or else the cycle's next turn or a slower setting."""
        pause = self.left_out[-1]
        if self._count - pause.first_step > _SAME_EVENT_STEPS:
            self._take_into_cycle(step)
        else:
            pause.extra_s += step.length_s - self._pace_s * step.work
            pause.end_s, pause.last_step, pause.watts = step.end_s, self._count, {}

    def _take_into_cycle(self, step: Step) -> None:
        self.cycle_steps = max(self.cycle_steps, self._count - self.left_out.pop().last_step)
        self._last_long, self._long_s = self._count, step.length_s
