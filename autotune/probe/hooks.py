"""Watches the top-level calls of an unedited script, from the moment it imports a framework."""

from __future__ import annotations

import functools
import importlib.util
import itertools
import math
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from importlib.machinery import ModuleSpec
from types import MethodType, ModuleType
from typing import Any

from autotune import probe
from autotune.probe import completion

_MOST_NAMESAKES = 8
_MOST_BATCH_ARRAYS = 8
_local = threading.local()
_seen: set[str] = set()
_sizes: dict[str, int] = {}


def _emit(kind: str, detail: object = None, wait: Callable[[], object] | None = None) -> None:
    if channel := probe.connection():
        channel.emit(kind, detail, wait)


def _name_of(function: Any) -> str:
    while isinstance(function, functools.partial):
        function = function.func
    name = getattr(function, "__name__", type(function).__name__)
    code = getattr(function, "__code__", None)
    return f"lambda@{code.co_firstlineno}" if code and name == "<lambda>" else str(name)


def _report(name: str, arguments: Any, wait: Callable[[], object] | None) -> None:
    if name not in _seen:
        _seen.add(name)
        with suppress(Exception):
            arrays = itertools.islice(completion.leaves(arguments), 5000)
            _emit("shapes", [name, sorted({f"{array.dtype}{list(array.shape)}" for array in arrays})])
    if (size := _batch_size(arguments)) != _sizes.get(name, 0):
        _sizes[name] = size
        _emit("size", [name, size])
    _emit("call", name, wait)


def _batch_size(arguments: Any) -> int:
    """Count the elements of a call's arrays and small flat containers. Weights are nested deeper, and left out."""
    size = 0
    with suppress(Exception):
        args, kwargs = arguments if isinstance(arguments, tuple) else ((), {})
        for argument in itertools.islice((*args, *kwargs.values()), _MOST_BATCH_ARRAYS):
            parts = argument.values() if isinstance(argument, dict) else argument
            parts = parts if isinstance(argument, (dict, list, tuple)) else [argument]
            if len(parts) <= _MOST_BATCH_ARRAYS:
                size += sum(math.prod(part.shape) for part in parts if hasattr(part, "shape"))
    return size


def _call(name: str, function: Any, args: Any, kwargs: Any, is_real: Callable[[Any], bool]) -> Any:
    """Call a watched function and report the call, unless it is inside another one or only being traced."""
    if getattr(_local, "inside", False):
        return function(*args, **kwargs)
    _local.inside = True
    try:
        result = function(*args, **kwargs)
        channel = probe.connection()
        if channel and channel.open and is_real(result):
            _report(name, (args, kwargs), completion.waiter(result))
        return result
    finally:
        _local.inside = False


def _is_concrete(result: Any) -> bool:
    tracer = sys.modules["jax"].core.Tracer
    return not isinstance(next(completion.leaves(result), None), tracer)


class _Jitted:
    """Stands for a jitted function in every way, and reports its calls."""

    def __init__(self, jitted: Any) -> None:
        functools.update_wrapper(self, jitted)
        self._autotune_jitted = jitted
        self._autotune_name = _name_of(getattr(jitted, "__wrapped__", jitted))

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return _call(self._autotune_name, self._autotune_jitted, args, kwargs, _is_concrete)

    def __get__(self, instance: object, owner: object = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_autotune_jitted"), name)

    def __reduce__(self) -> Any:
        return _Jitted, (self._autotune_jitted,)


def _watching(transform: Any) -> Any:
    @functools.wraps(transform)
    def watched(*args: Any, **kwargs: Any) -> Any:
        made = transform(*args, **kwargs)
        if args or "fun" in kwargs:
            return _Jitted(made)
        return lambda function: _Jitted(made(function))  # used as @jax.jit(static_argnums=...)

    watched.unwatched = transform  # type: ignore[attr-defined]
    return watched


def _watch(owner: Any, attribute: str, name_of: Callable[[Any], str], is_real: Callable[[Any], bool]) -> None:
    """Replace a function or method with one that reports its calls, each named after its first argument."""
    original = getattr(owner, attribute)

    @functools.wraps(original)
    def watched(*args: Any, **kwargs: Any) -> Any:
        return _call(name_of(args[0]) if args else attribute, original, args, kwargs, is_real)

    setattr(owner, attribute, watched)


def _hook_jax(jax: Any) -> None:
    jax.jit, jax.pmap = _watching(jax.jit), _watching(jax.pmap)
    jax.monitoring.register_event_duration_secs_listener(
        lambda event, *_, **__: _emit("compile") if "backend_compile" in event else None
    )
    _watch(jax.lax, "scan", lambda body: f"scan({_name_of(body)})", _is_concrete)
    _watch(jax.stages.Compiled, "__call__", lambda _: "compiled function", _is_concrete)


def _hook_tensorflow(tf: Any) -> None:
    function = type(tf.function(lambda: None))
    namesakes: dict[str, list[int]] = {}

    def name_of(called: Any) -> str:
        """Number the functions that share a name, as Keras's for training and evaluation do."""
        name = _name_of(called.python_function)
        known = namesakes.setdefault(name, [])
        if id(called) not in known and len(known) < _MOST_NAMESAKES:
            known.append(id(called))
        return f"{name} #{known.index(id(called)) + 1}" if id(called) in known[1:] else name

    _watch(function, "__call__", name_of, lambda _: tf.executing_eagerly())


def _hook_torch(torch: Any) -> None:
    def after_step(optimizer: Any, *_: Any) -> None:
        with suppress(Exception):
            _report(f"{type(optimizer).__name__}.step", optimizer.param_groups[0]["params"], completion.cuda_waiter())

    register = sys.modules["torch.optim.optimizer"].register_optimizer_step_post_hook
    register(torch.compiler.disable(after_step) if "torch._dynamo" in sys.modules else after_step)


_HOOKS: dict[str, Callable[[Any], None]] = {
    "jax": _hook_jax,
    "tensorflow": _hook_tensorflow,
    "torch": _hook_torch,
    "keras": lambda keras: _emit("framework", ["keras_backend", keras.config.backend()]),
}


class _Finder:
    """Runs a hook right after its framework has been imported."""

    def __init__(self) -> None:
        self._finding: set[str] = set()

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        if name not in _HOOKS or name in self._finding:
            return None
        self._finding.add(name)
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._finding.discard(name)
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def execute_and_hook(module: ModuleType) -> None:
                execute(module)
                with suppress(Exception):  # on a version that we do not know, the script runs without steps
                    _emit("framework", [name, str(module.__version__)])
                    _HOOKS[name](module)

            spec.loader.exec_module = execute_and_hook  # type: ignore[method-assign]
        return spec


def install() -> None:
    """Watch each supported framework from the moment it is imported."""
    sys.meta_path.insert(0, _Finder())
