"""Parses quantities and names as people write them: 250W, 1.2 GHz, 5%, 10min."""

import difflib
import math
import re
from collections.abc import Iterable

from autotune.errors import InputError

# The exponents of time and of power. Energy is time by power, so EDP is time squared by power.
SAMPLERS = ("surrogate", "tpe", "random", "grid")
OBJECTIVES = {"edp": (2, 1), "ed2p": (3, 1), "energy": (1, 1), "time": (1, 0)}

_SCALES: dict[str, dict[str, float]] = {
    "W": {"": 1, "w": 1, "watt": 1, "watts": 1, "kw": 1e3},
    "MHz": {"": 1, "mhz": 1, "ghz": 1e3, "khz": 1e-3},
    "s": {"": 1, "ms": 1e-3, "s": 1, "sec": 1, "m": 60, "min": 60, "h": 3600, "d": 86400},
    "%": {"": 1, "%": 0.01},
    "": {"": 1},
}
_EXAMPLES = {
    "W": "250 or 250W",
    "MHz": "1200 or 1.2GHz",
    "s": "90s, 10min or 2h",
    "%": "5% or 0.05",
    "": "a plain number",
}
_QUANTITY = re.compile(r"\s*\+?((?:\d+\.?\d*|\.\d+)(?:e[+-]?\d+)?)\s*([a-z%]*)\s*", re.ASCII)


def quantity(written: object, unit: str, what: str) -> float:
    """Parse a non-negative amount in `unit`, or a share for "%". `what` names the option in the error."""
    match = _QUANTITY.fullmatch(" ".join(str(written).lower().split()))
    if not match or match[2] not in _SCALES[unit] or not math.isfinite(float(match[1]) * 1e6):
        raise InputError(f"{what} cannot be {written!r}. Write it as {_EXAMPLES[unit]}.")
    if unit == "%" and not match[2] and float(match[1]) >= 1:
        raise InputError(f"{what} {written} is ambiguous. Write {match[1]}% for a percentage.")
    return round(float(match[1]) * _SCALES[unit][match[2]], 9)


def one_of(written: object, known: Iterable[str], what: str) -> str:
    """Return the known name that was meant, in any letter case. A near miss gets a suggestion in the error."""
    names = {name.lower(): name for name in known}
    wanted = str(written).strip().lower()
    for spelling in (wanted, wanted.replace("-", "_"), wanted.replace("_", "-")):
        if spelling in names:
            return names[spelling]
    near = difflib.get_close_matches(wanted, names, n=1)
    hint = f" Did you mean {names[near[0]]}?" if near else ""
    raise InputError(f"Unknown {what} {written!r}.{hint} Choose from: {', '.join(names.values())}.")
