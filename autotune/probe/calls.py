"""Reports a script's top-level calls into its framework. The tuner finds the steps among them."""

from __future__ import annotations

import functools
import itertools
import math
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

from autotune import probe
from autotune.probe import completion

_MOST_NAMESAKES = 8
_MOST_BATCH_ARRAYS = 8
_MOST_SHAPES = 5000
_seen: set[str] = set()
_sizes: dict[str, int] = {}


class _Depth(threading.local):
    inside = False
    """Whether this thread is within a watched call."""


this_thread = _Depth()


class Namesakes:
    """Numbers the living objects that share a name, as a GAN's two optimizers do: "Adam", "Adam #2"."""

    def __init__(self) -> None:
        self._known: dict[str, list[weakref.ref[Any]]] = {}

    def name(self, name: str, owner: object) -> str:
        """Return the name with its owner's number. A new owner takes the place of one that has gone."""
        known = self._known.setdefault(name, [])
        places = [place for place, each in enumerate(known) if each() is owner]
        if not places:
            places = [place for place, each in enumerate(known) if each() is None] or [len(known)]
            if places[0] == _MOST_NAMESAKES:
                return name
            known[places[0] : places[0] + 1] = [weakref.ref(owner)]
        return f"{name} #{places[0] + 1}" if places[0] else name


def name_of(function: Any) -> str:
    """Name a function as its author would."""
    while isinstance(function, functools.partial):
        function = function.func
    name = getattr(function, "__name__", type(function).__name__)
    code = getattr(function, "__code__", None)
    return f"lambda@{code.co_firstlineno}" if code and name == "<lambda>" else str(name)


def _batch_arrays(args: Any, kwargs: Any) -> Iterator[Any]:
    """Yield a call's arrays, and those in its small flat containers. Weights are nested deeper, and left out."""
    for argument in itertools.islice((*args, *kwargs.values()), _MOST_BATCH_ARRAYS):
        if not isinstance(argument, (dict, list, tuple)):
            yield argument
        elif len(argument) <= _MOST_BATCH_ARRAYS:
            yield from argument.values() if isinstance(argument, dict) else argument


def report(kind: str, name: str, inputs: Any, size: int, result: Any) -> None:
    """Report a call once its result is ready: with the shapes of its first inputs, and any change of its size."""
    if name not in _seen:
        _seen.add(name)
        arrays = itertools.islice(completion.leaves(inputs), _MOST_SHAPES)
        probe.emit("shapes", [name, sorted({f"{array.dtype}{list(array.shape)}" for array in arrays})])
    if size != _sizes.get(name, 0):
        _sizes[name] = size
        probe.emit("size", [name, size])
    probe.emit(kind, name, result)


def call_and_report(name: str, function: Any, args: Any, kwargs: Any, is_real: Callable[[Any], bool]) -> Any:
    """Call a watched function and report the call, unless it is inside another one or only being traced."""
    if this_thread.inside:
        return function(*args, **kwargs)
    this_thread.inside = True
    try:
        result = function(*args, **kwargs)
        with suppress(Exception):  # the probe must never be the reason that a job fails
            if probe.is_heard() and is_real(result):
                report("call", name, (args, kwargs), _elements(args, kwargs), result)
        return result
    finally:
        this_thread.inside = False


def _elements(args: Any, kwargs: Any) -> int:
    try:
        return int(sum(math.prod(array.shape) for array in _batch_arrays(args, kwargs) if hasattr(array, "shape")))
    except (TypeError, ValueError):  # a ragged or unknown dimension
        return 0


def watch_function(owner: Any, attribute: str, naming: Callable[[Any], str], is_real: Callable[[Any], bool]) -> None:
    """Replace a function or method with one that reports its calls, each named after its first argument."""
    original = getattr(owner, attribute)

    @functools.wraps(original)
    def watched(*args: Any, **kwargs: Any) -> Any:
        return call_and_report(naming(args[0]) if args else attribute, original, args, kwargs, is_real)

    setattr(owner, attribute, watched)


def note_keras_backend(keras: Any) -> None:
    """Report which framework Keras runs on. That framework's calls are the steps."""
    probe.emit("framework", ["keras_backend", keras.config.backend()])
