"""Asks an Optuna sampler for settings, and tells it what they gave.

The sampler works on a study in memory, so that choosing never waits for a database.
"""

import math
from collections.abc import Sequence

import optuna
from optuna.samplers import BaseSampler, RandomSampler, TPESampler
from optuna.trial import TrialState

from autotune.hardware.knobs import Setting
from autotune.measure.reading import Reading
from autotune.search.evidence import ruled_out
from autotune.search.goal import Goal
from autotune.search.parameters import Parameters
from autotune.search.sampler import Payoff, Plan, SurrogateSampler, attributes_of
from autotune.search.space import Space, key_of
from autotune.surrogate.data import Observation
from autotune.surrogate.prior import Prior

SAMPLERS = ("surrogate", "tpe", "random", "grid")
_BLIND_TRIALS = 20


class Explorer:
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
        return self._parameters.nearest(self._asked.params, untried)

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

    def bar(self, setting: Setting) -> None:
        """Takes one setting out of the running, without blaming its neighbours."""
        self._barred.append(setting)

    def best(self) -> Setting:
        allowed = [seen for seen in self.observations if self.goal.allows(math.exp(seen.log_time))]
        usable = self.open([seen.setting for seen in allowed])
        best = min((seen for seen in allowed if seen.setting in usable), key=self.cost_of, default=None)
        return best.setting if best and self.cost_of(best) < 1 else {}

    def open(self, settings: Sequence[Setting]) -> list[Setting]:
        """Those that are neither barred nor in a region that fails."""
        out = ruled_out(settings, self.failed, [seen.setting for seen in self.observations], self.space.start)
        return [setting for setting, bad in zip(settings, out, strict=True) if not bad and setting not in self._barred]


class GuidedExplorer(Explorer):
    """With the surrogate. It stops by itself, and may pick a setting that lies between the measured ones."""

    def __init__(self, space: Space, goal: Goal, baseline: Reading, prior: Prior, payoff: Payoff) -> None:
        self.sampler = SurrogateSampler(space, goal, baseline, prior, payoff)
        super().__init__(space, goal, baseline, self.sampler)
        self.default_trials = 4 + 4 * len(space.knobs)

    def ask(self, taken: Sequence[Setting] = ()) -> Setting | None:
        self.sampler.taken = taken
        if self.plan().next is None:
            return None
        self._asked = self._study.ask(self._parameters.distributions)
        return self._parameters.nearest(self._asked.params, self.space.settings)

    def plan(self) -> Plan:
        return self.sampler.plan(self._study)

    def bar(self, setting: Setting) -> None:
        self.sampler.barred = [*self.sampler.barred, setting]

    def best(self) -> Setting:
        return self.plan().best


def blind_sampler(name: str, seed: int | None) -> BaseSampler | None:
    return {"tpe": TPESampler(seed=seed), "random": RandomSampler(seed), "grid": None}[name]
