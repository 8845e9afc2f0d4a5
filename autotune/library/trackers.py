"""Logs results, watts and settings to MLflow, Weights & Biases or TensorBoard. None is imported before it is needed."""

import importlib
import importlib.util
import math
import os
import struct
import sys
import time
import uuid
import warnings
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext, redirect_stdout, suppress
from pathlib import Path
from typing import Any

from autotune.errors import AutotuneWarning, InputError
from autotune.units import one_of

Figures = Mapping[str, float]
Result = Mapping[str, Any]
"""A recommendation as JSON. The training's process loads no model of it."""


def named(values: Mapping[str, object], energy_source: object) -> dict[str, float]:
    """Give the numbers among some values their names in a tracker. Those that are not measured say so."""
    prefix = "autotune" if energy_source == "measured" else f"autotune/{energy_source}"
    numbers = ((name, value) for name, value in values.items() if isinstance(value, int | float))
    return {f"{prefix}/{name.replace('@', '_gpu')}": float(value) for name, value in numbers}


def figures_of(result: Result) -> dict[str, float]:
    """Return a result's ratios, its watts at the start and under its setting, and the setting's numbers."""
    changes = [change for change in (result["change"], result["devices_change"]) if change]
    ratios = {name: math.prod(change[name]["ratio"] for change in changes) for name in ("edp", "time", "energy")}
    values: dict[str, object] = {f"{name}_ratio": ratio for name, ratio in ratios.items()}
    if result["baseline"]:
        counted_w = result["static_power_w"] if result["static_power_source"] else 0
        start_w = sum(result["baseline"]["watts"].values()) + counted_w
        values |= {"start_power_w": start_w, "power_w": start_w * ratios["energy"] / ratios["time"]}
    values |= {name: result["start"].get(name) for name in result["searched"]} | result["setting"]
    values |= {f"{name}@{at}": value for at, own in result["devices"].items() for name, value in own.items()}
    source = "predicted" if result["verdict"] == "advice" else result["energy_source"]
    return named({f"result/{name}": value for name, value in values.items()}, source)


def _texts_of(result: Result) -> dict[str, str]:
    setting = " ".join(f"{name}={value}" for name, value in result["setting"].items()) or "the starting setting"
    is_open = result["verdict"] == "keep" and result["conclusive"] is False
    texts = {"verdict": "open question" if is_open else result["verdict"], "setting": setting, "study": result["study"]}
    return {f"autotune/{name}": text for name, text in texts.items()}


class Tracker(ABC):
    """One place where users look. Its first failure is a warning, after which it is left alone."""

    def __init__(self) -> None:
        self._has_failed = False

    def log(self, figures: Figures, step: int) -> None:
        """Add figures to the run that the user has open, if there is one."""
        with self._harmless():
            if not self._has_failed:
                self._log(figures, step)

    def finish(self, result: Result | None, step: int = 0, of_run: Figures | None = None) -> None:
        """Log a result, and the figures of a whole run: to the user's open run, or else to one of our own."""
        figures = {**(figures_of(result) if result else {}), **(of_run or {})}
        with self._harmless(), redirect_stdout(sys.stderr):  # MLflow prints its run's address
            if figures and not self._has_failed:
                self._finish(
                    f"autotune {result['workload']}" if result else "autotune",
                    figures,
                    _texts_of(result) if result else {},
                    step,
                )

    @contextmanager
    def _harmless(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._has_failed = True
            with suppress(AutotuneWarning):  # a filter that turns warnings into errors must not end the training
                warnings.warn(f"autotune cannot log to {type(self).__name__}: {error}", AutotuneWarning, stacklevel=4)

    @abstractmethod
    def _log(self, figures: Figures, step: int) -> None: ...

    def _finish(self, run_name: str, figures: Figures, texts: Mapping[str, str], step: int) -> None:
        self._log(figures, step)


def _active_mlflow_run() -> str | None:
    run = (mlflow := sys.modules.get("mlflow")) and mlflow.active_run()
    return str(run.info.run_id) if run else None


class MLflow(Tracker):
    """Logs where MLflow's own variables say. It goes by a run's id, and so never renames or ends one of the user's."""

    def __init__(self) -> None:
        super().__init__()
        self._run_at_start = _active_mlflow_run()  # other threads, such as Keras's, do not see it

    def _log(self, figures: Figures, step: int) -> None:
        if run_id := _active_mlflow_run() or self._run_at_start:
            sys.modules["mlflow"].log_metrics(dict(figures), step, synchronous=False, run_id=run_id)

    def _finish(self, run_name: str, figures: Figures, texts: Mapping[str, str], step: int) -> None:
        mlflow = importlib.import_module("mlflow")
        run_id = _active_mlflow_run() or self._run_at_start or os.environ.get("MLFLOW_RUN_ID")
        with ExitStack() as exits:
            run_id = run_id or exits.enter_context(mlflow.start_run(run_name=run_name)).info.run_id
            mlflow.log_metrics(dict(figures), step, run_id=run_id)
            for name, text in texts.items():
                mlflow.MlflowClient().set_tag(run_id, name, text)


class WandB(Tracker):
    """Logs where wandb's own variables say, such as WANDB_PROJECT."""

    def _log(self, figures: Figures, step: int) -> None:
        if (wandb := sys.modules.get("wandb")) and wandb.run:
            wandb.run.log(dict(figures), commit=False)  # a commit would move the user's step on

    def _finish(self, run_name: str, figures: Figures, texts: Mapping[str, str], step: int) -> None:
        wandb = importlib.import_module("wandb")
        own = {"name": run_name, "job_type": "autotune", "id": uuid.uuid4().hex, "resume": None}  # not WANDB_RUN_ID's
        with nullcontext(wandb.run) if wandb.run else wandb.init(**own) as run:
            run.log(dict(figures), commit=False)
            run.summary.update(dict(texts))


class TensorBoard(Tracker):
    """Appends scalars to an event file. TensorBoard's own writer would import all of TensorFlow into the training."""

    def __init__(self, folder: str) -> None:
        super().__init__()
        self._file = Path(folder, f"events.out.tfevents.{time.time():.0f}.autotune.{uuid.uuid4().hex[:8]}").absolute()

    def _log(self, figures: Figures, step: int) -> None:
        events = importlib.import_module("tensorboard.compat.proto.event_pb2")
        crc = importlib.import_module("tensorboard.compat.tensorflow_stub.pywrap_tensorflow").masked_crc32c
        values = [{"tag": name, "simple_value": value} for name, value in figures.items()]
        event = events.Event(wall_time=time.time(), step=step, summary={"value": values}).SerializeToString()
        self._file.parent.mkdir(parents=True, exist_ok=True)
        with self._file.open("ab") as file:
            file.write(b"".join(part + struct.pack("<I", crc(part)) for part in (struct.pack("<Q", len(event)), event)))


def tracker_named(written: str) -> Tracker:
    """Parse the value of `--track`, and check that its package is installed."""
    name, _, folder = written.partition(":")
    package = one_of(name, ("mlflow", "wandb", "tensorboard"), "tracker")
    if not importlib.util.find_spec(package):
        raise InputError(f"{package} is not installed beside autotune. Run `pip install {package}`.")
    if package == "tensorboard":
        return TensorBoard(os.path.expanduser(folder) or f"runs/autotune-{time.strftime('%Y%m%d-%H%M%S')}")
    if folder:
        raise InputError(
            f"{package} takes no folder. It reads its own variables, such as MLFLOW_TRACKING_URI or WANDB_DIR."
        )
    return MLflow() if package == "mlflow" else WandB()
