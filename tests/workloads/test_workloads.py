"""All the bundled workloads, for real, on the CPU."""

import subprocess
import sys

import numpy as np
import pytest

from autotune import paths, suite

WORKLOADS = paths.bundled("workloads", ".py")
# One process for each framework saves seventeen imports.
RUN_ALL = """
import runpy, sys
for script in sys.argv[1:]:
    sys.argv = [script, "--steps", "6", "--scale", "0.5"]
    runpy.run_path(script, run_name="__main__")
"""


def results_of(suffix):
    scripts = {name.removesuffix(suffix): path for name, path in WORKLOADS.items() if name.endswith(suffix)}
    done = subprocess.run([sys.executable, "-c", RUN_ALL, *scripts.values()], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    summaries = [line for line in done.stdout.splitlines() if line.startswith("6 steps, checked")]
    return {name: float(line.split()[-1]) for name, line in zip(scripts, summaries, strict=True)}


def test_all_run_and_each_pair_agrees():
    in_jax, in_tensorflow = results_of("_jax"), results_of("_tf")
    assert set(in_jax) == {name.lower() for name in suite.__all__} and len(WORKLOADS) == 18
    assert in_jax.pop("montecarlo") == pytest.approx(in_tensorflow.pop("montecarlo"), abs=0.02)
    assert in_jax == pytest.approx(in_tensorflow, rel=1e-4)


@pytest.mark.parametrize("name", suite.__all__)
@pytest.mark.parametrize(("factor", "message"), [(1.1, "wrong result"), (np.nan, "NaN")])
def test_a_bad_result_ends_the_script(name, factor, message, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["script", "--scale", "0.25"])
    problem = getattr(suite, name)(on_gpu=False)
    with pytest.raises(SystemExit, match=message):
        problem.watch(problem.reference() * factor)
