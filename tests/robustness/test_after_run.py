"""The check after a run, with the job and each variant on a virtual machine."""

import os
import time
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import pytest

from autotune.hardware.knobs import describe
from autotune.job.folder import WorkingFolder
from autotune.job.target import Target
from autotune.robustness import check, variants
from autotune.robustness.after_run import CheckOptions, with_robustness
from autotune.runners.live import Limits
from autotune.tuner.session import attach
from autotune.tuner.tuning import tune_session
from tests.fakes.virtual import World, machine_in, session_in
from tests.robustness.test_check import wants_full_speed


class Run:
    """A PyTorch job that has been tuned, with all three frameworks installed."""

    def __init__(self, recommendation, store):
        self.recommendation, self.store = recommendation, store
        self.installed, self.launched, self.worlds = {"jax", "tensorflow", "torch"}, [], {}

    def lacking(self, name, interpreter):
        return None if name in self.installed else f"{name} is not installed."

    @contextmanager
    def launch(self, machine, target, available, request, limits, say):
        self.launched.append(target.label)
        world = self.worlds.get(target.label) or World(jitter=0.005)
        yield attach(machine_in(world), world, os.getpid(), {}, available, request, limits, say)

    def loads(self, **frameworks):
        origin = self.recommendation.origin
        software = origin.software.model_copy(update={"frameworks": frameworks})
        self.changes(origin=origin.model_copy(update={"software": software}))

    def changes(self, **fields):
        self.recommendation = self.recommendation.model_copy(update=fields)

    def checked(self, options=None, limits=None):
        session, target = session_in(World(), limits=limits), Target.parse(["true"])
        return with_robustness(self.recommendation, Path(), session, target, self.store, options or CheckOptions())


@pytest.fixture
def run(store, monkeypatch):
    run = Run(tune_session(session_in(World()), store), store)
    run.loads(torch="2")
    monkeypatch.setattr(variants, "lacking", run.lacking)
    monkeypatch.setattr(check, "launch", run.launch)
    return run


def require_skipped(run, reason, **options):
    result = run.checked(**options)
    assert (result.robustness.result, result.robustness.variants, run.launched) == ("inconclusive", {}, [])
    (line,) = [line for line in str(result).splitlines() if "obustness" in line]
    assert "not checked" in line and reason in line


@pytest.mark.parametrize(
    ("verdict", "conclusive", "reason"),
    [("keep", True, "changes no setting"), ("keep", False, "no proved setting"), ("advice", False, "can be tried")],
)
def test_without_a_new_setting_nothing_is_checked(run, verdict, conclusive, reason):
    run.changes(verdict=verdict, conclusive=conclusive)
    require_skipped(run, reason)


def test_a_job_without_a_framework_gets_no_proxy(run):
    run.loads()
    require_skipped(run, "--variant")


def test_one_framework_alone_is_not_checked(run):
    run.installed = {"torch"}
    require_skipped(run, "fewer than two")


def test_a_check_is_not_begun_without_the_time_for_it(run):
    require_skipped(run, "--max-time", limits=Limits(deadline_s=time.monotonic() + 20))


@pytest.mark.parametrize("asked", ["given", "probe_limits", "require_robust"])
def test_a_check_that_was_asked_for_is_made_after_keep_and_with_one_framework(run, asked):
    run.changes(verdict="keep", setting={})
    run.installed = {"torch"}
    options = replace(CheckOptions(), **{asked: variants.given(["a=true"], None) if asked == "given" else True})
    first, *others = run.checked(options).robustness.variants.values()
    assert first.loss and run.launched == ["true" if asked == "given" else "mlp_torch"]
    assert all("not installed" in other.reason for other in others)


def test_three_frameworks_are_checked_from_the_jobs_own_and_one_setting_is_named(run):
    run.loads(tensorflow="2", torch="2", keras_backend="torch")
    run.worlds["mlp_tf"] = World(wants_full_speed, jitter=0.005)
    result = run.checked()
    assert run.launched == ["mlp_torch", "mlp_jax", "mlp_tf"]
    assert result.robustness.result == "framework-specific"
    assert result.setting == run.recommendation.setting != result.robustness.setting
    text = str(result)
    assert describe(result.setting) in text and describe(result.robustness.setting) not in text
    assert "best for all" not in text and "safe for all" in text and "This verdict holds for the job" in text
    assert run.store.study(result.study).recommendation.robustness == result.robustness


def test_a_framework_built_without_the_gpu_has_no_say_on_a_gpus_setting(run):
    run.worlds["mlp_jax"] = on_cpu = World(lambda setting: (1, 30 + setting.get("gpu_clock_mhz", 1410) / 50))
    on_cpu.counters = lambda: {"gpu_busy": 0}
    found = run.checked().robustness
    assert (found.result, list(found.variants)) == ("robust", ["mlp_torch", "mlp_tf"])
    assert not any(on_cpu.tried)


def test_a_user_who_declined_a_restart_gets_no_check(run, tmp_path):
    folder = WorkingFolder(lambda _: None, lambda _: False)
    folder.prepare_launch()
    (tmp_path / "model.pt").touch()
    assert not folder.prepare_launch()
    require_skipped(run, "you declined a restart", limits=Limits(folder=folder))
