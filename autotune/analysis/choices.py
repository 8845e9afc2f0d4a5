"""Answers for other objectives and limits from one study's model, with no new run."""

import math
from dataclasses import dataclass, replace

import numpy as np

from autotune.errors import InputError
from autotune.hardware import positions
from autotune.hardware.knobs import Setting
from autotune.measure.change import Change
from autotune.search.confirm import SMALLEST_GAIN
from autotune.search.evidence import ruled_out
from autotune.search.goal import Goal
from autotune.space.space import key_of, without_start
from autotune.store.recommendation import Recommendation
from autotune.store.records import Curve
from autotune.store.study import Study
from autotune.surrogate.data import Observation
from autotune.surrogate.knowledge import Knowledge
from autotune.surrogate.prior import Prior
from autotune.tuner.experience import experience_of
from autotune.tuner.pooling import reading_of
from autotune.tuner.verdict import change_at, change_for

_MOST_SETTINGS = 600
_PRICE_OF_A_KNOB = 0.003
_DISAGREEMENT = 1.05
NEAR_THE_TRIALS = "Predictions stay near this study's trials, so a run for that aim may find more."


@dataclass(frozen=True)
class Choice:
    """The best setting for one aim, with what it does against the start."""

    aim: str
    setting: Setting
    change: Change
    is_proved: bool
    is_at_edge: bool = False
    """Whether it is the slowest that was tried, so that a slower one may serve this aim better."""

    def as_json(self) -> dict[str, object]:
        """Return the choice as JSON."""
        setting, devices = positions.split(self.setting)
        return {
            "aim": self.aim,
            "setting": setting,
            "devices": devices,
            "change": self.change.as_json(),
            "predicted": not self.is_proved,
        }

    @property
    def basis(self) -> str:
        """What the figures rest on."""
        if not self.setting:
            return "no gain found"
        return ("proved" if self.is_proved else "predicted") + (", slowest tried" if self.is_at_edge else "")


def _settings_between(curve: Curve) -> list[Setting]:
    """List the settings that were tried, and each knob on its way back to the start: with the rest, or alone."""
    tried: list[Setting] = [point.setting for point in curve.points]
    between = (
        without_start({**rest, name: value}, curve.start)
        for setting in tried
        for rest in (setting, {})
        for name, own in setting.items()
        if not isinstance(own, str) and name in curve.start
        for value in (*curve.values.get(name, ()), curve.start[name])
        if not isinstance(value, str) and own < value <= float(curve.start[name])
    )
    return list({key_of(setting): setting for setting in ({}, *tried, *between)}.values())[:_MOST_SETTINGS]


class Choices:
    """One study's model. Its proved result takes the place of the model's figures for that setting."""

    def __init__(self, study: Study) -> None:
        experience, found = experience_of(study), study.recommendation
        if not (experience and study.curve) or "-under-" in study.identity.objective:
            why = "was tuned under a power budget" if experience else "has no trials to predict from"
            raise InputError(f"{study.name} {why}. Run `autotune run` with the objective that you want.")
        self._study, self._found, self._curve = study, found, study.curve
        self._baseline, seen = reading_of(study.curve.baseline), experience.observations
        self._settings = _settings_between(study.curve)
        if found and found.rejected and found.rejected.setting not in self._settings:
            self._settings.append(found.rejected.setting)
        start = Observation({}, 0, 0, self._baseline.time_error, self._baseline.power_error)
        self._belief = Prior(experience.situation, self._settings, Knowledge()).updated(seen, start)
        failed = [failure.setting for failure in study.failures]
        self._fails = ruled_out(self._settings, failed, [each.setting for each in seen], study.curve.start)
        self._require_agreement()
        self._slowest = max(seen, key=lambda each: each.log_time).setting

    def _require_agreement(self) -> None:
        """Raise if the confirmation has refuted the model, as when the job changed after its trials."""
        found = self._found
        checked = found and (found.rejected or (found if found.confirmed else None))
        if not checked or checked.setting not in self._settings:
            return
        expected, seen = change_at(self._belief, self._settings.index(checked.setting)).time, checked.change.time
        if seen.low > _DISAGREEMENT * expected.high or _DISAGREEMENT * seen.high < expected.low:
            raise InputError(
                "The study's trials and its confirmation disagree, so the job may have changed. Tune again."
            )

    def goal_like_own(self, goal: Goal) -> Goal:
        """Give a goal the study's static power, unless it states one."""
        if goal.static_source or not self._found:
            return goal
        return replace(goal, static_w=self._found.static_power_w, static_source=self._found.static_power_source)

    def best(self, aim: str, goal: Goal) -> Choice:
        """Choose for a goal. A slowdown limit must hold at the far end of the time's interval."""
        goal, proved = self.goal_like_own(goal), self._proved(aim, goal)
        if proved and self._is_own(goal):
            return proved
        costs = goal.log_cost(self._baseline, *self._belief.means())[: len(self._settings)]
        to_beat = min(
            math.log(1 - SMALLEST_GAIN), math.log(proved.change.objective.ratio) - _PRICE_OF_A_KNOB if proved else 0
        )
        for column in np.argsort(costs + _PRICE_OF_A_KNOB * np.array(list(map(len, self._settings)))).tolist():
            setting = self._settings[column]
            is_settled = self._found and self._found.confirmed and setting == self._found.setting
            if costs[column] < to_beat and not (self._fails[column] or is_settled):
                change = change_for(goal, self._baseline, self._belief, column)
                if goal.allows_time(change.time.high):
                    return Choice(aim, setting, change, False, setting == self._slowest)
        return proved or Choice(aim, {}, Change(), False)

    def _is_own(self, goal: Goal) -> bool:
        found = self._found
        assert found
        is_same_price = goal.name != "cost" or (goal.price, goal.gpu_hour_price) == (found.price, found.gpu_hour_price)
        own = found.objective, found.max_slowdown, found.static_power_w
        return is_same_price and (goal.name, goal.max_slowdown, goal.static_w) == own

    def _proved(self, aim: str, goal: Goal) -> Choice | None:
        """Restate the study's result for a goal, if it is settled and serves that goal."""
        found, goal = self._found, self.goal_like_own(goal)
        if not found or not (found.confirmed or found.conclusive):
            return None
        if not found.whole_setting:
            return Choice(aim, {}, Change(), True) if self._is_own(goal) else None
        change = found.whole_change
        if self._is_own(goal):
            return Choice(aim, found.whole_setting, change, True)
        then = Goal(static_w=found.static_power_w if found.static_power_source else 0)
        metered = then.metered_energy(self._baseline, change.time.ratio, change.energy.ratio)
        log_time, log_power = math.log(change.time.ratio), math.log(max(metered, 1e-3) / change.time.ratio)
        cost = math.exp(goal.log_cost(self._baseline, log_time, log_power))
        if cost > 1 - SMALLEST_GAIN or not goal.allows_time(change.time.high):
            return None
        scale = math.exp(goal.log_node_power(self._baseline, log_power) + log_time) / change.energy.ratio
        nearest = {"edp": change.edp, "ed2p": change.edp, "energy": change.energy}.get(goal.name, change.time)
        scaled = {"edp": change.edp.scaled(scale), "energy": change.energy.scaled(scale)}
        change = Change(**scaled, time=change.time, objective=nearest.scaled(cost / nearest.ratio))
        return Choice(aim, found.whole_setting, change, True, found.setting == self._slowest)

    def side_by_side(self, like: Goal) -> list[Choice]:
        """Return the usual choices, with the static power and the prices of a goal."""
        like = replace(like, max_slowdown=None)
        aims = {
            "least EDP": replace(like, objective="edp"),
            "least energy": replace(like, objective="energy"),
            "within 5% of the time": replace(like, objective="energy", max_slowdown=0.05),
            "within 1% of the time": replace(like, objective="energy", max_slowdown=0.01),
        }
        if like.price and like.gpu_hour_price is not None:
            aims["least cost"] = replace(like, objective="cost")
        return [self.best(aim, goal) for aim, goal in aims.items()]

    def recommendation(self, goal: Goal) -> Recommendation:
        """Recommend for a goal. Unless that is the study's own, the result is advice."""
        goal, about, found = self.goal_like_own(goal), self._study.identity, self._found
        if found and self._is_own(goal):
            return found
        choice = self.best("", goal)
        is_plan = found and choice.is_proved and choice.setting == found.whole_setting and found.devices
        notes = ["Predicted from the study's trials. To prove it, give `autotune run` the same options."]
        if not choice.setting:
            notes.append(NEAR_THE_TRIALS)
        if choice.is_at_edge:
            notes.append("No slower setting was tried, so one may serve this objective better.")
        return Recommendation(
            study=self._study.name,
            workload=about.workload,
            verdict="advice",
            conclusive=False,
            setting=dict(found.setting) if found and is_plan else dict(choice.setting),
            devices=found.devices if found and is_plan else {},
            balance=found.balance if found and is_plan else None,
            change=choice.change,
            objective=goal.name,
            max_slowdown=goal.max_slowdown,
            static_power_w=goal.static_w,
            static_power_source=goal.static_source,
            price=goal.price,
            gpu_hour_price=goal.gpu_hour_price,
            trials_reused=len(self._curve.points),
            energy_source=about.energy_source,
            hardware=about.hardware,
            gpus=found.gpus if found else [],
            start=dict(self._curve.start),
            baseline=self._curve.baseline,
            notes=notes,
        )
