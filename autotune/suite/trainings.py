"""Three small classifiers, trained by plain gradient descent on one batch. A step gives each example's loss."""

import math
from abc import abstractmethod

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from autotune.suite.problem import CHECKED_ROWS, Floats, Problem

_CLASSES = 10


def _log_softmax(values: Floats) -> Floats:
    shifted = values - values.max(axis=-1, keepdims=True)
    return np.asarray(shifted - np.log(np.exp(shifted).sum(axis=-1, keepdims=True)))


class Training(Problem):
    """A problem that trains a classifier on random inputs and labels."""

    learning_rate = 0.01
    inputs: Floats
    labels: Floats
    weights: dict[str, Floats]

    @abstractmethod
    def features(self, inputs: Floats) -> Floats:
        """What the last layer sees."""

    def build(self, inputs: Floats, width: int, **shapes: tuple[int, ...]) -> None:
        self.inputs, self.labels = inputs, self._rng.integers(_CLASSES, size=len(inputs), dtype=np.int32)
        shapes["out"] = (width, _CLASSES)
        self.weights = {name: self.random(*shape) / math.sqrt(math.prod(shape[:-1])) for name, shape in shapes.items()}

    def reference(self) -> Floats:
        logits = self.features(self.inputs[:CHECKED_ROWS]) @ self.weights["out"]
        return np.asarray(-_log_softmax(logits)[np.arange(CHECKED_ROWS), self.labels[:CHECKED_ROWS]])

    def is_right(self, rows: Floats) -> bool:
        """The first losses match the reference. Later ones have no reference, and must not blow up."""
        return super().is_right(rows) if self._done == 1 else bool(0 <= rows.mean() < 2 * self._expected.mean())


class Mlp(Training):
    """A perceptron with two dense hidden layers and ReLU."""

    flops_per_byte = 25

    def prepare(self) -> None:
        width = self.size(cpu=512, gpu=8192)
        self.build(self.random(width // 2, width), width, first=(width, width), second=(width, width))

    def features(self, inputs: Floats) -> Floats:
        return np.asarray(np.maximum(0, np.maximum(0, inputs @ self.weights["first"]) @ self.weights["second"]))


class Cnn(Training):
    """Two 3 by 3 convolutions with ReLU over small images, then the mean over all positions."""

    flops_per_byte = 15

    def prepare(self) -> None:
        width = self.size(cpu=16, gpu=256)
        self.build(self.random(2 * width, 24, 24, 3), width, first=(3, 3, 3, width), second=(3, 3, width, width))

    def features(self, inputs: Floats) -> Floats:
        for name in ("first", "second"):
            patches = sliding_window_view(inputs, (3, 3), axis=(1, 2))
            inputs = np.maximum(0, np.einsum("nhwcij,ijco->nhwo", patches, self.weights[name], optimize=True))
        return np.asarray(inputs.mean(axis=(1, 2)))


class Transformer(Training):
    """One block: four heads of self-attention and a feed-forward layer, each with a residual connection."""

    flops_per_byte = 10
    heads = 4

    def prepare(self) -> None:
        width = self.size(cpu=128, gpu=1024) // self.heads * self.heads
        attention = dict.fromkeys(("query", "key", "value", "mix"), (width, width))
        inputs = self.random(max(CHECKED_ROWS, width // 16), width // 2, width)
        self.build(inputs, width, **attention, up=(width, 4 * width), down=(4 * width, width))

    def features(self, inputs: Floats) -> Floats:
        w = self.weights
        query, key, value = (
            (inputs @ w[n]).reshape(*inputs.shape[:2], self.heads, -1) for n in ("query", "key", "value")
        )
        scores = np.einsum("nqhd,nkhd->nhqk", query, key, optimize=True) / math.sqrt(query.shape[-1])
        attended = np.einsum("nhqk,nkhd->nqhd", np.exp(_log_softmax(scores)), value, optimize=True)
        hidden = inputs + attended.reshape(inputs.shape) @ w["mix"]
        return np.asarray((hidden + np.maximum(0, hidden @ w["up"]) @ w["down"]).mean(axis=1))
