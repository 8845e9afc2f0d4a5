"""Jobs with waits, cycles, noise and pauses, in virtual time."""

import pytest

from autotune.job.listener import Event
from autotune.runners.live import Limits
from autotune.search.goal import Goal
from autotune.store.recommendation import Recommendation
from autotune.store.store import Store
from autotune.tuner.pooling import pooled
from tests.fakes import jobs
from tests.fakes.jobs import SHAPES, best_edp, true_ratios, world_of
from tests.fakes.virtual import World, edp, tune_in, typical


def clock(setting):
    return setting.get("gpu_clock_mhz", 1410)


@pytest.mark.parametrize("shape", SHAPES)
def test_the_result_is_near_the_best_and_its_interval_holds_the_truth(tmp_path, shape):
    best, held = best_edp(shape), 0
    for seed in range(3):
        said, world = [], world_of(shape, seed=seed)
        result = tune_in(world, Store(str(tmp_path / f"{seed}.log")), said=said)
        taken_s, truth = world.time_s - 100, true_ratios(shape, result.setting)[1]
        assert result.conclusive and truth < 1.04 * best
        assert 0.5 < taken_s / [line.left_s for line in said if line.startswith("Searching")][-1] < 2
        held += result.change.edp.low <= truth <= result.change.edp.high
    assert held >= 2


@pytest.mark.parametrize("shape", SHAPES)
def test_where_no_setting_matters_a_change_is_rare(tmp_path, shape):
    verdicts = [
        tune_in(world_of(shape, lambda _: (1, 300), seed), Store(str(tmp_path / f"{seed}.log"))).verdict
        for seed in range(10)
    ]
    assert verdicts.count("change") <= 1


def test_checkpoints_are_weighed_back_in(store):
    result = tune_in(world_of(jobs.checkpoints), store)
    assert result.coverage == pytest.approx(10 / 13, abs=0.02)
    assert result.change.time.ratio == pytest.approx(true_ratios(jobs.checkpoints, result.setting)[0], abs=0.015)
    assert result.change.time.high < typical(result.setting)[0]
    assert "coverage" in str(result)


def test_a_checkpoint_that_the_setting_stretches_counts_against_it(store):
    def slow_to_save(world):
        world.fate = lambda setting, step: (3.5 if setting else 1.5) if step % 200 == 199 else None

    result = tune_in(world_of(slow_to_save), store)
    found = result.rejected or result
    assert found.change.time.ratio == pytest.approx(true_ratios(slow_to_save, found.setting)[0], abs=0.03)


@pytest.mark.parametrize(("every", "stall_s"), [(8, 0.4), (30, 1.0), (110, 2.0), (200, 2.0)])
def test_stalls_under_a_setting_break_the_slowdown_limit(store, every, stall_s):
    def free_but_for_stalls(setting):
        return 1, typical(setting)[1]

    world = world_of(jobs.steady, free_but_for_stalls)
    world.fate = lambda setting, step: stall_s if setting and step % every == 0 else None
    assert tune_in(world, store, Goal(max_slowdown=0.05)).verdict == "keep"


@pytest.mark.parametrize(("long_s", "quick_steps"), [(0.4, 16), (3.0, 7), (4.0, 60)])
def test_a_loop_of_one_long_step_and_many_quick_ones_counts_whole(store, long_s, quick_steps):
    def loop(world):
        world.size = lambda step: long_s / 0.05 if step % (quick_steps + 1) == quick_steps else 1

    result = tune_in(world_of(loop), store)
    assert result.baseline.time_s == pytest.approx((long_s + quick_steps * 0.05) / (quick_steps + 1), rel=0.03)
    assert result.coverage == 1


def test_a_slow_call_among_quick_ones_is_part_of_the_step(store):
    world = World(step_s=0.06)
    world.size = lambda step: 50 if step % 8 == 0 else 1
    world.events_of = lambda at_s, size: [Event(1, "call", at_s, "rollout" if size > 1 else "update")]
    result = tune_in(world, store)
    per_loop = 1 if "rollout" in result.steps else 7
    assert result.baseline.time_s * per_loop == pytest.approx(3.42, rel=0.03)


@pytest.mark.parametrize("told_by", ["work", "shape"])
def test_a_steps_size_takes_the_noise_out(store, told_by):
    world = World()
    world.size = lambda step: world._random.choice([0.4, 0.8, 1.2, 1.6])
    world.events_of = {
        "work": lambda at_s, size: [Event(1, "step", at_s, size)],
        "shape": lambda at_s, size: [Event(1, "size", at_s, ["f", 500 + 1000 * size]), Event(1, "call", at_s, "f")],
    }[told_by]
    result = tune_in(world, store)
    assert result.change.time.high - result.change.time.low < 0.05 and world.time_s < 140
    assert result.change.time.ratio == pytest.approx(typical(result.setting)[0], abs=0.02)


def test_a_job_that_is_paced_from_outside_says_how_much_slower_its_device_is(store):
    world = world_of(jobs.steady)
    world.fate = lambda *_: 0.21 - (world.time_s - 100) % 0.21
    result = tune_in(world, store)
    assert result.change.time.ratio == pytest.approx(1, abs=0.01) and "paced from outside" in str(result)
    assert result.device_time.low < typical(result.setting)[0] < result.device_time.high
    assert tune_in(world_of(jobs.steady), store, name="other").device_time is None


def test_input_that_queued_up_during_start_up_does_not_pass_for_the_pace(store):
    def late_start(world):
        jobs.loader(world)
        wait = world.fate
        world.fate = lambda setting, step: 5 if step == 0 else wait(setting, step)

    result = tune_in(world_of(late_start), store)
    assert result.baseline.time_s == pytest.approx(0.075, rel=0.03)
    assert true_ratios(jobs.loader, result.setting)[1] < 1.04 * best_edp(jobs.loader)


def test_after_a_drift_the_store_holds_ratios_to_the_start_in_force(store):
    world = World()
    world.size = lambda step: 1.1 if world.time_s > 104.5 else 1
    result = tune_in(world, store, sampler="grid")
    errors = [abs(2.718**seen.log_time / typical(seen.setting)[0] - 1) for seen in pooled(store.trials(result.study))]
    assert sorted(errors)[-4] < 0.02 and max(errors) < 0.06


@pytest.mark.parametrize("ending", ["time", "job"])
def test_a_search_that_is_cut_short_is_open_and_goes_on_next_time(store, ending):
    world, limits = (World(), Limits(deadline_s=104)) if ending == "time" else (World(steps=70), Limits(max_restarts=0))
    first = tune_in(world, store, limits=limits)
    assert (first.verdict, first.conclusive) == ("keep", False)
    assert str(first).startswith("Open question") and "To settle it" in str(first)
    second = tune_in(World(), store)
    assert second.conclusive and second.trials > 1 and second.verdict == "change"


def test_a_proved_gain_of_an_unfinished_search_is_not_reused_as_the_answer(store):
    first = tune_in(World(), store, trials=2)
    assert (first.confirmed, first.conclusive) == (True, False) and "may exist" in first.headline
    assert tune_in(World(), store).trials > 1


def test_noise_leaves_the_question_open_where_calm_settles_it(store):
    def run(jitter):
        return tune_in(World(lambda _: (1, 300), jitter=jitter), store, name=str(jitter))

    assert run(0.01).headline == "Keep your current settings."
    assert (noisy := run(0.6)).conclusive is False and "noisy" in str(noisy)


@pytest.mark.parametrize("seed", range(6))
def test_a_slowdown_limit_just_under_a_settings_own_holds(store, seed):
    limit = typical({"gpu_clock_mhz": 1230})[0] - 1.002
    result = tune_in(World(seed=seed), store, Goal(max_slowdown=limit))
    assert result.verdict == "change" and clock(result.setting) > 1230
    assert result.change.time.high <= 1 + limit and "95% confidence" in str(result)


def memory_bound(setting):
    return 1 + 0.02 * (1410 / clock(setting) - 1), typical(setting)[1]


@pytest.mark.parametrize("every", [300, 500])
def test_an_evaluation_that_follows_the_clock_counts_against_the_slowdown_limit(store, every):
    def evaluates(world):
        world.size = lambda step: 60 * 1410 / clock(world.in_force) if step % every == 199 else 1

    result = tune_in(world_of(evaluates, memory_bound), store, Goal(max_slowdown=0.05))
    time, true_edp = true_ratios(evaluates, result.setting, memory_bound, steps=1500)
    assert time <= 1.05 and true_edp < 0.85


@pytest.mark.parametrize("seed", range(2))
def test_stalls_among_the_jobs_own_checkpoints_count_against_the_setting(store, seed):
    def both(world):
        world.fate = lambda setting, step: 2.0 if step % 200 == 199 or (setting and step % 200 in (50, 120)) else None

    world = world_of(both, lambda setting: (1, typical(setting)[1]), seed)
    assert tune_in(world, store, Goal(max_slowdown=0.05)).verdict == "keep"


@pytest.mark.parametrize("lag_s", [1.3, 3])
def test_a_setting_that_acts_later_than_a_window_lasts_is_waited_for(store, lag_s):
    world = World(seed=2)
    world.lag_s = lag_s
    result = tune_in(world, store)
    assert result.change.time.low < typical(result.setting)[0] < result.change.time.high
    assert true_ratios(jobs.steady, result.setting, steps=300)[1] < 0.70


def test_an_open_question_does_not_hide_a_proved_result(store):
    proved = tune_in(World(), store)
    usual = proved.save_as_latest()
    cut_short = tune_in(World(), store, limits=Limits(deadline_s=103))
    assert cut_short.standing == "open question" and cut_short.save_as_latest() != usual
    assert store.study(proved.study).recommendation == Recommendation.load(usual) == proved


def test_trials_from_windows_that_missed_the_cycle_are_not_reused(store):
    world, said = world_of(jobs.steady), []
    world.size = lambda step: 15 if step % 60 == 59 else 1
    assert tune_in(world, store, said=said).trials_reused == 0
    assert any("starting over" in line for line in said)


@pytest.mark.parametrize("news", ["limit", "failure", "pace"])
def test_an_open_question_replaces_a_result_that_no_longer_stands(store, news):
    proved = tune_in(World(), store)
    changed = {
        "limit": {"max_slowdown": 0.01},
        "failure": {"failed_settings": [proved.setting]},
        "pace": {"baseline": proved.baseline.model_copy(update={"time_s": 0.1})},
    }[news]
    still_open = proved.model_copy(update={"verdict": "keep", "setting": {}, "confirmed": False, "conclusive": False})
    assert not store.update_recommendation(still_open)
    assert store.update_recommendation(still_open.model_copy(update=changed))
    assert store.study(proved.study).recommendation.standing == "open question"


def test_a_late_setting_is_waited_for_although_the_first_trial_has_no_effect(store):
    def flat_at_the_top(setting):
        return (1, 300) if clock(setting) > 900 else typical(setting)

    world = World(flat_at_the_top)
    world.lag_s = 3
    result = tune_in(world, store)
    assert result.confirmed and edp(flat_at_the_top, result.setting) < 0.72
