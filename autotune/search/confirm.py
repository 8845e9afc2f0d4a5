"""Proves a gain, or fails to: fresh windows of the candidate and the start, interleaved."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy.special import stdtrit

from autotune.hardware.knobs import Setting
from autotune.measure.reading import Reading
from autotune.search.goal import Goal
from autotune.search.rig import Exhausted
from autotune.store.results import Change, Ratio

SMALLEST_GAIN = 0.01
LOOKS = (4, 8)
"""The numbers of pairs after which it may stop. They share the 5% of error, so each interval is made at 97.5%."""
Pair = tuple[Reading, Reading]


def interval(log_ratios: NDArray[np.float64], error: float = 0.05 / len(LOOKS)) -> Ratio:
    mean = float(log_ratios.mean())
    half = float(stdtrit(len(log_ratios) - 1, 1 - error / 2) * log_ratios.std(ddof=1) / math.sqrt(len(log_ratios)))
    return Ratio(ratio=math.exp(mean), low=math.exp(mean - min(half, 10)), high=math.exp(mean + min(half, 10)))


def compare(pairs: Sequence[Pair], goal: Goal) -> Change:
    """From two or more pairs of (candidate, start)."""
    time = np.log([new.time_s / old.time_s for new, old in pairs])
    power = np.log([new.power_w / old.power_w for new, old in pairs])
    objective = goal.log_cost(pairs[0][1], time, power)
    return Change(
        edp=interval(2 * time + power),
        time=interval(time),
        energy=interval(time + power),
        objective=interval(objective),
    )


@dataclass(frozen=True)
class Confirmation:
    change: Change | None
    """None if there was no room for two pairs."""
    proved: bool
    cut_short: str | None = None


def confirm(measure: Callable[[Setting], Reading], setting: Setting, goal: Goal) -> Confirmation:
    """The order alternates (BA AB BA AB), so that a steady drift of the machine cancels."""
    pairs: list[Pair] = []
    cut_short = None
    try:
        while len(pairs) < LOOKS[-1]:
            if len(pairs) % 2:
                old = measure({})
                pairs.append((measure(setting), old))
            else:
                pairs.append((measure(setting), measure({})))
            if len(pairs) in LOOKS and _settled(compare(pairs, goal), goal):
                break
    except Exhausted as reason:
        cut_short = str(reason)
    change = compare(pairs, goal) if len(pairs) > 1 else None
    return Confirmation(change, bool(change and _proves(change, goal)), cut_short)


def _proves(change: Change, goal: Goal) -> bool:
    return change.objective.high < 1 and change.objective.ratio <= 1 - SMALLEST_GAIN and goal.allows(change.time.ratio)


def _settled(change: Change, goal: Goal) -> bool:
    hopeless = change.objective.ratio > 1 - SMALLEST_GAIN / 2 or not goal.allows(change.time.low)
    return hopeless or (_proves(change, goal) and goal.allows(change.time.high))
