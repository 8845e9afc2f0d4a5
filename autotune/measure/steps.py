"""Turns a job's events into step ends."""

import math
from bisect import bisect_left
from collections import Counter, defaultdict, deque
from collections.abc import Iterable
from itertools import groupby
from typing import NamedTuple

from autotune.job.listener import Event
from autotune.measure.period import Pattern, dominant, same_cycle

_RECENT_CALLS = 400
_CLEAR_SHARE = 0.5
_GONE_AFTER_S = 10.0
_STATED = {"step": "autotune.step() markers", "line": "output lines that match --progress"}


class Mark(NamedTuple):
    """The end of one step."""

    at_s: float
    work: float
    clean: bool
    """False if start-up or a compilation happened since the last mark."""
    size: float = 0
    """The elements of the step's batches, where a framework shows them."""


class StatedSteps:
    """Steps that the job names itself."""

    def __init__(self, label: str) -> None:
        self.label, self.count = label, 0
        self.marks: list[Mark] = []
        self._clean = False

    def add(self, at_s: float, work: float) -> None:
        """Note the end of a step."""
        self.count += 1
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
        self._spent_s: dict[str, float] = defaultdict(float)
        self._recent: deque[tuple[str, float, float]] = deque(maxlen=_RECENT_CALLS)
        self._since_mark: deque[str] = deque(maxlen=_RECENT_CALLS)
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
        self._recent.append((name, at_s, took_s))
        self.calls[name] += 1
        self._spent_s[name] += took_s
        self._match(name, at_s)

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
        if settled and self.pattern and now_s - max(self._marked_s, self._first_s()) < _GONE_AFTER_S:
            return
        self._looked_s = now_s
        names, _, seconds = zip(*self._recent, strict=True)
        if not (final or sum(seconds) >= 0.5 or len(names) == _RECENT_CALLS):
            return
        pattern, share = dominant(names, seconds)
        margin = 3 if settled else 1
        if share >= _CLEAR_SHARE and not same_cycle(pattern, self.pattern):  # noqa: SIM102
            if self._time_in(pattern) > margin * self._time_in(self.pattern):
                self.pattern, self.marks, self._clean = pattern, [], False
                self._since_mark.clear()
                for name, at_s, _ in self._recent:
                    self._match(name, at_s)

    def _first_s(self) -> float:
        return self._recent[-1][1] - sum(self._spent_s.values())

    def _time_in(self, pattern: Pattern) -> float:
        return sum(self._spent_s[name] for name in set(pattern))

    def _match(self, name: str, at_s: float) -> None:
        self._since_mark.append(name)
        if self.pattern and name == self.pattern[-1] and tuple(self._since_mark)[-len(self.pattern) :] == self.pattern:
            self.marks.append(Mark(at_s, 1, self._clean, sum(self.sizes.get(each, 0) for each in self.pattern)))
            self._since_mark.clear()
            self._clean, self._marked_s = True, at_s


class Steps:
    """The steps of all processes of a job. What the job states wins over what was found."""

    def __init__(self) -> None:
        self.settled: str | None = None
        """The kind of step that the baseline measured. It is kept over restarts."""
        self.frameworks: dict[str, str] = {}
        self.shapes: dict[str, list[str]] = {}
        self.intensity: float | None = None
        self.last_event_s = -math.inf
        self._pattern: Pattern = ()
        self.restart()

    def restart(self) -> None:
        """Begin counting anew, for a job that is started again."""
        self.saw_nan = False
        self._stated: dict[str, dict[int, StatedSteps]] = {kind: {} for kind in ("line", "step")}
        self._found: dict[int, FoundSteps] = defaultdict(lambda: FoundSteps(self._pattern))

    def settle(self) -> None:
        """Fix the present kind of step as the one that is measured."""
        self.settled = self.label
        self._pattern = next((track.pattern for track in self._tracks() if isinstance(track, FoundSteps)), ())

    def add(self, events: Iterable[Event], *, final: bool = False) -> None:
        """Take in a job's events. With `final`, no more will come."""
        for process, kind, at_s, detail in events:
            self.last_event_s = max(self.last_event_s, at_s)
            if kind in _STATED:
                if process not in self._stated[kind]:
                    self._stated[kind][process] = StatedSteps(_STATED[kind])
                is_size = isinstance(detail, int | float) and 0 < detail < math.inf
                self._stated[kind][process].add(at_s, detail if is_size else 1)
            elif kind == "call":
                self._found[process].add(detail, at_s)
            elif kind == "size":
                self._found[process].sizes[detail[0]] = detail[1]
            elif kind == "compile":
                self._found[process].spoil()
                if process in self._stated["step"]:
                    self._stated["step"][process].spoil()
            elif kind == "framework":
                self.frameworks[detail[0]] = detail[1]
            elif kind == "shapes":
                self.shapes.setdefault(*detail)
            elif kind == "nan":
                self.saw_nan = True
            elif kind == "intensity":
                self.intensity = detail
        for found in self._found.values():
            if any(self._stated.values()):
                found.marks.clear()
            else:
                found.reconsider(settled=bool(self.settled), final=final)

    def _tracks(self) -> list[StatedSteps | FoundSteps]:
        """List the processes that take the kind of step which came first, and not their helpers."""
        tracks: list[StatedSteps | FoundSteps] = [*(self._stated["line"] or self._stated["step"]).values()]
        tracks = tracks or [track for track in self._found.values() if track.count]
        return [track for track in tracks if track.label == tracks[0].label]

    @property
    def label(self) -> str | None:
        return next((track.label for track in self._tracks()), None)

    @property
    def count(self) -> int:
        return max((track.count for track in self._tracks()), default=0)

    @property
    def step_shapes(self) -> list[str]:
        """The shapes of the arrays that go into a step, where a framework showed them."""
        return sorted({shape for name in self._pattern for shape in self.shapes.get(name, [])})

    @property
    def ambiguous(self) -> list[str]:
        """The most called functions, if there were many calls and no sequence dominates."""
        calls = sum((track.calls for track in self._found.values()), Counter[str]())
        return [name for name, _ in calls.most_common(4)] if calls.total() >= 200 and not self.label else []

    def since(self, start_s: float) -> list[Mark]:
        """Return the slowest process's marks from `start_s` on."""
        recent = (track.marks[bisect_left(track.marks, (start_s,)) :] for track in self._tracks())
        active = [marks for marks in recent if len(marks) > 1]
        return max(active, key=lambda marks: (marks[-1].at_s - marks[0].at_s) / (len(marks) - 1), default=[])

    def forget(self, before_s: float) -> None:
        """Drop old marks. Each process keeps the one at which its present step began."""
        stated = (track for tracks in self._stated.values() for track in tracks.values())
        everyone: list[StatedSteps | FoundSteps] = [*stated, *self._found.values()]
        for track in everyone:
            del track.marks[: max(0, bisect_left(track.marks, (before_s,)) - 1)]
