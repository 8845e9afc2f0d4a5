import json
from dataclasses import replace
from statistics import fmean

import numpy as np
import optuna
import pytest

from autotune.analysis.sweeps import import_sweep, runs_of
from autotune.measure.reading import Reading
from autotune.runners.replay import knowledge_by_family, recordings_of, start_replay
from autotune.search.goal import Goal
from autotune.search.loop import Search
from autotune.search.strategies import strategy_for
from autotune.surrogate import physics, textbook
from autotune.surrogate.data import Observation, Situation
from autotune.surrogate.fitting import fit_parameters
from autotune.surrogate.knowledge import Knowledge
from autotune.surrogate.physics import SettingTable
from autotune.surrogate.population import FEATURES, SHIPPED, FittedPrior
from autotune.surrogate.power import error_on_unseen_families, samples_of
from autotune.surrogate.selection import select
from autotune.tuner.experience import knowledge_from
from tests.fakes.sweeps import invented_sweep
from tests.fakes.virtual import SPACE, NoisyRunner, edp, typical

LIMITS = {"gpu_clock_mhz": (210, 1410), "gpu_cap_w": (100, 400)}
SITUATION = Situation({"gpu_clock_mhz": 1410, "gpu_cap_w": 400}, LIMITS, 1, {"gpu-0": 200})


def imagined(settings):
    return physics.curves({"gpu": Knowledge().imagine(SITUATION, "gpu")}, SITUATION, SettingTable(settings))


def test_a_lower_clock_is_never_faster_and_never_draws_more():
    curves = imagined([{}, *({"gpu_clock_mhz": mhz} for mhz in range(1300, 300, -100))])
    assert np.allclose(curves.log_time[:, 0], 0) and np.allclose(curves.log_power[:, 0], 0)
    assert (np.diff(curves.log_time) >= -1e-9).all() and (np.diff(curves.log_power) <= 1e-9).all()


def test_a_cap_acts_through_the_clock_and_only_below_the_draw():
    curves = imagined(
        [{"gpu_cap_w": 390}, {"gpu_cap_w": 150}, {"gpu_clock_mhz": 400}, {"gpu_clock_mhz": 400, "gpu_cap_w": 190}]
    )
    time, power = np.median(curves.log_time, axis=0), np.median(curves.log_power, axis=0)
    assert time[0] == pytest.approx(0) and time[1] > 0.02 and time[2] == pytest.approx(time[3], abs=0.01)
    assert 200 * np.exp(power[1]) == pytest.approx(148, abs=5)


def test_fitted_physics_follows_a_curve():
    settings = [{"gpu_clock_mhz": mhz} for mhz in range(610, 1400, 100)]
    seen = [Observation(s, np.log(typical(s)[0]), np.log(typical(s)[1] / 300), 0.005, 0.005) for s in settings]
    parameters = {"gpu": np.array([list(fit_parameters(SITUATION, seen)["gpu"].values())])}
    assert physics.curves(parameters, SITUATION, SettingTable(settings)).log_time[0] == pytest.approx(
        [o.log_time for o in seen], abs=0.02
    )


def regret(recordings, knowledge, trials):
    regrets = []
    for recording in recordings:
        search = start_replay(recording, knowledge[recording.family], Goal(), "surrogate", 0.01, 0)
        search.explore(trials)
        assert search.trials <= trials
        regrets.append(recording.regret(search.strategy.best(), Goal()))
    return fmean(regrets)


def test_relatives_improve_the_first_guess_and_trials_improve_on_that():
    recordings = recordings_of(invented_sweep())
    warm, cold = (knowledge_by_family(recordings, FittedPrior(), cold=cold) for cold in (False, True))
    assert regret(recordings, warm, 1) < regret(recordings, cold, 1)
    assert regret(recordings, cold, 5) < 0.015


def test_a_prior_that_the_measurements_contradict_is_dropped():
    recordings = recordings_of(invented_sweep())
    lie = [replace(o, log_time=-o.log_time, log_power=0) for o in recordings[-1].experience.observations]
    liars = [replace(r.experience, observations=lie) for r in recordings]
    knowledge = {r.family: Knowledge(liars) for r in recordings}
    assert regret(recordings[-2:], knowledge, 1) > 0.5
    assert regret(recordings[-2:], knowledge, 8) < 0.03


def test_the_sampler_stops_by_itself_and_avoids_costly_trials():
    runner = NoisyRunner(typical, 0, noise=0.005)
    search = Search(runner, strategy_for("surrogate", SPACE, Goal(), runner.measure({}), Knowledge()))
    search.explore(50)
    assert search.trials < 10
    assert max(edp(typical, seen.setting) for seen in search.strategy.observations) < 0.85


def test_the_sampler_serves_any_optuna_study():
    strategy = strategy_for("surrogate", SPACE, Goal(), Reading(1, {"gpu-0": 300}), Knowledge())
    trial = optuna.create_study(sampler=strategy.sampler).ask()
    assert {"gpu_clock_mhz": trial.suggest_float("gpu_clock_mhz", 510, 1410)} in SPACE.settings
    assert 0 <= trial.suggest_float("learning_rate", 0, 1) <= 1


@pytest.mark.parametrize(("source", "count"), [("measured", 3), ("simulated", 0), ("estimated", 0)])
def test_only_measured_studies_teach_and_other_hardware_stays_apart(store, source, count):
    sweep = invented_sweep(3)
    import_sweep(replace(sweep, rows=[replace(row, energy_source=source) for row in sweep.rows]), {"gpu": "A"}, store)
    assert len(knowledge_from(store.studies(), {"gpu": "A"}).same_hardware) == count
    elsewhere = knowledge_from(store.studies(), {"gpu": "B"})
    assert (len(elsewhere.same_hardware), len(elsewhere.other_hardware)) == (0, count)
    assert (elsewhere.imagine(SITUATION, "gpu") != Knowledge().imagine(SITUATION, "gpu")).any() == bool(count)


def test_the_shipped_prior_matches_the_physics_and_serves_any_counters():
    shipped = json.loads(SHIPPED.read_text())
    assert shipped["parameters"] == list(textbook.PARAMETERS) and shipped["features"] == list(FEATURES)
    assert shipped["fitted_on_data_by"]
    for counters in ({}, {"gpu_busy": 0.2}, {"gpu_busy": 0}, {"dram_active": 0.9, "unheard_of": 1}):
        assert np.isfinite(Knowledge().imagine(replace(SITUATION, counters=counters), "gpu")).all()


def test_selection_gives_a_reason_for_each_dropped_counter():
    one = [
        (rates | {"own": watts, "fickle": watts}, watts) for rates, watts in samples_of(runs_of(invented_sweep().rows))
    ]
    other = [({n: -v if n == "fickle" else v for n, v in rates.items() if n != "own"}, watts) for rates, watts in one]
    selection = select({"one": one, "other": other})
    (kept,) = selection.kept.keys() & {"flop_count_sp", "ipc"}  # the count follows power only once it is a rate
    reasons = {name: reason.split()[0] for name, reason in selection.dropped.items()}
    twin = ({"flop_count_sp", "ipc"} - {kept}).pop()
    assert reasons == {"own": "missing", "warp_size": "constant", "fickle": "rises", twin: "repeats"}


def test_the_power_model_predicts_unseen_families():
    assert error_on_unseen_families(runs_of(invented_sweep(4).rows), selected=True) < 0.04
