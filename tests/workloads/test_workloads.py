"""All the bundled workloads, for real, on the CPU."""

import functools
import importlib.util
import os
import subprocess
import sys

import numpy as np
import pytest

from autotune import paths, probe, suite

WORKLOADS = paths.bundled("workloads", ".py")
NEEDS_TORCH = pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="it needs `make test TORCH=1`")
# One process for each framework saves eight imports, and compiling without optimisation saves most of the rest.
RUN_ALL = """
import runpy, sys
for script in sys.argv[1:]:
    sys.argv = [script, "--steps", "6", "--scale", "0.25"]
    runpy.run_path(script, run_name="__main__")
"""
QUICK_COMPILER = {"JAX_DISABLE_MOST_OPTIMIZATIONS": "1"}


@functools.cache
def results_of(suffix):
    scripts = {name.removesuffix(suffix): path for name, path in WORKLOADS.items() if name.endswith(suffix)}
    command = [sys.executable, "-c", RUN_ALL, *scripts.values()]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | QUICK_COMPILER)
    assert done.returncode == 0, done.stderr
    summaries = [line for line in done.stdout.splitlines() if line.startswith("6 steps, checked")]
    return {name: float(line.split()[-1]) for name, line in zip(scripts, summaries, strict=True)}


@pytest.mark.parametrize("suffix", ["_tf", pytest.param("_torch", marks=NEEDS_TORCH)])
def test_all_run_and_agree_with_their_jax_versions(suffix):
    in_jax, in_other = dict(results_of("_jax")), dict(results_of(suffix))
    assert set(in_jax) == {name.lower() for name in suite.__all__} and len(WORKLOADS) == 27
    assert in_jax.pop("montecarlo") == pytest.approx(in_other.pop("montecarlo"), abs=0.02)
    assert in_jax == pytest.approx(in_other, rel=1e-4)


@pytest.fixture
def small(monkeypatch):
    monkeypatch.setattr(sys, "argv", ["script", "--scale", "0.25"])


@pytest.mark.parametrize("name", suite.__all__)
@pytest.mark.parametrize(("factor", "message"), [(1.1, "wrong result"), (np.nan, "NaN")])
def test_a_bad_result_ends_the_script(name, factor, message, small):
    problem = getattr(suite, name)(on_gpu=False)
    with pytest.raises(SystemExit, match=message):
        problem.watch(problem.reference() * factor)


class CudaTensor:
    """Like PyTorch's, it refuses to become an array, and a copy to the host waits for the GPU."""

    is_cuda = True

    def __init__(self, values, waits):
        self._values, self._waits = values, waits

    def __getitem__(self, rows):
        return CudaTensor(self._values[rows], self._waits)

    def __array__(self, *_, **__):
        raise TypeError("can't convert cuda:0 device type tensor to numpy")

    def cpu(self):
        self._waits.append(self)
        return self._values


def test_steps_on_cuda_are_marked_and_checked_with_few_waits(small, monkeypatch):
    marked, waits = [], []
    monkeypatch.setattr(probe, "step", marked.append)
    problem = suite.Gemm(on_gpu=False)
    result = CudaTensor(problem.reference(), waits)
    for _ in range(100):
        problem.mark(result)
    assert marked == [result] * 100
    assert 4 <= len(waits) < 10
    assert problem.summary().startswith("100 steps, checked")
