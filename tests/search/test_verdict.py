"""The error rates of the verdict."""

import pytest

from autotune.search.goal import Goal
from autotune.search.loop import Search
from autotune.search.setup import explorer_for
from autotune.surrogate.prior import Knowledge
from tests.fakes.virtual import SPACE, NoisyRig, edp, typical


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
