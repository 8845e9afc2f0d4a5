"""Time, energy and counters for each named region of a job."""

from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from autotune.job.listener import Event
from autotune.measure.energy import EnergyLog
from autotune.measure.reading import Reading

_MOST_REGIONS = 1000


@dataclass
class Totals:
    visits: int = 0
    time_s: float = 0.0
    joules: dict[str, float] = field(default_factory=lambda: defaultdict(float))
    counter_sums: dict[str, float] = field(default_factory=lambda: defaultdict(float))
    counter_samples: Counter[str] = field(default_factory=Counter)

    @property
    def counters(self) -> dict[str, float]:
        return {name: total / self.counter_samples[name] for name, total in self.counter_sums.items()}


class Position:
    """Where the job is now. Of several processes, it follows the first that names a region."""

    def __init__(self) -> None:
        self.path = ""
        self._process: int | None = None

    def follow(self, events: Iterable[Event]) -> list[Event]:
        """Returns the events that it followed."""
        own = [event for event in events if event.kind in ("enter", "leave")]
        self._process = own[0].process if own and self._process is None else self._process
        if own := [event for event in own if event.process == self._process]:
            self.path = own[-1].detail if own[-1].kind == "enter" else own[-1].detail.rpartition("/")[0]
        return own

    @property
    def outermost(self) -> str:
        return self.path.partition("/")[0]


class Regions:
    """A nested region is named by its path, as in "train/forward". Its parent's figures include it."""

    def __init__(self) -> None:
        self.position = Position()
        self.totals: dict[str, Totals] = defaultdict(Totals)
        self._pending: deque[Event] = deque(maxlen=200_000)
        self._open: dict[str, tuple[float, dict[str, float]]] = {}
        self._recent: deque[tuple[str, float, float, dict[str, float]]] = deque(maxlen=5000)

    def add(self, events: Iterable[Event], energy: EnergyLog) -> None:
        """An event waits until every counter has advanced past it."""
        self._pending += self.position.follow(events)
        while self._pending and not energy.lagging(self._pending[0].at_s):
            _, kind, at_s, path = self._pending.popleft()
            joules = {trace.meter.domain: trace.at(at_s) for trace in energy.traces}
            if kind == "enter" and (path in self.totals or len(self.totals) < _MOST_REGIONS):
                self._open[path] = at_s, joules
            elif entered := self._open.pop(path, None):
                used, totals = (
                    {domain: joules[domain] - before for domain, before in entered[1].items()},
                    self.totals[path],
                )
                totals.visits, totals.time_s = totals.visits + 1, totals.time_s + at_s - entered[0]
                for domain, used_j in used.items():
                    totals.joules[domain] += used_j
                self._recent.append((path, entered[0], at_s, used))

    def count(self, counters: Mapping[str, float]) -> None:
        for path in self._open:
            self.totals[path].counter_samples.update(counters.keys())
            for name, value in counters.items():
                self.totals[path].counter_sums[name] += value

    def between(self, start_s: float, end_s: float, step_s: float) -> dict[str, Reading]:
        """The outermost regions: the time that each takes of one step, and as duration that of one visit."""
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
