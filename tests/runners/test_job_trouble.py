"""What a live runner makes of NaNs, slow starts and evaluations, in virtual time."""

import pytest

from autotune.job.listener import Event
from autotune.runners.live import Limits
from tests.fakes.virtual import World, session_in, tune_in, typical


def printing_nan(world, when, was_finite):
    plain = world.events_of
    world.events_of = lambda at_s, size: plain(at_s, size) + [Event(0, "nan", at_s, ["loss", was_finite])] * when()
    stop = world.stop
    world.stop = lambda grace_s: (stop(grace_s), world.poll())  # a new launch drops the old one's output
    return world


def test_a_loss_that_is_nan_at_every_evaluation_costs_no_restart(store):
    world = World(typical)
    result = tune_in(printing_nan(world, lambda: world.done % 70 == 69, was_finite=False), store)
    assert (world.launches, result.failed_settings, result.verdict) == (1, [], "change")


@pytest.mark.parametrize("was_finite", [True, False])
def test_a_nan_under_low_clocks_is_blamed_on_them(store, was_finite):
    world = World(typical)
    result = tune_in(printing_nan(world, lambda: world.in_force.get("gpu_clock_mhz", 9999) < 1100, was_finite), store)
    assert result.failed_settings and result.setting.get("gpu_clock_mhz", 9999) >= 1100


@pytest.mark.parametrize(("start_up_s", "is_advised"), [(120, False), (400, True)])
def test_a_job_that_is_starting_up_is_not_advised_to_be_edited(start_up_s, is_advised):
    world, said = World(typical), []
    world.fate = lambda setting, step: None if step else start_up_s
    session_in(world, said=said).measure_baseline()
    assert any("starting up" in line for line in said)
    assert any("autotune.step()" in line for line in said) == is_advised


def test_a_real_run_spends_a_long_evaluation_at_the_start_and_not_under_a_trial():
    world, settings = World(typical), []
    runner = session_in(world, limits=Limits(must_survive=True)).runner
    runner.baseline()
    evaluation = range(world.done + 3, world.done + 2000)
    plain = world.events_of

    def events_of(at_s, size):
        if world.done not in evaluation:
            return plain(at_s, size)
        settings.append(world.in_force)
        return [Event(1, "forward", at_s, "Net.forward")]

    world.events_of = events_of
    runner.measure({"gpu_clock_mhz": 900})
    assert settings[100] == {"gpu_clock_mhz": 900} and settings[-1] == {}


def test_a_failed_wait_is_told_once():
    world, said = World(typical), []
    plain = world.events_of
    world.events_of = lambda at_s, size: [*plain(at_s, size), Event(1, "failed wait", at_s, "ValueError: mesh")]
    session_in(world, said=said).measure_baseline()
    assert sum("ValueError: mesh" in line for line in said) == 1


def printing(world, label):
    """Make a world's steps known only from its output, and return it."""
    world.events_of = lambda at_s, size: [Event(0, "output", at_s, [label(), 1])]
    return world


@pytest.mark.parametrize(("preparing_s", "is_settled"), [(40, True), (1e6, False)])
def test_steps_that_leave_the_gpu_idle_settle_nothing(store, preparing_s, is_settled):
    world = World(typical)
    until_s, usual = world.time_s + preparing_s, world.gauge
    world.gauge = lambda: usual() | ({"gpu_busy": 0} if world.time_s < until_s else {})
    result = tune_in(printing(world, lambda: "the cache" if world.time_s < until_s else "the training"), store)
    assert (result.conclusive, result.confirmed) == (is_settled, is_settled)
    assert result.steps == "the training" if is_settled else "GPU was idle" in result.notes[-1]


def test_a_number_that_no_setting_slows_proves_no_gain(store):
    result = tune_in(printing(World(lambda setting: (1, typical(setting)[1])), lambda: "a timer"), store)
    assert (result.standing, result.setting) == ("open question", {})
    assert "timer" in result.notes[-1]
