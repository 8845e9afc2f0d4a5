"""Searches for a setting for each GPU, by guessing at their slack and letting the job's pace judge each guess.

Each trial is the plan that would be best if the guess were true, so it changes many GPUs at once. Only the pace is
believed: a hint that misleads costs a trial, and never slows the result.
"""

import math
from collections import deque
from collections.abc import Sequence

import numpy as np

from autotune.measure.reading import Reading
from autotune.search.confirm import NOTABLE_GAIN, SMALLEST_GAIN, Measure
from autotune.search.hints import Hint
from autotune.search.ladder import Plan
from autotune.search.sampler import Payoff
from autotune.search.slack import Forecast, SlackModel
from autotune.surrogate.belief import Indices
from autotune.surrogate.data import Array

MOST_TRIALS = 10
_TRIALS_PER_HINT, _BOLDER = 4, 1.4
_DEEPEST_GUESS = 0.72  # of a GPU's known load: it bounds how far a wrong guess slows the job
_BLIND_GUESS = 0.78
_MISS = 0.015  # a pace that is this much slower than forecast shows that some GPU has run out of slack
_SAME_LOAD = 0.04
_PRICE_OF_A_TRIAL, _PRICE_OF_A_BLIND_TRIAL = 0.2, 0.6  # of a window


class BalanceSearch:
    """One search for the plan that takes the GPUs' slack away."""

    def __init__(self, model: SlackModel, single: Reading, measure: Measure, payoff: Payoff, most_trials: int) -> None:
        self._model, self._single, self._measure, self._payoff = model, single, measure, payoff
        self._most_trials = most_trials
        self._paces: dict[Plan, float] = {}
        self._costs: dict[Plan, float] = {}

    @property
    def trials(self) -> int:
        return len(self._costs)

    def run(self, hints: Sequence[Hint], *, blind: bool) -> Plan | None:
        """Follow hints until one gains. With `blind`, no hint is direct, so groups of GPUs are tried as well.

        Returns the best plan that was measured, if it looked better than the single setting.
        """
        for hint in hints:
            if not self._has_gained():
                self._follow(hint)
        if blind:
            self._try_groups()
        safe = self._model.best()
        if self.trials < self._most_trials and self._best_so_far() - safe.cost > SMALLEST_GAIN / 2:
            self._try(safe.plan)
        best = min(self._costs, key=self._costs.__getitem__, default=None)
        return best if best and self._costs[best] < -SMALLEST_GAIN else None

    def _follow(self, hint: Hint) -> None:
        """Take the hint ever more boldly until the pace suffers, and then as boldly as that pace bears out."""
        scale, has_missed = hint.scale, False
        for _ in range(_TRIALS_PER_HINT):
            guess = np.maximum(1 - scale * hint.shortfall, _DEEPEST_GUESS * self._model.loads)
            forecast = self._worth_trying(guess, _PRICE_OF_A_TRIAL)
            if forecast and self._misses(forecast):
                scale, has_missed = min(scale, self._scale_behind(forecast.plan, hint)), True
            elif has_missed or not self._is_known(guess):
                return
            else:
                scale *= _BOLDER

    def _is_known(self, guess: Array) -> bool:
        """Tell whether trials have borne a guess out, as far as it sees any slack."""
        return bool(self.trials and (self._model.loads - guess).max() < 2 * _SAME_LOAD)

    def _scale_behind(self, plan: Plan, hint: Hint) -> float:
        """Return the scale at which a hint would have foretold a plan's pace."""
        slack = 1 - self._paces[plan] / self._model.ladder.time[list(plan)]
        slowed = (slack > 0) & (hint.shortfall > 0)
        return float(max(slack[slowed] / hint.shortfall[slowed], default=0))

    def _try_groups(self) -> None:
        """Halve groups of GPUs for as long as one half proves to have more slack than the other.

        The stages of a pipeline are blocks of ranks, or lie at a stride, so a group is halved both ways.
        """
        groups = deque([np.arange(len(self._model.loads))])
        while groups:
            group = groups.popleft()
            half = len(group) // 2
            for part in (group[half:], group[:half], group[1::2], group[::2]) if half else ():
                if self._has_more_slack(part, group):
                    groups += [np.setdiff1d(group, part), part]
                    break

    def _has_more_slack(self, part: Indices, group: Indices) -> bool:
        """Slow some of a group alike until the pace suffers, which shows the highest load among them."""
        while True:
            guess = self._model.loads.copy()
            guess[part] = _BLIND_GUESS * guess[part].max()
            forecast = self._worth_trying(guess, _PRICE_OF_A_BLIND_TRIAL)
            if not forecast or self._misses(forecast):
                return bool(self._model.loads[part].max() < self._model.loads[group].max() - _SAME_LOAD)

    def _worth_trying(self, guess: Array, price: float) -> Forecast | None:
        """Return the best plan for a guess if it is new, and would repay its trial. One trial is kept for last."""
        forecast = self._model.best(guess)
        gain = min(self._best_so_far(), self._model.best().cost) - forecast.cost
        is_open = forecast.plan not in self._costs and self.trials + 1 < self._most_trials
        return forecast if is_open and gain > max(SMALLEST_GAIN, price / self._payoff()) else None

    def _best_so_far(self) -> float:
        """Return the lowest cost of a measured plan as the model has it, which forecasts can be compared with."""
        return min([0.0, *(self._model.cost_at(plan, pace) for plan, pace in self._paces.items())])

    def _has_gained(self) -> bool:
        return min(self._best_so_far(), self._model.best().cost) < math.log(1 - NOTABLE_GAIN)

    def _misses(self, forecast: Forecast) -> bool:
        """Measure a plan, and tell whether it is slower than forecast."""
        self._try(forecast.plan)
        return self._paces[forecast.plan] > forecast.pace * (1 + _MISS)

    def _try(self, plan: Plan) -> None:
        if plan not in self._costs:
            reading = self._measure(self._model.ladder.setting_of(plan))
            pace = self._paces[plan] = reading.time_s / self._single.time_s
            self._costs[plan] = self._model.cost_of(pace, reading.power_w)
            self._model.learn(plan, pace * (1 + reading.time_error))
