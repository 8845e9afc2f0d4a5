"""What the surrogate takes from limits, counters and the store on a machine that it has not seen."""

from dataclasses import replace
from statistics import fmean

import numpy as np
import pytest

from autotune.measure.reading import Reading
from autotune.runners.replay import ReplayRunner, recordings_of, start_replay
from autotune.search.evidence import observe
from autotune.search.goal import Goal
from autotune.store.sweep_file import Row, Sweep
from autotune.surrogate import neighbours
from autotune.surrogate.data import Observation, Situation
from autotune.surrogate.knowledge import Knowledge
from autotune.surrogate.prior import Prior
from tests.fakes.sweeps import invented_sweep

START = Observation({}, 0, 0, 0.01, 0.01)


def card(watts, **counters):
    return Situation({"gpu_cap_w": 300}, {"gpu_cap_w": (100, 350)}, 1, {"gpu-0": watts}, counters)


def expected(situation, *settings, seen=()):
    """Return the expected log time and log power at the settings."""
    prior = Prior(situation, [{}, *settings], Knowledge())
    return [mean[1:] for mean in prior.updated(seen, START).means()]


def test_a_higher_cap_speeds_up_only_a_job_that_the_cap_holds_back():
    (throttled,), (free,) = (expected(card(watts), {"gpu_cap_w": 350})[0] for watts in (298, 180))
    assert throttled < -0.03 and free > -0.01


def test_the_same_share_of_its_draw_costs_a_throttled_job_more():
    (throttled,), (free,) = (expected(card(watts), {"gpu_cap_w": 0.8 * watts})[0] for watts in (298, 240))
    assert throttled > 1.1 * free > 0


@pytest.mark.parametrize(("top_mhz", "pays"), [(2200, False), (5000, True)])
def test_slowing_a_cpu_is_expected_to_pay_only_from_a_high_clock(top_mhz, pays):
    situation = Situation({"cpu_freq_mhz": top_mhz}, {"cpu_freq_mhz": (800, top_mhz)}, 1, {"package-0": 200})
    (log_time,), (log_power,) = expected(situation, {"cpu_freq_mhz": 0.8 * top_mhz})
    assert (2 * log_time + log_power < 0) == pays


def test_a_cpu_seen_above_its_knobs_range_slows_at_the_highest_value():
    situation = Situation({}, {"cpu_freq_mhz": (1000, 2800)}, 1, {"package-0": 200}, {"cpu_clock_seen_mhz": 3500})
    (log_time,), (log_power,) = expected(situation, {"cpu_freq_mhz": 2800})
    assert log_time > 0.05 and log_power < -0.1


def test_a_trials_counters_tell_how_much_slack_is_left():
    """Both trials cost no time. The GPU that got busier is nearer to holding the job back."""
    limits, tried, lower = {"gpu_clock_mhz": (300, 1500)}, {"gpu_clock_mhz": 1100}, {"gpu_clock_mhz": 700}
    situation = Situation({"gpu_clock_mhz": 1500}, limits, 1, {"gpu-0": 200}, {"gpu_busy": 0.6})
    baseline = Reading(1, situation.watts, counters=situation.counters)

    def log_time_lower(busy):
        seen = observe(tried, Reading(1, {"gpu-0": 140}, counters={"gpu_busy": busy}), baseline)
        return expected(situation, tried, lower, seen=[seen])[0][1]

    assert log_time_lower(0.82) > log_time_lower(0.6) + 0.02


def test_replay_gives_the_search_each_parts_watts():
    rows = [
        Row("job", "job", gpu_w == 250, {"gpu_cap_w": gpu_w, "cpu_cap_w": 200}, 2, 800, {}, "measured", 200, 500)
        for gpu_w in (250, 200)
    ]
    (recording,) = recordings_of(Sweep("two parts", rows))
    watts = {"gpu-0": 100, "package-0": 250, "rest": 50}
    assert ReplayRunner(recording, 0, 0).measure({}).watts == recording.mean({}).watts == pytest.approx(watts)
    (recording,) = recordings_of(Sweep("one lacks them", [rows[0], replace(rows[1], energy_cpu_j=None)]))
    assert recording.mean({}).watts == {"total": 400}


def weights_for(new, relatives):
    prior = Prior(new.situation, [{}, *(seen.setting for seen in new.observations)], Knowledge())
    return neighbours.proximity(new.situation, relatives, np.array([prior.curve_of(each) for each in relatives]))


def test_relatives_weigh_by_the_counters_that_predict_their_curves():
    *relatives, new = (each.experience for each in recordings_of(invented_sweep(12)))
    assert weights_for(new, relatives)[-3:].sum() > 0.7
    blind = [replace(each, situation=replace(each.situation, counters={})) for each in (new, *relatives)]
    assert weights_for(blind[0], blind[1:]) == pytest.approx(np.full(11, 1 / 11))


def test_many_relatives_that_agree_with_each_other_do_not_end_the_search_of_another_job():
    """They all gain nothing below the start, and this job gains a lot."""
    own, *_, other = recordings_of(invented_sweep())
    hopeless = [replace(seen, log_power=seen.log_power / 4) for seen in other.experience.observations]
    store = [replace(other.experience, observations=hopeless, family=str(number)) for number in range(40)]
    regrets = []
    for seed in range(3):
        search = start_replay(own, Knowledge(store), Goal(), "surrogate", 0.01, seed)
        assert not search.strategy.best()
        search.explore(8)
        regrets.append(own.regret(search.strategy.best(), Goal()))
    assert fmean(regrets) < 0.03


def regret_of(recording, knowledge):
    search = start_replay(recording, knowledge, Goal(), "surrogate", 0.01, 0)
    search.explore(8)
    return recording.regret(search.strategy.best(), Goal())


def test_the_search_goes_on_while_the_lowest_trial_gains_clearly():
    """No real card runs on a fifth of its watts, so the prior rules it out."""
    times_s = {cap_w: 0.9 + 0.1 * (250 / cap_w) ** 0.5 for cap_w in range(50, 251, 50)}
    rows = [Row("job", "job", w == 250, {"gpu_cap_w": w}, time_s, time_s * w) for w, time_s in times_s.items()]
    assert regret_of(*recordings_of(Sweep("frugal", rows)), Knowledge()) == 0
