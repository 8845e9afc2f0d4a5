"""Predicts, for one load, each setting's power and latencies.

The surrogate gives the device's time and power while it works. Queueing turns those into a guess at mean power and at
latency. A Gaussian process over the remembered cells then corrects that guess, and says how sure it is.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from autotune.hardware.knobs import part_of
from autotune.measure.reading import Reading
from autotune.measure.traffic import Traffic
from autotune.search.strategies import situation_of
from autotune.serving.limits import LatencyLimit
from autotune.serving.memory import IDLE_SHARE, SATURATED, Comparison, Memory, mean_share
from autotune.space.space import Space, key_of
from autotune.store.serving import Cell
from autotune.surrogate.data import Array, Observation
from autotune.surrogate.knowledge import Knowledge
from autotune.surrogate.prior import Prior

_SIZE_SPREAD = 0.4  # of one request's work
_OTHER_LOAD = 0.15  # the error that a unit in the logarithm of load adds
_MOST_POINTS = 16
_MOST_UTILISATION, _FULL = 0.7, 0.9  # that is assumed of the start; and beyond which a queue grows by a fixed slope
_REQUESTS_TO_TRUST = 150
# Deviations in the logarithm of a latency: of its level, and of its slopes by time, queueing, power and load.
_LINEAR = np.array([3.0, 0.4, 0.35, 0.15, 0.25])
_SMOOTH, _ROUGH, _A_DAY = 0.08, 0.04, 0.12
_SMOOTH_SCALES = np.array([np.inf, 0.2, 0.5, 0.4, 0.7])


def domain_of(space: Space) -> str:
    """Name the energy domain under which the surrogate knows the part that a space sets."""
    return "gpu-0" if part_of(space.knobs[0]) == "gpu" else "package-0"


def while_working(traffic: Traffic, start: Traffic, domain: str) -> Reading:
    """State a stretch as the device's seconds for one unit of work, and its watts while it works."""
    idle_w = IDLE_SHARE * start.power_w / mean_share(start.busy)
    working_w = max(idle_w, idle_w + (traffic.power_w - idle_w) / traffic.busy)
    counters = (
        {"gpu_busy": 1.0, "mem_busy": min(1, traffic.memory_busy_s / traffic.busy_s)} if traffic.memory_busy_s else {}
    )
    error = _SIZE_SPREAD / math.sqrt(traffic.requests)
    return Reading(traffic.busy_s / traffic.work, {domain: working_w}, error, error / 2, 0, counters, traffic.seconds)


def _queueing(utilisation: Array) -> Array:
    """Return the logarithm of a single queue's latency over its service time."""
    return np.asarray(-np.log1p(-np.minimum(utilisation, _FULL)) + np.maximum(0, utilisation - _FULL) / (1 - _FULL))


@dataclass(frozen=True)
class Outlook:
    """A limit's statistic at each setting, as the logarithm of its ratio to what can be proved of the limit."""

    mean: Array
    deviation: Array


class Forecast:
    """What is expected of every setting in a space, at about one load."""

    def __init__(self, space: Space, memory: Memory, start: Traffic, limits: Sequence[LatencyLimit]) -> None:
        """`start` is what the start does at that load."""
        self.start, self._memory, self._limits = start, memory, limits
        self._columns = {key_of(setting): column for column, setting in enumerate(space.settings)}
        self._domain = domain_of(space)
        baseline = while_working(start, start, self._domain)
        prior = Prior(situation_of(space, baseline), space.settings, Knowledge())
        seen = [each for cell in memory if cell.setting and (each := self._observation(cell))]
        seen = sorted(seen, key=lambda each: each.time_error)[:_MOST_POINTS]
        self.log_time, self.log_power = prior.updated(seen, Observation({}, 0, 0, 0.005, 0.005)).means()
        """Of the device while it works."""
        self.log_time = np.maximum(0, self.log_time)
        pairs = [pair for cell in memory if cell.setting and (pair := memory.compared(cell))]
        self.clients_wait = sum(pair.own.requests * (1 if pair.clients_wait else -2) for pair in pairs) > 0
        """Whether the load falls with the setting, by most of what was seen."""

    def _observation(self, cell: Cell) -> Observation | None:
        if not (pair := self._memory.compared(cell)):
            return None
        own, start = (while_working(each, pair.start, self._domain) for each in (pair.own, pair.start))
        apart = (abs(pair.log_load) + abs(math.log(pair.own.load / self.start.load)) / 2) * max(
            pair.own.busy, pair.start.busy
        )
        error = math.hypot(_SIZE_SPREAD / math.sqrt(pair.requests), _OTHER_LOAD * apart, 0.01)
        log_power = math.log(own.power_w / start.power_w)
        if max(pair.own.busy, pair.start.busy) < SATURATED:
            return Observation(cell.setting, math.log(own.time_s / start.time_s), log_power, error, error / 2)
        if pair.clients_wait:
            return Observation(cell.setting, -pair.log_load, log_power, error, error / 2)
        slower = _least_slowdown(pair)
        return Observation(cell.setting, 0.7 * slower, log_power, math.hypot(2 * error, 0.3 * slower), error / 2)

    def power_ratios(self, level: int, load: float) -> Array:
        """Return each setting's mean power over the start's. Where it was measured at this level, that counts most."""
        busy = self._utilisation(np.array(load), 1.0)
        slowed = np.minimum(1, busy * np.exp(self.log_time))
        ratios = (IDLE_SHARE + slowed * (np.exp(self.log_power) - IDLE_SHARE)) / mean_share(float(busy))
        if self.clients_wait:
            ratios *= np.exp(self.log_time)
        for cell in self._memory:
            if cell.level == level and cell.setting and (pair := self._memory.compared(cell)) and pair.is_at_like_load:
                column, trust = (
                    self._columns[key_of(cell.setting)],
                    pair.requests / (pair.requests + _REQUESTS_TO_TRUST),
                )
                ratios[column] += trust * (pair.power_ratio - ratios[column])
        return np.asarray(ratios)

    def _utilisation(self, loads: Array, most: float) -> Array:
        """Return how busy the start would be."""
        if self.start.busy >= SATURATED:
            return np.full_like(loads, min(most, self.start.busy), dtype=float)
        return np.asarray(np.minimum(1, min(most, self.start.busy) * loads / self.start.load))

    def _features(self, columns: Sequence[int], loads: Array) -> Array:
        log_time = self.log_time[columns]
        queueing = _queueing(self._utilisation(loads, _MOST_UTILISATION) * np.exp(log_time))
        log_load = np.log(loads / self.start.load)
        return np.column_stack([np.ones(len(loads)), log_time, queueing, -self.log_power[columns], log_load])

    def outlook(self, limit: LatencyLimit, burn: float, load: float, now_s: float) -> Outlook | None:
        """Predict a limit's statistic, given the `burn` that it can afford. None if no cell has its latencies."""
        known = [(cell, seen) for cell in self._memory if (seen := limit.samples_in(cell.traffic))]
        if not known:
            return None
        cells = [cell for cell, _ in known]
        columns, loads = [self._columns[key_of(c.setting)] for c in cells], np.array([c.traffic.load for c in cells])
        past, future = (
            self._features(columns, loads),
            self._features(range(len(self._columns)), np.full(len(self._columns), load)),
        )
        values = np.log([max(limit.value_s(seen, burn), 1e-9) / (limit.provable_s(seen) or 1) for _, seen in known])
        # A quantile rests on the late requests, and a queue makes those come in clusters.
        late = np.array([limit.allowed_share * cell.traffic.requests for cell in cells])
        days = np.minimum(2, np.abs(now_s - np.array([cell.seen_s for cell in cells])) / 86400)
        noise = (0.25 * np.exp(1.25 * past[:, 2])) ** 2 / late + _ROUGH**2 + _A_DAY**2 * days
        cross = _covariance(future, past)
        gains = np.linalg.solve(_covariance(past, past) + np.diag(noise), cross.T).T
        mean = _expected(future) + gains @ (values - _expected(past))
        variance = np.diag(_covariance(future, future)) - (gains * cross).sum(axis=1)
        return Outlook(mean, np.sqrt(np.maximum(variance, 0)))


def _expected(features: Array) -> Array:
    return np.asarray(features[:, 1] + features[:, 2])


def _covariance(these: Array, those: Array) -> Array:
    distances = (((these[:, None] - those) / _SMOOTH_SCALES) ** 2).sum(axis=2)
    return np.asarray((these * _LINEAR**2) @ those.T + _SMOOTH**2 * np.exp(-distances / 2))


def _least_slowdown(pair: Comparison) -> float:
    """Return the logarithm of the smallest ratio among the mean latencies: that one holds the least queueing."""
    both = ((own, pair.start.latencies.get(kind)) for kind, own in pair.own.latencies.items())
    return min(
        (
            math.log(own.mean_s / start.mean_s)
            for own, start in both
            if start and own.sum_s and start.sum_s and own.count and start.count
        ),
        default=0.0,
    )
