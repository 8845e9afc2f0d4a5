"""The steps of one source, such as a process's markers or its framework's calls."""

import math
from collections import Counter, defaultdict, deque
from itertools import groupby
from typing import NamedTuple

from autotune.measure.period import Pattern, dominant, evenly_spaced, same_cycle

_RECENT_CALLS = 400
_CLEAR_SHARE = 0.5
_GONE_AFTER_S = 10.0


class Mark(NamedTuple):
    """The end of one step."""

    at_s: float
    work: float
    clean: bool
    """False if start-up or a compilation happened since the last mark."""
    size: float = 0
    """How large the step's batches are, where a framework shows them."""


class StatedSteps:
    """Steps that the job names itself, by markers or in its output."""

    def __init__(self, label: str) -> None:
        self.label, self.count, self.reports = label, 0, 0
        self.marks: list[Mark] = []
        self.first_s, self.last_s = math.inf, -math.inf
        self._clean = False

    def add(self, at_s: float, work: float, steps: int = 1) -> None:
        """Note the end of a step, or of several that one line of output tells of."""
        self.count += steps
        self.reports += 1
        self.first_s, self.last_s = min(self.first_s, at_s), at_s
        self.marks.append(Mark(at_s, work, self._clean))
        self._clean = True

    def spoil(self) -> None:
        """Keep the present step out of every window, as it holds a compilation."""
        self._clean = False


class FoundSteps:
    """Steps as periods of the dominant sequence of top-level calls."""

    def __init__(self, pattern: Pattern = ()) -> None:
        self.pattern = pattern
        self.marks: list[Mark] = []
        self.calls: Counter[str] = Counter()
        self.sizes: dict[str, float] = {}
        self._step_sizes: dict[str, float] = {}
        self._spent_s: dict[str, float] = defaultdict(float)
        self._recent: deque[tuple[str, float, float, float]] = deque(maxlen=_RECENT_CALLS)
        self._since_mark: deque[str] = deque(maxlen=_RECENT_CALLS)
        self.first_s, self.last_s = math.inf, -math.inf
        self._clean = self._timed = False
        self._looked_s = self._marked_s = -math.inf

    @property
    def label(self) -> str:
        runs = ((name, len(list(run))) for name, run in groupby(self.pattern))
        return "calls of " + " + ".join(name if n == 1 else f"{n} x {name}" for name, n in runs)

    @property
    def count(self) -> int:
        return min((self.calls[name] // self.pattern.count(name) for name in self.pattern), default=0)

    def add(self, name: str, at_s: float) -> None:
        """Note the end of a call."""
        took_s = at_s - self._recent[-1][1] if self._timed else 0.0
        self._timed = True
        self.first_s, self.last_s = min(self.first_s, at_s), at_s
        self._recent.append((name, at_s, took_s, self.sizes.get(name, 0)))
        self.calls[name] += 1
        self._spent_s[name] += took_s
        self._match(name, at_s, self.sizes.get(name, 0))

    def spoil(self) -> None:
        """Keep the present step out of every window, as it holds a compilation."""
        self._clean = self._timed = False

    def reconsider(self, *, settled: bool, final: bool) -> None:
        """Look for the dominant sequence anew. Once `settled`, another wins only if ours has gone."""
        if not self._recent:
            return
        now_s = self._recent[-1][1]
        if not final and now_s - self._looked_s < 0.25:
            return
        if settled and self.pattern and now_s - max(self._marked_s, self.first_s) < _GONE_AFTER_S:
            return
        self._looked_s = now_s
        names, _, seconds, _ = zip(*self._recent, strict=True)
        if not (final or sum(seconds) >= 0.5 or len(names) == _RECENT_CALLS):
            return
        pattern, share = dominant(names, seconds)
        if share < _CLEAR_SHARE:
            pattern = () if self.pattern else evenly_spaced(names)
        if not pattern or same_cycle(pattern, self.pattern):
            return
        if self._time_in(pattern) > (3 if settled else 1) * self._time_in(self.pattern):
            self.pattern, self.marks, self._clean = pattern, [], False
            self._since_mark.clear()
            for name, at_s, _, size in self._recent:
                self._match(name, at_s, size)

    def _time_in(self, pattern: Pattern) -> float:
        return sum(self._spent_s[name] for name in set(pattern))

    def _match(self, name: str, at_s: float, size: float) -> None:
        self._step_sizes[name] = size
        self._since_mark.append(name)
        if self.pattern and name == self.pattern[-1] and tuple(self._since_mark)[-len(self.pattern) :] == self.pattern:
            self.marks.append(Mark(at_s, 1, self._clean, sum(self._step_sizes[each] for each in self.pattern)))
            self._since_mark.clear()
            self._clean, self._marked_s = True, at_s


Track = StatedSteps | FoundSteps
