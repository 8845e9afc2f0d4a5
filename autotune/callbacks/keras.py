"""`model.fit(..., callbacks=[TuningCallback()])`"""

from typing import Any

import keras

from autotune.callbacks._run import Run


class TuningCallback(Run, keras.callbacks.Callback):  # type: ignore[misc]
    def on_train_begin(self, logs: Any = None) -> None:
        steps, epochs = self.params.get("steps"), self.params.get("epochs") or 1
        calls = steps and steps * epochs / (self.model.steps_per_execution or 1)
        self._begin(calls, steps and [steps])  # Keras shows no batch, but the batches of an epoch follow its size

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        self._tuner.step(logs)

    def on_train_end(self, logs: Any = None) -> None:
        self._end()
