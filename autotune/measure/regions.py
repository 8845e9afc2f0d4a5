"""Measures time, energy and counters for each named region of a job."""

from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from autotune.job.listener import Event
from autotune.measure.energy import EnergyLog
from autotune.measure.reading import Reading

_MOST_REGIONS = 1000


@dataclass
class Totals:
    """The sums over all visits to one region."""

    visits: int = 0
    time_s: float = 0.0
    joules: dict[str, float] = field(default_factory=lambda: defaultdict(float))
    counter_sums: dict[str, float] = field(default_factory=lambda: defaultdict(float))
    counter_samples: Counter[str] = field(default_factory=Counter)

    def add_visit(self, time_s: float, joules: Mapping[str, float]) -> None:
        """Count one visit, with its time and its joules by domain."""
        self.visits += 1
        self.time_s += time_s
        for domain, used_j in joules.items():
            self.joules[domain] += used_j

    @property
    def energy_j(self) -> float:
        """The total over all domains."""
        return sum(self.joules.values())

    @property
    def counters(self) -> dict[str, float]:
        """The mean of each counter while the job was in the region."""
        return {name: total / self.counter_samples[name] for name, total in self.counter_sums.items()}


class Position:
    """Tracks the region that the job is in. Of several processes, it follows the first that names a region."""

    def __init__(self) -> None:
        self.path = ""
        self._process: int | None = None

    def follow(self, events: Iterable[Event]) -> list[Event]:
        """Update the position, and return the followed process's events of entering and leaving."""
        crossings = [event for event in events if event.kind in ("enter", "leave")]
        if crossings and self._process is None:
            self._process = crossings[0].process
        own = [event for event in crossings if event.process == self._process]
        if own:
            last = own[-1]
            self.path = last.detail if last.kind == "enter" else last.detail.rpartition("/")[0]
        return own

    @property
    def outermost(self) -> str:
        """The top-level region that the job is in, or "" outside all."""
        return self.path.partition("/")[0]


class Regions:
    """Adds up the visits to each region.

    A nested region is named by its path, as in "train/forward". Its parent's figures include it.
    """

    def __init__(self) -> None:
        self.position = Position()
        self.totals: dict[str, Totals] = defaultdict(Totals)
        self._pending: deque[Event] = deque(maxlen=200_000)
        self._open: dict[str, tuple[float, dict[str, float]]] = {}
        self._recent: deque[tuple[str, float, float, dict[str, float]]] = deque(maxlen=5000)

    def add(self, events: Iterable[Event], energy: EnergyLog) -> None:
        """Take in new events. Each waits until every energy counter has advanced past it."""
        self._pending += self.position.follow(events)
        while self._pending and not energy.lagging(self._pending[0].at_s):
            _, kind, at_s, path = self._pending.popleft()
            joules = {trace.meter.domain: trace.at(at_s) for trace in energy.traces}
            if kind == "enter" and (path in self.totals or len(self.totals) < _MOST_REGIONS):
                self._open[path] = at_s, joules
            elif entered := self._open.pop(path, None):
                entered_s, joules_before = entered
                used = {domain: joules[domain] - before_j for domain, before_j in joules_before.items()}
                self.totals[path].add_visit(at_s - entered_s, used)
                self._recent.append((path, entered_s, at_s, used))

    def count(self, counters: Mapping[str, float]) -> None:
        """Add a sample of counters to the regions that are open."""
        for path in self._open:
            self.totals[path].counter_samples.update(counters.keys())
            for name, value in counters.items():
                self.totals[path].counter_sums[name] += value

    def between(self, start_s: float, end_s: float, step_s: float) -> dict[str, Reading]:
        """Return a reading for each outermost region: its time is its part of one step, its duration one visit's."""
        visits = defaultdict(list)
        for path, entered_s, left_s, joules in self._recent:
            if "/" not in path and start_s <= (entered_s + left_s) / 2 <= end_s:
                visits[path].append((left_s - entered_s, joules))
        readings = {}
        for path, own in visits.items():
            if spent_s := sum(took_s for took_s, _ in own):
                watts = {domain: sum(joules[domain] for _, joules in own) / spent_s for domain in own[0][1]}
                readings[path] = Reading(
                    step_s * spent_s / (end_s - start_s), watts, 0.015, 0.02, duration_s=spent_s / len(own)
                )
        return readings
