import math
from dataclasses import replace

import numpy as np
import pytest
from sklearn.linear_model import orthogonal_mp

from autotune.analysis import pursuit
from autotune.analysis.compare import compare
from autotune.analysis.explain import explain, headline
from autotune.analysis.subject import Subject, of_study, of_sweep
from autotune.store.sweep_file import format_sweep
from autotune.surrogate import physics
from autotune.surrogate.data import Experience, Observation, Situation
from autotune.surrogate.fitting import fit_parameters
from tests.conftest import cli, cli_json
from tests.fakes.sweeps import invented_sweep
from tests.fakes.virtual import World, tune_in


def test_a_planted_resource_ranks_first():
    groups, hits = [name for name in "abcdef" for _ in range(3)], 0
    for seed in range(100):
        rng = np.random.default_rng(seed)
        table, planted = rng.random((40, 18)), rng.integers(6)
        target = table[:, 3 * planted : 3 * planted + 3] @ rng.uniform(0.3, 1, 3) + 0.3 * table.mean(axis=1)
        atoms, target = pursuit.dictionary(table), target * rng.lognormal(0, 0.1, 40)
        ranking = pursuit.significance(atoms, target, pursuit.pursue(atoms, target, runs=20, seed=seed), groups)
        hits += next(iter(ranking)) == "abcdef"[planted]
    assert hits >= 95


@pytest.mark.parametrize("seed", range(5))
def test_with_one_candidate_and_least_squares_it_is_orthogonal_matching_pursuit(seed):
    rng = np.random.default_rng(seed)
    atoms, target = pursuit.dictionary(rng.random((50, 30))), rng.random(50)
    ours = pursuit.pursue(atoms, target, runs=1, candidates=1, non_negative=False)
    assert ours == pytest.approx(orthogonal_mp(atoms, target, n_nonzero_coefs=15), abs=1e-8)


@pytest.mark.parametrize(("workload", "bound", "neighbour"), [("job0", "memory", "job1"), ("job7", "compute", "job6")])
def test_what_binds_a_job_is_said_with_its_evidence(workload, bound, neighbour):
    found = explain(of_sweep(invented_sweep(), workload)[0])
    assert found.bound == bound and f"bound by {bound}" in found.sentence
    assert neighbour in found.similar and set(found.resources) == {"time", "power"}
    watts = [w for _, w in found.dependence[next(iter(found.importance))]]
    assert watts == sorted(watts) and not found.too_little_data


def subject_with(*trials, error=0.01):
    """Each trial is a setting, with its ratios of time and of power."""
    start, limits = {"gpu_cap_w": 400, "gpu_clock_mhz": 1400}, {"gpu_cap_w": (100, 400), "gpu_clock_mhz": (200, 1400)}
    situation = Situation(start, limits, 0.1, {"gpu0": 250})
    seen = [Observation(setting, math.log(time), math.log(power), error, error) for setting, time, power in trials]
    return Subject("job", "measured", start, [], Experience(situation, seen, fit_parameters(situation, seen)))


@pytest.mark.parametrize(
    ("knob", "mild", "low"), [("gpu_cap_w", 205, 160), ("gpu_clock_mhz", 1000, 600)], ids=["cap", "clock"]
)
def test_a_job_with_slack_is_not_given_one_small_share(knob, mild, low):
    found = headline(subject_with(({knob: mild}, 1.01, 0.82), ({knob: low}, 1.44, 0.63)))
    assert f"1% slower at {knob}={mild}, and 44% slower at {knob}={low}" in found.sentence
    assert found.clock_share is None and "follows" not in found.sentence and "up to a point" in found.sentence


@pytest.mark.parametrize(
    ("share", "trial"),
    [
        (0.07, ({"gpu_cap_w": 160}, 1.44, 0.63)),
        (0.07, ({"gpu_clock_mhz": 1200}, 1.15, 0.8)),
        (0.9, ({"gpu_cap_w": 160}, 1.0, 0.63)),
        (0.9, ({"gpu_clock_mhz": 700}, 1.05, 0.6)),
    ],
)
def test_a_fit_that_the_trials_contradict_is_not_repeated(monkeypatch, share, trial):
    monkeypatch.setattr(physics, "clock_share", lambda *_: share)
    found = headline(subject_with(trial))
    assert (found.bound, found.clock_share) == ("unknown", None) and "cannot tell" in found.sentence


@pytest.mark.parametrize(
    ("trial", "error"),
    [
        (({"gpu_cap_w": 300}, 1.0, 1.0), 0.01),
        (({"gpu_clock_mhz": 1385}, 1.0, 0.99), 0.01),
        (({"gpu_clock_mhz": 1100}, 1.1, 0.9), 0.2),
    ],
    ids=["a cap that does not bite", "a tiny step", "noise"],
)
def test_trials_that_show_nothing_do_not_pass_the_prior_off_as_a_finding(trial, error):
    found = headline(subject_with(trial, error=error))
    assert found.bound == "unknown" and "cannot tell" in found.sentence and found.clock_share is None


def test_a_share_that_agrees_is_given_with_the_gpus_slowest_trial(monkeypatch):
    monkeypatch.setattr(physics, "clock_share", lambda *_: 0.2)
    held_back_by_host = {"gpu_clock_mhz": 700, "cpu_freq_mhz": 800}, 2.0, 0.5
    found = headline(subject_with(({"gpu_clock_mhz": 700}, 1.2, 0.6), held_back_by_host))
    assert found.clock_share == 0.2 and "about 20%" in found.sentence and "20% slower at" in found.sentence


def test_slowing_down_is_not_said_to_pay_when_no_trial_saved_energy(monkeypatch):
    monkeypatch.setattr(physics, "clock_share", lambda *_: 0.2)
    assert "cost more time than it saved" in headline(subject_with(({"gpu_clock_mhz": 700}, 1.2, 0.95))).sentence


def test_too_little_data_is_said(store):
    found = explain(of_study(store.study(tune_in(World(), store).study), store))
    assert "hence gpu_clock_mhz=" in found.sentence and len(found.too_little_data) == 3


def test_a_gain_is_put_down_to_the_resource_that_fell():
    (before,), rng = of_sweep(invented_sweep(), "job4"), np.random.default_rng(0)
    runs = [replace(run, rates={"dram_active": 0.9, "fp32_active": 0.4}) for run in before.runs]
    savings = np.linspace(0, 0.4, len(runs))
    better = [
        replace(
            run, time_s=run.time_s - saved, rates={"dram_active": 0.9 - saved, "fp32_active": 0.4 + 0.1 * rng.random()}
        )
        for run, saved in zip(runs, savings, strict=True)
    ]
    found = compare(replace(before, runs=runs), replace(before, runs=better))
    assert found.time_ratio < 0.9 and found.resources["DRAM"] < -0.9 < 0 <= found.resources["floating point"] < 0.1


def test_the_commands_take_a_sweep(tmp_path):
    (tmp_path / "s.csv").write_text(format_sweep(invented_sweep(4).rows))
    assert cli("explain", "s.csv", "--workload", "JOB0").stdout.startswith("job0 is bound by memory")
    assert cli_json("compare", "s.csv:job0", "s.csv:job3")["time_ratio"] > 1.2
