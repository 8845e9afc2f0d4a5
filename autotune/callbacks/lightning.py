"""`Trainer(callbacks=[TuningCallback()])`"""

import math
from typing import Any

from lightning.pytorch import Callback

from autotune.callbacks._run import Run
from autotune.probe.completion import leaves


class TuningCallback(Run, Callback):  # type: ignore[misc]
    def on_train_batch_start(self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int) -> None:
        if not self._tuning:
            batches = (trainer.estimated_stepping_batches - trainer.global_step) * trainer.accumulate_grad_batches
            self._begin(batches if math.isfinite(batches) else None, next((a.shape for a in leaves(batch)), None))

    def on_train_batch_end(self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        self._tuner.step(outputs)

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        self._end()

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._end()
