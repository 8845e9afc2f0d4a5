"""The default strategy: the surrogate's sampler, one stage of the space at a time."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

import numpy as np

from autotune.hardware.knobs import Setting, part_of
from autotune.measure.reading import Reading
from autotune.search.goal import Goal
from autotune.search.optuna_strategy import OptunaStrategy
from autotune.search.sampler import Payoff, Plan, SurrogateSampler
from autotune.space.space import Space, key_of
from autotune.surrogate.data import Observation
from autotune.surrogate.prior import Prior

MakePrior = Callable[[Sequence[Setting], Sequence[Observation]], Prior]
"""Builds the prior over some settings, given the trials of the earlier stages."""
_TRIALS_PER_KNOB = 4
_HOST_SAVINGS = (0.4, 0.7)  # shares of its power that a host may turn out to give up


def _distinct(settings: Iterable[Setting]) -> list[Setting]:
    return list({key_of(setting): setting for setting in settings}.values())


def _of_the_gpu(setting: Setting) -> Setting:
    return {name: value for name, value in setting.items() if part_of(name) == "gpu"}


class SurrogateStrategy(OptunaStrategy):
    """Searches with the surrogate. It stops by itself, and may pick a setting that lies between the measured ones.

    A space with stages is searched one stage at a time, around the best setting so far. All trials stay in one study
    and inform one model, so a later stage knows what the earlier ones found.
    """

    def __init__(self, space: Space, goal: Goal, baseline: Reading, make_prior: MakePrior, payoff: Payoff) -> None:
        super().__init__(space, goal, baseline)
        self._make_prior, self._payoff = make_prior, payoff
        self._stages_to_come = list(space.stages)
        self._left_in_stage = math.inf
        self._earlier_stages: Sequence[Observation] = ()
        self._taken: Sequence[Setting] = ()
        self._milder: list[Setting] = []
        if space.stages:
            self.default_trials = 1 + sum(stage.most_trials or 0 for stage in space.stages)
            self._choose_among(self._begin_stage([{}]))
        else:
            self.default_trials = _TRIALS_PER_KNOB * (1 + len(space.knobs))
            self._choose_among(space.settings)

    def ask(self, taken: Sequence[Setting] = ()) -> Setting | None:
        self._taken = taken
        while self._is_stage_done():
            if not self._stages_to_come:
                return None
            self._earlier_stages = list(self.observations)
            self._choose_among([*self._begin_stage(self._bases()), *self._measured(), *self._fallbacks()])
        self._left_in_stage -= 1
        self._asked = self._study.ask(self._parameters.distributions)
        return self._parameters.nearest(self._asked.params, self._candidates)

    def is_done(self) -> bool:
        return self._is_stage_done() and not self._stages_to_come

    def plan(self) -> Plan:
        """Return what the surrogate makes of all observations so far."""
        if any(self.sampler.prior.column(seen.setting) is None for seen in self.observations):
            self._choose_among([*self._candidates, *self._measured()])
        self.sampler.taken, self.sampler.barred = self._taken, self._barred
        return self.sampler.plan(self._study)

    def best(self) -> Setting:
        return self.plan().best

    def best_for(self, goal: Goal) -> tuple[Setting, float]:
        plan = self.plan()
        log_time, log_power = plan.belief.means()
        allowed = plan.usable & (goal.log_excess(self.baseline, log_time, log_power) <= 0)
        log_costs = np.where(allowed, goal.log_cost(self.baseline, log_time, log_power), 0)
        return self.sampler.prior.settings[int(log_costs.argmin())], math.exp(log_costs.min())

    def _on_offer(self) -> Sequence[Setting]:
        return self._candidates

    def _is_stage_done(self) -> bool:
        """Tell whether to move on. Once a stage has had a few trials, one is kept for each later stage."""
        has_had_a_few = len(self.observations) - len(self._earlier_stages) >= _TRIALS_PER_KNOB
        must_make_room = has_had_a_few and 0 < self.trials_left <= len(self._stages_to_come)
        return self._left_in_stage <= 0 or must_make_room or self.plan().next is None

    def _measured(self) -> list[Setting]:
        return [seen.setting for seen in self.observations if seen.setting in self.space]

    def _fallbacks(self) -> list[Setting]:
        """List milder versions of the best setting. Later trials may show that it lies beyond a limit after all."""
        best, space = self.best() if self.goal.limits else {}, self.space
        self._milder += [
            milder
            for name, own in best.items()
            for value in space.values(name)
            for milder in ({**best, name: value}, {name: value})
            if not isinstance(own, str) and float(value) > own and milder in space
        ]
        return self._milder

    def _begin_stage(self, bases: Sequence[Setting]) -> list[Setting]:
        """Move on to the next stage, and return its settings around each of the bases."""
        stage = self._stages_to_come.pop(0)
        self._left_in_stage = stage.most_trials or 0
        return [setting for base in bases for setting in self.space.varied(base, stage)]

    def _bases(self) -> list[Setting]:
        """Return the best setting so far; before the host's stage, also those that a thriftier host would favour."""
        situation = self.sampler.prior.situation
        if not situation.has_host or len(self._stages_to_come) < len(self.space.stages) - 1:
            return [self.best()]
        host_w = situation.share("cpu") * self.baseline.power_w
        goals = (replace(self.goal, static_w=self.goal.static_w - saving * host_w) for saving in _HOST_SAVINGS)
        return _distinct([self.best(), *(self.best_for(goal)[0] for goal in goals)])

    def _choose_among(self, settings: Sequence[Setting]) -> None:
        """Give the study a sampler for these settings.

        Its model also holds every measured one, and the GPU's part of each alone, to tell what time the host adds.
        """
        self._candidates = _distinct([{}, *settings])
        modelled = _distinct([*self._candidates, *(seen.setting for seen in self.observations)])
        prior = self._make_prior(_distinct([*modelled, *map(_of_the_gpu, modelled)]), self._earlier_stages)
        space = replace(self.space, settings=self._candidates)
        self._study.sampler = self.sampler = SurrogateSampler(space, self.goal, self.baseline, prior, self._payoff)
