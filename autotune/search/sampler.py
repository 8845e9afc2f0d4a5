"""The Optuna sampler that starts from the surrogate."""

import math
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
import optuna
from numpy.typing import NDArray
from optuna.distributions import BaseDistribution
from optuna.samplers import BaseSampler, RandomSampler
from optuna.trial import FrozenTrial, TrialState
from scipy.special import ndtr, ndtri

from autotune.hardware.knobs import Setting, Value
from autotune.measure.reading import Reading
from autotune.search.evidence import ruled_out
from autotune.search.goal import Goal
from autotune.search.parameters import Parameters
from autotune.space.space import Space
from autotune.space.stages import futile
from autotune.surrogate.belief import Belief, Indices
from autotune.surrogate.data import Array, Observation
from autotune.surrogate.prior import Prior

_SHORTLIST = 64
_SURE_ENOUGH = 0.75  # that a setting keeps the slowdown limit
_PRICE_OF_A_KNOB = 0.003  # one that gains less is left alone
_PRICE_OF_A_WORD = 0.025  # a governor or a preference: no model vouches for what one window showed
_MOST_REPEATS = 2
_PRICE_OF_A_TRIAL = 0.05  # of a window, even at a perfect setting: for the switch and the wait
_OUTCOMES = ndtri((np.arange(31) + 0.5) / 31)

Payoff = Callable[[], float]
"""How many windows' worth of work will run under the result. A trial's cost is spread over them."""


def long_run() -> float:
    """Small on purpose: a user waits for each trial, so one is made only for a gain of over 0.1%."""
    return 50.0


def _price_of(value: Value) -> float:
    return _PRICE_OF_A_WORD if isinstance(value, str) else _PRICE_OF_A_KNOB


def attributes_of(setting: Setting, observation: Observation | None) -> dict[str, Any]:
    """The trial attributes that the sampler reads."""
    return {"setting": dict(setting), "observation": observation and asdict(observation)}


@dataclass(frozen=True)
class Plan:
    best: Setting
    """What to recommend if the search ended now."""
    next: Setting | None
    """None when no trial is likely to pay."""
    belief: Belief
    usable: NDArray[np.bool_]
    """For each setting of the prior, whether it may be recommended."""


class SurrogateSampler(BaseSampler):
    def __init__(self, space: Space, goal: Goal, baseline: Reading, prior: Prior, payoff: Payoff = long_run) -> None:
        self.taken: Sequence[Setting] = ()
        self.barred: Sequence[Setting] = ()
        self.prior = prior
        self._space, self._goal, self._baseline, self._payoff = space, goal, baseline, payoff
        self._parameters = Parameters(space)
        self._start = Observation({}, 0, 0, baseline.time_error, baseline.power_error, baseline.error_correlation)
        self._prices = np.array([sum(map(_price_of, setting.values())) for setting in prior.settings])
        self._offered = np.arange(len(prior.settings)) < len(space.settings)
        self._offered &= ~np.array(futile(prior.settings, prior.situation)) & ~prior.redundant()
        self._planned: tuple[object, Plan] | None = None

    def infer_relative_search_space(self, study: optuna.Study, trial: FrozenTrial) -> dict[str, BaseDistribution]:
        return dict(self._parameters.distributions)

    def sample_relative(
        self, study: optuna.Study, trial: FrozenTrial, search_space: dict[str, BaseDistribution]
    ) -> dict[str, Any]:
        plan = self.plan(study)
        return self._parameters.of(plan.best if plan.next is None else plan.next)

    def sample_independent(
        self, study: optuna.Study, trial: FrozenTrial, param_name: str, param_distribution: BaseDistribution
    ) -> Any:
        """Only for a parameter that is no knob of the space."""
        return RandomSampler().sample_independent(study, trial, param_name, param_distribution)

    def plan(self, study: optuna.Study) -> Plan:
        ended = [trial.user_attrs for trial in study.get_trials(False, (TrialState.COMPLETE, TrialState.FAIL))]
        state = (study.study_name, len(ended), list(self.taken), list(self.barred))
        if not self._planned or self._planned[0] != state:
            seen = [Observation(**each["observation"]) for each in ended if each.get("observation")]
            failed = [each["setting"] for each in ended if "setting" in each and not each["observation"]]
            self._planned = state, self._plan(seen, failed)
        return self._planned[1]

    def _plan(self, seen: Sequence[Observation], failed: Sequence[Setting]) -> Plan:
        settings, belief = self.prior.settings, self.prior.updated(seen, self._start)
        log_time, log_power = belief.means()
        cost = self._goal.log_cost(self._baseline, log_time, log_power) + self._prices
        usable = self._offered & ~np.array(ruled_out(settings, failed, [o.setting for o in seen], self._space.start))
        usable[[column for setting in self.barred if (column := self.prior.column(setting))]] = False
        limit = math.log1p(self._goal.max_slowdown) if self._goal.max_slowdown is not None else math.inf
        short = self._shortlist(cost + 3 * np.maximum(0, log_time - limit), usable)

        covariance = belief.covariance(short)
        slopes = self._slopes(log_time[short], log_power[short])
        cost_covariance = slopes @ covariance @ slopes.T
        time_deviation = np.sqrt(np.maximum(np.diag(covariance)[: len(short)], 1e-12))
        in_limit = np.where(short == 0, 1, ndtr((limit - log_time[short]) / time_deviation))
        best = int(np.where(in_limit >= _SURE_ENOUGH, cost[short], np.inf).argmin())

        gain = self._gain(cost[short], cost_covariance, best, in_limit, slopes)
        price = np.exp(np.maximum(log_time[short], 0)) * (
            np.exp(cost[short] - cost[short[best]]) - 1 + _PRICE_OF_A_TRIAL
        )
        worth = gain - price / self._payoff()
        repeats = sum(self.prior.alike(column)[short] for each in seen if (column := self.prior.column(each.setting)))
        taken = np.isin(short, [0, *(self.prior.column(setting) or 0 for setting in self.taken)])
        worth[taken | (repeats >= _MOST_REPEATS)] = -1
        following = settings[short[worth.argmax()]] if worth.max() > 0 else None
        return Plan(settings[short[best]], following, belief, usable)

    def _shortlist(self, cost: Array, usable: NDArray[np.bool_]) -> Indices:
        """The start, the most promising settings, and ever fewer of the rest."""
        ranked = np.flatnonzero(usable)[np.argsort(cost[usable], kind="stable")]
        if len(ranked) > _SHORTLIST:
            half = _SHORTLIST // 2
            ranked = ranked[np.r_[:half, np.geomspace(half, len(ranked) - 1, half).astype(int)]]
        return np.unique(np.r_[0, ranked])

    def _slopes(self, log_time: Array, log_power: Array) -> Array:
        """Turns small changes of log time and log power into changes of log cost."""
        cost = self._goal.log_cost(self._baseline, log_time, log_power)
        by_time = self._goal.log_cost(self._baseline, log_time + 1e-4, log_power) - cost
        by_power = self._goal.log_cost(self._baseline, log_time, log_power + 1e-4) - cost
        return np.hstack([np.diag(by_time), np.diag(by_power)]) / 1e-4

    def _gain(self, cost: Array, covariance: Array, best: int, in_limit: Array, slopes: Array) -> Array:
        """How much better the recommendation is expected to get by measuring each setting (its knowledge gradient).

        That looks one trial ahead. A share of the expected improvement stands for what later trials could add, and
        all of it counts for a setting that is not yet known to keep the slowdown limit.
        """
        variance = np.maximum(np.diag(covariance), 0)
        apart = np.sqrt(np.maximum(variance + variance[best] - 2 * covariance[best], 1e-12))
        lead = (cost[best] - cost) / apart
        improvement = apart * (lead * ndtr(lead) + np.exp(-(lead**2) / 2) / math.sqrt(2 * math.pi))
        start = self._start
        a, b = slopes[best, best] * start.time_error, slopes[best, len(cost) + best] * start.power_error
        noise = a**2 + b**2 + 2 * a * b * start.error_correlation
        sure = in_limit >= _SURE_ENOUGH
        shifts = covariance[:, sure] / np.sqrt(variance + noise)[:, None]
        after = (cost[sure] + _OUTCOMES[:, None, None] * shifts).min(axis=2).mean(axis=0)
        return np.asarray(cost[best] - after + np.where(sure, 0.1, in_limit) * improvement)
