"""The objective cost, and the choices that one study gives."""

import math
from pathlib import Path

import pytest

from autotune.analysis.choices import Choices
from autotune.errors import InputError
from autotune.hardware.knobs import Range
from autotune.measure.change import Change, Ratio
from autotune.measure.reading import Reading
from autotune.report.page import Rates, savings_of
from autotune.search.goal import Goal
from autotune.store.recommendation import Recommendation
from autotune.store.results import Candidate
from tests.conftest import cli, cli_json
from tests.fakes.pipeline import Pipeline
from tests.fakes.virtual import World, machine_in, tune_in, typical

FINE = {"gpu_clock_mhz": Range(tuple(range(510, 1411, 30)), 1410)}


def tuned(store, goal=None, seed=0):
    return tune_in(world := World(seed=seed), store, goal, machine=machine_in(world, FINE))


def true_ratios(setting):
    (time, watts), (_, start_w) = typical(setting), typical({})
    return time, time * watts / start_w


def test_cost_is_the_price_of_the_gpus_hours_and_of_the_energy():
    baseline = Reading(1, {"gpu-0": 300, "gpu-1": 300, "package-0": 100})
    goal = Goal("cost", static_w=50, price=0.25, gpu_hour_price=2)
    before, after = 2 * 2 + 0.25 * 0.75, 1.1 * (2 * 2 + 0.25 * (0.7 * 0.6 + 0.05))
    assert goal.log_cost(baseline, math.log(1.1), math.log(0.6)) == pytest.approx(math.log(after / before))
    with pytest.raises(InputError, match="--gpu-hour-price"):
        Goal("cost", price=0.25)


def test_dear_gpus_keep_their_speed_and_cheap_ones_slow_down(store):
    dear, cheap = (tuned(store, Goal("cost", price=0.3, gpu_hour_price=hour)) for hour in (3, 0.02))
    assert (dear.verdict, cheap.verdict, dear.study == cheap.study) == ("keep", "change", False)
    time, energy = true_ratios(cheap.setting)
    assert cheap.change.objective.ratio == pytest.approx((0.02 * time + 0.09 * energy) / 0.11, abs=0.02)


@pytest.mark.parametrize("seed", range(3))
def test_each_choice_keeps_its_limit_and_is_close_to_the_truth(store, seed):
    result = tuned(store, seed=seed)
    edp, energy, within_5, within_1 = Choices(store.latest()).side_by_side(Goal())
    assert (edp.setting, edp.change, edp.basis.startswith("proved")) == (result.setting, result.change, True)
    assert energy.change.energy.ratio <= edp.change.energy.ratio < within_5.change.energy.ratio < 0.92
    assert true_ratios(within_5.setting)[0] <= 1.05 and true_ratios(within_1.setting)[0] <= 1.01
    for choice in (energy, within_5):
        assert choice.change.energy.ratio == pytest.approx(true_ratios(choice.setting)[1], abs=0.04)
        assert choice.setting["gpu_clock_mhz"] in FINE["gpu_clock_mhz"] and not within_5.is_proved


def test_a_proved_setting_for_each_gpu_stays_among_the_choices(store):
    result = tune_in(world := Pipeline([0.7, 1, 0.7, 0.7]), store, machine=world.machine())
    choices = Choices(store.latest())
    assert choices.side_by_side(Goal())[0].setting == result.whole_setting
    other = choices.recommendation(Goal("ed2p"))
    assert other.devices == result.devices and other.whole_change.time == result.whole_change.time


def test_recommend_answers_for_another_goal_and_marks_that_as_predicted(store):
    result = tuned(store, Goal(max_slowdown=0.2))
    own = cli_json("recommend")
    assert (own["predicted"], own["setting"], len(own["choices"])) == (False, result.setting, 4)
    Path("pyproject.toml").write_text("[tool.autotune]\nprice = 0.3\ngpu-hour-price = 0\n")
    said = cli("recommend", "job", "--objective", "Cost", "-o", "other.json").stdout
    other = Recommendation.load("other.json")
    assert (other.verdict, other.objective, other.max_slowdown) == ("advice", "cost", 0.2) and other.setting
    assert said.startswith("Advice, predicted") and "least cost" in said and store.latest().recommendation == result


def test_the_report_sets_the_gpu_hours_against_the_energy(store):
    result = tuned(store)
    rows = dict(savings_of(result, Rates(100, price=0.3, gpu_hour_price=2)))
    saved = 0.3 * result.baseline.power_w / 10 * (1 - result.change.energy.ratio)
    assert rows["In all"].startswith(f"{200 * (result.change.time.ratio - 1) - saved:.2f} lost")


def test_other_prices_are_another_goal_and_the_projects_defaults_change_no_study(store):
    result = tuned(store, Goal("cost", price=0.3, gpu_hour_price=0.02))
    Path("pyproject.toml").write_text('[tool.autotune]\ngpu-hour-price = 9\nstatic-power = "300W"\n')
    own, dear = cli_json("recommend"), cli_json("recommend", "--gpu-hour-price", 3)
    assert own["choices"][-1]["change"] == own["change"] == result.change.as_json()
    assert (dear["predicted"], dear["setting"], dear["gpu_hour_price"]) == (True, {}, 3)


def test_no_choice_is_made_from_trials_that_the_confirmation_has_refuted(store):
    result, slower = tuned(store), Ratio(ratio=2, low=1.9, high=2.1)
    refuted = Candidate(setting=result.setting, change=Change(time=slower, edp=slower))
    store.set_recommendation(result.model_copy(update={"verdict": "keep", "setting": {}, "rejected": refuted}))
    with pytest.raises(InputError, match="disagree"):
        Choices(store.latest())
