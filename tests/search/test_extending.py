"""A new strategy, constraint, stage or stopping rule is one class that is passed in."""

import numpy as np

from autotune.search.constraints import Constraint
from autotune.search.goal import Goal
from autotune.search.loop import Search
from autotune.search.stopping import StoppingRule
from autotune.search.strategies import strategy_for
from autotune.search.strategy import SearchStrategy
from autotune.space.space import Space, default_axis
from autotune.space.stages import DEFAULT_STAGES, Stage
from autotune.surrogate.knowledge import Knowledge
from autotune.tuner.policy import Policy
from autotune.tuner.tuning import tune_session
from tests.fakes.jobs import SERVER
from tests.fakes.virtual import SPACE, NoisyRunner, World, session_in, typical


def test_a_strategy():
    class EveryOther(SearchStrategy):
        def ask(self, taken=()):
            return next(iter(self.untried(self.space.settings[1::2])), None)

    runner = NoisyRunner(typical, 0, noise=0.003)
    search = Search(runner, EveryOther(SPACE, Goal(), runner.measure({})))
    search.explore()
    setting, confirmation = search.conclude()
    assert setting == {"gpu_clock_mhz": 870} and confirmation.proved and search.trials == 9


def test_a_constraint(store):
    class AtMost100W(Constraint):
        def log_excess(self, baseline, log_time, log_power):
            return np.asarray(log_power) + np.log(baseline.power_w / 100)

    result = tune_session(session_in(World(), Goal(constraints=[AtMost100W()])), store)
    assert result.confirmed and 80 < typical(result.setting)[1] <= 100


def test_a_stopping_rule(store):
    class GoodEnough(StoppingRule):
        def reason_to_stop(self, progress):
            return "a tenth is saved" if min(progress.objective_ratios, default=1) < 0.9 else None

    result = tune_session(session_in(World()), store, Policy([GoodEnough()]))
    assert (result.trials, result.conclusive) == (2, False) and "a tenth is saved" in str(result)


def test_a_stage():
    class UncoreFirst(Stage):
        most_trials = 3

        def takes(self, name, knobs):
            return name == "cpu_uncore_mhz"

    axes = {name: default_axis(name, known) for name, known in SERVER.items()}
    space = Space.grid(SERVER, axes, stages=[UncoreFirst(), *DEFAULT_STAGES])
    baseline = NoisyRunner(typical, 0).measure({})
    baseline.watts["package-0"] = 200
    assert list(strategy_for("surrogate", space, Goal(), baseline, Knowledge()).ask()) == ["cpu_uncore_mhz"]
