"""The economy of a search inside a training: what it may spend, what it cost, and when the run was ahead."""

import math
from collections.abc import Sequence
from dataclasses import replace

from autotune.hardware.knobs import Setting
from autotune.measure.change import Change
from autotune.measure.reading import Reading
from autotune.runners.live import LiveRunner
from autotune.search.confirm import SMALLEST_GAIN, Confirmation, Correction, Measure, confirm
from autotune.search.goal import Goal
from autotune.search.reference import StartChecks
from autotune.search.runner import BudgetExhaustedError
from autotune.search.strategy import SearchStrategy
from autotune.search.surrogate_strategy import SurrogateStrategy
from autotune.store.results import Payback
from autotune.tuner import verdict
from autotune.tuner.outcome import Outcome
from autotune.tuner.policy import Policy

_LONGEST_HORIZON = 300.0  # windows; beyond it, further trials would chase less than the noise
_CONFIRMATION_SHARE = 0.1  # of the saving on the remaining steps, the most that windows at the start may forgo
_LOOKS = {3: 0.02, 5: 0.01, 9: 0.01, 18: 0.01}  # an early first look, as each pair forgoes a window's gain
_ROOM_FOR_A_SEARCH = 20  # windows


class PaybackPolicy(Policy):
    """The policy inside the user's real run, which pays for every window that is not at the best setting."""

    checks = StartChecks(first=6, longest=6, while_drifting=2)

    def __init__(self, runner: LiveRunner, total_steps: float) -> None:
        super().__init__()
        self._runner, self._total_steps = runner, total_steps

    def payoff(self) -> float:
        """Count a part of the windows that remain, as expected gains are optimistic, and small ones the most.

        In a short run a trial must repay twice. The longest runs search as thoroughly as `autotune run` does.
        """
        windows = self._windows_left()
        return windows / (2 + 4 * windows / _LONGEST_HORIZON)

    def prove(self, measure: Measure, setting: Setting, goal: Goal, correction: Correction) -> Confirmation:
        """Confirm the winner with as many windows at the start as the remaining steps repay."""
        allowance = _CONFIRMATION_SHARE * self._windows_left()

        def within_means(tried: Setting) -> Reading:
            nonlocal allowance
            if not tried:
                allowance -= 1
            if allowance < 0:
                raise BudgetExhaustedError("too few steps remained to repay it")
            return measure(tried)

        return confirm(within_means, setting, goal, correction, _LOOKS)

    def review(
        self, outcome: Outcome, strategy: SearchStrategy, confirmation: Confirmation | None, goal: Goal
    ) -> Outcome:
        """Use a winner whose confirmation was cut short if all the evidence is for it. A short run settles nothing."""
        if outcome.verdict != "keep":
            return outcome
        if confirmation and confirmation.cut_short and (likely := _likely_gain(strategy, confirmation, goal)):
            return replace(likely, device_time=outcome.device_time)
        if self._windows_left() < _ROOM_FOR_A_SEARCH:
            note = "Too few steps remained to repay a full search. `autotune run` would settle it."
            return replace(outcome, conclusive=False).noting(note)
        return outcome

    def _windows_left(self) -> float:
        steps_left = self._total_steps - self._runner.observer.steps.count
        if steps_left < -0.05 * self._total_steps:  # the run is longer than we were told
            return _LONGEST_HORIZON
        return min(_LONGEST_HORIZON, max(1e-9, steps_left * self._runner.start.time_s / self._runner.window_s))


def _likely_gain(strategy: SearchStrategy, confirmation: Confirmation, goal: Goal) -> Outcome | None:
    """Build the outcome for a winner that the model is sure of, and that no pair of windows speaks against."""
    if not isinstance(strategy, SurrogateStrategy) or goal.constraints:
        return None
    setting, measured = strategy.best(), confirmation.change
    change = verdict.predicted(strategy, setting)
    if change.objective.high >= 1 or not goal.allows_time(change.time.high):
        return None
    if measured and (measured.objective.ratio > 1 - SMALLEST_GAIN or not goal.allows_time(measured.time.ratio)):
        return None
    note = f"The confirmation is incomplete, as {confirmation.cut_short}: these figures are the search's estimate."
    return verdict.unproved_gain(setting, change, strategy, goal).noting(note)


def payback_of(
    windows: Sequence[Reading],
    window_s: float,
    baseline: Reading,
    change: Change,
    goal: Goal,
    steps: tuple[int, int],
) -> Payback:
    """Estimate what a search cost, and the step by which the run had made that up.

    Each window stands for `window_s` of the run, its settling included. `steps` are the search's first and last.
    """
    of_time, of_power = goal.exponents(baseline)

    def loss(time_ratio: float, energy_ratio: float) -> float:
        """Return what one step adds to the whole run's objective, in steps at the start, to first order."""
        return (of_time - of_power) * (time_ratio - 1) + of_power * (energy_ratio - 1)

    def joules(reading: Reading) -> float:
        return reading.energy_j + goal.static_w * reading.time_s

    cost_s = cost_j = debt = 0.0
    for reading in windows:
        done = window_s / reading.time_s
        cost_s += window_s - done * baseline.time_s * change.time.ratio
        cost_j += done * (joules(reading) - joules(baseline) * change.energy.ratio)
        debt += done * loss(reading.time_s / baseline.time_s, joules(reading) / joules(baseline))
    saving = -loss(change.time.ratio, change.energy.ratio)
    break_even = steps[1] + math.ceil(max(0, debt) / saving) if saving > 0 else None
    return Payback(search_steps=steps[1] - steps[0], cost_s=cost_s, cost_j=cost_j, break_even_step=break_even)
