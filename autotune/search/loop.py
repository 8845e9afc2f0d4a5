"""The search and its confirmation, on any rig."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from autotune.hardware.knobs import Setting, describe
from autotune.measure.reading import Reading
from autotune.search.confirm import LOOKS, Confirmation, Measure, WholeJob, confirm
from autotune.search.goal import Goal
from autotune.search.reference import Reference
from autotune.search.runner import BudgetExhaustedError, SettingFailedError, TrialRunner
from autotune.search.strategy import SearchStrategy
from autotune.surrogate.data import Observation

Phase = Literal["search", "confirm"]
Prove = Callable[[Measure, Setting, Goal, WholeJob], Confirmation]
_CONFIRMATION_WINDOWS = 2 * min(LOOKS)
_CANDIDATES = 3
_HOPELESS_SLOWDOWN = 0.4  # two steps of such a trial tell enough


class SearchCallback:
    """Hears of each measurement, to show it or store it. This one does neither."""

    def choose(self, strategy: SearchStrategy) -> Setting | None:
        """The next setting to try. A witness that knows of other workers takes theirs into account."""
        return strategy.ask()

    def measured(self, phase: Phase, setting: Setting, reading: Reading) -> None: ...

    def failed(self, phase: Phase, setting: Setting, reason: str) -> None: ...


@dataclass(frozen=True)
class StartChecks:
    """When the start is measured again, to follow a machine that warms up or a job that wanders."""

    first: float = math.inf
    """Trials before the first check. The distance doubles from there."""
    longest: float = math.inf
    while_drifting: float = math.inf

    def is_due(self, trials_since: int, checks: int, *, drifts: bool) -> bool:
        return trials_since >= (self.while_drifting if drifts else min(self.first * 2**checks, self.longest))


NO_CHECKS = StartChecks()


@dataclass
class _Trial:
    position: int
    reading: Reading
    seen: Observation


class Search:
    def __init__(
        self,
        runner: TrialRunner,
        strategy: SearchStrategy,
        callback: SearchCallback | None = None,
        checks: StartChecks = NO_CHECKS,
        job: WholeJob | None = None,
    ) -> None:
        self._job = job or WholeJob()
        self._settled = self._job.settler()
        self._starts = {0: strategy.baseline}
        self.runner, self.strategy, self._callback, self._checks = (
            runner,
            strategy,
            callback or SearchCallback(),
            checks,
        )
        self.trials = 1
        """Measurements so far, the baseline included."""
        self.notes: list[str] = []
        self.unfinished: str | None = None
        """Why the search stopped while it still had settings to try."""
        self._reference = Reference({0: self._settled(strategy.baseline)})
        self._made: list[_Trial] = []
        self._position = self._unchecked = self._checks_made = 0

    def explore(self, most_trials: int | None = None) -> None:
        """Makes trials while the explorer asks for them, and leaves room for the confirmation."""
        default = self.strategy.default_trials - len(self.strategy.observations)
        reserve = min(_CONFIRMATION_WINDOWS, 0.7 * self.runner.windows_left())
        try:
            while self.trials < (most_trials or default) and (setting := self._next(reserve)) is not None:
                self._make_room(reserve)
                self.try_setting(setting)
                if self._checks.is_due(self._unchecked, self._checks_made, drifts=self._reference.drifts):
                    self._check_start(reserve)
        except BudgetExhaustedError as reason:
            self.unfinished = str(reason)
        else:
            if most_trials and 1 < most_trials <= self.trials < default and not self.strategy.is_done():
                self.unfinished = f"the limit of {most_trials} trials was reached"

    def try_setting(self, setting: Setting) -> None:
        limit = self.strategy.goal.max_slowdown
        hopeless = _HOPELESS_SLOWDOWN if limit is None else min(_HOPELESS_SLOWDOWN, 2 * limit + 0.1)
        try:
            self.take(setting, self.measure("search", setting, (1 + hopeless) * self.strategy.baseline.time_s))
        except SettingFailedError:
            self.strategy.tell(setting, None)
            self.trials += 1

    def take(self, setting: Setting, reading: Reading) -> None:
        """Counts the latest window as a trial."""
        self.trials, self._position, self._unchecked = self.trials + 1, self._position + 1, self._unchecked + 1
        seen = self._reference.observe(self._position, setting, self._settled(reading))
        self._made.append(_Trial(self._position, reading, seen))
        self.strategy.tell(setting, seen)

    def _next(self, reserve: float) -> Setting | None:
        """The start is never called the best on the word of a baseline that was not checked."""
        setting = self._callback.choose(self.strategy)
        if setting is None and self._unchecked and self._checks != NO_CHECKS and not self.strategy.best():
            self._check_start(reserve)
            return self._callback.choose(self.strategy)
        return setting

    def _make_room(self, reserve: float) -> None:
        if self.runner.windows_left() < reserve + 1:
            raise BudgetExhaustedError("the time that was left was needed for the confirmation")

    def _check_start(self, reserve: float) -> None:
        """Every trial so far is then compared with the start as it was at that trial's moment."""
        if self.runner.windows_left() < reserve + 1:
            return
        self._position, self._unchecked, self._checks_made = self._position + 1, 0, self._checks_made + 1
        self._starts[self._position] = self.measure("confirm", {})
        self._settled = self._job.settler()
        self._reference = Reference({position: self._settled(each) for position, each in self._starts.items()})
        before = [trial.seen for trial in self._made]
        for trial in self._made:
            trial.seen = self._reference.observe(trial.position, trial.seen.setting, self._settled(trial.reading))
        self.strategy.revise(before, [trial.seen for trial in self._made])
        if self._reference.drifts:
            self.notes.append("Pace or power drifted during the search, so the start was measured between trials.")

    def conclude(self, prove: Prove = confirm, goal: Goal | None = None) -> tuple[Setting, Confirmation | None]:
        """The best setting and its confirmation. One that crashes or may be too slow gives way to the next best."""
        goal = goal or self.strategy.goal
        outcome: tuple[Setting, Confirmation | None] = ({}, None)
        for _ in range(_CANDIDATES):
            if not (setting := self.strategy.best()):
                break
            try:
                confirmation = prove(lambda tried: self.measure("confirm", tried), setting, goal, self._job)
            except SettingFailedError:
                self.strategy.tell(setting, None)
                continue
            outcome, change = (setting, confirmation), confirmation.change
            if not change or confirmation.cut_short or confirmation.finding == "no gain":
                break
            if goal.allows(change.time.high):
                break
            self.notes.append(f"{describe(setting)} did not prove to keep the slowdown limit.")
            self._learn_from(setting, confirmation)
            self.strategy.bar(setting)
        return outcome

    def _learn_from(self, setting: Setting, confirmation: Confirmation) -> None:
        assert confirmation.change
        time, pairs = confirmation.change.time, confirmation.pairs
        log_power = sum(math.log(new.power_w / old.power_w) for new, old in pairs) / len(pairs)
        error = max(0.002, math.log(time.high / time.ratio) / 3)
        # Taken as slow as it may be, so that the next candidate keeps its distance from the limit.
        self.strategy.tell(setting, Observation(setting, math.log(time.high), log_power, error, error))

    def measure(self, phase: Phase, setting: Setting, hopeless_s: float = math.inf) -> Reading:
        try:
            reading = self.runner.measure(setting, hopeless_s)
        except SettingFailedError as failure:
            self._callback.failed(phase, setting, str(failure))
            raise
        self._callback.measured(phase, setting, reading)
        return reading
