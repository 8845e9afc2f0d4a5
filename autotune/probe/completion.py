"""Finds out when a framework's asynchronous work is done, without importing any framework."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import nullcontext
from functools import cache
from typing import Any, NamedTuple

_LARGEST_COPY = 4096  # elements that may be fetched from a device only to learn that they are ready


class Wait(NamedTuple):
    """A call that blocks until a result is ready."""

    until_ready: Callable[[], object]
    drains_queue: bool = False
    """Whether it also waits for all the work that was dispatched by the time it is called."""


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
def first_element() -> Callable[[Any], Any]:
    """Return a jitted function that copies one element of a JAX array."""
    return sys.modules["jax"].jit(lambda array: array[(0,) * array.ndim].copy())  # type: ignore[no-any-return]


def _jax_wait(array: Any) -> Wait:
    """Wait on a token that depends on the array, as the next step may be given its buffer to overwrite."""
    jax = sys.modules["jax"]
    # The token is made on one device, which the script's mesh would forbid.
    with jax.set_mesh(None) if hasattr(jax, "set_mesh") else nullcontext(), jax.log_compiles(False):
        return Wait(first_element()(array.addressable_data(0)).block_until_ready)


def _tensorflow_wait(tensor: Any) -> Wait:
    """Wait by a copy to the host. TensorFlow orders that after all that its GPU's stream holds when it is asked for."""
    small = tensor if math.prod(tensor.shape) <= _LARGEST_COPY else tensor[(0,) * len(tensor.shape)]
    return Wait(small.numpy, drains_queue=True)


def _cuda_wait(device: Any) -> Wait | None:
    """Wait for what PyTorch has put on a device's current stream so far."""
    cuda = sys.modules["torch"].cuda
    with cuda.device(device):
        if cuda.is_current_stream_capturing():
            return None
        event = cuda.Event(blocking=True)
        event.record()

    def until_ready() -> None:
        with cuda.device(device):  # else a new thread's first call would open a context on GPU 0
            event.synchronize()

    return Wait(until_ready)


def _wait(array: Any) -> Wait | None:
    if hasattr(array, "is_cuda"):
        return _cuda_wait(array.device) if array.is_cuda else None
    if hasattr(array, "addressable_data") and array.size:
        return _jax_wait(array)
    if type(array).__name__ == "EagerTensor" and "CPU" not in array.backing_device:
        return _tensorflow_wait(array)
    return None


def wait_of(result: Any) -> Wait | None:
    """Return the wait for a result: a nest of arrays, or a CUDA stream. None if it is ready already."""
    if hasattr(result, "cuda_stream"):
        return _cuda_wait(result.device)
    return next(filter(None, map(_wait, leaves(result))), None)


def wait_for(result: Any) -> None:
    """Block until all of `result` is ready, letting the framework's errors through."""
    arrays = list(leaves(result))
    for array in arrays:
        if hasattr(array, "block_until_ready"):
            array.block_until_ready()
        elif wait := _wait(array):
            wait.until_ready()
