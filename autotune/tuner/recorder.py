"""Stores each measurement of a tuning, and says it."""

from autotune.hardware.knobs import Setting, describe
from autotune.measure.reading import Reading
from autotune.runners.machine import Say
from autotune.search.loop import Phase, SearchCallback
from autotune.search.strategy import SearchStrategy
from autotune.tuner.history import TrialHistory


class Recorder(SearchCallback):
    """Each window counts against the latest one at the start. The lines are of the metered parts alone."""

    def __init__(self, history: TrialHistory, baseline: Reading, source: str, say: Say) -> None:
        self._history, self._start, self._source, self._say = history, baseline, source, say
        self._counts = {"search": 1, "confirm": 0}
        self.windows: list[tuple[Setting, Reading]] = []

    def choose(self, strategy: SearchStrategy) -> Setting | None:
        return self._history.claim_next(strategy)

    def _line(self, phase: Phase, setting: Setting, outcome: str) -> None:
        self._counts[phase] += 1
        self._say(
            f"{'trial' if phase == 'search' else 'check'} {self._counts[phase]:>2}  {outcome}  {describe(setting)}"
        )

    def measured(self, phase: Phase, setting: Setting, reading: Reading) -> None:
        self._history.record(phase, setting, reading, self._start)
        self.windows.append((setting, reading))
        time, energy = reading.time_s / self._start.time_s, reading.energy_j / self._start.energy_j
        self._line(
            phase,
            setting,
            f"EDP {time * energy - 1:+7.1%}  time {time - 1:+7.1%}  energy {energy - 1:+7.1%} ({self._source})",
        )
        if not setting:
            self._start = reading

    def failed(self, phase: Phase, setting: Setting, reason: str) -> None:
        self._history.record(phase, setting, reason, self._start)
        self._line(phase, setting, f"failed: {reason}, twice here and not at the start:")
