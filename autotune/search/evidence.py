"""Turns readings into observations, and failures into the regions of the space that they rule out."""

import math
from collections.abc import Sequence

from autotune.hardware import positions
from autotune.hardware.knobs import UNITS, Setting
from autotune.measure.reading import Reading
from autotune.surrogate.data import Observation
from autotune.surrogate.signals import signals_in

# When several knobs could be behind a crash, a low clock is the likeliest, and a cap the least likely.
_SUSPECTS = sorted(UNITS, key=lambda name: (not name.endswith("_mhz"), name.endswith("_w")))


def observe(setting: Setting, reading: Reading, baseline: Reading) -> Observation:
    """State a reading as ratios to a baseline."""
    log_time, log_power = math.log(reading.time_s / baseline.time_s), math.log(reading.power_w / baseline.power_w)
    errors = reading.time_error, reading.power_error, reading.error_correlation
    now, before = (signals_in(each.counters, each.watts) for each in (reading, baseline))
    signals = {name: now[name] - before[name] for name in now if name in before}
    return Observation(setting, log_time, log_power, *errors, signals)


def _reaches(setting: Setting, failed: Setting, name: str, start: Setting) -> bool:
    """Tell whether the setting goes at least as far from the start, on this knob, as the one that failed."""
    value, limit = setting.get(name), failed[name]
    if value is None or isinstance(value, str) or isinstance(limit, str):
        return value == limit
    return value >= limit if limit > float(start.get(name, math.inf)) else value <= limit


def goes_as_far(setting: Setting, other: Setting, start: Setting) -> bool:
    """Tell whether a setting goes at least as far from the start as another, on each of the other's knobs."""
    return all(_reaches(setting, other, name, start) for name in other)


def ruled_out(
    settings: Sequence[Setting], failed: Sequence[Setting], worked: Sequence[Setting], start: Setting
) -> list[bool]:
    """Mark the settings that are expected to fail.

    A failure rules out all that goes as far on the knob to blame; or on all its knobs, if each has worked apart.
    """
    regions = []
    for failure in filter(None, failed):
        names = [name for name in _SUSPECTS if name in failure]
        unproven = [name for name in names if not any(_reaches(good, failure, name, start) for good in worked)]
        regions.append((failure, unproven[:1] or names))
    return [
        any(all(_reaches(setting, failure, name, start) for name in names) for failure, names in regions)
        for setting in settings
    ]


def to_blame(failed: Setting, worked: Sequence[Setting], start: Setting) -> Setting | None:
    """Find the single setting behind the failure of one for each GPU: its lowest values, unless those have worked."""
    lowest, survived = positions.lowest(failed), [positions.lowest(setting) for setting in worked]
    return None if not lowest or any(ruled_out(survived, [lowest], survived, start)) else lowest
