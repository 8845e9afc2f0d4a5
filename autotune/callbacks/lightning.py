"""The callback that tunes a Lightning training."""

import math
from functools import partial
from typing import Any

from lightning.pytorch import Callback

from autotune.callbacks._run import TuningHooks
from autotune.library.trackers import Figures
from autotune.probe.completion import leaves


def _log(trainer: Any, logger: Any, figures: Figures, _: int) -> None:
    logger.log_metrics(dict(figures), trainer.global_step)


class TuningCallback(TuningHooks, Callback):  # type: ignore[misc]
    """Tunes during the first steps of a Lightning training, holds the winner, and restores at its end.

    Args:
        objective: What to minimise: "edp", "ed2p", "energy", "time" or "cost".
        **options: The other arguments of `autotune.tuning`, such as `max_slowdown`, `space`, `storage` and
            `strict`. `total_steps` and `batch_shape` come from the framework unless you give them.

    Example:
        callback = TuningCallback(max_slowdown="5%")
        Trainer(max_epochs=10, callbacks=[callback]).fit(model, loader)
        print(callback.recommendation)
    """

    def on_train_batch_start(self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int) -> None:
        if not self._begun:
            batches = (trainer.estimated_stepping_batches - trainer.global_step) * trainer.accumulate_grad_batches
            self._begin(batches if math.isfinite(batches) else None, next((a.shape for a in leaves(batch)), None))
            for logger in trainer.loggers:
                self._log_with(partial(_log, trainer, logger))

    def on_train_batch_end(self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        self._tuner.step(outputs)

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        self._end()

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._end()
