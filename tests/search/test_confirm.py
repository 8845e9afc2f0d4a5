"""The error rates of the verdict."""

import math
import random

import pytest

from autotune.measure.reading import Reading
from autotune.search.confirm import confirm
from autotune.search.goal import Goal
from autotune.search.loop import Search
from autotune.search.strategies import strategy_for
from autotune.surrogate.knowledge import Knowledge
from tests.fakes.virtual import SPACE, NoisyRunner, edp, typical


def conclude(runner, sampler):
    search = Search(runner, strategy_for(sampler, SPACE, Goal(), runner.measure({}), Knowledge(), seed=0))
    search.explore(8)
    return search.conclude()


@pytest.mark.parametrize(("sampler", "drift"), [("surrogate", 0), ("random", 0), ("random", 0.003), ("random", -0.003)])
def test_where_no_setting_matters_few_runs_say_change(sampler, drift):
    outcomes = [
        conclude(NoisyRunner(lambda _: (1, 300), seed, drift_a_window=drift), sampler)[1] for seed in range(200)
    ]
    assert sum(outcome is not None for outcome in outcomes) > 20  # so it is the confirmation that holds the line
    assert sum(bool(outcome and outcome.proved) for outcome in outcomes) <= 10


@pytest.mark.parametrize("drift", [0, 0.003])
def test_intervals_cover_the_truth(drift):
    outcomes = [conclude(NoisyRunner(typical, seed, drift_a_window=drift), "random") for seed in range(200)]
    covered = [found.change.edp.low <= edp(typical, setting) <= found.change.edp.high for setting, found in outcomes]
    assert sum(covered) >= 186


@pytest.mark.parametrize("memory", [0, 0.7, 0.95])
def test_a_pace_that_wanders_seldom_proves_a_gain_that_is_not_there(memory):
    def proves(seed):
        rng, level = random.Random(seed), [0.0]

        def measure(setting):
            level[0] = memory * level[0] + rng.gauss(0, 0.04)
            return Reading(math.exp(level[0]), {"gpu-0": 300})

        return confirm(measure, {"gpu_clock_mhz": 900}, Goal()).proved

    assert sum(map(proves, range(400))) <= 20


def test_noise_buys_more_pairs():
    pairs = [
        len(confirm(NoisyRunner(typical, 0, noise).measure, {"gpu_clock_mhz": 1230}, Goal()).pairs)
        for noise in (0.003, 0.06)
    ]
    assert pairs[0] == 4 and pairs[1] >= 16
