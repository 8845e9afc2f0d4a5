"""Compares and merges stored trials, so that a search can go on from them."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean

from autotune.measure.reading import Reading
from autotune.search.evidence import observe
from autotune.space.space import Key, key_of
from autotune.store.records import (
    Measured,
    Trial,
)
from autotune.surrogate.data import Observation

_SAME_PACE, _SAME_POWER = 0.15, 0.08
_SMALLEST_ERROR = 0.002


def measured_of(reading: Reading) -> Measured:
    """Turn a reading into its stored form."""
    return Measured(
        time_s=reading.time_s,
        watts=dict(reading.watts),
        time_error=reading.time_error,
        power_error=reading.power_error,
        counters=dict(reading.counters),
        duration_s=reading.duration_s,
    )


def reading_of(stored: Measured) -> Reading:
    """Turn a stored measurement back into a reading."""
    return Reading(
        stored.time_s, stored.watts, stored.time_error, stored.power_error, 0, stored.counters, stored.duration_s
    )


def agree(one: Reading, other: Reading) -> bool:
    """Tell whether two readings have about the same pace and power, as those of one job on one machine do."""
    if one.watts.keys() != other.watts.keys() or other.power_w <= 0:
        return False
    seen = observe({}, one, other)
    return (
        abs(seen.log_time) < _SAME_PACE + 2 * one.time_error and abs(seen.log_power) < _SAME_POWER + 2 * one.power_error
    )


def pooled(trials: Sequence[Trial]) -> list[Observation]:
    """Merge stored trials into one observation for each setting but the start: the weighted mean of its ratios."""
    usable = [
        (t, t.measured)
        for t in trials
        if t.measured and t.is_uniform and min(t.measured.power_w, t.baseline.power_w) > 0
    ]
    moves = {
        trial.baseline.time_s: observe({}, reading_of(measured), reading_of(trial.baseline))
        for trial, measured in usable
        if not trial.setting and trial.phase == "confirm"
    }
    by_setting: dict[Key, list[Observation]] = defaultdict(list)
    for trial, measured in usable:
        if trial.setting:
            seen = observe(trial.setting, reading_of(measured), reading_of(trial.baseline))
            by_setting[key_of(trial.setting)].append(_amid(seen, moves.get(trial.baseline.time_s)))
    return [_mean_of(each) for each in by_setting.values()]


def _amid(seen: Observation, move: Observation | None) -> Observation:
    """Count a trial against the middle of the start's readings before and after it, and less surely."""
    if not move:
        return seen
    return replace(
        seen,
        log_time=seen.log_time - move.log_time / 2,
        log_power=seen.log_power - move.log_power / 2,
        time_error=math.hypot(seen.time_error, move.log_time / 2),
        power_error=math.hypot(seen.power_error, move.log_power / 2),
    )


def _mean_of(each: Sequence[Observation]) -> Observation:
    by_time = [max(seen.time_error, _SMALLEST_ERROR) ** -2 for seen in each]
    by_power = [max(seen.power_error, _SMALLEST_ERROR) ** -2 for seen in each]
    names = sorted({name for seen in each for name in seen.signals})
    return Observation(
        each[0].setting,
        fmean([seen.log_time for seen in each], by_time),
        fmean([seen.log_power for seen in each], by_power),
        max(_SMALLEST_ERROR, sum(by_time) ** -0.5),
        max(_SMALLEST_ERROR, sum(by_power) ** -0.5),
        signals={name: fmean(seen.signals[name] for seen in each if name in seen.signals) for name in names},
    )
