"""Stores and shows each measurement of a tuning."""

import math

from autotune.hardware.knobs import Setting, describe
from autotune.measure.reading import Reading
from autotune.progress import Update
from autotune.runners.live import LiveRunner
from autotune.runners.machine import Say
from autotune.search.evidence import observe
from autotune.search.goal import Goal
from autotune.search.loop import Phase, SearchCallback
from autotune.search.strategy import SearchStrategy
from autotune.tuner.history import TrialHistory
from autotune.units import title_of


class Recorder(SearchCallback):
    """Stores and shows each window against the latest one at the start."""

    def __init__(self, history: TrialHistory, runner: LiveRunner, source: str, say: Say, goal: Goal) -> None:
        self._history, self._runner, self._source, self._say, self._goal = history, runner, source, say, goal
        self._start, self._least_cost = history.baseline, 0.0
        self._counts = {"search": 1, "confirm": 0}
        self.windows: list[tuple[Setting, Reading]] = []
        """All that were measured under one setting throughout."""

    def choose(self, strategy: SearchStrategy) -> Setting | None:
        return self._history.reserve_next(strategy)

    def measured(self, phase: Phase, setting: Setting, reading: Reading) -> None:
        self._history.record(phase, setting, reading, self._start, self._runner.regions)
        time = reading.time_s / self._start.time_s
        static_w = self._goal.static_w
        energy = time * (reading.power_w + static_w) / (self._start.power_w + static_w)
        ratios = f"EDP {time * energy - 1:+7.1%}  time {time - 1:+7.1%}  energy {energy - 1:+7.1%}"
        self._show(phase, setting, f"{ratios} ({self._source})", self._best_with(phase, setting, reading))
        if not self._runner.regions:
            self.windows.append((setting, reading))
            self._start = self._start if setting else reading

    def failed(self, phase: Phase, setting: Setting, reason: str) -> None:
        self._history.record(phase, setting, reason, self._start, self._runner.regions)
        self._show(phase, setting, f"failed: {reason}, twice here and not at the start:")

    def _best_with(self, phase: Phase, setting: Setting, reading: Reading) -> str | None:
        """Describe a trial if it is the best so far."""
        if phase != "search" or min(reading.power_w, self._start.power_w) <= 0:
            return None
        seen = observe(setting, reading, self._start)
        cost = float(self._goal.log_cost(self._start, seen.log_time, seen.log_power))
        if cost >= self._least_cost or not self._goal.allows(self._start, seen.log_time, seen.log_power):
            return None
        self._least_cost = cost
        gain = f"{title_of(self._goal.name)} {math.expm1(cost):+.0%}"
        return f"Best so far: {gain} ({self._source}) at {describe(setting)}"

    def _show(self, phase: Phase, setting: Setting, outcome: str, best: str | None = None) -> None:
        self._counts[phase] += 1
        kind = "trial" if phase == "search" else "check"
        by_region = "; ".join(f"{name}: {describe(own)}" for name, own in self._runner.regions.items())
        line = f"{kind} {self._counts[phase]:>2}  {outcome}  {by_region or describe(setting)}"
        self._say(Update(line, best=best, is_detail=not outcome.startswith("failed")))
