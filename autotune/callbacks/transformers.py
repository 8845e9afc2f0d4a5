"""The callback that tunes a Hugging Face training."""

from functools import partial
from typing import Any

from transformers import TrainerCallback

from autotune.callbacks._run import TuningHooks, peers
from autotune.library.trackers import Figures

_REPORTERS = ("MLflowCallback", "WandbCallback", "TensorBoardCallback")


class TuningCallback(TuningHooks, TrainerCallback):  # type: ignore[misc]
    """Tunes during the first steps of a Hugging Face training, holds the winner, and restores at its end.

    Args:
        objective: What to minimise: "edp", "ed2p", "energy", "time" or "cost".
        **options: The other arguments of `autotune.tuning`, such as `max_slowdown`, `space`, `storage` and
            `strict`. `total_steps` and `batch_shape` come from the framework unless you give them.

    Example:
        callback = TuningCallback(max_slowdown="5%")
        Trainer(model, args, train_dataset=data, callbacks=[callback]).train()
        print(callback.recommendation)
    """

    def on_train_begin(self, args: Any, state: Any, control: Any, **objects: Any) -> None:
        def log(reporter: Any, figures: Figures, _: int) -> None:
            reporter.on_log(args, state, control, logs=dict(figures), **objects)

        batch = [args.gradient_accumulation_steps, args.per_device_train_batch_size]
        self._begin(state.max_steps - state.global_step, batch)
        for peer in peers():
            if type(peer).__name__ in _REPORTERS:
                self._log_with(partial(log, peer))

    def on_step_end(self, args: Any, state: Any, control: Any, **objects: Any) -> None:
        self._tuner.step(next(objects["model"].parameters(), None))
        if state.global_step >= state.max_steps or control.should_training_stop:
            self._end()  # the reporters close their runs before our `on_train_end` is called

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._end()
