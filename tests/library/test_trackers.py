"""Results reach real MLflow, TensorBoard and W&B, all on local files."""

import importlib.util
import json
import sqlite3
import sys
import threading
from pathlib import Path

import pytest

from autotune.cli import tracking
from autotune.errors import AutotuneWarning, InputError
from autotune.library.trackers import TensorBoard, figures_of, tracker_named
from tests.conftest import cli, wait_until
from tests.fakes.virtual import World, tune_in

needs_trackers = pytest.mark.skipif(not importlib.util.find_spec("wandb"), reason="needs TORCH=1")
FINISHES = """
import json, sys
from autotune.library.trackers import tracker_named
for name in sys.argv[1:]:
    tracker_named(name).finish(json.load(open("result.json")))
assert "tensorflow" not in sys.modules
"""
PRINTS_METRICS = """
import json
active_run = lambda: None
log_metrics = lambda figures, step, run_id: print(json.dumps({**figures, "run": run_id}))
"""
# In one process, since the frameworks take long to import. A stand-in for the sidecar has a result at once.
TRAININGS = """
import json, os, numpy as np, torch, keras, lightning, transformers
from autotune.callbacks import keras as of_keras, lightning as of_lightning, transformers as of_transformers
from autotune.library import training

def start(tuner):
    tuner._unlogged.append(training.figures_of(json.load(open("result.json"))))
training.Tuner._start = start

class Net(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(2, 1)
    def forward(self, x):
        return {"loss": self.layer(x).sum()}
    def training_step(self, batch):
        return self(batch["x"])["loss"]
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)

data = [{"x": torch.ones(2)}] * 8
logger = lightning.pytorch.loggers.TensorBoardLogger("lightning")
trainer = lightning.Trainer(max_epochs=1, logger=logger, callbacks=of_lightning.TuningCallback())
trainer.fit(Net(), torch.utils.data.DataLoader(data))
args = transformers.TrainingArguments("out", max_steps=3, report_to=["mlflow"], save_strategy="no", use_cpu=True)
net = type("Plain", (torch.nn.Linear,), {"forward": lambda self, x: {"loss": (x @ self.weight.T).sum()}})(2, 1)
transformers.Trainer(net, args, train_dataset=data, callbacks=[of_transformers.TuningCallback()]).train()
model = keras.Sequential([keras.layers.Dense(1)])
model.compile("sgd", "mse")
callbacks = [keras.callbacks.TensorBoard("keras"), of_keras.TuningCallback()]
assert list(model.fit(np.ones((8, 2)), np.ones((8, 1)), 2, verbose=0, callbacks=callbacks).history) == ["loss"]
"""


@pytest.fixture
def result(store, monkeypatch, tmp_path):
    offline = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "MLFLOW_DISABLE_TELEMETRY": "true"}
    for name, value in (offline | {"HOME": str(tmp_path), "MLFLOW_TRACKING_URI": "sqlite:///mlflow.db"}).items():
        monkeypatch.setenv(name, value)
    (found := tune_in(World(), store)).save("result.json")
    return found


def scalars_in(folder):
    from tensorboard.backend.event_processing.event_file_loader import EventFileLoader
    from tensorboard.util.tensor_util import make_ndarray

    events = (event for file in Path(folder).rglob("*tfevents*") for event in EventFileLoader(str(file)).Load())
    return {value.tag: make_ndarray(value.tensor).item() for event in events for value in event.summary.value}


def in_mlflow(table):
    return dict(sqlite3.connect("mlflow.db").execute(f"select key, value from {table}"))


def test_figures_that_are_not_measured_say_so(result):
    figures = figures_of(result.as_json())
    assert figures["autotune/result/gpu_clock_mhz"] == result.setting["gpu_clock_mhz"]
    assert figures["autotune/result/power_w"] == pytest.approx(World().respond(result.setting)[1], rel=0.02)
    for change, word in (({"energy_source": "simulated"}, "simulated"), ({"verdict": "advice"}, "predicted")):
        assert all(name.startswith(f"autotune/{word}/") for name in figures_of(result.as_json() | change))


@needs_trackers
def test_a_result_reaches_all_three(result, spawn):
    process = spawn("-W", "error::UserWarning", "-c", FINISHES, "mlflow", "wandb", "tensorboard:board")
    out, err = process.communicate()
    assert (process.returncode, out) == (0, "") and "cannot log" not in err, err
    expected = pytest.approx(figures_of(result.as_json()))
    assert scalars_in("board") == expected and in_mlflow("metrics") == expected
    assert in_mlflow("tags")["autotune/study"] == result.study
    (offline,) = Path("wandb").glob("offline-run-*/*.wandb")
    assert b"autotune/result/edp_ratio" in offline.read_bytes() and result.study.encode() in offline.read_bytes()


@needs_trackers
def test_the_callbacks_log_through_their_frameworks_loggers(result, spawn, monkeypatch):
    monkeypatch.setenv("KERAS_BACKEND", "torch")
    process = spawn("-c", TRAININGS)
    err = process.communicate()[1]
    assert process.returncode == 0 and "cannot log" not in err, err
    for figures in (scalars_in("lightning"), scalars_in("keras/autotune"), in_mlflow("metrics")):
        assert figures["autotune/result/edp_ratio"] == pytest.approx(result.change.edp.ratio)


def test_a_real_run_logs_its_time_and_watts_to_an_inherited_run_without_reopening_it(card, monkeypatch):
    monkeypatch.setenv("MLFLOW_RUN_ID", "the users")
    Path("mlflow.py").write_text(PRINTS_METRICS)  # found first, as `python -m` looks in the working folder
    logged = cli("exec", "--tune", "--track", "mlflow", "--", "sleep", "2").stderr.splitlines()[-1]
    assert json.loads(logged)["autotune/run/power_w"] == pytest.approx(500, rel=0.15)
    assert json.loads(logged)["run"] == "the users"


def test_a_command_does_not_wait_long_for_a_silent_tracker(monkeypatch, capsys):
    monkeypatch.setattr(tracking, "_PATIENCE_S", 0.05)
    tracker, released = TensorBoard("board"), threading.Event()
    tracker._log = lambda *_: released.wait()
    tracking.log_result(tracker, None, {"a": 1})
    assert "has not answered" in capsys.readouterr().err
    released.set()
    wait_until(lambda: not any("finish" in thread.name for thread in threading.enumerate()))


def test_a_tracker_that_fails_is_one_warning(result):
    Path("file").touch()
    tracker = TensorBoard("file/folder")
    with pytest.warns(AutotuneWarning, match="cannot log to TensorBoard") as caught:
        tracker.log({"a": 1}, 0)
        tracker.finish(result.as_json())
    assert len([each for each in caught if each.category is AutotuneWarning]) == 1


def test_a_tracker_that_is_unknown_or_not_installed_is_refused(monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    for written, words in (("mlfow", "Did you mean mlflow"), ("wandb", "pip install wandb")):
        with pytest.raises(InputError, match=words):
            tracker_named(written)
