"""Asks an Optuna sampler for settings, and tells it what they gave.

The sampler works on a study in memory, so that choosing never waits for a database.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
import optuna
from optuna.samplers import BaseSampler, RandomSampler, TPESampler
from optuna.trial import TrialState

from autotune.hardware.knobs import Setting
from autotune.measure.reading import Reading
from autotune.search.evidence import ruled_out
from autotune.search.goal import Goal
from autotune.search.parameters import Parameters
from autotune.search.sampler import Payoff, Plan, SurrogateSampler, attributes_of
from autotune.space.space import Space, key_of
from autotune.surrogate.data import Observation
from autotune.surrogate.prior import Prior

SAMPLERS = ("surrogate", "tpe", "random", "grid")
_BLIND_TRIALS = 20
_HOST_SAVINGS = (0.4, 0.7)
_STAGE_TRIALS = (5, 10, 2)
"""The most trials for the part that does the work, for the second stage, and for the last."""


class SearchStrategy:
    """With any Optuna sampler, or with none for a grid. It picks the best that was measured."""

    def __init__(self, space: Space, goal: Goal, baseline: Reading, sampler: BaseSampler | None) -> None:
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        self.space, self.goal, self.baseline = space, goal, baseline
        self.observations: list[Observation] = []
        self.failed: list[Setting] = []
        self.default_trials = _BLIND_TRIALS if sampler else len(space.settings)
        self._parameters = Parameters(space)
        self._sampler = sampler
        self._study = optuna.create_study(sampler=sampler or RandomSampler())
        self._asked: optuna.Trial | None = None
        self._barred: list[Setting] = []

    def cost_of(self, observation: Observation) -> float:
        return math.exp(self.goal.log_cost(self.baseline, observation.log_time, observation.log_power))

    def ask(self, taken: Sequence[Setting] = ()) -> Setting | None:
        """None when nothing is left to try. `taken` are being measured by others."""
        done = {key_of(setting) for setting in ({}, *taken, *(seen.setting for seen in self.observations))}
        untried = [setting for setting in self.open(self.space.settings) if key_of(setting) not in done]
        if not untried or not self._sampler:
            return untried[-1] if untried else None
        self._asked = self._study.ask(self._parameters.distributions)
        setting = self._parameters.nearest(self._asked.params, untried)
        for stage in self.space.stages:
            finer = [each for each in self.open(self.space.varied(setting, stage)) if key_of(each) not in done]
            setting = self._parameters.nearest(self._asked.params, finer or [setting])
        return setting

    def is_done(self) -> bool:
        """Whether no further trial is wanted."""
        return len(self.observations) + len(self.failed) + 1 >= min(self.default_trials, self.space.size)

    def tell(self, setting: Setting, observation: Observation | None) -> None:
        """Without an observation, the setting failed. It need not have been asked for."""
        asked, self._asked = self._asked, None
        value = self.cost_of(observation) if observation else None
        state = TrialState.COMPLETE if observation else TrialState.FAIL
        attributes = attributes_of(setting, observation)
        if asked:
            for name, attribute in attributes.items():
                asked.set_user_attr(name, attribute)
            self._study.tell(asked, value, state)
        else:
            self._study.add_trial(self._parameters.trial(setting, state, value, attributes))
        if observation:
            self.observations.append(observation)
        else:
            self.failed.append(setting)

    def revise(self, before: Sequence[Observation], after: Sequence[Observation]) -> None:
        """Replaces observations. Optuna's finished trials cannot change, so the study is filled anew."""
        revised = dict(zip(map(id, before), after, strict=True))
        observations, failed = [revised.get(id(seen), seen) for seen in self.observations], self.failed
        self._study, self._asked = optuna.create_study(sampler=self._study.sampler), None
        self.observations, self.failed = [], []
        for seen in observations:
            self.tell(seen.setting, seen)
        for setting in failed:
            self.tell(setting, None)

    def bar(self, setting: Setting) -> None:
        """Takes one setting out of the running, without blaming its neighbours."""
        self._barred.append(setting)

    def best(self) -> Setting:
        return self.best_for(self.goal)[0]

    def best_for(self, goal: Goal) -> tuple[Setting, float]:
        """The setting that the trials favour under any goal, and the ratio of that goal's objective."""
        usable = self.open([seen.setting for seen in self.observations])
        costs = [
            (seen.setting, math.exp(goal.log_cost(self.baseline, seen.log_time, seen.log_power)))
            for seen in self.observations
            if seen.setting in usable and goal.allows(math.exp(seen.log_time))
        ]
        return min([({}, 1.0), *costs], key=lambda each: each[1])

    def open(self, settings: Sequence[Setting]) -> list[Setting]:
        """Those that are neither barred nor in a region that fails."""
        out = ruled_out(settings, self.failed, [seen.setting for seen in self.observations], self.space.start)
        return [setting for setting, bad in zip(settings, out, strict=True) if not bad and setting not in self._barred]


class SurrogateStrategy(SearchStrategy):
    """With the surrogate. It stops by itself, and may pick a setting that lies between the measured ones.

    A space with stages is searched one stage at a time, around the best setting so far. All trials stay in one study
    and inform one model, so a later stage knows what the earlier ones found.
    """

    def __init__(
        self,
        space: Space,
        goal: Goal,
        baseline: Reading,
        prior_over: Callable[[Sequence[Setting], Sequence[Observation]], Prior],
        payoff: Payoff,
    ) -> None:
        super().__init__(space, goal, baseline, None)
        self._prior_over, self._payoff = prior_over, payoff
        budgets = _STAGE_TRIALS if len(space.stages) > 2 else (_STAGE_TRIALS[1],) * 2
        self._to_come = list(zip(space.stages, budgets, strict=False))
        self.default_trials = (
            1 + sum(trials for _, trials in self._to_come) if space.stages else 4 + 4 * len(space.knobs)
        )
        self._trials_left = math.inf
        self._earlier: Sequence[Observation] = ()
        self._available(self._next_stage([{}]) if space.stages else space.settings)

    def _next_stage(self, bases: Sequence[Setting]) -> list[Setting]:
        stage, self._trials_left = self._to_come.pop(0)
        return [setting for base in bases for setting in self.space.varied(base, stage)]

    def _bases(self) -> list[Setting]:
        """The best setting so far. Before the host's stage, also those that a thriftier host would make the best."""
        if not self.sampler.prior.situation.has_host or len(self._to_come) < len(self.space.stages) - 1:
            return [self.best()]
        host_w = self.sampler.prior.situation.share("cpu") * self.baseline.power_w
        goals = (replace(self.goal, static_w=self.goal.static_w - saved * host_w) for saved in _HOST_SAVINGS)
        return list({key_of(each): each for each in (self.best(), *(self.best_for(g)[0] for g in goals))}.values())

    def _available(self, settings: Sequence[Setting]) -> None:
        """Gives the study a sampler that chooses among these settings."""
        space = replace(self.space, settings=list({key_of(each): each for each in ({}, *settings)}.values()))
        known = {key_of(each): each for each in (*space.settings, *(seen.setting for seen in self.observations))}
        self.sampler = SurrogateSampler(
            space, self.goal, self.baseline, self._prior_over(list(known.values()), self._earlier), self._payoff
        )
        self.sampler.barred, self._study.sampler, self._offered = self._barred, self.sampler, space.settings

    def ask(self, taken: Sequence[Setting] = ()) -> Setting | None:
        self.sampler.taken = taken
        while self._is_stage_done():
            if not self._to_come:
                return None
            self._earlier = list(self.observations)
            measured = [seen.setting for seen in self.observations if seen.setting in self.space]
            self._available([*self._next_stage(self._bases()), *measured])
            self.sampler.taken = taken
        self._trials_left -= 1
        self._asked = self._study.ask(self._parameters.distributions)
        return self._parameters.nearest(self._asked.params, self._offered)

    def _is_stage_done(self) -> bool:
        return self._trials_left <= 0 or self.plan().next is None

    def is_done(self) -> bool:
        return self._is_stage_done() and not self._to_come

    def plan(self) -> Plan:
        """What the surrogate makes of all observations. One of a setting that is new to it widens its list."""
        if any(self.sampler.prior.column(seen.setting) is None for seen in self.observations):
            taken, news = self.sampler.taken, [seen.setting for seen in self.observations if seen.setting in self.space]
            self._available([*self._offered, *news])
            self.sampler.taken = taken
        return self.sampler.plan(self._study)

    def best(self) -> Setting:
        return self.plan().best

    def best_for(self, goal: Goal) -> tuple[Setting, float]:
        plan = self.plan()
        log_time, log_power = plan.belief.means()
        allowed = plan.usable & [goal.allows(ratio) for ratio in np.exp(log_time)]
        costs = np.where(allowed, goal.log_cost(self.baseline, log_time, log_power), 0)
        return self.sampler.prior.settings[int(costs.argmin())], math.exp(costs.min())


def blind_sampler(name: str, seed: int | None) -> BaseSampler | None:
    return {"tpe": TPESampler(seed=seed), "random": RandomSampler(seed), "grid": None}[name]
