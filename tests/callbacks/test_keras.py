import importlib.util
import os
import time
from concurrent.futures import ThreadPoolExecutor

from tests.conftest import cli_json

TRAINING = """
import copy, threading, keras, numpy as np
from keras.src.utils import python_utils
from autotune.callbacks.keras import TuningCallback

fetch, fetched_here = python_utils.pythonify_logs, []
def watched(logs):  # this is where Keras waits for the device
    if logs and threading.current_thread() is threading.main_thread():
        fetched_here.append(logs)
    return fetch(logs)
python_utils.pythonify_logs = watched

model = keras.Sequential([keras.layers.Dense(1)])
model.compile("sgd", "mse")
model.fit(np.ones((60, 2)), np.ones((60, 1)), 2, epochs=2, verbose=0, callbacks=[copy.deepcopy(TuningCallback())])
assert len(fetched_here) == 3, len(fetched_here)  # after each epoch, and at the end
"""


def test_real_keras_gives_every_step_and_the_training_waits_for_no_batch(tmp_path):
    backend = "torch" if importlib.util.find_spec("torch") else "jax"
    (tmp_path / "train.py").write_text(TRAINING)
    measured = cli_json("measure", "train.py", env=os.environ | {"KERAS_BACKEND": backend, "AUTOTUNE_TUNING": "1"})
    assert (measured["counted"], measured["steps"]) == ("autotune.step() markers", 60)


def test_calls_from_a_pool_reach_the_tuner_one_at_a_time_in_any_order(callback_for, tuner):
    inside, crowds = [], []

    def enter(*_):
        inside.append(None)
        time.sleep(0.001)
        crowds.append(len(inside))
        inside.pop()

    tuner.step.side_effect = tuner.__exit__.side_effect = enter
    callback = callback_for("keras")
    callback.on_train_begin()
    with ThreadPoolExecutor(8) as pool:
        calls = [pool.submit(callback.on_train_batch_end, batch, {"loss": 1.0}) for batch in reversed(range(40))]
        callback.on_train_end()
    assert [call.exception() for call in calls] == [None] * 40
    assert crowds == [1] * 41
