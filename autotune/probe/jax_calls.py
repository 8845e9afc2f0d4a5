"""Watches JAX: jitted, mapped and compiled functions, and scans."""

from __future__ import annotations

import functools
import sys
from types import FunctionType, MethodType
from typing import Any

from autotune import probe
from autotune.probe import calls, completion

_own = object.__getattribute__


def _is_concrete(result: Any) -> bool:
    return not isinstance(next(completion.leaves(result), None), sys.modules["jax"].core.Tracer)


class _Jitted:
    """Reports the calls of a jitted function. Every attribute, even its class, is the function's own."""

    __slots__ = ("__weakref__", "jitted", "name")
    # From Python 3.12, `isinstance(f, jax.stages.Wrapped)` looks for these in the class.
    lower = trace = property()

    def __init__(self, jitted: Any, name: str) -> None:
        object.__setattr__(self, "jitted", jitted)
        object.__setattr__(self, "name", name)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return calls.call_and_report(_own(self, "name"), _own(self, "jitted"), args, kwargs, _is_concrete)

    def __get__(self, instance: object, owner: object = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    def __getattribute__(self, name: str) -> Any:
        return getattr(_own(self, "jitted"), name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(_own(self, "jitted"), name, value)

    def __delattr__(self, name: str) -> None:
        delattr(_own(self, "jitted"), name)

    def __repr__(self) -> str:
        return repr(_own(self, "jitted"))


def _stand_in(made: Any) -> Any:
    """Return what the script gets in place of a transformed function. A plain function stays one, for pickle's sake."""
    name = calls.name_of(getattr(made, "__wrapped__", made))
    if type(made) is not FunctionType:
        return _Jitted(made, name)

    @functools.wraps(made)
    def watched(*args: Any, **kwargs: Any) -> Any:
        return calls.call_and_report(name, made, args, kwargs, _is_concrete)

    watched.__dict__ = made.__dict__
    return watched


def _watching(transform: Any) -> Any:
    @functools.wraps(transform)
    def watched(*args: Any, **kwargs: Any) -> Any:
        made = transform(*args, **kwargs)
        if args or "fun" in kwargs:
            return _stand_in(made)
        return lambda function: _stand_in(made(function))  # used as @jax.jit(static_argnums=...)

    return watched


def _note_compilation(event: str, *_: object, **__: object) -> None:
    if "backend_compile" in event:
        probe.emit("compile")


def watch(jax: Any) -> None:
    """Report JAX's top-level calls and its compilations."""
    completion.first_element()  # jitted now, so that its calls are not watched
    jax.jit, jax.pmap = _watching(jax.jit), _watching(jax.pmap)
    jax.monitoring.register_event_duration_secs_listener(_note_compilation)
    calls.watch_function(jax.lax, "scan", lambda body: f"scan({calls.name_of(body)})", _is_concrete)
    calls.watch_function(jax.stages.Compiled, "__call__", lambda _: "compiled function", _is_concrete)
    for file in (__file__, calls.__file__):  # else exported programs and tracebacks would name our lines
        jax._src.source_info_util.register_exclusion(file)
        jax._src.traceback_util.register_exclusion(file)
