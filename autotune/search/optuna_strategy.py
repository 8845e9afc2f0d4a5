"""Strategies that ask an Optuna sampler. Their study is in memory, so that choosing never waits for a database."""

from collections.abc import Sequence

import optuna
from optuna.samplers import BaseSampler, RandomSampler
from optuna.trial import TrialState

from autotune.hardware.knobs import Setting
from autotune.measure.reading import Reading
from autotune.search.goal import Goal
from autotune.search.parameters import Parameters
from autotune.search.sampler import attributes_of
from autotune.search.strategy import SearchStrategy
from autotune.space.space import Space
from autotune.surrogate.data import Observation

_DEFAULT_TRIALS = 20


class OptunaStrategy(SearchStrategy):
    """Searches with any Optuna sampler, moving its proposal to the nearest untried setting."""

    def __init__(self, space: Space, goal: Goal, baseline: Reading, sampler: BaseSampler | None = None) -> None:
        super().__init__(space, goal, baseline)
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        self.default_trials = _DEFAULT_TRIALS
        self._parameters = Parameters(space)
        self._study = optuna.create_study(sampler=sampler or RandomSampler())
        self._asked: optuna.Trial | None = None

    def ask(self, taken: Sequence[Setting] = ()) -> Setting | None:
        if not (untried := self.untried(self.space.settings, taken)):
            return None
        self._asked = self._study.ask(self._parameters.distributions)
        setting = self._parameters.nearest(self._asked.params, untried)
        for stage in self.space.stages:  # they hold the values that the coarse grid lacks
            finer = self.untried(self.space.varied(setting, stage), taken)
            setting = self._parameters.nearest(self._asked.params, finer or [setting])
        return setting

    def tell(self, setting: Setting, observation: Observation | None) -> None:
        super().tell(setting, observation)
        self._add_to_study(setting, observation)

    def revise(self, before: Sequence[Observation], after: Sequence[Observation]) -> None:
        """Replace some observations. Optuna's finished trials cannot change, so the study is filled anew."""
        super().revise(before, after)
        self._study, self._asked = optuna.create_study(sampler=self._study.sampler), None
        for seen in self.observations:
            self._add_to_study(seen.setting, seen)
        for setting in self.failed:
            self._add_to_study(setting, None)

    def _add_to_study(self, setting: Setting, observation: Observation | None) -> None:
        asked, self._asked = self._asked, None
        value = self.cost_of(observation) if observation else None
        state = TrialState.COMPLETE if observation else TrialState.FAIL
        attributes = attributes_of(setting, observation)
        if not asked:
            self._study.add_trial(self._parameters.trial(setting, state, value, attributes))
            return
        for name, attribute in attributes.items():
            asked.set_user_attr(name, attribute)
        self._study.tell(asked, value, state)
