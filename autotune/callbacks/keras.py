"""The callback that tunes a Keras 3 training."""

import os
import threading
from typing import Any

import keras

from autotune.callbacks._run import TuningHooks, peers
from autotune.library.trackers import MLflow, TensorBoard, Tracker, WandB

_one_at_a_time = threading.Lock()  # not an attribute, since callbacks get copied and pickled


def _tracker_beside(callback: Any) -> Tracker | None:
    """Return a tracker that writes to the run of another callback, if that is a logger."""
    if isinstance(callback, keras.callbacks.TensorBoard):
        return TensorBoard(os.path.join(callback.log_dir, "autotune"))
    package = type(callback).__module__.partition(".")[0]
    return MLflow() if package == "mlflow" else WandB() if package == "wandb" else None


class TuningCallback(TuningHooks, keras.callbacks.Callback):  # type: ignore[misc]
    """Tunes during the first steps of a Keras 3 training, holds the winner, and restores at its end.

    Args:
        objective: What to minimise: "edp", "ed2p", "energy", "time" or "cost".
        **options: The other arguments of `autotune.tuning`, such as `max_slowdown`, `space`, `storage` and
            `strict`. `total_steps` and `batch_shape` come from the framework unless you give them.

    Example:
        callback = TuningCallback(max_slowdown="5%")
        model.fit(x, y, epochs=10, callbacks=[callback])
        print(callback.recommendation)
    """

    async_safe = True
    """Lets Keras wait for each batch in a pool of threads and call us from there, while the training runs ahead."""

    def on_train_begin(self, logs: Any = None) -> None:
        steps, epochs = self.params.get("steps"), self.params.get("epochs") or 1
        calls = steps and steps * epochs / (self.model.steps_per_execution or 1)
        self._begin(calls, steps and [steps])  # Keras shows no batch, but the batches of an epoch follow its size
        # Keras's loggers take what is in `logs`, but new keys there would change the user's history and CSV files too.
        self._tuner.trackers += filter(None, map(_tracker_beside, peers()))

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        # Keras has fetched the logs, so some batch has just finished. Which one does not matter, as all count alike.
        with _one_at_a_time:
            self._tuner.step()

    def on_train_end(self, logs: Any = None) -> None:
        self._end()

    def _end(self) -> None:
        with _one_at_a_time:  # after a training that raised, the pool may still be calling
            super()._end()
