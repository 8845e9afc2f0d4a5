"""`Trainer(..., callbacks=[TuningCallback()])`"""

from typing import Any

from transformers import TrainerCallback

from autotune.callbacks._run import Run


class TuningCallback(Run, TrainerCallback):  # type: ignore[misc]
    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        batch = [args.gradient_accumulation_steps, args.per_device_train_batch_size]
        self._begin(state.max_steps - state.global_step, batch)

    def on_step_end(self, args: Any, state: Any, control: Any, **objects: Any) -> None:
        self._tuner.step(next(objects["model"].parameters(), None))

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._end()
