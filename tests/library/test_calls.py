"""The library in real time, over the stand-in NVML."""

import json
import logging
import signal
import subprocess
import sys
import textwrap
import time

import optuna
import pytest

import autotune
from tests.conftest import JOB, descendant, gone, wait_until

UNTOUCHED = (500_000, 0, 0)


def finished(job):
    stdout, stderr = job.communicate(timeout=120)
    assert job.returncode == 0 and stdout.startswith("finished"), stderr
    return json.loads(stdout.removeprefix("finished").strip() or "null"), stderr


def test_a_training_is_tuned_and_the_machine_left_as_found(card, spawn):
    result, stderr = finished(spawn(JOB, "library", "--steps", 900))
    assert result["verdict"] == "change" and result["payback"]["search_steps"] > 0
    assert (card.state, stderr) == (UNTOUCHED, "")


def test_a_killed_training_gets_its_settings_back_though_a_forked_loader_lives(card, spawn):
    job = spawn(JOB, "library", "--fork")
    wait_until(lambda: card.state != UNTOUCHED)
    ours = [descendant(job.pid, word) for word in ("library.sidecar", "guard")]
    loader = descendant(job.pid, "--fork")
    job.kill()
    wait_until(lambda: card.state == UNTOUCHED and all(gone(process.pid) for process in ours))
    loader.kill()  # raises if it did not outlive them


@pytest.mark.parametrize("victim", ["library.sidecar", "guard", "gpu"])
def test_the_training_outlives_its_helpers_with_one_warning(host, card, spawn, victim):
    job = spawn(JOB, "library", "--steps", 800)
    wait_until(lambda: card.state != UNTOUCHED)
    host.fail(GetTotalEnergyConsumption=15) if victim == "gpu" else descendant(job.pid, victim).kill()
    assert finished(job)[1].count("AutotuneWarning") == 1
    assert card.state == UNTOUCHED


@pytest.mark.parametrize("cause", ["sudo", "store"])
def test_trouble_is_one_warning_or_with_strict_an_error(host, card, spawn, monkeypatch, cause):
    host.deny() if cause == "sudo" else monkeypatch.setenv("AUTOTUNE_STORAGE", "sqlite:////proc/nowhere/studies.db")
    _, stderr = finished(spawn("-W", "error", JOB, "library", "--steps", 400))
    assert stderr.count("autotune is not tuning") == 1 and cause in stderr
    strict = spawn(JOB, "library", "--strict")
    assert "MachineError" in strict.communicate(timeout=60)[1]


def step_on(card):
    due = [time.monotonic()]

    def step():
        due[0] = max(due[0], time.monotonic() - 0.1) + 0.02 * card.slowdown
        time.sleep(max(0, due[0] - time.monotonic()))

    return step


def test_tune_takes_any_objective_and_its_result_can_be_saved_and_applied(card):
    host_state = signal.getsignal(signal.SIGINT), list(logging.root.handlers), optuna.logging.get_verbosity()
    result = autotune.tune(step_on(card), lambda time_s, energy_j: energy_j + 100 * time_s, trials=2, name="<b>")
    assert (result.verdict, result.objective, card.state) == ("change", "custom", UNTOUCHED)
    assert host_state == (signal.getsignal(signal.SIGINT), logging.root.handlers, optuna.logging.get_verbosity())
    assert "EDP" in str(result) and "<table>" in result._repr_html_()
    result.save("best.json")
    assert autotune.Recommendation.load("best.json") == result
    with pytest.raises(ZeroDivisionError), autotune.applied("best.json"):
        assert card.state != UNTOUCHED
        raise ZeroDivisionError
    assert card.state == UNTOUCHED
    other = result.model_copy(update={"hardware": result.hardware | {"gpu": "8 x H100"}})
    with pytest.warns(autotune.AutotuneWarning, match="8 x H100"), autotune.applied(other):
        assert card.state == UNTOUCHED


def test_an_error_of_the_step_comes_through_after_the_restore(card):
    step = step_on(card)

    def failing():
        step()
        if card.state != UNTOUCHED:
            raise KeyError("the user's own")

    with pytest.raises(KeyError):
        autotune.tune(failing)
    assert card.state == UNTOUCHED


def test_tune_without_a_store_keeps_the_settings(card):
    with pytest.warns(autotune.AutotuneWarning, match="store"):
        result = autotune.tune(step_on(card), storage="sqlite:////proc/nowhere/studies.db")
    assert (result.verdict, result.energy_source) == ("keep", None)


@pytest.mark.parametrize("options", [{"objective": "speed"}, {"total_steps": 0}, {"max_slowdown": 5}])
def test_wrong_arguments_raise_at_once(options):
    with pytest.raises(autotune.AutotuneError):
        autotune.tuning(**options)


PRELUDE = """
import logging, sys, time
from autotune.library.training import Tuner
logging.basicConfig(); logging.getLogger("autotune").setLevel("INFO")
steps, step = [], Tuner.step
def counted(self, *args):
    # Holds the training's pace down until the tuner has its baseline.
    steps.append(self._options["total_steps"]); time.sleep(0 if self._result else 0.04); step(self, *args)
Tuner.step = counted
"""
KERAS = """
    import os; os.environ["KERAS_BACKEND"] = "%s"
    import keras, numpy as np
    from autotune.callbacks.keras import TuningCallback
    model = keras.Sequential([keras.layers.Dense(1)]); model.compile("sgd", "mse")
    callback = TuningCallback(strict=True)
    model.fit(np.ones((200, 2)), np.ones((200, 1)), 2, epochs=2, verbose=0, callbacks=[callback])
"""
TRAININGS = {
    "keras-jax": KERAS % "jax",
    "keras-tensorflow": KERAS % "tensorflow",
    "lightning": """
        import lightning, torch
        from autotune.callbacks.lightning import TuningCallback
        class Model(lightning.LightningModule):
            def __init__(self): super().__init__(); self.layer = torch.nn.Linear(2, 1)
            def training_step(self, batch): return self.layer(batch).sum()
            def configure_optimizers(self): return torch.optim.SGD(self.parameters())
        trainer = lightning.Trainer(max_epochs=2, callbacks=[callback := TuningCallback(strict=True)], logger=False)
        trainer.fit(Model(), torch.utils.data.DataLoader(torch.ones(200, 2), batch_size=2))
    """,
    "transformers": """
        import torch, transformers
        from autotune.callbacks.transformers import TuningCallback
        class Model(torch.nn.Linear):
            def forward(self, x): return {"loss": super().forward(x).sum()}
        arguments = transformers.TrainingArguments("out", max_steps=200, report_to=[], use_cpu=True, save_strategy="no")
        callback, data = TuningCallback(strict=True), [{"x": torch.ones(2)}] * 64
        transformers.Trainer(Model(2, 1), arguments, train_dataset=data, callbacks=[callback]).train()
    """,
}


@pytest.mark.parametrize("framework", TRAININGS)
def test_callbacks_under_the_real_libraries(card, tmp_path, framework):
    if not framework.startswith("keras"):
        pytest.importorskip("lightning_utilities", reason="the PyTorch tests need `make test TORCH=1`")
    check = "assert steps == [200] * 200, steps\nassert callback.recommendation.baseline.time_s >= 0.04"
    (tmp_path / "train.py").write_text(PRELUDE + textwrap.dedent(TRAININGS[framework]) + check)
    done = subprocess.run([sys.executable, "train.py"], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert card.state == UNTOUCHED
