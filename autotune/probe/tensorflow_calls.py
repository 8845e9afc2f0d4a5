"""Watches TensorFlow: the calls of each `tf.function`."""

from __future__ import annotations

from typing import Any

from autotune.probe import calls


def watch(tf: Any) -> None:
    """Report top-level calls. Functions that share a name, as Keras's for training and evaluation do, are numbered."""
    namesakes = calls.Namesakes()
    calls.watch_function(
        type(tf.function(lambda: None)),
        "__call__",
        lambda called: namesakes.name(calls.name_of(called.python_function), called),
        lambda _: tf.executing_eagerly(),
    )
