"""Proves a gain, or fails to: fresh windows of the candidate and the start, interleaved."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
from numpy.typing import NDArray
from scipy.special import stdtrit

from autotune.hardware.knobs import Setting
from autotune.measure.change import Change, Ratio
from autotune.measure.reading import Reading
from autotune.search.evidence import observe
from autotune.search.goal import Goal
from autotune.search.runner import BudgetExhaustedError
from autotune.surrogate.data import Observation

SMALLEST_GAIN = 0.01
CLEAR_GAIN_BELOW = 0.998
"""Where an interval must end. One that only grazes 1 may come from the small errors that windows share."""
NOTABLE_GAIN = 0.03
"""A question stays open while a gain of this size can be neither proved nor ruled out."""
LOOKS = {4: 0.02, 8: 0.0125, 16: 0.01, 32: 0.0075}
"""The numbers of pairs after which it may stop, and how they share the 5% chance that any interval is wrong."""
_STANDARD_ERROR = 0.3  # about, as a share of an interval's half width

Measure = Callable[[Setting], Reading]
Pair = tuple[Reading, Reading]
"""The candidate's window, and the start's."""
Finding = Literal["gain", "no gain", "breaks limit", "open"]


def interval(log_ratios: NDArray[np.float64], error: float) -> Ratio:
    """Return Student's interval, which misses the truth with probability `error`."""
    mean = float(log_ratios.mean())
    half = float(stdtrit(len(log_ratios) - 1, 1 - error / 2) * log_ratios.std(ddof=1) / math.sqrt(len(log_ratios)))
    return Ratio(ratio=math.exp(mean), low=math.exp(mean - min(half, 10)), high=math.exp(mean + min(half, 10)))


def error_at(pairs: int, looks: Mapping[int, float]) -> float:
    """Return the share of the error for an interval from this many pairs: between two looks, the later one's."""
    return next(share for look, share in looks.items() if look >= pairs)


def compare(pairs: Sequence[Pair], goal: Goal, error: float) -> Change:
    """Work out the change that two or more pairs show, with the goal's static power counted."""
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
    """What fresh pairs of windows showed of a candidate."""

    finding: Finding
    pairs: Sequence[Pair]
    change: Change | None = None
    """None if there was no room for two pairs."""
    excess: Ratio | None = None
    """The quantity that comes nearest to its limit, over that limit."""
    cut_short: str | None = None
    """Why no more pairs could be measured."""

    @property
    def proved(self) -> bool:
        return self.finding == "gain"

    @property
    def keeps_limits(self) -> bool:
        return bool(self.excess and self.excess.high <= 1)

    def safe_share(self, goal: Goal) -> float:
        """Estimate how far towards the candidate a setting may go, and still keep the slowdown limit."""
        if not self.change or goal.allows_time(self.change.time.high):
            return 1.0
        return (goal.max_slowdown or 0) / (self.change.time.high - 1)

    def as_observation(self, setting: Setting) -> Observation:
        """Sum the pairs up for a strategy, as slow as they may be, so that its next choice keeps off the limit."""
        assert self.change
        time = self.change.time
        log_power = sum(observe(setting, new, old).log_power for new, old in self.pairs) / len(self.pairs)
        error = max(0.002, _STANDARD_ERROR * math.log(time.high / time.ratio))
        return Observation(setting, math.log(time.high), log_power, error, error)


class Correction:
    """Turns pairs of windows into what the whole job would show. This base class changes nothing."""

    def versions(self, pairs: Sequence[Pair], setting: Setting) -> Sequence[Sequence[Pair]]:
        """Return the likeliest version first, and then the extremes that cannot be excluded."""
        return [pairs]

    def settler(self) -> Callable[[Reading], Reading]:
        """Return a function that gives what a window would show once the temperature has settled."""
        return lambda reading: reading

    def complete(self, measure: Measure, setting: Setting) -> None:
        """Take any further windows that a proof for the whole job needs."""


def confirm(
    measure: Measure,
    setting: Setting,
    goal: Goal,
    correction: Correction | None = None,
    looks: Mapping[int, float] = LOOKS,
) -> Confirmation:
    """Measure pairs until the question is settled. The order alternates (BA AB), so that a steady drift cancels."""
    correction = correction or Correction()
    pairs: list[Pair] = []

    def judge() -> Confirmation:
        if len(pairs) < 2:
            return Confirmation("open", pairs)
        return _judge(pairs, correction.versions(pairs, setting), goal, error_at(len(pairs), looks))

    try:
        for look in looks:
            while len(pairs) < look:
                pairs.append(_measure_pair(measure, setting, start_first=len(pairs) % 2 == 1))
            if judge().finding in ("gain", "open"):
                correction.complete(measure, setting)
            if not _is_worth_more(judge(), looks):
                break
    except BudgetExhaustedError as reason:
        return replace(judge(), cut_short=str(reason))
    return judge()


def _measure_pair(measure: Measure, setting: Setting, *, start_first: bool) -> Pair:
    if not start_first:
        return measure(setting), measure({})
    start = measure({})
    return measure(setting), start


def _judge(pairs: Sequence[Pair], versions: Sequence[Sequence[Pair]], goal: Goal, error: float) -> Confirmation:
    """Find what holds in every version of the whole job."""
    changes = [compare(version, goal, error) for version in versions]
    change = Change(**{name: _widest([getattr(each, name) for each in changes]) for name in Change.model_fields})
    excess = _widest([_excess(version, goal, error) for version in versions])
    finding: Finding = "open"
    if excess.low > 1:
        finding = "breaks limit"
    elif change.objective.high < CLEAR_GAIN_BELOW and change.objective.ratio <= 1 - SMALLEST_GAIN:
        finding = "gain" if excess.high <= 1 else "open"
    elif change.objective.low > 1 - NOTABLE_GAIN:
        finding = "no gain"
    return Confirmation(finding, pairs, change, excess)


def _excess(pairs: Sequence[Pair], goal: Goal, error: float) -> Ratio:
    seen = [observe({}, new, old) for new, old in pairs]
    return interval(goal.log_excess(pairs[0][1], [o.log_time for o in seen], [o.log_power for o in seen]), error)


def _widest(ratios: Sequence[Ratio]) -> Ratio:
    """Give the first ratio an interval that holds all the others'."""
    return Ratio(ratio=ratios[0].ratio, low=min(each.low for each in ratios), high=max(each.high for each in ratios))


def _is_worth_more(found: Confirmation, looks: Mapping[int, float]) -> bool:
    """Tell whether further pairs could still change the finding."""
    assert found.change and found.excess
    objective, excess, is_first = found.change.objective, found.excess, len(found.pairs) == min(looks)
    if found.finding == "no gain":  # a small gain may yet be proved, at little cost
        return is_first and objective.ratio <= 1 - SMALLEST_GAIN
    if found.finding != "open":
        return False
    # The share of each interval that would be left at the last look. Student's factor shrinks too, most at first.
    left = math.sqrt(len(found.pairs) / max(looks)) * (0.65 if is_first else 0.9)
    if objective.high < CLEAR_GAIN_BELOW:
        return bool(excess.ratio * (excess.high / excess.ratio) ** (left / 2) <= 1)
    widening = objective.high / objective.ratio
    may_prove = objective.ratio * widening ** (left - _STANDARD_ERROR) < 1
    may_rule_out = objective.ratio / widening**left > 1 - NOTABLE_GAIN
    return bool(may_prove or may_rule_out)


def pairs_expected(reading: Reading) -> int:
    """Estimate how many pairs it takes to prove a gain of a tenth with windows as noisy as this one."""
    spread = math.sqrt(2) * math.hypot(2 * reading.time_error, reading.power_error)
    enough = (look for look, error in LOOKS.items() if stdtrit(look - 1, 1 - error / 2) * spread < 0.1 * look**0.5)
    return next(enough, max(LOOKS))
