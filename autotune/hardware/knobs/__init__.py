"""The knobs that autotune knows, one file each, and the parsing and printing of their settings.

Each file in this folder is named after its knob, and defines a `KnobSpec` called `SPEC`. All are loaded on import,
on any system, so they and the drivers that they use must not touch a device or import pynvml until they are called.
"""

import importlib
import pkgutil
import re
from collections.abc import Mapping
from typing import TypeVar, cast

from autotune.errors import InputError
from autotune.hardware import positions
from autotune.hardware.device_knob import Knob, KnobRefusedError, State, read_only, require_writable
from autotune.hardware.effects import Effect
from autotune.hardware.knob_spec import KnobSpec
from autotune.hardware.values import Range, Setting, Value, part_of, tidy
from autotune.units import one_of, quantity

__all__ = [
    "MOVES",
    "SPECS",
    "UNITS",
    "Knob",
    "KnobRefusedError",
    "Range",
    "Setting",
    "State",
    "Value",
    "describe",
    "knobs_with",
    "parse_setting",
    "parse_value",
    "part_of",
    "read_only",
    "require_writable",
    "tidy",
]

E = TypeVar("E", bound=Effect)
_PLAIN_BELOW = 1e15


def _load(name: str) -> KnobSpec:
    spec = getattr(importlib.import_module(f"{__name__}.{name}"), "SPEC", None)
    if not isinstance(spec, KnobSpec) or spec.name != name:
        raise ImportError(f"knobs/{name}.py must define SPEC = KnobSpec(name={name!r}, ...).")
    return spec


def _load_all() -> dict[str, KnobSpec]:
    specs = [_load(module.name) for module in pkgutil.iter_modules(__path__)]
    return {spec.name: spec for spec in sorted(specs, key=lambda spec: (spec.write_order, spec.name))}


SPECS = _load_all()
"""Every knob by name, in the order of writing."""
UNITS = {name: spec.unit for name, spec in SPECS.items()}
"""Every knob's unit, in the order of writing. None stands for a choice of words."""
MOVES = {name: spec.moves for name, spec in SPECS.items() if spec.moves}
"""Writing the first knob of each pair changes what the second one shows."""


def knobs_with(kind: type[E], part: str | None = None) -> dict[str, E]:
    """Return the knobs with this kind of effect, and their effects. `part` keeps only the "gpu" or "cpu" ones."""
    return {
        name: spec.effect
        for name, spec in SPECS.items()
        if isinstance(spec.effect, kind) and part in (None, part_of(name))
    }


def parse_value(name: str, written: object) -> Value:
    """Read one knob's value as a person may write it, such as "1.2GHz" or "On"."""
    if (unit := UNITS[name]) is None:
        if not re.fullmatch(r"\w[\w-]{0,39}", word := str(written).strip().lower(), re.ASCII):
            raise InputError(f"{name} cannot be {written!r}. It takes one word; `autotune doctor` lists them.")
        return {"true": "on", "false": "off"}.get(word, word)
    is_plain = type(written) in (int, float) and 0 <= cast(float, written) < _PLAIN_BELOW  # as in a store, by thousands
    return tidy(round(cast(float, written), 9) if is_plain else quantity(written, unit, name))


def parse_setting(written: Mapping[str, object]) -> dict[str, Value]:
    """Validate names and values from outside: typed, read from a file or found in a store."""
    named = {name if name in UNITS else one_of(name, UNITS, "knob"): value for name, value in written.items()}
    return {name: parse_value(name, named[name]) for name in UNITS if name in named}


def describe(setting: Setting) -> str:
    """Write a setting for people to read, as in "gpu_clock_mhz=1110 gpu_cap_w=250"."""
    common, own = positions.split(setting)
    gpus_by_text: dict[str, list[int]] = {}
    for position in sorted(own):
        gpus_by_text.setdefault(describe(own[position]), []).append(position)
    of_all = " ".join(f"{name}={common[name]}" for name in UNITS if name in common)
    parts = [of_all, *(f"{text} on {positions.name_gpus(gpus)}" for text, gpus in gpus_by_text.items())]
    return "; ".join(filter(None, parts)) or "the starting setting"
