"""Remembers what each setting did at each level of load, and compares it with the start at like load."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import reduce

from autotune.hardware.knobs import Setting
from autotune.measure.traffic import Traffic
from autotune.serving.limits import NAMED
from autotune.space.space import Key, key_of
from autotune.store.serving import Cell

IDLE_SHARE = 0.2  # of its working power, what a device draws between requests; errors in it mostly cancel
SATURATED = 0.9  # a server that batches is this busy at most loads, so its utilisation says little
_LIKE_LOAD, _FURTHEST_LOAD = 0.5, 1.5  # between two logarithms
_SATURATED_ELASTICITY, _LEAST_FALL = 0.2, 0.03
_FADING_S, _LEAST_KEPT, _LONGEST_S = 7200.0, 0.3, 1800.0
_MOST_CELLS = 120
_LEAST_REQUESTS = 15


@dataclass(frozen=True)
class Comparison:
    """Some traffic under a setting, and that of the start at like load."""

    own: Traffic
    start: Traffic

    @property
    def log_load(self) -> float:
        """The logarithm of the ratio of their loads."""
        return math.log(self.own.load / self.start.load)

    @property
    def is_at_like_load(self) -> bool:
        """Whether their powers can be compared without a model."""
        return abs(self.log_load) < _LIKE_LOAD or self.clients_wait

    @property
    def clients_wait(self) -> bool:
        """Whether the setting itself has lowered the load: as many requests are in flight, and each takes longer."""
        kind = next((kind for kind in ("e2e", NAMED, "itl") if kind in self.own.latencies), "")
        own, start = (each.latencies.get(kind) for each in (self.own, self.start))
        if not (own and start and own.sum_s and start.sum_s) or self.start.busy < SATURATED:
            return False
        in_flight = (own.sum_s / self.own.seconds) / (start.sum_s / self.start.seconds)  # by Little's law
        return self.log_load < -_LEAST_FALL and abs(math.log(in_flight)) < -self.log_load / 3

    @property
    def requests(self) -> float:
        """The number of requests that decides the noise of a ratio."""
        return 1 / (1 / self.own.requests + 1 / self.start.requests)

    @property
    def power_ratio(self) -> float:
        """Power over what the start would draw at the very same load. It is also the ratio of joules for each unit."""
        if self.clients_wait:
            return self.own.power_w / self.start.power_w / math.exp(self.log_load)
        busy = self.start.busy
        elasticity = 1 - IDLE_SHARE / mean_share(busy) if busy < SATURATED else _SATURATED_ELASTICITY
        return self.own.power_w / self.start.power_w / math.exp(elasticity * self.log_load)


def mean_share(busy: float) -> float:
    """Return a device's mean power over its working power."""
    return IDLE_SHARE + (1 - IDLE_SHARE) * busy


def is_telling(traffic: Traffic) -> bool:
    """Tell whether a stretch holds enough to be compared."""
    return (
        traffic.requests >= _LEAST_REQUESTS and min(traffic.seconds, traffic.work, traffic.joules, traffic.busy_s) > 0
    )


class Memory:
    """A bounded table of cells."""

    def __init__(self) -> None:
        self._cells: dict[tuple[int, Key], Cell] = {}

    def __iter__(self) -> Iterator[Cell]:
        return (cell for cell in self._cells.values() if is_telling(cell.traffic))

    def cell(self, level: int, setting: Setting) -> Cell | None:
        """Return the cell of a setting at a level, if it holds enough to be compared."""
        found = self._cells.get((level, key_of(setting)))
        return found if found and is_telling(found.traffic) else None

    def add(self, level: int, setting: Setting, traffic: Traffic, now_s: float) -> None:
        """Add a stretch to its cell, whose older traffic fades."""
        if old := self._cells.pop((level, key_of(setting)), None):
            kept = max(_LEAST_KEPT, math.exp(-max(0.0, now_s - old.seen_s) / _FADING_S))
            traffic = old.traffic.plus(traffic, min(kept, _LONGEST_S / old.traffic.seconds))
        self._cells[level, key_of(setting)] = Cell(level=level, setting=dict(setting), traffic=traffic, seen_s=now_s)
        if len(self._cells) > _MOST_CELLS:
            del self._cells[next(iter(self._cells))]

    def recall(self, cells: Iterable[Cell]) -> None:
        """Take over an earlier run's cells, where this one has none."""
        self._cells = {
            (cell.level, key_of(cell.setting)): cell for cell in cells if is_telling(cell.traffic)
        } | self._cells

    def doubt(self, most_requests: float) -> None:
        """Let no cell count for more than this many requests, so that new traffic soon outweighs it."""
        for key, cell in self._cells.items():
            if cell.traffic.requests > most_requests:
                traffic = cell.traffic.scaled(most_requests / cell.traffic.requests)
                self._cells[key] = cell.model_copy(update={"traffic": traffic})

    def starts_near(self, load: float, within: float = _LIKE_LOAD) -> list[Cell]:
        """Return the start's cells whose load is like this one."""
        return [cell for cell in self if not cell.setting and abs(math.log(cell.traffic.load / load)) < within]

    def start_at(self, load: float) -> Traffic | None:
        """Return what the start does at about this load. The nearer a cell's load, the more it counts."""

        def weighed(cell: Cell) -> Traffic:
            apart = math.log(cell.traffic.load / load)
            return cell.traffic.scaled(1 / (1 + cell.traffic.requests * (apart / 4) ** 2))

        near = self.starts_near(load, _FURTHEST_LOAD)
        return reduce(Traffic.plus, map(weighed, near)) if near else None

    def compared(self, cell: Cell) -> Comparison | None:
        """Set a cell beside the start at like load, if that has been seen."""
        start = self.start_at(cell.traffic.load)
        return Comparison(cell.traffic, start) if start else None
