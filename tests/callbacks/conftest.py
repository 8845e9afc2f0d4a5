import importlib.util
import sys
from unittest import mock

import pytest

from autotune.callbacks import _run


@pytest.fixture
def callback_for(monkeypatch):
    """Builds a framework's callback on a stand-in for its base class, as the real ones take seconds to import."""
    framework = mock.Mock(Callback=object, TrainerCallback=object, callbacks=mock.Mock(Callback=object))
    for name in ("keras", "lightning", "lightning.pytorch", "transformers"):
        monkeypatch.setitem(sys.modules, name, framework)

    def build(name):
        spec = importlib.util.find_spec(f"autotune.callbacks.{name}")
        spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
        callback = module.TuningCallback()
        callback.params, callback.model = {"steps": 10}, mock.Mock(steps_per_execution=1)  # as Keras sets them
        return callback

    return build


@pytest.fixture
def tuner(monkeypatch):
    """Stands for the tuner that a callback starts."""
    tuner = mock.MagicMock()
    tuner.__enter__.return_value = tuner
    monkeypatch.setattr(_run, "tuning", lambda **_: tuner)
    return tuner
