import shutil

import pytest

from autotune import paths
from autotune.job.target import Target
from autotune.robustness import variants
from autotune.store.records import Measured


@pytest.fixture(autouse=True)
def installed(monkeypatch):
    installed = {"jax", "tensorflow", "torch"}
    monkeypatch.setattr(variants, "lacking", lambda name, _: None if name in installed else f"{name} is missing")
    return installed


def names_of(variant_set):
    return [variant.name for variant in variant_set.variants]


def test_a_pure_keras_script_runs_on_each_back_end_and_first_on_its_own(tmp_path):
    (tmp_path / "t.py").write_text("import keras")
    variant_set = variants.keras_back_ends(Target.parse(["t.py"]), ["torch"])
    assert [variant.target.env["KERAS_BACKEND"] for variant in variant_set.variants] == ["torch", "jax", "tensorflow"]


@pytest.mark.parametrize("source", ["import keras\nimport tensorflow as tf", "import torch, os\nimport keras", "pass"])
def test_any_other_script_does_not(tmp_path, source):
    (tmp_path / "t.py").write_text(source)
    assert variants.keras_back_ends(Target.parse(["t.py"])) is None


@pytest.mark.parametrize(("counters", "name"), [({"mem_busy": 0.05}, "gemm"), ({"mem_busy": 1}, "spmv"), ({}, "mlp")])
def test_the_proxy_is_the_nearest_workload(counters, name):
    variant_set = variants.nearest_proxy(Measured(time_s=1, watts={}, counters=counters))
    assert names_of(variant_set) == [f"{name}_jax", f"{name}_tf", f"{name}_torch"]


def test_a_framework_that_is_not_installed_is_left_out_while_two_remain(installed):
    installed.remove("jax")
    assert names_of(variants.nearest_proxy(None, ["torch"])) == ["mlp_torch", "mlp_tf"]
    installed.remove("tensorflow")
    missing = [variant.missing for variant in variants.nearest_proxy(None, ["torch"]).variants]
    assert missing == [None, "jax is missing", "tensorflow is missing"]


def test_a_bundled_workload_is_compared_with_its_own_versions():
    variant_set = variants.bundled_versions(Target.parse(["triad_tf", "--scale", "2"]))
    assert names_of(variant_set) == ["triad_tf", "triad_jax", "triad_torch"]
    assert {variant.target.argv[2:] for variant in variant_set.variants} == {("--scale", "2")}


def test_a_script_is_not_taken_for_the_workload_whose_name_it_has():
    shutil.copy(paths.bundled("workloads", ".py")["mlp_jax"], ".")
    assert variants.bundled_versions(Target.parse(["mlp_jax.py"])) is None
