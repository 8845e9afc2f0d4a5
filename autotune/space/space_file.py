"""Narrows the machine's ranges by a preset or a TOML file."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from autotune import paths
from autotune.config import read_toml
from autotune.errors import InputError
from autotune.hardware.knobs import UNITS, Range, Value, parse_value, tidy
from autotune.space.space import default_axis
from autotune.units import one_of, quantity

FORMAT = 1
LARGEST_FILE = 64 << 10
MOST_VALUES = 1000


def read_axes(name: str, ranges: Mapping[str, Range], missing: Mapping[str, str]) -> dict[str, list[Value]]:
    """Read the values to try for each knob from a preset or file. `missing` says why the machine lacks a knob."""
    presets = paths.bundled("search_spaces", ".toml")
    is_file = Path(name).is_file() or "/" in name or name.lower().endswith(".toml")
    path = Path(name) if is_file else presets[one_of(name, presets, "search space")]
    document = {key.strip().lower(): value for key, value in read_toml(path, LARGEST_FILE).items()}
    try:
        axes = _axes(document, ranges, missing)
    except InputError as error:
        raise InputError(f"{name}: {error}") from None
    if not axes:
        raise InputError(f"{name} names no knob that this machine has. `autotune doctor` shows which it has.")
    return axes


def _axes(document: dict[str, Any], ranges: Mapping[str, Range], missing: Mapping[str, str]) -> dict[str, list[Value]]:
    if (version := document.pop("format", FORMAT)) not in (FORMAT, str(FORMAT)):
        raise InputError(f"format {version!r} is unknown; this version reads format {FORMAT}. Upgrade autotune.")
    skip_missing = document.pop("skip_missing", False) is True
    axes = {}
    for written, choice in document.items():
        name = one_of(written, UNITS, "knob")
        if name in axes:
            raise InputError(f"{name} is named twice. Keep one.")
        if name in ranges:
            axes[name] = _axis(name, choice, ranges[name])
        elif not skip_missing:
            raise InputError(f"{name} is not available: {missing.get(name, 'this machine lacks it.')} Or remove it.")
    return axes


def _value(name: str, written: object, known: Range) -> Value:
    if isinstance(written, str) and written.strip().endswith("%") and not isinstance(known.start, str):
        return known.nearest(tidy(round(known.start * quantity(written, "%", name))))
    return parse_value(name, written)


def _axis(name: str, choice: object, known: Range) -> list[Value]:
    if isinstance(choice, str) and choice.strip().lower() == "all":
        return default_axis(name, known)
    if isinstance(choice, dict):
        choice = {one_of(key, ("min", "max", "step", "values"), f"key of {name}"): v for key, v in choice.items()}
        if "values" not in choice:
            return _between(name, choice, known) if choice else default_axis(name, known)
        if len(choice) > 1:
            raise InputError(f"{name} has both values and bounds. Keep one of the two.")
        choice = choice["values"]
    listed = choice if isinstance(choice, list) else [choice]
    if not 0 < len(listed) <= MOST_VALUES:
        raise InputError(f"{name} lists {len(listed)} values. List between 1 and {MOST_VALUES}.")
    values = [_value(name, written, known) for written in listed]
    for value in values:
        known.check(name, value)
    return sorted(set(values))


def _between(name: str, bounds: Mapping[str, object], known: Range) -> list[Value]:
    if isinstance(known.start, str):
        raise InputError(f"{name} takes words, not bounds. List some of: {known}.")
    whole = Range(known.values, known.start, continuous=True)
    low = float(_value(name, bounds.get("min", known.values[0]), known))
    high = float(_value(name, bounds.get("max", max(known.start, low)), known))
    for bound in (low, high):
        whole.check(name, tidy(bound))
    values = [*known.values, *([tidy(low), tidy(high)] if known.continuous else [])]
    if "step" in bounds:
        step = float(parse_value(name, bounds["step"]))
        if not step or (high - low) / step >= MOST_VALUES:
            raise InputError(f"The step of {name} gives more than {MOST_VALUES} values. Make it larger.")
        values = [known.nearest(tidy(low + i * step)) for i in range(int((high - low) / step + 1e-9) + 1)]
    if not (inside := sorted({value for value in values if low <= float(value) <= high})):
        raise InputError(f"{name} has no value from {tidy(low)} to {tidy(high)}. This machine takes {known}.")
    return inside
