"""What a search inside a training cost, and when the run was ahead of an untuned one."""

import math
from collections.abc import Sequence

from autotune.measure.change import Change
from autotune.measure.reading import Reading
from autotune.search.goal import Goal
from autotune.store.results import Payback
from autotune.units import OBJECTIVES


def payback_of(
    windows: Sequence[Reading],
    window_s: float,
    baseline: Reading,
    change: Change | None,
    goal: Goal,
    steps: tuple[int, int],
) -> Payback:
    """Each window stands for `window_s` of the run, its settling included. `steps` are the search's first and last."""
    change = change or Change()
    of_time, of_power = OBJECTIVES[goal.name]

    def loss(time_ratio: float, energy_ratio: float) -> float:
        """Of the whole run's objective, in steps at the start, to first order."""
        return (of_time - of_power) * (time_ratio - 1) + of_power * (energy_ratio - 1)

    def joules(reading: Reading) -> float:
        return reading.energy_j + goal.static_w * reading.time_s

    cost_s = cost_j = debt = 0.0
    for reading in windows:
        done = window_s / reading.time_s
        cost_s += window_s - done * baseline.time_s * change.time.ratio
        cost_j += done * (joules(reading) - joules(baseline) * change.energy.ratio)
        debt += done * loss(reading.time_s / baseline.time_s, joules(reading) / joules(baseline))
    saving = -loss(change.time.ratio, change.energy.ratio)
    break_even = steps[1] + math.ceil(max(0, debt) / saving) if saving > 0 else None
    return Payback(search_steps=steps[1] - steps[0], cost_s=cost_s, cost_j=cost_j, break_even_step=break_even)
