"""A setting for each GPU, in virtual time."""

import os
from pathlib import Path

import numpy as np
import pytest

from autotune.analysis.fixed_setting import fixed_settings
from autotune.errors import MachineError
from autotune.hardware.knobs import KnobRefusedError, Range
from autotune.hardware.positions import devices_of, lowest, split
from autotune.runners.live import Limits
from autotune.search.goal import Goal
from autotune.store.store import Store
from autotune.store.study import RECORD
from autotune.tuner import reuse
from autotune.tuner.available import available_space
from autotune.tuner.online import OnlineTuner
from autotune.tuner.power_budget import space_under
from autotune.tuner.request import Request
from autotune.tuner.session import attach
from autotune.tuner.tuning import tune_session
from tests.fakes.pipeline import CAPS, Pipeline
from tests.fakes.virtual import session_in, tune_in

UNEVEN = [0.8, 1, 0.82, 0.9]
REVEALING = {
    "activity": {"waiting_share": 1},
    "power": {"shows": "stuck"},
    "only the pace": {"waiting_share": 1, "shows": "nothing"},
}


def tune(world, store, goal=None, **options):
    return tune_in(world, store, goal, machine=world.machine(), **options)


def train(world, store):
    results, began = [], (world.time_s, world.joules)
    session = session_in(world, None, Limits(must_survive=True), machine=world.machine())
    session.measure_baseline()  # as a sidecar does first, to see which GPUs the job uses
    OnlineTuner(session, store, world.steps, results.append).run()
    return results, world.whole_edp(*began)


def plans_tried(world):
    return [setting for setting in world.tried if split(setting)[1]]


@pytest.mark.parametrize("revealing", REVEALING)
def test_slack_is_taken_away_and_64_gpus_need_at_most_twice_the_trials_of_4(revealing):
    trials = []
    for loads in (UNEVEN, np.repeat(UNEVEN, 16)):
        world = Pipeline(loads, **REVEALING[revealing])
        result = tune(world, Store())
        assert world.edp(result.whole_setting) < 1.05 * world.best_edp() < 0.95 * world.best_edp(single=True)
        assert result.whole_change.edp.low < world.edp(result.whole_setting) < result.whole_change.edp.high
        assert result.change.edp.low < world.edp(result.setting) < result.change.edp.high
        assert result.balance.stragglers == np.flatnonzero(np.equal(loads, 1)).tolist()
        assert [gpu.slack for gpu in result.balance.gpus] == pytest.approx(1 - np.array(loads), abs=0.06)
        trials.append(result.trials)
    assert trials[1] <= 2 * trials[0]


def test_one_straggler_among_64_is_narrowed_down_by_the_pace_alone(store):
    world = Pipeline(np.where(np.arange(64) == 37, 1, 0.8), **REVEALING["only the pace"])
    result = tune(world, store)
    assert 37 in result.balance.stragglers and result.trials <= 16
    assert world.edp(result.whole_setting) < 0.8 * world.best_edp(single=True)


@pytest.mark.parametrize("seed", range(4))
def test_chips_that_only_draw_less_are_not_taken_for_waiting(store, seed):
    result = tune(world := Pipeline([1] * 4, shows="nothing", chips=[1, 0.85, 0.9, 1], seed=seed), store)
    assert plans_tried(world) and not result.devices and result.setting and not result.balance


@pytest.mark.parametrize("shows", ["work", "stuck"])
def test_an_even_job_pays_almost_nothing_to_learn_it(tmp_path, monkeypatch, shows):
    (result,), looking = train(world := Pipeline([1] * 4, shows=shows, steps=3600), Store("a.journal"))
    assert not (result.devices or result.balance.stragglers) and bool(plans_tried(world)) == (shows == "stuck")
    monkeypatch.setenv("AUTOTUNE_PER_GPU", "0")
    assert looking < 1.015 * train(Pipeline([1] * 4, shows=shows, steps=3600), Store("b.journal"))[1]


def test_a_pace_that_wanders_does_not_name_the_wrong_straggler(store):
    world, draws = Pipeline(UNEVEN), np.random.default_rng(0).lognormal(0, 0.1, 9999)
    world.size = lambda step: draws[step // 30]
    assert tune(world, store).balance.stragglers == [1]


def test_turned_off_it_still_names_the_straggler(store, monkeypatch):
    monkeypatch.setenv("AUTOTUNE_PER_GPU", "0")
    result = tune(world := Pipeline(UNEVEN), store)
    assert not plans_tried(world) and (result.balance.stragglers, result.balance.basis) == ([1], "activity")


def test_a_limit_on_trials_counts_these_too(store):
    assert tune(Pipeline(UNEVEN, **REVEALING["only the pace"]), store, trials=8).trials <= 8


@pytest.mark.parametrize("limit", [0, 0.03])
def test_slack_gains_even_where_the_job_may_hardly_slow_down(store, limit):
    world = Pipeline([0.75, 1, 0.8, 0.75])
    result = tune(world, store, Goal(max_slowdown=limit))
    assert world.step(result.whole_setting)[0] <= 1 + limit
    assert not limit or world.edp(result.whole_setting) < 0.8


def test_a_training_gains_more_than_under_the_best_single_setting_and_the_next_only_rechecks(store):
    (first,), whole = train(world := Pipeline(UNEVEN, steps=3600), store)
    assert whole < 0.95 * world.best_edp(single=True) and world.tried[-2] == first.whole_setting
    (second,), _ = train(Pipeline(UNEVEN, steps=1000, seed=1), store)
    assert (second.devices, second.trials) == (first.devices, 0)


def test_a_stored_plan_is_proved_anew_on_other_cards_and_dropped_for_other_loads(store):
    train(Pipeline(UNEVEN, steps=3600), store)
    (other,), _ = train(Pipeline(UNEVEN, cards="GPU-b", steps=3600), store)
    assert other.trials > 0 and other.devices and other.balance.gpus[0].uuid == "GPU-b-0"
    (moved,), _ = train(Pipeline([0.8, 0.9, 0.82, 1], cards="GPU-b", steps=3600), store)
    assert moved.balance.stragglers == [3]


@pytest.mark.parametrize(("before", "after"), [(UNEVEN, [0.8, 0.85, 0.82, 1]), ([1] * 4, [0.8, 0.8, 0.8, 1])])
def test_a_straggler_that_moves_or_appears_is_followed(store, before, after):
    world = Pipeline(before, steps=7000)
    world.fate = lambda _, done: world.load(after) if done == 2500 else None
    results, _ = train(world, store)
    assert len(results) == 2 and results[1].balance.stragglers == [3]
    assert world.edp(results[1].whole_setting) < 1.05 * world.best_edp()


def test_a_plan_that_crashes_the_job_costs_neither_the_single_setting_nor_its_record(store):
    world = Pipeline(UNEVEN)
    world.fate = lambda setting, _: "crash" if split(setting)[1] else None
    result = tune(world, store)
    assert result.confirmed and result.setting and not result.devices and "given up" in str(result)
    assert all(each.setting["gpu_clock_mhz"] < result.setting["gpu_clock_mhz"] for each in store.latest().failures)


def test_a_rung_that_crashes_the_job_is_remembered_and_the_others_are_still_used(store):
    def crashing_below(mhz, world):
        world.fate = lambda setting, _: "crash" if lowest(setting).get("gpu_clock_mhz", 1410) < mhz else None
        return world

    first = tune(crashing_below(840, Pipeline([1, 0.7, 0.7, 0.7])), store)
    assert first.devices and first.failed_settings and store.latest().failures
    tune(again := crashing_below(840, Pipeline([1, 0.7, 0.7, 0.7])), store)
    assert again.launches == 1


def test_a_result_from_when_the_stage_was_off_does_not_keep_it_from_running(store, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("AUTOTUNE_PER_GPU", "0")
        train(Pipeline(UNEVEN, steps=2000), store)
    assert train(Pipeline(UNEVEN, steps=3600), store)[0][0].devices


def test_a_fleets_gain_from_tuning_counts_the_settings_for_each_gpu(store):
    result = tune(Pipeline(UNEVEN), store)
    (kind,) = fixed_settings(store.studies(), Goal())
    assert kind.tuned == pytest.approx(result.whole_change.edp.ratio) and kind.tuned < 0.95 * kind.fixed


def test_trials_of_plans_are_stored_where_the_first_release_does_not_look(store):
    result = tune(Pipeline(UNEVEN), store)
    mixed = [trial for trial in store.trials(result.study) if trial.devices]
    seen_then = [each for each in store.frozen_trials(result.study) if RECORD in each.user_attrs]
    assert mixed and len(seen_then) == len(store.uniform_trials(result.study))


def under_budget(watts, world, ranges=CAPS, space=None):
    machine, goal = world.machine(ranges), Goal("time")
    available = space_under(watts, machine, available_space(machine, goal, space, print, all_gpus=True))
    request = Request("job", "job", goal=goal, power_budget_w=watts)
    return attach(machine, world, os.getpid(), {}, available, request, Limits(), print)


def found_at(cap_w):
    return {"gpu_cap_w": Range(CAPS["gpu_cap_w"].values, cap_w, continuous=True)}


def test_a_tight_budget_still_goes_to_the_straggler(store):
    result = tune_session(under_budget(440, Pipeline([0.7, 0.7, 1, 0.7])), store)
    assert result.devices[2]["gpu_cap_w"] > 110 and max(gpu.slack for gpu in result.balance.gpus) > 0.25


def test_a_budget_raises_no_cap_by_a_space_file_or_by_a_stored_plan(store):
    Path("space.toml").write_text("gpu_cap_w = [150, 200, 250, 300]")
    assert max(under_budget(720, Pipeline(UNEVEN), found_at(240), "space.toml").available.budget_caps) == 240
    result = tune_session(first := under_budget(720, Pipeline(UNEVEN)), store)
    result = result.model_copy(update={"setting": {}})  # as where the best split is in the space
    lowered = under_budget(720, Pipeline(UNEVEN), found_at(200))
    assert reuse.answers(result, first.identity(), first.available, first.goal())
    assert not reuse.answers(result, first.identity(), lowered.available, first.goal())


def test_a_budget_whose_cap_is_refused_is_an_error(store, monkeypatch):
    def refuse(*_):
        raise KnobRefusedError("It is not enforced.", "cpu_cap_w")

    monkeypatch.setattr("autotune.tuner.tuning.Tuning._search", refuse)
    with pytest.raises(MachineError, match="cannot be kept without cpu_cap_w"):
        tune_session(under_budget(720, Pipeline(UNEVEN)), store)


def test_a_power_budget_goes_to_the_straggler_and_is_never_exceeded(store):
    result = tune_session(under_budget(720, world := Pipeline(UNEVEN)), store)
    caps = [own["gpu_cap_w"] for own in result.devices.values()]
    assert result.setting == {"gpu_cap_w": 180} and max(caps) == caps[1] > 180
    assert result.as_found == {"gpu_cap_w": 300}
    assert world.step(result.whole_setting)[0] < 0.93 * world.step(result.setting)[0]
    assert all(sum(own["gpu_cap_w"] for own in devices_of(each, 4).values()) <= 720 for each in world.tried)


def test_a_typical_host_is_judged_by_the_settings_that_are_held(store):
    result = tune(Pipeline(UNEVEN), store)
    host = result.typical_host
    assert result.whole_change.objective.ratio < host.with_devices.ratio < min(1, host.objective.ratio)
    losing_alone = host.model_copy(update={"objective": host.objective.scaled(2)})
    result = result.model_copy(update={"typical_host": losing_alone})
    assert not result.caution and result.without_devices().caution
