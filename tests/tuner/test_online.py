"""Tuning inside a training, in virtual time."""

import pytest

from autotune.runners.live import Limits
from autotune.search.goal import Goal
from autotune.tuner.online import OnlineTuner
from autotune.tuner.saving import SavingEstimate
from tests.fakes.virtual import World, edp, machine_in, session_in, tune_in, typical


def train(world, store, goal=None, machine=None):
    """The results that were published, and the whole job's EDP against an untuned one."""
    results, began_s, began_j = [], world.time_s, world.joules
    session = session_in(world, goal, Limits(must_survive=True), machine=machine)
    OnlineTuner(session, store, world.steps, results.append).run()
    assert (world.done, world.launches) == (world.steps, 1)
    plain_s = world.steps * world.step_s
    return results, (world.time_s - began_s) * (world.joules - began_j) / (plain_s**2 * 300)


def test_a_long_run_gets_a_confirmed_setting_that_pays(store):
    (result,), whole = train(World(steps=4000), store)
    assert result.confirmed and whole < 0.72
    assert 0 < result.payback.search_steps <= result.payback.break_even_step < 1000
    assert result.payback.cost_j > 0


def test_a_short_run_explores_less_and_says_that_its_proof_is_incomplete(store):
    (result,), whole = train(World(steps=250), store)
    assert (result.verdict, result.confirmed) == ("change", False)
    assert "incomplete" in str(result) and result.trials <= 4 and whole < 0.85


def test_where_the_start_is_best_the_search_costs_little(store):
    def wants_full_speed(setting):
        speed = setting.get("gpu_clock_mhz", 1410) / 1410
        return 1 / speed, 200 + 100 * speed

    (result,), whole = train(World(wants_full_speed, steps=1200), store)
    assert result.verdict == "keep" and whole < 1.04


def test_a_stored_result_gets_a_recheck_instead_of_a_search(store):
    (first,), _ = train(World(steps=4000), store)
    (second,), _ = train(world := World(steps=4000, seed=1), store)
    assert (second.setting, second.trials) == (first.setting, 0)
    assert all(setting in ({}, first.setting) for setting in world.tried)


def test_another_driver_makes_it_a_prior(store):
    train(World(steps=4000), store)
    machine = machine_in(world := World(steps=4000))
    machine.found.driver = "newer"
    (result,), _ = train(world, store, machine=machine)
    assert result.trials > 1 and result.trials_reused == 0


def test_pauses_do_not_spoil_the_search_or_start_another(store):
    world = World(steps=4000)
    world.fate = lambda _, step: 100 if step in (60, 2000) else 1.5 if step % 370 == 0 else None
    (result,), _ = train(world, store)
    assert result.confirmed and edp(typical, result.setting) < 0.70


def change_at(world, step, respond):
    world.fate = lambda _, done: setattr(world, "respond", respond) if done == step else None


def test_a_lasting_shift_is_tuned_again(store):
    def compute_bound(setting):
        speed = setting.get("gpu_clock_mhz", 1410) / 1410
        return 1.5 / speed, 250 + 100 * speed

    change_at(world := World(steps=6000), 2000, compute_bound)
    results, _ = train(world, store)
    assert [result.verdict for result in results] == ["change", "keep"]
    assert world.setting == {}


def test_the_slowdown_limit_is_watched_to_the_end(store):
    def more_sensitive(setting):
        time, watts = typical(setting)
        return 1 + 2 * (time - 1), watts

    change_at(world := World(steps=8000), 2000, more_sensitive)
    results, _ = train(world, store, Goal(max_slowdown=0.08))
    assert more_sensitive(results[0].setting)[0] > 1.09
    assert more_sensitive(results[-1].setting)[0] <= 1.085


@pytest.mark.parametrize(("steps", "error"), [(250, 0.06), (4000, 0.04)])  # the short run is mostly search
def test_the_estimated_saving_is_near_the_true_one_with_a_search_and_with_a_stored_result(store, steps, error):
    for seed in range(2):
        world = World(steps=steps, seed=seed)
        session, began_s, began_j = session_in(world, None, Limits(must_survive=True)), world.time_s, world.joules
        estimate = SavingEstimate(session.runner.observer)
        OnlineTuner(session, store, None, lambda _: None, estimate).run()
        saving, plain_s = estimate.end(), steps * world.step_s
        assert saving.time_s == pytest.approx(plain_s - (world.time_s - began_s), abs=error * plain_s)
        assert saving.energy_j == pytest.approx(300 * plain_s - (world.joules - began_j), abs=error * 300 * plain_s)


def test_a_proved_setting_at_an_extreme_is_held_though_the_search_would_not_try_it(store):
    def memory_bound(setting):
        return 1, 100 + 200 * setting.get("gpu_clock_mhz", 1410) / 1410

    proved = tune_in(World(memory_bound), store)
    (recalled,), _ = train(World(memory_bound, steps=600), store)
    assert proved.setting not in session_in(World(), None, Limits(must_survive=True)).available.space
    assert (recalled.setting, recalled.trials) == (proved.setting, 0)
