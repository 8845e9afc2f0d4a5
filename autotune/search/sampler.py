"""The Optuna sampler that starts from the surrogate."""

import math
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace
from itertools import compress
from operator import itemgetter
from typing import Any

import numpy as np
import optuna
from numpy.typing import NDArray
from optuna.distributions import BaseDistribution
from optuna.samplers import BaseSampler, RandomSampler
from optuna.trial import FrozenTrial, TrialState
from scipy.special import ndtr, ndtri

from autotune.hardware.effects import Clock
from autotune.hardware.knobs import Setting, Value, knobs_with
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
_SURE_ENOUGH = 0.75  # that a setting keeps the limits
_PRICE_OF_A_KNOB = 0.003  # one that gains less is left alone
_PRICE_OF_A_WORD = 0.025  # a governor or a preference: no model vouches for what one window showed
_MOST_REPEATS = 2
_PRICE_OF_A_TRIAL = 0.05  # of a window, even at a perfect setting: for the switch and the wait
_PRICE_OF_EXCESS = 3  # ranks settings beyond a limit behind those within it
_LATER_TRIALS = 0.3  # the share of the expected improvement that stands for them
_SECOND_OPINION = 0.5  # a trial that only the physics wants must repay twice
_CLEAR_GAIN = 0.1
_STALLED_AFTER, _PROGRESS, _FAINT_GAIN = 4, 0.015, 0.005
_LEAST_HOST_TRIALS = 2  # before that, physics knows the host better than a fit does
_FEW_WAITS = 0.05  # a GPU that waits more may be held back by its host already
_SMALL_CHANGE = 1e-4
_OUTCOMES = ndtri((np.arange(31) + 0.5) / 31)

Mask = NDArray[np.bool_]
Payoff = Callable[[], float]
"""How many windows' worth of work will run under the result. A trial's cost is spread over them."""


def long_run() -> float:
    """Return the payoff of a tuning before a long run. It is small on purpose: a user waits for each trial."""
    return 50.0


def _price_of(value: Value) -> float:
    return _PRICE_OF_A_WORD if isinstance(value, str) else _PRICE_OF_A_KNOB


def attributes_of(setting: Setting, observation: Observation | None) -> dict[str, Any]:
    """Build the trial attributes that the sampler reads."""
    return {"setting": dict(setting), "observation": observation and asdict(observation)}


@dataclass(frozen=True)
class Plan:
    """What the surrogate advises after the trials so far."""

    best: Setting
    """What to recommend if the search ended now."""
    next: Setting | None
    """None when no trial is likely to pay."""
    belief: Belief
    """Not sharpened, so that its intervals hold."""
    usable: Mask
    """For each setting of the prior, whether it may be recommended."""


class SurrogateSampler(BaseSampler):
    """An Optuna sampler that proposes the setting whose trial should improve the recommendation most."""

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
        """Draw a parameter that is no knob of the space, at random."""
        return RandomSampler().sample_independent(study, trial, param_name, param_distribution)

    def plan(self, study: optuna.Study) -> Plan:
        """Work out the best setting and the next trial from a study's finished trials."""
        ended = [trial.user_attrs for trial in study.get_trials(False, (TrialState.COMPLETE, TrialState.FAIL))]
        state = (study.study_name, len(ended), list(self.taken), list(self.barred))
        if not self._planned or self._planned[0] != state:
            seen = [Observation(**each["observation"]) for each in ended if each.get("observation")]
            failed = [each["setting"] for each in ended if "setting" in each and not each["observation"]]
            self._planned = state, self._plan(seen, failed)
        return self._planned[1]

    def _plan(self, seen: Sequence[Observation], failed: Sequence[Setting]) -> Plan:
        """Plan by the belief. Before the search ends on its word, ask in other ways, as the prior may be wrong."""
        usable, payoff = self._usable(seen, failed), self._payoff()
        belief = self.prior.updated(seen, self._start)
        plan = self._plan_by(sharp := self._sharpened(belief, seen), seen, usable, payoff)
        if plan.next is None and sharp is not belief:
            plan = replace(plan, next=self._plan_by(belief, seen, usable, _SECOND_OPINION * payoff).next)
        if plan.next is None and self.prior.has_relatives:
            by_physics = self._sharpened(self.prior.updated(seen, self._start, relatives=False), seen)
            plan = replace(plan, next=self._plan_by(by_physics, seen, usable, _SECOND_OPINION * payoff).next)
        if plan.next is None and payoff * _CLEAR_GAIN > 1:
            plan = replace(plan, next=self._one_step_further(plan, seen))
        return replace(plan, belief=belief)

    def _sharpened(self, belief: Belief, seen: Sequence[Observation]) -> Belief:
        """Return the belief to plan by, which has a sharp edge where a host keeps up with its GPU at the start.

        That takes trials of the host's clocks. What speed a cap leaves it is only a guess.
        """
        situation, clocks = self.prior.situation, knobs_with(Clock, "cpu").keys()
        trials = sum(bool(clocks & each.setting.keys()) for each in seen)
        has_edge = situation.has_host and situation.gpu_waits < _FEW_WAITS
        return belief.sharpened() if has_edge and trials >= _LEAST_HOST_TRIALS else belief

    def _one_step_further(self, plan: Plan, seen: Sequence[Observation]) -> Setting | None:
        """Return a setting just below the best one, if that beats the start and all other trials clearly."""
        best, means = self.prior.column(plan.best) or 0, plan.belief.means()
        cost, excess = self._goal.log_cost(self._baseline, *means), self._goal.log_excess(self._baseline, *means)
        others = [0, *(column for column in self._columns_of([each.setting for each in seen]) if column != best)]
        if cost[others].min() - cost[best] < _CLEAR_GAIN:
            return None
        is_open = plan.usable & self._may_try(seen) & (excess <= 0) & ~self.prior.alike(best)
        return self._below_all_trials(plan.best, is_open, seen)

    def _below_all_trials(self, best: Setting, is_open: Mask, seen: Sequence[Observation]) -> Setting | None:
        """Return the next lower value of a knob on which the best setting is the lowest tried."""
        for name, value in best.items():
            if isinstance(value, str) or any(float(each.setting.get(name, value)) < value for each in seen):
                continue
            lower = [s for s in compress(self.prior.settings, is_open) if float(s.get(name, value)) < value]
            if lower := [s for s in lower if s == {**best, name: s[name]}]:
                return max(lower, key=itemgetter(name))
        return None

    def _plan_by(self, belief: Belief, seen: Sequence[Observation], usable: Mask, payoff: float) -> Plan:
        settings = self.prior.settings
        log_time, log_power = belief.means()
        cost = self._goal.log_cost(self._baseline, log_time, log_power) + self._prices
        excess = self._goal.log_excess(self._baseline, log_time, log_power)
        short = self._shortlist(cost + _PRICE_OF_EXCESS * np.maximum(0, excess), usable)
        log_time, log_power, cost, excess = log_time[short], log_power[short], cost[short], excess[short]

        cost[0] += _PRICE_OF_EXCESS * max(0, excess[0])  # the start is no refuge if it breaks a limit itself
        covariance = belief.covariance(short)
        slopes = self._slopes(self._goal.log_cost, log_time, log_power)
        excess_slopes = self._slopes(self._goal.log_excess, log_time, log_power)
        excess_variance = np.maximum(np.diag(excess_slopes @ covariance @ excess_slopes.T), 1e-12)
        in_limit = np.where(short == 0, 1, ndtr(-excess / np.sqrt(excess_variance)))
        best = int(np.where(in_limit >= _SURE_ENOUGH, cost, np.inf).argmin())

        gain = self._gain(cost, slopes @ covariance @ slopes.T, best, in_limit, slopes)
        price = np.exp(np.maximum(log_time, 0)) * (np.exp(cost - cost[best]) - 1 + _PRICE_OF_A_TRIAL)
        least_gain = _FAINT_GAIN if self._has_stalled(seen) else 0
        worth = np.where(self._may_try(seen)[short] & (gain >= least_gain), gain - price / payoff, -1)
        following = settings[short[worth.argmax()]] if worth.max() > 0 else None
        return Plan(settings[short[best]], following, belief, usable)

    def _has_stalled(self, seen: Sequence[Observation]) -> bool:
        """Tell whether the latest few trials of this stage have all failed to improve clearly on those before."""
        if len(seen) - self.prior.earlier_trials < _STALLED_AFTER:
            return False
        ratios = np.array([(each.log_time, each.log_power) for each in (self._start, *seen)]).T
        excess = np.maximum(0, self._goal.log_excess(self._baseline, *ratios))
        cost = self._goal.log_cost(self._baseline, *ratios) + _PRICE_OF_EXCESS * excess
        return bool(cost[:-_STALLED_AFTER].min() - cost.min() < _PROGRESS)

    def _usable(self, seen: Sequence[Observation], failed: Sequence[Setting]) -> Mask:
        """Mark the settings that may be recommended."""
        fails = ruled_out(self.prior.settings, failed, [each.setting for each in seen], self._space.start)
        usable: Mask = self._offered & ~np.array(fails)
        usable[self._columns_of(self.barred)] = False
        return usable

    def _may_try(self, seen: Sequence[Observation]) -> Mask:
        """Mark the settings that nobody is measuring, and that were not measured often enough already."""
        repeats = np.zeros(len(self.prior.settings))
        for column in self._columns_of([each.setting for each in seen]):
            repeats[self.prior.alike(column)] += 1
        may_try = repeats < _MOST_REPEATS
        may_try[[0, *self._columns_of(self.taken)]] = False
        return may_try

    def _columns_of(self, settings: Sequence[Setting]) -> list[int]:
        """Find settings in the prior's list. The start, and those that it lacks, are left out."""
        return [column for setting in settings if (column := self.prior.column(setting))]

    def _shortlist(self, cost: Array, usable: Mask) -> Indices:
        """Pick the start, the most promising settings, and ever fewer of the rest."""
        ranked = np.flatnonzero(usable)[np.argsort(cost[usable], kind="stable")]
        if len(ranked) > _SHORTLIST:
            half = _SHORTLIST // 2
            sparse = np.geomspace(half, len(ranked) - 1, half).astype(int)
            ranked = ranked[np.r_[:half, sparse]]
        return np.unique(np.r_[0, ranked])

    def _slopes(self, quantity: Callable[[Reading, Array, Array], Array], log_time: Array, log_power: Array) -> Array:
        """Return the matrix that turns small changes of log time and log power into changes of a quantity."""
        here = quantity(self._baseline, log_time, log_power)
        by_time = quantity(self._baseline, log_time + _SMALL_CHANGE, log_power) - here
        by_power = quantity(self._baseline, log_time, log_power + _SMALL_CHANGE) - here
        return np.hstack([np.diag(by_time), np.diag(by_power)]) / _SMALL_CHANGE

    def _gain(self, cost: Array, covariance: Array, best: int, in_limit: Array, slopes: Array) -> Array:
        """Estimate how much better the recommendation gets by measuring each setting (its knowledge gradient).

        That looks one trial ahead. A share of the expected improvement stands for what later trials could add, and
        all of it counts for a setting that is not yet known to keep the limits.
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
        return np.asarray(cost[best] - after + np.where(sure, _LATER_TRIALS, in_limit) * improvement)
