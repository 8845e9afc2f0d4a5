"""The trial loop: ask a strategy for a setting, measure it, tell the strategy; then confirm the winner."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

from autotune.hardware.knobs import Setting, describe
from autotune.measure.reading import Reading
from autotune.search.confirm import LOOKS, Confirmation, Correction, Measure, confirm
from autotune.search.goal import Goal
from autotune.search.reference import NO_CHECKS, Reference, StartChecks
from autotune.search.runner import BudgetExhaustedError, SettingFailedError, TrialRunner
from autotune.search.stopping import Progress, StoppingRule, TimeReserve, TrialLimit
from autotune.search.strategy import SearchStrategy
from autotune.surrogate.data import Observation

Phase = Literal["search", "confirm"]
Prove = Callable[[Measure, Setting, Goal, Correction], Confirmation]
_CONFIRMATION_WINDOWS = 2 * min(LOOKS)
_LARGEST_RESERVE = 0.7  # of the windows that are left
_CANDIDATES = 3
_CLEAR_LOSS = 1.02


class SearchCallback:
    """Hears of each measurement, to show it or store it. This base class does neither."""

    def choose(self, strategy: SearchStrategy) -> Setting | None:
        """Return the next setting to try. A callback that knows of other workers takes their trials into account."""
        return strategy.ask()

    def measured(self, phase: Phase, setting: Setting, reading: Reading) -> None:
        """Take note of a window."""

    def failed(self, phase: Phase, setting: Setting, reason: str) -> None:
        """Take note of a setting under which the job fails."""


@dataclass
class _Trial:
    position: int
    """Its place among the windows of the search."""
    reading: Reading
    observation: Observation


class Search:
    """One search of one job, on any runner. Searches, sweeps and robustness checks all measure through it."""

    def __init__(
        self,
        runner: TrialRunner,
        strategy: SearchStrategy,
        callback: SearchCallback | None = None,
        *,
        checks: StartChecks = NO_CHECKS,
        correction: Correction | None = None,
        stopping_rules: Sequence[StoppingRule] = (),
    ) -> None:
        self.runner, self.strategy = runner, strategy
        self.trials = 1
        """Measurements so far, the baseline included."""
        self.notes: list[str] = []
        self.unfinished: str | None = None
        """Why the search stopped while it still had settings to try."""
        self._callback, self._correction = callback or SearchCallback(), correction or Correction()
        self._checks, self._stopping_rules = checks, stopping_rules
        self._settled = self._correction.settler()
        self._starts = {0: strategy.baseline}
        self._reference = Reference({0: self._settled(strategy.baseline)})
        self._made: list[_Trial] = []
        self._position = self._unchecked = 0

    def explore(self, most_trials: int | None = None, *, reserve_confirmation: bool = True) -> None:
        """Run search trials, keeping enough time to confirm the winner."""
        usual_trials = self.strategy.default_trials - len(self.strategy.observations) + len(self._made)
        reserved = min(_CONFIRMATION_WINDOWS, _LARGEST_RESERVE * self.runner.windows_left())
        reserve = TimeReserve(reserved if reserve_confirmation else -math.inf)
        most_trials = most_trials or usual_trials
        rules = [TrialLimit(most_trials), reserve, *self._stopping_rules]
        try:
            while not (reason := self._reason_to_stop(rules)):
                self.strategy.trials_left = most_trials - self.trials
                if (setting := self._next_setting(reserve)) is None:
                    return
                self.try_setting(setting)
                if self._checks.is_due(self._unchecked, len(self._starts) - 1, drifts=self._reference.drifts):
                    self._check_start(reserve)
        except BudgetExhaustedError as error:
            self.unfinished = str(error)
            return
        if self.trials < usual_trials and not self.strategy.is_done():
            self.unfinished = reason

    def try_setting(self, setting: Setting, phase: Phase = "search") -> Reading | None:
        """Measure a setting and tell the strategy. Returns None if the job fails there.

        Only the phase "search" counts as a trial, and is cut short when it is hopelessly slow.
        """
        try:
            reading = self.measure(phase, setting, self.strategy.hopeless_s if phase == "search" else math.inf)
            self._learn(setting, reading)
        except SettingFailedError:
            self.strategy.tell(setting, None)
            reading = None
        if phase == "search":
            self.trials += 1
        return reading

    def adopt(self, setting: Setting, reading: Reading) -> None:
        """Count a trial that was measured before this search was built."""
        self._callback.measured("search", setting, reading)
        self._learn(setting, reading)
        self.trials += 1

    def measure(self, phase: Phase, setting: Setting, hopeless_s: float = math.inf) -> Reading:
        """Measure one window and tell the callback, but not the strategy."""
        try:
            reading = self.runner.measure(setting, hopeless_s)
        except SettingFailedError as failure:
            self._callback.failed(phase, setting, str(failure))
            raise
        self._callback.measured(phase, setting, reading)
        return reading

    def conclude(self, prove: Prove = confirm, goal: Goal | None = None) -> tuple[Setting, Confirmation | None]:
        """Return the best setting and its confirmation. One that disappoints gives way to the next best.

        `goal` replaces the strategy's, where more has been learnt of it meanwhile.
        """
        goal = goal or self.strategy.goal
        result: tuple[Setting, Confirmation | None] = ({}, None)
        for _ in range(_CANDIDATES):
            if not (setting := self.strategy.best()):
                break
            try:
                confirmation = prove(lambda tried: self.measure("confirm", tried), setting, goal, self._correction)
            except SettingFailedError:
                self.strategy.tell(setting, None)
                continue
            result = setting, confirmation
            if not self._disappoints(setting, confirmation):
                break
            self.strategy.tell(setting, confirmation.as_observation(setting))
            self.strategy.bar(setting, confirmation.safe_share(goal))
        return result

    def _disappoints(self, setting: Setting, confirmation: Confirmation) -> bool:
        """Tell whether a winner may break a limit, or was only the model's guess and proved worse than the start."""
        if not confirmation.change or confirmation.cut_short:
            return False
        if confirmation.finding == "no gain":
            is_guess = all(seen.setting != setting for seen in self.strategy.observations)
            return is_guess and confirmation.change.objective.low > _CLEAR_LOSS
        if not confirmation.keeps_limits:
            self.notes.append(f"{describe(setting)} did not prove to keep the slowdown limit.")
        return not confirmation.keeps_limits

    def _reason_to_stop(self, rules: Sequence[StoppingRule]) -> str | None:
        ratios = [self.strategy.cost_of(seen) for seen in self.strategy.observations]
        progress = Progress(self.trials, ratios, self.runner.windows_left())
        return next(filter(None, (rule.reason_to_stop(progress) for rule in rules)), None)

    def _next_setting(self, reserve: TimeReserve) -> Setting | None:
        """Ask for a setting. The start is never called the best on the word of a baseline that was not checked."""
        setting = self._callback.choose(self.strategy)
        if setting is None and self._unchecked and self._checks != NO_CHECKS and not self.strategy.best():
            self._check_start(reserve)
            return self._callback.choose(self.strategy)
        return setting

    def _learn(self, setting: Setting, reading: Reading) -> None:
        if not setting or reading.power_w <= 0:
            return
        self._position += 1
        self._unchecked += 1
        observation = self._reference.observe(self._position, setting, self._settled(reading))
        self._made.append(_Trial(self._position, reading, observation))
        self.strategy.tell(setting, observation)

    def _check_start(self, reserve: TimeReserve) -> None:
        """Measure the start again, and compare every trial with the start as it was at that trial's moment."""
        if self._reason_to_stop([reserve]):
            return
        self._position += 1
        self._unchecked = 0
        self._starts[self._position] = self.measure("confirm", {})
        self._settled = self._correction.settler()
        self._reference = Reference({position: self._settled(each) for position, each in self._starts.items()})
        before = [trial.observation for trial in self._made]
        for trial in self._made:
            setting = trial.observation.setting
            trial.observation = self._reference.observe(trial.position, setting, self._settled(trial.reading))
        self.strategy.revise(before, [trial.observation for trial in self._made])
        if self._reference.drifts:
            self.notes.append("Pace or power drifted during the search, so the start was measured between trials.")
