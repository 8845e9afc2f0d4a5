"""The error rates of the verdict."""

import math

import numpy as np
import pytest

from autotune.measure.reading import Reading
from autotune.search.goal import Goal
from autotune.search.loop import Search
from autotune.search.setup import explorer_for
from autotune.search.space import Space
from autotune.surrogate.prior import Knowledge
from tests.fakes.virtual import RANGES, edp, typical

SPACE = Space.grid(RANGES, {name: known.values for name, known in RANGES.items()})


class NoisyRig:
    def __init__(self, respond, seed, noise=0.02, drift_a_window=0.0):
        self.respond, self.rng, self.noise, self.drift, self.windows = (
            respond,
            np.random.default_rng(seed),
            noise,
            drift_a_window,
            0,
        )

    def measure(self, setting, hopeless_s=math.inf):
        self.windows += 1
        time, watts = self.respond(setting) * self.rng.lognormal(self.drift * self.windows, self.noise, 2)
        return Reading(time, {"gpu-0": watts}, self.noise, self.noise)

    def windows_left(self):
        return math.inf


def conclude(rig, sampler):
    search = Search(rig, explorer_for(sampler, SPACE, Goal(), rig.measure({}), Knowledge(), seed=0))
    search.explore(8)
    return search.conclude()


@pytest.mark.parametrize(("sampler", "drift"), [("surrogate", 0), ("random", 0), ("random", 0.003), ("random", -0.003)])
def test_where_no_setting_matters_few_runs_say_change(sampler, drift):
    outcomes = [conclude(NoisyRig(lambda _: (1, 300), seed, drift_a_window=drift), sampler)[1] for seed in range(200)]
    assert sum(outcome is not None for outcome in outcomes) > 20  # so it is the confirmation that holds the line
    assert sum(bool(outcome and outcome.proved) for outcome in outcomes) <= 10


@pytest.mark.parametrize("drift", [0, 0.003])
def test_intervals_cover_the_truth(drift):
    outcomes = [conclude(NoisyRig(typical, seed, drift_a_window=drift), "random") for seed in range(200)]
    covered = [found.change.edp.low <= edp(typical, setting) <= found.change.edp.high for setting, found in outcomes]
    assert sum(covered) >= 186
