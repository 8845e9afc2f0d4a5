"""Puts an explorer together from a baseline and what is known."""

from collections.abc import Sequence

from autotune.hardware.knobs import UNITS
from autotune.measure.reading import Reading
from autotune.search.goal import Goal
from autotune.search.sampler import Payoff, long_run
from autotune.search.strategy import SearchStrategy, SurrogateStrategy, blind_sampler
from autotune.space.space import Space, pins_lowest
from autotune.surrogate.data import Observation, Situation
from autotune.surrogate.prior import Knowledge, Prior

_MOST_REUSED = 24  # the best ones; more would slow each choice and add little


def situation_of(space: Space, baseline: Reading) -> Situation:
    limits = {n: (float(r.values[0]), float(r.values[-1])) for n, r in space.ranges.items() if UNITS[n] is not None}
    governors = space.ranges["cpu_governor"].values if "cpu_governor" in space.ranges else ()
    pins = pins_lowest("powersave", governors)
    return Situation(space.start, limits, baseline.time_s, baseline.watts, baseline.counters, pins)


def strategy_for(
    sampler: str,
    space: Space,
    goal: Goal,
    baseline: Reading,
    knowledge: Knowledge,
    earlier: Sequence[Observation] = (),
    payoff: Payoff = long_run,
    seed: int | None = None,
) -> SearchStrategy:
    """`earlier` are trials of this very job that need not be repeated. They may lie outside the space."""
    strategy: SearchStrategy
    if sampler == "surrogate":
        earlier = sorted(earlier, key=lambda o: float(goal.log_cost(baseline, o.log_time, o.log_power)))[:_MOST_REUSED]
        situation = situation_of(space, baseline)
        strategy = SurrogateStrategy(
            space, goal, baseline, lambda settings, seen: Prior(situation, settings, knowledge, seen), payoff
        )
    else:
        strategy = SearchStrategy(space, goal, baseline, blind_sampler(sampler, seed))
        earlier = [seen for seen in earlier if seen.setting in space]
    for seen in earlier:
        strategy.tell(seen.setting, seen)
    return strategy
