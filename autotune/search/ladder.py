"""The values of one GPU knob, and what each would do to the job if every GPU had it."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from autotune.hardware import positions
from autotune.hardware.effects import CoreCap, CoreClock
from autotune.hardware.knobs import Setting, Value, knobs_with
from autotune.search.evidence import ruled_out
from autotune.search.strategies import situation_of
from autotune.search.strategy import SearchStrategy
from autotune.space.space import Space, key_of, without_start
from autotune.surrogate.data import Array, Observation
from autotune.surrogate.knowledge import Knowledge
from autotune.surrogate.prior import Prior

Plan = tuple[int, ...]
"""Each GPU's rung, by its position in the job."""
_KNOBS = (*knobs_with(CoreClock, "gpu"), *knobs_with(CoreCap, "gpu"))  # a clock is the more predictable
_LEAST_POWER = 0.05
_LEAST_SLOPE = 0.3  # at the lowest caps the model is flat, and only a trial can show what more watts would gain


def knob_for(single: Setting, space: Space) -> str | None:
    """Choose the knob in which the GPUs may differ: one that the best single setting turns, if it turns any."""
    offered = [name for name in _KNOBS if name in space.knobs]
    return next((name for name in offered if name in single), next(iter(offered), None))


@dataclass(frozen=True)
class Ladder:
    """One knob's values from the lowest up, each a rung. The other knobs stay as the best single setting has them."""

    knob: str
    values: Sequence[Value]
    single: Setting
    start: Setting
    time: Array
    """The job's pace with every GPU on each rung, over its pace under the single setting."""
    power: Array
    """Likewise the GPUs' power."""

    @classmethod
    def around(cls, single: Setting, knob: str, values: Sequence[Value], strategy: SearchStrategy) -> "Ladder":
        """Predict the rungs from a search's trials. Values under which the job is expected to fail are left out."""
        start, seen = strategy.space.start, strategy.observations
        own = single.get(knob, start[knob])
        settings = {value: without_start({**single, knob: value}, start) for value in {*values, own, start[knob]}}
        fails = ruled_out(list(settings.values()), strategy.failed, [each.setting for each in seen], start)
        values = sorted(value for value, bad in zip(settings, fails, strict=True) if value == own or not bad)
        log_time, log_power, gpu_share = _predicted([settings[value] for value in values], strategy)
        base = values.index(own)
        time = np.exp(_extended(values, start[knob], np.minimum.accumulate(log_time)) - log_time[base])
        power = 1 + np.expm1(log_power - log_power[base]) / gpu_share
        return cls(knob, values, single, start, time / time[base], np.maximum(power, _LEAST_POWER))

    @property
    def base(self) -> int:
        """The rung of the single setting."""
        return self.values.index(self.single.get(self.knob, self.start[self.knob]))

    def setting_of(self, plan: Plan) -> Setting:
        """Return the setting that puts each GPU on its rung."""
        common = {name: value for name, value in self.single.items() if name != self.knob}
        own = (without_start({self.knob: self.values[rung]}, self.start) for rung in plan)
        return positions.joined(common, dict(enumerate(own)))


def _predicted(settings: Sequence[Setting], strategy: SearchStrategy) -> tuple[Array, Array, float]:
    """Return the expected log time and log power of some settings, and the GPUs' share of the power."""
    baseline, seen = strategy.baseline, strategy.observations
    listed = {key_of(each): each for each in ({}, *settings, *(each.setting for each in seen))}
    prior = Prior(situation_of(strategy.space, baseline), list(listed.values()), Knowledge())
    log_time, log_power = prior.updated(seen, Observation({}, 0, 0, baseline.time_error, baseline.power_error)).means()
    columns = [prior.column(each) or 0 for each in settings]
    return log_time[columns], log_power[columns], prior.situation.share("gpu")


def _extended(values: Sequence[Value], start: Value, log_time: Array) -> Array:
    """Carry the slope just below the start on above it, where a power budget lets no trial of all GPUs go."""
    at = values.index(start)
    if not at:
        return log_time
    places = np.log(np.array(values, dtype=float))
    slope = min(-_LEAST_SLOPE, (log_time[at] - log_time[at - 1]) / (places[at] - places[at - 1]))
    return np.where(places > places[at], np.minimum(log_time, log_time[at] + slope * (places - places[at])), log_time)
