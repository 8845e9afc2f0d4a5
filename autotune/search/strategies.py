"""Builds the strategy that `--sampler` names, from a baseline and what is known already."""

from collections.abc import Sequence

from optuna.samplers import RandomSampler, TPESampler

from autotune.hardware.knobs import UNITS, Setting
from autotune.measure.reading import Reading
from autotune.search.goal import Goal
from autotune.search.optuna_strategy import OptunaStrategy
from autotune.search.sampler import Payoff, long_run
from autotune.search.strategy import SearchStrategy
from autotune.search.surrogate_strategy import SurrogateStrategy
from autotune.space.space import Space, pins_lowest
from autotune.surrogate.data import Observation, Situation
from autotune.surrogate.knowledge import Knowledge
from autotune.surrogate.prior import Prior

_MOST_REUSED = 24  # the best ones; more would slow each choice and add little


class GridStrategy(SearchStrategy):
    """Tries every setting once, from the highest down."""

    def ask(self, taken: Sequence[Setting] = ()) -> Setting | None:
        return next(reversed(self.untried(self.space.settings, taken)), None)


def situation_of(space: Space, baseline: Reading) -> Situation:
    """Describe a job's first window and its machine's limits to the surrogate."""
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
    """Build a strategy by name. `earlier` are stored trials of this very job; they may lie outside the space."""
    strategy: SearchStrategy
    if sampler == "surrogate":
        situation = situation_of(space, baseline)
        strategy = SurrogateStrategy(
            space, goal, baseline, lambda settings, seen: Prior(situation, settings, knowledge, seen), payoff
        )
        earlier = sorted(earlier, key=strategy.cost_of)[:_MOST_REUSED]
    elif sampler == "grid":
        strategy = GridStrategy(space, goal, baseline)
    else:
        strategy = OptunaStrategy(
            space, goal, baseline, TPESampler(seed=seed) if sampler == "tpe" else RandomSampler(seed)
        )
    for seen in earlier:
        if sampler == "surrogate" or seen.setting in space:  # only a model learns from beyond the space
            strategy.tell(seen.setting, seen)
    return strategy
