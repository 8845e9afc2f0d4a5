"""What the job's pace has shown of each GPU's own time, and the best plan that follows from it.

GPUs that work in step all wait for the slowest, so a step takes as long as the longest of their own times. A window
therefore bounds every GPU's time at once: on its rung, none needs longer than the step took. The ladder carries that
bound to the other rungs.
"""

import math
from typing import NamedTuple

import numpy as np

from autotune.measure.reading import Reading
from autotune.search.goal import Goal
from autotune.search.ladder import Ladder, Plan
from autotune.surrogate.data import Array

_DOUBT = 0.1  # the share by which the ladder's slope may be off
_WAITING_POWER = 0.45  # of a working GPU's
_PACE_STEP, _SLOWEST_PACE = 0.004, 1.5
_LIMIT_MARGIN = 0.015  # that a confirmation needs, to prove that a limit is kept


class Forecast(NamedTuple):
    """A plan, with its pace and the logarithm of its objective, both against the single setting."""

    plan: Plan
    pace: float
    cost: float


class SlackModel:
    """Bounds on the time that each GPU needs for its part of a step, counted in steps under the single setting."""

    def __init__(self, ladder: Ladder, goal: Goal, start: Reading, single: Reading, *, shares_budget: bool) -> None:
        """With `shares_budget`, the ladder holds caps, whose sum may not rise."""
        self.ladder, self._goal, self._start, self._single = ladder, goal, start, single
        self._watts = np.array([gpu.power_w for gpu in single.gpus])
        self._values = np.array(ladder.values, dtype=float)
        self._most_w = len(single.gpus) * self._values[ladder.base] if shares_budget else math.inf
        self.loads = np.ones(len(single.gpus))
        """For each GPU, the most that it needs under the single setting."""
        self._times = np.outer(self.loads, ladder.time)

    def learn(self, plan: Plan, pace: float) -> None:
        """Take in a window. A rung that is far from the one measured gets a looser bound."""
        own = self.ladder.time[list(plan)]
        apart = np.log(self.ladder.time / own[:, None])
        self._times = np.minimum(self._times, pace * np.exp(apart + _DOUBT * np.abs(apart)))
        self.loads = np.minimum(self.loads, pace / own)

    def best(self, guess: Array | None = None) -> Forecast:
        """Find the best plan that the bounds allow; or the best if the loads were as low as a guess has them.

        For each pace, every GPU takes the rung that draws least and keeps up.
        """
        times = self._times
        if guess is not None:
            times = np.where((guess < self.loads)[:, None], np.minimum(times, np.outer(guess, self.ladder.time)), times)
        fastest = times.min(axis=1).max()
        plans = set()
        for pace in np.arange(fastest, _SLOWEST_PACE, _PACE_STEP):
            draws = self._draws_w(times, pace) if math.isinf(self._most_w) else self._values
            plans.add(tuple(np.where(times <= pace, draws, np.inf).argmin(axis=1).tolist()))
        allowed = (plan for plan in sorted(plans) if self._values[list(plan)].sum() <= self._most_w)
        forecasts = [self._forecast(plan, times) for plan in allowed]
        return min([Forecast((self.ladder.base,) * len(times), 1, 0), *forecasts], key=lambda each: each.cost)

    def cost_at(self, plan: Plan, pace: float) -> float:
        """Return the model's cost of a plan whose pace is known."""
        draws_w = self._draws_w(self._times, pace)[np.arange(len(plan)), plan]
        return self.cost_of(pace, self._single.power_w + draws_w.sum() - self._watts.sum())

    def cost_of(self, pace: float, power_w: float) -> float:
        """Return the logarithm of the objective against the single setting, or infinity beyond a limit."""
        start, single = self._start, self._single
        log_time, log_power = math.log(pace * single.time_s / start.time_s), math.log(power_w / start.power_w)
        margin = _LIMIT_MARGIN if pace > 1 else -math.inf  # the single setting is known to keep the slowdown limit
        if not self._goal.allows(start, max(log_time + margin, -1), log_power):
            return math.inf
        return float(self._goal.log_cost(single, math.log(pace), math.log(power_w / single.power_w)))

    def _forecast(self, plan: Plan, times: Array) -> Forecast:
        chosen = np.arange(len(plan)), plan
        pace = float(times[chosen].max())
        power_w = self._single.power_w + self._draws_w(times, pace)[chosen].sum() - self._watts.sum()
        return Forecast(plan, pace, self.cost_of(pace, power_w))

    def _draws_w(self, times: Array, pace: float) -> Array:
        """Predict each GPU's watts on each rung, when it waits for the rest of a step of this length."""

        def duty(working_share: Array) -> Array:
            return np.asarray(_WAITING_POWER + (1 - _WAITING_POWER) * np.minimum(1, working_share))

        working_w = self._watts / duty(times[:, self.ladder.base])
        return np.asarray(np.outer(working_w, self.ladder.power) * duty(times / pace))
