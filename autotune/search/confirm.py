"""Proves a gain, or fails to: fresh windows of the candidate and the start, interleaved."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray
from scipy.special import stdtrit

from autotune.hardware.knobs import Setting
from autotune.measure.change import Change, Ratio
from autotune.measure.reading import Reading
from autotune.search.goal import Goal
from autotune.search.runner import BudgetExhaustedError

SMALLEST_GAIN = 0.01
NOTABLE_GAIN = 0.03
"""A question stays open while a gain of this size can be neither proved nor ruled out."""
LOOKS = {4: 0.02, 8: 0.0125, 16: 0.01, 32: 0.0075}
"""The numbers of pairs after which it may stop, and how they share the 5% chance that any interval is wrong."""
_STANDARD_ERROR = 0.3  # about, as a share of an interval's half width

Measure = Callable[[Setting], Reading]
Pair = tuple[Reading, Reading]
"""The candidate's window, and the start's."""
Finding = Literal["gain", "no gain", "too slow", "open"]


def interval(log_ratios: NDArray[np.float64], error: float) -> Ratio:
    """Student's interval, which misses the truth with probability `error`."""
    mean = float(log_ratios.mean())
    half = float(stdtrit(len(log_ratios) - 1, 1 - error / 2) * log_ratios.std(ddof=1) / math.sqrt(len(log_ratios)))
    return Ratio(ratio=math.exp(mean), low=math.exp(mean - min(half, 10)), high=math.exp(mean + min(half, 10)))


def error_at(pairs: int, looks: Mapping[int, float]) -> float:
    """The share of the error for an interval from this many pairs. Between two looks, it is the later one's."""
    return next(share for look, share in looks.items() if look >= pairs)


def compare(pairs: Sequence[Pair], goal: Goal, error: float) -> Change:
    """The change that two or more pairs show, with the goal's static power counted."""
    time = np.log([new.time_s / old.time_s for new, old in pairs])
    metered = np.log([new.power_w / old.power_w for new, old in pairs])
    power = goal.log_node_power(pairs[0][1], metered)
    return Change(
        edp=interval(2 * time + power, error),
        time=interval(time, error),
        energy=interval(time + power, error),
        objective=interval(goal.log_cost(pairs[0][1], time, metered), error),
    )


@dataclass(frozen=True)
class Confirmation:
    change: Change | None
    """None if there was no room for two pairs."""
    finding: Finding
    pairs: Sequence[Pair] = ()
    cut_short: str | None = None

    @property
    def proved(self) -> bool:
        return self.finding == "gain"


class WholeJob:
    """Turns pairs of windows into what the whole job would show. This one is for windows that leave nothing out."""

    def versions(self, pairs: Sequence[Pair], setting: Setting) -> Sequence[Sequence[Pair]]:
        """The likeliest version first, and then the extremes that cannot be excluded."""
        return [pairs]

    def settler(self) -> Callable[[Reading], Reading]:
        """Gives what a window would show once the machine's temperature has settled, as far as is known by now."""
        return lambda reading: reading

    def complete(self, measure: Measure, setting: Setting) -> None:
        """Takes any further windows that a proof for the whole job needs."""


def confirm(measure: Measure, setting: Setting, goal: Goal, job: WholeJob | None = None) -> Confirmation:
    """Measures pairs until the question is settled. The order alternates (BA AB), so that a steady drift cancels."""
    job = job or WholeJob()
    pairs: list[Pair] = []
    try:
        for look in LOOKS:
            while len(pairs) < look:
                if len(pairs) % 2:
                    old = measure({})
                    pairs.append((measure(setting), old))
                else:
                    pairs.append((measure(setting), measure({})))
            if _judge(pairs, setting, goal, job).proved:
                job.complete(measure, setting)
            if not _is_worth_more(found := _judge(pairs, setting, goal, job), goal):
                break
    except BudgetExhaustedError as reason:
        return _judge(pairs, setting, goal, job, str(reason))
    return found


def _judge(
    pairs: Sequence[Pair], setting: Setting, goal: Goal, job: WholeJob, cut_short: str | None = None
) -> Confirmation:
    if len(pairs) < 2:
        return Confirmation(None, "open", pairs, cut_short)
    error = error_at(len(pairs), LOOKS)
    change = _hull([compare(version, goal, error) for version in job.versions(pairs, setting)])
    objective = change.objective
    if not goal.allows(change.time.low):
        return Confirmation(change, "too slow", pairs, cut_short)
    if objective.high < 1 and objective.ratio <= 1 - SMALLEST_GAIN:
        return Confirmation(change, "gain" if goal.allows(change.time.high) else "open", pairs, cut_short)
    is_ruled_out = objective.low > 1 - NOTABLE_GAIN
    return Confirmation(change, "no gain" if is_ruled_out else "open", pairs, cut_short)


def _hull(changes: Sequence[Change]) -> Change:
    """The first change, with intervals that hold all the others'."""

    def widest(ratios: Sequence[Ratio]) -> Ratio:
        return Ratio(ratio=ratios[0].ratio, low=min(r.low for r in ratios), high=max(r.high for r in ratios))

    return Change(**{name: widest([getattr(change, name) for change in changes]) for name in Change.model_fields})


def _is_worth_more(found: Confirmation, goal: Goal) -> bool:
    """Whether further pairs could still change the finding."""
    assert found.change
    objective, time = found.change.objective, found.change.time
    if found.finding == "no gain":  # a small gain may yet be proved, at little cost
        return len(found.pairs) == min(LOOKS) and objective.ratio <= 1 - SMALLEST_GAIN
    if found.finding != "open":
        return False
    # What would be left of each interval at the last look, were it to shrink about a fixed centre.
    left = math.sqrt(len(found.pairs) / max(LOOKS)) * (0.65 if len(found.pairs) == min(LOOKS) else 0.9)
    if objective.high < 1:
        return goal.allows(time.ratio * (time.high / time.ratio) ** (left / 2))
    widening = objective.high / objective.ratio
    may_prove = objective.ratio * widening ** (left - _STANDARD_ERROR) < 1
    return bool(may_prove or objective.ratio / widening**left > 1 - NOTABLE_GAIN)


def pairs_expected(reading: Reading) -> int:
    """About how many pairs it takes to prove a gain of a tenth with windows as noisy as this one."""
    spread = math.sqrt(2) * math.hypot(2 * reading.time_error, reading.power_error)
    enough = (look for look, error in LOOKS.items() if stdtrit(look - 1, 1 - error / 2) * spread < 0.1 * look**0.5)
    return next(enough, max(LOOKS))
