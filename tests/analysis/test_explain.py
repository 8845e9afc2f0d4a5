from dataclasses import replace

import numpy as np
import pytest
from sklearn.linear_model import orthogonal_mp

from autotune.analysis import pursuit
from autotune.analysis.compare import compare
from autotune.analysis.explain import explain
from autotune.analysis.subject import of_study, of_sweep
from autotune.store.sweep_file import format_sweep
from tests.conftest import cli, cli_json
from tests.fakes.sweeps import invented_sweep
from tests.fakes.virtual import World, session_in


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


def test_too_little_data_is_said(store):
    found = explain(of_study(store.study(session_in(World(), store).run().study), store))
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
