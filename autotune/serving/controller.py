"""Decides, second by second, which setting a server holds. It knows no process, file or device."""

import math
from collections.abc import Callable, Iterable, Sequence
from enum import Enum

import numpy as np

from autotune.hardware.knobs import Setting
from autotune.measure.traffic import Traffic
from autotune.serving.alarm import Alarm
from autotune.serving.forecast import Forecast
from autotune.serving.limits import LatencyLimit
from autotune.serving.load import LoadTracker, level_of
from autotune.serving.memory import Memory
from autotune.space.space import Space
from autotune.store.serving import Cell

_SHORTEST_WINDOW_S, _LONGEST_WINDOW_S, _FEWEST_REQUESTS = 4.0, 30.0, 25
_UNCOMPARED_S = 180.0  # at one level, after which the start is measured there
_RETREAT_S = 2.0
_SURENESS, _SURENESS_TO_STAY = 0.2, -0.4  # deviations below the limit; the alarm guards what is held
_STEP_IN_TIME, _STEP_IN_POWER = 0.12, 0.22  # logarithms, beyond the furthest setting that was measured
_SMALLEST_GAIN = 0.007
_CAUTION_AN_ALARM, _CAUTION_FADES_S, _MOST_CAUTION = 0.01, 900.0, 0.5
_START_AGAIN_S = 3600.0
_DOUBTED_REQUESTS = 300
_REFIT_GROWTH, _REFIT_S = 1.3, 600.0


class Reason(Enum):
    """Why the start is held."""

    MEASURING = "the starting setting is being measured at this load"
    SILENT = "the metrics count no requests, so the server is idle or they are stale"
    SURGE = "the load has jumped"
    LATE = "latency or the queue has risen"
    MISSED = "the starting setting itself misses the limit at this load"
    NO_ROOM = "no other setting is expected to save joules within the limit at this load"


class Controller:
    """Comes down from the start while the limits leave room, and goes back to it at any sign of trouble."""

    def __init__(self, space: Space, limits: Sequence[LatencyLimit], on_window: Callable[[int, Setting], None]) -> None:
        """`on_window` hears of each level and setting whose cell has grown."""
        self.space, self.limits, self._on_window = space, limits, on_window
        self.memory, self.load, self._alarm = Memory(), LoadTracker(), Alarm(limits)
        self.setting: Setting = {}
        self.reason: Reason | None = Reason.MEASURING
        self.power_ratio = 1.0
        """The estimate for the setting in force, against the start."""
        self.lost_throughput = 0.0
        """The share that the last choice costs, where the clients wait for each answer."""
        self.retreats = 0
        self._window, self._level, self._window_s = Traffic(), 0, _SHORTEST_WINDOW_S
        self._now_s = self._hold_until_s = self._caution = 0.0
        self._is_retreating = self._is_settling = False
        self._forecasts: dict[int, tuple[Forecast, float]] = {}

    def recall(self, cells: Iterable[Cell]) -> None:
        """Take over an earlier run's cells. What this run sees soon outweighs them."""
        self.memory.recall(cells)
        self.memory.doubt(_DOUBTED_REQUESTS)
        self._forecasts.clear()

    def usual_settings(self) -> dict[int, Setting]:
        """Return, for each level of load, the setting that has lately been held longest."""
        return {cell.level: cell.setting for cell in sorted(self.memory, key=lambda cell: cell.traffic.seconds)}

    def interrupt(self) -> None:
        """Go back to the start, because a tick could not be measured."""
        self._close_window()
        self._hold({}, Reason.MEASURING)
        self._is_retreating = True

    def step(self, tick: Traffic, waiting: float | None, now_s: float) -> Setting:
        """Take in what happened since the last step, and return the setting to hold. `now_s` is Unix time."""
        self._now_s = now_s
        self._caution *= math.exp(-tick.seconds / _CAUTION_FADES_S)
        jump = self.load.add(tick)
        was_spent, is_late = self._alarm.is_spent, self._alarm.rings(tick, waiting, self.load.rate)
        if jump:  # its latest seconds belong to the new load
            self._window = Traffic()
        elif not self._is_settling:
            self._window, self._level = self._window.plus(tick), level_of(self.load.load)
        # The tick after a change is of neither setting. After a retreat, so are those in which the queue drains.
        self._is_settling = is_late and self._is_settling and self._is_retreating and now_s < self._hold_until_s
        if self.load.is_silent:
            self._window = Traffic()
            self._hold({}, Reason.SILENT)
        elif self.setting and (jump > 0 or is_late or self._alarm.is_spent):
            self._retreat(Reason.SURGE if jump > 0 else Reason.LATE, has_spent=self._alarm.is_spent and not was_spent)
        elif self._is_due(is_late):
            self._close_window()
            self._is_retreating = False
            self._choose(may_leave_start=not (is_late or self._alarm.is_spent))
        return self.setting

    def _is_due(self, is_late: bool) -> bool:
        if self._window.seconds >= self._window_s and self._window.requests >= _FEWEST_REQUESTS:
            return True
        return self._is_retreating and not (is_late or self._alarm.is_spent) and self._now_s >= self._hold_until_s

    def _retreat(self, reason: Reason, *, has_spent: bool) -> None:
        self._close_window()
        self._hold({}, reason)
        self._is_retreating, self._hold_until_s, self.retreats = True, self._now_s + _RETREAT_S, self.retreats + 1
        if reason is Reason.LATE:
            self._caution = min(_MOST_CAUTION, self._caution + _CAUTION_AN_ALARM * (3 if has_spent else 1))
        if has_spent:  # the server or its requests may have changed
            self.memory.doubt(_DOUBTED_REQUESTS)

    def _hold(self, setting: Setting, reason: Reason | None, power_ratio: float = 1.0) -> None:
        is_same = setting == self.setting
        self._window_s = min(_LONGEST_WINDOW_S, 1.5 * self._window_s) if is_same and setting else _SHORTEST_WINDOW_S
        self._is_settling |= not is_same
        self.setting, self.reason, self.power_ratio = setting, reason, power_ratio

    def _close_window(self) -> None:
        window, self._window = self._window, Traffic()
        if window.seconds:
            before = self.memory.cell(self._level, self.setting)
            self.memory.add(self._level, self.setting, window, self._now_s)
            if not before or window.requests > (_REFIT_GROWTH - 1) * before.traffic.requests / 2:
                self._forecasts.clear()
            self._on_window(self._level, self.setting)

    def _choose(self, *, may_leave_start: bool) -> None:
        load = self.load.load
        if self._needs_the_start(load):
            return self._hold({}, Reason.MEASURING)
        level, forecast = level_of(load), self._forecast(load)
        outlooks = [
            forecast.outlook(limit, burn, load, self._now_s)
            for limit, burn in zip(self.limits, self._alarm.affordable_burns, strict=True)
        ]
        present = self.space.settings.index(self.setting)
        sureness = np.where(np.arange(len(self.space.settings)) == present, _SURENESS_TO_STAY, _SURENESS)
        allowed = self._within_a_step(forecast)
        for outlook in outlooks:
            allowed &= outlook.mean + sureness * outlook.deviation + self._caution < 0 if outlook else False
        ratios = forecast.power_ratios(level, load)
        costs = np.where(allowed & may_leave_start, ratios, np.inf)
        costs[0] = 1 - _SMALLEST_GAIN
        costs[present] -= _SMALLEST_GAIN
        best = int(costs.argmin())
        self.lost_throughput = -math.expm1(-forecast.log_time[best]) if forecast.clients_wait else 0.0
        if best:
            return self._hold(self.space.settings[best], None, float(ratios[best]))
        at_start = self.memory.cell(level, {})
        is_missed = at_start and any(limit.is_missed_in(at_start.traffic) for limit in self.limits)
        self._hold({}, Reason.MISSED if is_missed else Reason.NO_ROOM if may_leave_start else Reason.LATE)

    def _needs_the_start(self, load: float) -> bool:
        """Tell whether the start must be measured. For a short while, one at another load can stand in."""
        if starts := self.memory.starts_near(load):
            return self._now_s - max(cell.seen_s for cell in starts) > _START_AGAIN_S
        served_s = sum(cell.traffic.seconds for cell in self.memory if cell.level == level_of(load))
        return served_s > _UNCOMPARED_S or not self.memory.start_at(load)

    def _forecast(self, load: float) -> Forecast:
        """Return the forecast for a load's level. It is made anew when it is old, or much has been learnt."""
        level = level_of(load)
        if level not in self._forecasts or self._now_s > self._forecasts[level][1] + _REFIT_S:
            start = self.memory.start_at(load)
            assert start
            self._forecasts[level] = Forecast(self.space, self.memory, start, self.limits), self._now_s
        return self._forecasts[level][0]

    def _within_a_step(self, forecast: Forecast) -> "np.typing.NDArray[np.bool_]":
        """Mark the settings that go at most one step beyond those that were measured. The next is always in reach."""
        tried = [0, *(self.space.settings.index(cell.setting) for cell in self.memory)]
        by_time = (forecast.log_time - forecast.log_time[tried].max()) / _STEP_IN_TIME
        by_power = (forecast.log_power[tried].min() - forecast.log_power) / _STEP_IN_POWER
        steps = np.maximum(by_time, by_power)
        return np.asarray(steps <= max(1, min(steps[steps > 0.1], default=0)))
