"""Starts watching each framework that an unedited script imports."""

from __future__ import annotations

import importlib
import importlib.util
import sys
from contextlib import suppress
from importlib.machinery import ModuleSpec
from types import ModuleType

from autotune import probe

_FRAMEWORKS = ("jax", "tensorflow", "torch", "keras")
_WATCHERS = {
    "jax": ("jax_calls", "watch"),
    "tensorflow": ("tensorflow_calls", "watch"),
    "keras": ("calls", "note_keras_backend"),
    "torch": ("torch_calls", "watch"),
    "torch._dynamo": ("torch_calls", "watch_compilations"),
    "torch._inductor.output_code": ("torch_calls", "watch_compiled_graphs"),
}
"""For a module of a framework: the probe's file and function that are given it, once it is imported."""


def _watch(module: ModuleType) -> None:
    with suppress(Exception):  # on a version that we do not know, the script runs without steps
        if module.__name__ in _FRAMEWORKS:
            probe.emit("framework", [module.__name__, str(module.__version__)])
        file, function = _WATCHERS[module.__name__]
        getattr(importlib.import_module(f"autotune.probe.{file}"), function)(module)


class _Finder:
    """Runs a watcher right after its module has been imported."""

    def __init__(self) -> None:
        self._finding: set[str] = set()

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        if name not in _WATCHERS or name in self._finding or name in sys.modules:
            return None
        self._finding.add(name)
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._finding.discard(name)
        if spec and (loader := spec.loader):

            def execute_and_watch(module: ModuleType) -> None:
                del loader.exec_module
                loader.exec_module(module)
                _watch(module)

            loader.exec_module = execute_and_watch  # type: ignore[method-assign]
        return spec


def install() -> None:
    """Watch each supported framework from the moment it is imported."""
    sys.meta_path.insert(0, _Finder())
