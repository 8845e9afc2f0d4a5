"""Turns a job's events into step ends, and chooses which of its sources of steps is counted."""

import math
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterable, Iterator

from autotune.job.listener import CALL_SOURCES, NAMED_SOURCES, OUTPUT_SOURCES, STEP_SOURCES, Event
from autotune.measure.period import Pattern
from autotune.measure.tracks import FoundSteps, Mark, StatedSteps, Track

_LABELS = {"step": "autotune.step() markers", "line": "output lines that match --progress"}
_WAIT_FOR_OPTIMIZER_S = {"backward": 6.0, "forward": 60.0}
_WAIT_FOR_FRAMEWORK_S = 20.0
_SHORTEST_SILENCE_S, _LONGEST_SILENCE_S = 20.0, 300.0
_SILENCE_AT_START_UP_S = 3.0


class Steps:
    """The steps of all processes of a job. What the job states wins over what was found."""

    def __init__(self) -> None:
        self.settled: str | None = None
        """The kind of step that the baseline measured. It is kept over restarts."""
        self.frameworks: dict[str, str] = {}
        self.shapes: dict[str, list[str]] = {}
        self.intensity: float | None = None
        self.failed_wait: str | None = None
        """Why the probe could not wait for a device, so that steps are timed when they are dispatched."""
        self.last_event_s = -math.inf
        self._settled_source = ""
        self._pattern: Pattern = ()
        self._has_optimizer = False
        self.restart()

    def restart(self) -> None:
        """Begin counting anew, for a job that is started again."""
        self.nans: Counter[str] = Counter()
        """How often each loss was printed as NaN."""
        self.turned_nan: set[str] = set()
        """Those that had been a number before."""
        self._source = ""
        self._stated: dict[tuple[str, int | str], StatedSteps] = {}
        self._found: dict[tuple[str, int], FoundSteps] = {}
        self._counted: list[Track] = []

    def settle(self) -> None:
        """Fix the present kind of step as the one that is measured."""
        self.settled, self._settled_source, self._pattern = self.label, self._source, self._present_pattern()

    def add(self, events: Iterable[Event], *, final: bool = False) -> None:
        """Take in a job's events. With `final`, no more will come."""
        for event in events:
            self._take(event)
            if event.kind not in OUTPUT_SOURCES or self._source in (
                "",
                *OUTPUT_SOURCES,
            ):  # a hung job may go on printing
                self.last_event_s = max(self.last_event_s, event.at_s)
        is_named = any(source in NAMED_SOURCES for source, _ in self._stated)
        for found in self._found.values():
            if is_named:
                found.marks.clear()
            else:
                found.reconsider(settled=bool(self.settled), final=final)
        self._choose(final)

    def _take(self, event: Event) -> None:
        process, kind, at_s, detail = event
        if kind in CALL_SOURCES:
            self._found_track(kind, process).add(detail, at_s)
        elif kind in ("progress", *OUTPUT_SOURCES):
            label, work = detail
            self._stated.setdefault((kind, label), StatedSteps(label)).add(at_s, work, round(work))
        elif kind in _LABELS:
            work = detail if isinstance(detail, int | float) and 0 < detail < math.inf else 1
            track = self._stated.setdefault((kind, process), StatedSteps(_LABELS[kind]))
            track.add(at_s, work, round(work) if kind == "line" else 1)
        elif kind == "size":
            for source in CALL_SOURCES:
                self._found_track(source, process).sizes[detail[0]] = detail[1]
        elif kind == "compile":
            for (_, owner), each in self._all():
                if owner == process:
                    each.spoil()
        elif kind == "framework":
            self.frameworks[detail[0]] = detail[1]
        elif kind == "optimizer":
            self._has_optimizer = True
        elif kind == "shapes":
            self.shapes.setdefault(*detail)
        elif kind == "nan":
            self.nans[detail[0]] += 1
            if detail[1]:
                self.turned_nan.add(detail[0])
        elif kind == "intensity":
            self.intensity = detail
        elif kind == "failed wait":
            self.failed_wait = detail

    def _found_track(self, source: str, process: int) -> FoundSteps:
        if (source, process) not in self._found:
            self._found[source, process] = FoundSteps(self._pattern if source == self._settled_source else ())
        return self._found[source, process]

    def _all(self) -> Iterator[tuple[tuple[str, int | str], Track]]:
        yield from self._stated.items()
        yield from self._found.items()

    def _choose(self, final: bool) -> None:
        """Count the best source that is still active: its first kind of step, in every process that takes it."""
        now_s = max((track.last_s for _, track in self._all()), default=0.0)
        active: dict[str, list[Track]] = {}
        for (source, _), track in self._all():
            is_ripe = final or source == self._settled_source or now_s - track.first_s >= self._wait_s(source)
            if track.count and is_ripe and (source in NAMED_SOURCES or not self._has_gone(track, now_s)):
                active.setdefault(source, []).append(track)
        if self.settled and self._settled_source == "backward" and "backward" in active:
            active.pop("call", None)  # micro-batches were chosen since the optimizer steps are so far apart
        if source := next((source for source in STEP_SOURCES if source in active), ""):
            labels = [track.label for track in active[source]]
            label = self.label if source not in NAMED_SOURCES and self.label in labels else labels[0]
            self._source, self._counted = source, [track for track in active[source] if track.label == label]

    def _has_gone(self, track: Track, now_s: float) -> bool:
        """Tell whether a source has been silent, while others went on, for longer than an evaluation would take."""
        ran_s = track.last_s - track.first_s
        if isinstance(track, StatedSteps) and not self.settled:  # many a counter of the start-up ends for good
            return now_s - track.last_s > _SILENCE_AT_START_UP_S + 5 * ran_s / max(1, track.reports - 1)
        return now_s - track.last_s > min(max(_SHORTEST_SILENCE_S, 3 * ran_s), _LONGEST_SILENCE_S)

    def _wait_s(self, source: str) -> float:
        """Return how long a source waits for a better one. A training may evaluate or prepare its data first."""
        if source in OUTPUT_SOURCES:
            return _WAIT_FOR_FRAMEWORK_S if self.frameworks else 0.0
        return _WAIT_FOR_OPTIMIZER_S.get(source, 0.0) if self._has_optimizer else 0.0

    def _present_pattern(self) -> Pattern:
        return next((track.pattern for track in self._counted if isinstance(track, FoundSteps)), ())

    @property
    def label(self) -> str | None:
        """What is counted as a step, in words."""
        return self._counted[0].label if self._counted else None

    @property
    def may_be_preparation(self) -> bool:
        """Whether the steps are of a kind that a job also takes before its real work."""
        return self._source in ("forward", *OUTPUT_SOURCES)

    @property
    def may_follow_a_timer(self) -> bool:
        """Whether the steps are a number in the output that nobody has vouched for."""
        return self._source in OUTPUT_SOURCES

    @property
    def count(self) -> int:
        return max((track.count for track in self._counted), default=0)

    @property
    def last_step_s(self) -> float:
        return max((track.marks[-1].at_s for track in self._counted if track.marks), default=-math.inf)

    @property
    def step_shapes(self) -> list[str]:
        """The shapes of the arrays that go into a step, where a framework showed them."""
        pattern = self._pattern if self.settled else self._present_pattern()
        return sorted({shape for name in pattern for shape in self.shapes.get(name, [])})

    @property
    def ambiguous(self) -> list[str]:
        """The most called functions, if there were many calls and no sequence dominates."""
        calls = sum((track.calls for track in self._found.values() if not track.pattern), Counter[str]())
        return [name for name, _ in calls.most_common(4)] if calls.total() >= 200 and not self.label else []

    def since(self, start_s: float) -> list[Mark]:
        """Return the slowest process's marks from `start_s` on."""
        recent = (track.marks[bisect_left(track.marks, (start_s,)) :] for track in self._counted)
        active = [marks for marks in recent if len(marks) > 1]
        return max(active, key=lambda marks: (marks[-1].at_s - marks[0].at_s) / (len(marks) - 1), default=[])

    def forget(self, before_s: float) -> None:
        """Drop old marks. Each process keeps the one at which its present step began."""
        for _, track in self._all():
            del track.marks[: max(0, bisect_left(track.marks, (before_s,)) - 1)]
