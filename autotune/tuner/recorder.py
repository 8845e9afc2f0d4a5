"""Stores and shows each measurement of a tuning."""

from autotune.hardware.knobs import Setting, describe
from autotune.measure.reading import Reading
from autotune.runners.live import LiveRunner
from autotune.runners.machine import Say
from autotune.search.loop import Phase, SearchCallback
from autotune.search.strategy import SearchStrategy
from autotune.tuner.history import TrialHistory


class Recorder(SearchCallback):
    """Stores and shows each window against the latest one at the start."""

    def __init__(self, history: TrialHistory, runner: LiveRunner, source: str, say: Say, static_w: float) -> None:
        self._static_w = static_w
        self._history, self._runner, self._start, self._source, self._say = (
            history,
            runner,
            history.baseline,
            source,
            say,
        )
        self._counts = {"search": 1, "confirm": 0}
        self.windows: list[tuple[Setting, Reading]] = []
        """All that were measured under one setting throughout."""

    def choose(self, strategy: SearchStrategy) -> Setting | None:
        return self._history.reserve_next(strategy)

    def measured(self, phase: Phase, setting: Setting, reading: Reading) -> None:
        self._history.record(phase, setting, reading, self._start, self._runner.regions)
        time = reading.time_s / self._start.time_s
        energy = time * (reading.power_w + self._static_w) / (self._start.power_w + self._static_w)
        ratios = f"EDP {time * energy - 1:+7.1%}  time {time - 1:+7.1%}  energy {energy - 1:+7.1%}"
        self._show(phase, setting, f"{ratios} ({self._source})")
        if not self._runner.regions:
            self.windows.append((setting, reading))
            self._start = self._start if setting else reading

    def failed(self, phase: Phase, setting: Setting, reason: str) -> None:
        self._history.record(phase, setting, reason, self._start, self._runner.regions)
        self._show(phase, setting, f"failed: {reason}, twice here and not at the start:")

    def _show(self, phase: Phase, setting: Setting, outcome: str) -> None:
        self._counts[phase] += 1
        kind = "trial" if phase == "search" else "check"
        by_region = "; ".join(f"{name}: {describe(own)}" for name, own in self._runner.regions.items())
        self._say(f"{kind} {self._counts[phase]:>2}  {outcome}  {by_region or describe(setting)}")
