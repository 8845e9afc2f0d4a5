"""Finds out when a framework's asynchronous work is done, without importing any framework."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable, Iterator, Mapping
from functools import cache
from typing import Any

_LARGEST_COPY = 4096  # elements that may be fetched from a device only to learn that they are ready


def leaves(value: Any) -> Iterator[Any]:
    """Yield the arrays in a nest of containers."""
    if hasattr(value, "shape") and hasattr(value, "dtype"):
        yield value
    elif isinstance(value, (Mapping, list, tuple)):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from leaves(item)
    elif tree_util := sys.modules.get("jax.tree_util"):
        yield from (leaf for leaf in tree_util.tree_leaves(value) if hasattr(leaf, "shape") and hasattr(leaf, "dtype"))


@cache
def _first_element() -> Callable[[Any], Any]:
    jit = sys.modules["jax"].jit
    return getattr(jit, "unwatched", jit)(lambda array: array[(0,) * array.ndim].copy())  # type: ignore[no-any-return]


def _waiter(array: Any) -> Callable[[], object] | None:
    if hasattr(array, "addressable_data") and array.size:
        # The next step may be given this buffer to overwrite, so wait on a token that depends on it.
        return _first_element()(array.addressable_data(0)).block_until_ready  # type: ignore[no-any-return]
    if getattr(array, "is_cuda", False):
        return cuda_waiter()
    if type(array).__name__ == "EagerTensor" and "CPU" not in array.backing_device:
        small = array if math.prod(array.shape) <= _LARGEST_COPY else array[(0,) * len(array.shape)]
        return small.numpy  # type: ignore[no-any-return]
    return None


def cuda_waiter() -> Callable[[], object] | None:
    """Return a call that waits for what PyTorch has put on the current stream so far."""
    cuda = sys.modules["torch"].cuda
    if not cuda.is_initialized() or cuda.is_current_stream_capturing():
        return None
    event = cuda.Event(blocking=True)
    event.record()
    return event.synchronize  # type: ignore[no-any-return]


def waiter(result: Any) -> Callable[[], object] | None:
    """Return a call that waits until `result` is ready; None if it is ready already, or if we cannot tell."""
    try:
        return next(filter(None, map(_waiter, leaves(result))), None)
    except Exception:  # the probe must never be the reason that a job fails
        return None


def wait_for(result: Any) -> None:
    """Block until all of `result` is ready, letting the framework's errors through."""
    arrays = list(leaves(result))
    for array in arrays:
        if hasattr(array, "block_until_ready"):
            array.block_until_ready()
    if wait := waiter([array for array in arrays if not hasattr(array, "block_until_ready")]):
        wait()
