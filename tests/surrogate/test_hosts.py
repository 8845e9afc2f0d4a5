"""A few trials of a host must predict its time at the settings that were not tried."""

from itertools import product

import numpy as np
import pytest

from autotune.surrogate.data import Observation
from autotune.surrogate.hosts import times_beside_hosts

SPEEDS = np.array(list(product(np.linspace(1, 0.4, 7), np.linspace(1, 0.5, 6))))
TRIED = [8, 11, 18, 21, 29, 32, 37]
STEP_TIMES = {
    "delays add": lambda core, uncore: np.maximum(1, 0.6 * (0.7 / core + 0.3 / uncore)),
    "delays multiply": lambda core, uncore: np.maximum(1, 0.6 / core * (0.6 + 0.4 / uncore)),
    "the GPU waits for a tenth": lambda core, uncore: 0.9 + 0.1 * (0.8 / core + 0.2 / uncore),
    "a round edge": lambda core, uncore: (1 - 0.7**6 + (0.7 * (0.8 / core + 0.2 / uncore)) ** 6) ** (1 / 6),
}


@pytest.mark.parametrize("kind", STEP_TIMES)
def test_seven_trials_tell_the_time_of_every_setting_near_the_edge(kind):
    truth = np.log(STEP_TIMES[kind](*SPEEDS.T))
    seen = [Observation({}, truth[column], 0, 0.005, 0.005) for column in TRIED]
    curves = times_beside_hosts(np.zeros(len(SPEEDS)), np.log(SPEEDS), TRIED, seen)
    assert np.abs(curves.mean(axis=0) - truth)[truth < 0.2].max() < 0.025


def test_trials_that_no_host_explains_give_no_fit():
    seen = [Observation({}, 0.3 * (SPEEDS[column].min() > 0.6), 0, 0.005, 0.005) for column in TRIED]
    assert times_beside_hosts(np.zeros(len(SPEEDS)), np.log(SPEEDS), TRIED, seen) is None
