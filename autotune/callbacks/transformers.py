"""The callback that tunes a Hugging Face training."""

from typing import Any

from transformers import TrainerCallback

from autotune.callbacks._run import TuningHooks


class TuningCallback(TuningHooks, TrainerCallback):  # type: ignore[misc]
    """Tunes during the first steps of a Hugging Face training, holds the winner, and restores at its end.

    Args:
        objective: What to minimise: "edp", "ed2p", "energy" or "time".
        **options: The other arguments of `autotune.tuning`, such as `max_slowdown`, `space`, `storage` and
            `strict`. `total_steps` and `batch_shape` come from the framework unless you give them.

    Example:
        callback = TuningCallback(max_slowdown="5%")
        Trainer(model, args, train_dataset=data, callbacks=[callback]).train()
        print(callback.recommendation)
    """

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        batch = [args.gradient_accumulation_steps, args.per_device_train_batch_size]
        self._begin(state.max_steps - state.global_step, batch)

    def on_step_end(self, args: Any, state: Any, control: Any, **objects: Any) -> None:
        self._tuner.step(next(objects["model"].parameters(), None))

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._end()
