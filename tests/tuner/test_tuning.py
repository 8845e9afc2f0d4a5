"""The whole loop, in virtual time."""

import optuna
import pytest

from autotune.errors import JobError
from autotune.measure.observer import InvalidWindowError
from autotune.runners.live import Limits
from autotune.search.goal import Goal
from autotune.store.location import default_url
from autotune.tuner.tuning import tune_session
from tests.fakes.virtual import World, edp, session_in, tune_in, typical


def clock(setting):
    return setting.get("gpu_clock_mhz", 1410)


@pytest.mark.parametrize("sampler", ["surrogate", "tpe", "random", "grid"])
def test_every_sampler_finds_and_proves_the_gain(store, sampler):
    result = tune_in(World(), store, sampler=sampler, seed=0)
    assert (result.verdict, result.confirmed) == ("change", True)
    assert edp(typical, result.setting) < 0.70
    assert result.change.edp.low < edp(typical, result.setting) < result.change.edp.high
    assert sampler != "surrogate" or result.trials <= 7


def test_the_study_is_a_plain_optuna_study(store):
    result = tune_in(World(), store)
    study = optuna.load_study(study_name=result.study, storage=default_url())
    assert study.best_value == pytest.approx(0.67, abs=0.05)
    assert 690 <= study.best_params["gpu_clock_mhz"] <= 1050
    assert store.study(result.study).recommendation == result


@pytest.mark.parametrize(
    ("objective", "low", "high"), [("energy", 510, 810), ("ed2p", 930, 1230), ("time", 1410, 1410)]
)
def test_objectives_pull_in_their_own_directions(store, objective, low, high):
    assert low <= clock(tune_in(World(), store, Goal(objective)).setting) <= high


def test_the_slowdown_limit_holds(store):
    result = tune_in(World(), store, Goal(max_slowdown=0.06))
    assert result.verdict == "change"
    assert typical(result.setting)[0] <= 1.06


def test_the_gain_vanishes_at_the_stated_wattage(store):
    result = tune_in(World(), store)
    time, watts = typical(result.setting)
    extra_w = result.gain_vanishes_at_w
    assert time**2 * (watts + extra_w) / (300 + extra_w) == pytest.approx(1, abs=0.04)
    assert any("plausible" in note for note in result.notes)


def test_static_power_can_make_the_start_the_best(store):
    result = tune_in(World(), store, Goal(static_w=900))
    assert (result.verdict, result.setting, result.change.edp.ratio) == ("keep", {}, 1)


@pytest.mark.parametrize("fate", ["crash", "hang"])
def test_a_failing_region_is_recorded_avoided_and_remembered(store, fate):
    def fragile():
        world = World()
        world.fate = lambda setting, _: fate if clock(setting) < 1100 else None
        return world

    result = tune_in(fragile(), store)
    assert result.verdict == "change" and clock(result.setting) >= 1100
    failed = [clock(setting) for setting in result.failed_settings]
    assert failed == sorted(failed) and len(failed) > 0 and max(failed) < 1100
    tune_in(again := fragile(), store)
    assert min(map(clock, again.tried)) > max(failed)


def test_a_crash_that_does_not_recur_is_not_blamed(store):
    world = World()
    world.fate = lambda _, step: "crash" if step == 45 and world.launches == 1 else None
    result = tune_in(world, store)
    assert (result.verdict, result.failed_settings, world.launches) == ("change", [], 2)


def test_a_job_that_fails_everywhere_blames_no_setting(store):
    world = World()
    world.fate = lambda _, step: "crash" if step > (40 if world.launches == 1 else 5) else None
    with pytest.raises(JobError, match="at the starting setting"):
        tune_in(world, store)
    assert not store.studies()[0].failures


def test_a_short_job_is_started_again(store):
    world = World(steps=70)
    assert tune_in(world, store).verdict == "change"
    assert world.launches > 3


def test_restarts_are_bounded(store):
    world = World(steps=30)
    result = tune_in(world, store, limits=Limits(max_restarts=2))
    assert (result.verdict, world.launches) == ("keep", 3)
    assert "--max-restarts" in " ".join(result.notes)


def test_a_job_without_steps_is_tuned_by_whole_runs(store):
    world = World(steps=40)
    world.marked = False
    result = tune_in(world, store)
    assert (result.verdict, result.steps) == ("change", None)
    assert result.baseline.time_s == pytest.approx(2, rel=0.03)


def test_a_job_that_must_survive_runs_once_and_away_from_the_extremes(store):
    world = World(steps=2000)
    session = session_in(world, Goal("energy"), Limits(must_survive=True))
    session.runner.hold(tune_session(session, store).setting)
    assert (world.launches, world.done) == (1, 2000)
    assert 705 <= min(map(clock, world.tried)) <= clock(world.setting) < 1410


def test_the_deadline_holds_and_leaves_room_for_the_proof(store):
    world = World()
    result = tune_in(world, store, limits=Limits(world.now() + 20), sampler="grid")
    assert world.now() <= 120.2
    assert result.verdict == "change"


def test_an_interrupted_study_resumes(store):
    def interrupt(_, step):
        if step == 150:
            raise KeyboardInterrupt

    world = World()
    world.fate = interrupt
    with pytest.raises(KeyboardInterrupt):
        tune_in(world, store, sampler="grid")
    result = tune_in(World(), store, sampler="grid")
    assert result.trials_reused >= 3
    assert result.trials + result.trials_reused == 16
    assert len(store.studies()) == 1


def test_stored_trials_are_not_reused_when_the_pace_disagrees(store):
    tune_in(World(), store)
    assert tune_in(World(step_s=0.1), store).trials_reused == 0


def test_a_window_under_a_rewritten_setting_is_measured_again(store):
    world, said = World(), []
    world.fate = lambda _, step: setattr(world, "reason_lost", "someone wrote" if step == 45 else world.reason_lost)
    assert tune_in(world, store, said=said).verdict == "change"
    assert "Measuring again: someone wrote." in said
    world.fate = lambda *_: setattr(world, "reason_lost", "someone wrote")
    with pytest.raises(InvalidWindowError, match="someone wrote"):
        tune_in(world, store)
