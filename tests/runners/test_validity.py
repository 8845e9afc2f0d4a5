import pytest

from autotune.tuner.tuning import Tuning
from tests.fakes.virtual import World, edp, session_in, tune_in, typical


@pytest.mark.parametrize(
    ("counter", "words"), [("gpu_thermal_throttled", "by heat"), ("gpu_processes", "another process")]
)
def test_a_passing_disturbance_is_measured_again_and_misleads_nothing(store, counter, words):
    def disturbed():
        return 30 < world.done < 50

    world, said = World(lambda setting: (typical(setting)[0] * (1.4 if disturbed() else 1), typical(setting)[1])), []
    world.counters = lambda: {counter: float(30 < world.done < 60)}
    tuning = Tuning.begin(session_in(world, said=said), store)
    assert tuning.attempt().verdict == "change"
    assert any(line.startswith("Measuring again") and words in line for line in said)
    assert all(r.time_s == pytest.approx(0.05 * typical(s)[0], rel=0.03) for s, r in tuning.recorder.windows)


def test_a_lock_that_is_not_enforced_is_given_up(store):
    world = World(lambda _: (1, 300))
    world.counters = lambda: {"gpu_clock_seen_mhz": 1410}
    result = tune_in(world, store)
    assert result.verdict == "advice" and "does not enforce" in " ".join(result.notes)


def test_slow_warming_is_noticed_and_does_not_bias_the_verdict(store):
    world = World(lambda setting: (typical(setting)[0], typical(setting)[1] * (1 + 0.005 * (world.time_s - 100))))
    result = tune_in(world, store, sampler="grid")
    assert "drifted" in " ".join(result.notes)
    assert result.change.edp.low < edp(typical, result.setting) < result.change.edp.high
