"""What all workloads share: their options, their loop, and the check of their results."""

import argparse
import itertools
import math
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from autotune import probe

Floats = NDArray[Any]
CHECKED_ROWS = 8  # few, so that neither the reference nor the copy from the device disturbs the measurement
_CHECK_EVERY_S = 1.0
_DEEPEST_QUEUE = 32  # steps; PyTorch would queue many seconds of work on a GPU
_TOLERANCE = 0.02  # GPUs multiply with shortened mantissas by default


class Problem(ABC):
    """The data and options of a built-in workload, which are the same in every framework."""

    flops_per_byte: float
    """Roughly, by counting operations and array sizes. A simulated machine reads it from the first output line."""

    def __init__(self, *, on_gpu: bool) -> None:
        parser = argparse.ArgumentParser()
        parser.add_argument("--steps", type=int, help="stop after this many steps")
        parser.add_argument("--seconds", type=float, default=60, help="otherwise, stop after this long")
        parser.add_argument("--scale", type=float, default=1, help="multiply the size that suits the device")
        self._options, self._on_gpu = parser.parse_args(), on_gpu
        self._rng = np.random.default_rng(0)
        self._checked_s = -math.inf
        self._latest: Any = None
        self._done = 0
        self.prepare()

    @abstractmethod
    def prepare(self) -> None:
        """Makes the inputs."""

    @abstractmethod
    def reference(self) -> Floats:
        """The first rows of a step's result, by NumPy."""

    def size(self, cpu: int, gpu: int) -> int:
        return max(2 * CHECKED_ROWS, int((gpu if self._on_gpu else cpu) * self._options.scale))

    def random(self, *shape: int) -> Floats:
        return self._rng.standard_normal(shape, dtype=np.float32)

    def is_right(self, rows: Floats) -> bool:
        if not hasattr(self, "_expected"):
            self._expected = self.reference()
        return bool(np.abs(rows - self._expected).max() <= _TOLERANCE * np.abs(self._expected).max())

    def steps(self) -> Iterator[int]:
        until_s = time.monotonic() + self._options.seconds
        if self._options.steps:
            return iter(range(self._options.steps))
        return itertools.takewhile(lambda step: not step or time.monotonic() < until_s, itertools.count())

    def watch(self, result: Any) -> None:
        """Checks the first result, and one each second. A wrong one ends the script with an error."""
        self._latest, self._done = result, self._done + 1
        if time.monotonic() - self._checked_s >= _CHECK_EVERY_S:
            self._check()

    def mark(self, tensor: Any) -> None:
        """Marks the end of a PyTorch step, which has no compiled call to count, and watches its result."""
        probe.step(tensor)
        self.watch(tensor)
        if self._done % _DEEPEST_QUEUE == 0:
            tensor[:1].cpu()

    def summary(self) -> str:
        return f"{self._done} steps, checked; result: {np.abs(self._check()).mean():.6g}"

    def _check(self) -> Floats:
        first = self._latest[:CHECKED_ROWS]
        rows = np.asarray(first.cpu() if getattr(first, "is_cuda", False) else first)
        if not np.isfinite(rows).all():
            raise SystemExit(f"NaN in the result of step {self._done}")
        if not self.is_right(rows):
            raise SystemExit(f"wrong result at step {self._done}")
        self._checked_s = time.monotonic()
        return rows

    def __str__(self) -> str:
        return f"arithmetic intensity: {self.flops_per_byte:.2f} operations a byte"
