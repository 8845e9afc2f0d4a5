"""The first trials inside a training, made without the surrogate while its libraries still load."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import takewhile
from typing import NamedTuple

from autotune.hardware.effects import CoreCap, CoreClock
from autotune.hardware.knobs import KnobRefusedError, Setting, knobs_with, part_of
from autotune.measure.reading import Reading
from autotune.runners.live import LiveRunner
from autotune.search.evidence import observe
from autotune.search.goal import Goal
from autotune.space.space import Space

_CLOCK_SHARES = (0.85, 0.75)  # of the starting clock
_CAP_SHARES = (0.8, 0.68, 0.56, 0.45)  # of the draw
_KNOBS = dict.fromkeys(knobs_with(CoreClock)) | {name: cap.domain for name, cap in knobs_with(CoreCap).items()}
"""In order of preference, with the energy domain of each cap."""


class EarlyTrials(NamedTuple):
    """The windows that a tuning begins with."""

    baseline: Reading
    trials: Sequence[tuple[Setting, Reading]] = ()
    first_step: int = 0
    """How many steps the job had made when the trials began."""


def early_settings(space: Space, baseline: Reading, *, clocks: bool) -> list[Setting]:
    """List a few steps down on one knob of the part that does the work. Only a cap is known never to crash a job."""
    part = "gpu" if any(part_of(name) == "gpu" for name in space.knobs) else "cpu"
    for name, domain in _KNOBS.items():
        if name not in space.knobs or part_of(name) != part or not (domain or clocks):
            continue
        draws_w = (watts for each, watts in baseline.watts.items() if domain and each.startswith(domain))
        top = max(draws_w, default=float(space.start.get(name, 0)))
        values = [value for value in space.values(name) if float(value) < top and {name: value} in space]
        targets = (share * top for share in (_CAP_SHARES if domain else _CLOCK_SHARES))
        nearest = (min(values, key=lambda value: abs(float(value) - target)) for target in targets if values)
        return [{name: value} for value in dict.fromkeys(nearest)]
    return []


def try_early_settings(
    runner: LiveRunner, settings: list[Setting], goal: Goal, is_ready: Callable[[], bool]
) -> EarlyTrials:
    """Try ever lower settings while that gains, and hold the best until the search is ready."""
    first_step = runner.observer.steps.count
    trials: list[tuple[Setting, Reading]] = []
    best: Setting = {}
    lowest = 0.0
    with suppress(KnobRefusedError):  # the search finds that out again, and says so
        for setting in takewhile(lambda _: not is_ready(), settings):
            reading = runner.measure(setting)
            trials.append((setting, reading))
            seen = observe(setting, reading, runner.start)
            cost = float(goal.log_cost(runner.start, seen.log_time, seen.log_power))
            if cost >= lowest or not goal.allows(runner.start, seen.log_time, seen.log_power):
                break
            best, lowest = setting, cost
    if not is_ready():
        runner.wait_under(best, is_ready)
    return EarlyTrials(runner.start, trials, first_step)
