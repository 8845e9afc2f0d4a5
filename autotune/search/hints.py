"""Guesses from their power and counters which GPUs wait. Utilisation is no hint: a waiting GPU reads as busy."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from autotune.measure.reading import Reading
from autotune.surrogate.data import Array

_ACTIVITIES = ("sm_active", "tensor_active", "dram_active", "mem_busy")  # a spinning collective leaves these low
_CLOCK = "gpu_clock_seen_mhz"
_LEAST_ACTIVITY = 0.1  # some come in whole percents
_SLACK_PER_WATT = 1.5  # a waiting GPU still draws a third of its power, or more
_CLEAR_SLOWDOWN = 0.04


class Hint(NamedTuple):
    """How far each GPU falls short of the busiest on some scale, and how much slack that may mean."""

    shortfall: Array
    scale: float = 1.0

    @classmethod
    def of(cls, levels: Array, scale: float = 1.0) -> "Hint":
        """Build a hint from a quantity that rises with a GPU's load."""
        return cls(1 - levels / levels.max(), scale)


def _counter(name: str, windows: Sequence[Reading]) -> Array | None:
    """Return a counter by window and GPU, if every GPU has it in every window."""
    table = np.array([[gpu.counters.get(name, math.nan) for gpu in window.gpus] for window in windows])
    return table if np.isfinite(table).all() and table.max(axis=1).min() > 0 else None


def activity(windows: Sequence[Reading]) -> Hint | None:
    """Compare the GPUs by the counters that follow their work, in windows with one setting for all."""
    tables = (_counter(name, windows) for name in _ACTIVITIES)
    levels = [table.mean(axis=0) for table in tables if table is not None and table.max() >= _LEAST_ACTIVITY]
    return Hint.of(np.median([each / each.max() for each in levels], axis=0)) if levels else None


def hints_from(windows: Sequence[Reading]) -> list[Hint]:
    """List what windows under one setting suggest, the most direct first."""
    watts = np.mean([[gpu.power_w for gpu in window.gpus] for window in windows], axis=0)
    hints = [activity(windows), Hint.of(watts, _SLACK_PER_WATT) if watts.max() > 0 else None]
    if (clocks := _counter(_CLOCK, windows)) is not None and clocks.min() > 0:
        hints.append(Hint.of(1 / clocks.mean(axis=0)))  # under one cap, the better chip holds the higher clock
    return [hint for hint in hints if hint]


def activity_follows_work(windows: Sequence[Reading]) -> bool:
    """Tell whether some counter of activity fell as the job was slowed, which one that is stuck would not."""
    quickest, slowest = (pick(windows, key=lambda window: window.time_s) for pick in (min, max))
    slowdown = math.log(slowest.time_s / quickest.time_s)
    tables = (_counter(name, [quickest, slowest]) for name in _ACTIVITIES)
    means = [table.mean(axis=1) for table in tables if table is not None and table.max() >= _LEAST_ACTIVITY]
    return slowdown > _CLEAR_SLOWDOWN and any(math.log(quick / slow) > slowdown / 2 for quick, slow in means)
