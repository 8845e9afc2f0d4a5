"""Parses quantities and names as people write them: 250W, 1.2 GHz, 5%, 10min."""

import difflib
import math
import re
from collections.abc import Iterable

from autotune.errors import InputError

SAMPLERS = ("surrogate", "tpe", "random", "grid")
# The exponents of time and of power. Energy is time by power, so EDP is time squared by power.
OBJECTIVES = {"edp": (2, 1), "ed2p": (3, 1), "energy": (1, 1), "time": (1, 0), "cost": (1, 1)}

_SCALES: dict[str, dict[str, float]] = {
    "W": {"": 1, "w": 1, "watt": 1, "watts": 1, "kw": 1e3, "mw": 1e6},
    "MHz": {"": 1, "mhz": 1, "ghz": 1e3, "khz": 1e-3},
    "s": {"": 1, "ms": 1e-3, "s": 1, "sec": 1, "m": 60, "min": 60, "h": 3600, "d": 86400},
    "%": {"": 1, "%": 0.01},
    "": {"": 1},
}
_EXAMPLES = {
    "W": "250, 250W or 1.5kW",
    "MHz": "1200 or 1.2GHz",
    "s": "90s, 10min, 1h30m or 00:20:00",
    "%": "5% or 0.05",
    "": "a plain number",
}
_QUANTITY = re.compile(r"\s*\+?((?:\d+\.?\d*|\.\d+)(?:e[+-]?\d+)?)\s*([a-z%]*)\s*", re.ASCII)
_CLOCK_TIME = re.compile(r"(?:(\d{1,9})-)?(\d{1,9}):([0-5]\d):([0-5]\d)", re.ASCII)  # as Slurm writes it
_IN_PARTS = re.compile(r"(?:(\d{1,9}) ?d ?)?(?:(\d{1,9}) ?h ?)?(?:(\d{1,9}) ?m(?:in)? ?)?(?:(\d{1,9}) ?s)?", re.ASCII)


def _in_seconds(text: str) -> str:
    """Rewrite a duration in several parts, such as 1h30m or 00:20:00, as seconds. Other text stays as it is."""
    if not text or not (match := _CLOCK_TIME.fullmatch(text) or _IN_PARTS.fullmatch(text)):
        return text
    days, hours, minutes, seconds = (int(part or 0) for part in match.groups())
    return str(((24 * days + hours) * 60 + minutes) * 60 + seconds)


def quantity(written: object, unit: str, what: str) -> float:
    """Parse a non-negative amount in `unit`, or a share for "%". `what` names the option in the error."""
    text = " ".join(str(written).lower().split())
    match = _QUANTITY.fullmatch(_in_seconds(text) if unit == "s" else text)
    if not match or "mW" in str(written) or match[2] not in _SCALES[unit] or not math.isfinite(float(match[1]) * 1e6):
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


def require_prices(objective: object, price: float | None, gpu_hour_price: float | None) -> None:
    """Raise if the objective is cost, and a price is missing."""
    if objective == "cost" and (not price or gpu_hour_price is None):
        raise InputError(
            "The objective cost needs a price above 0 for one kWh, and one for a GPU's hour. "
            "Give them as in --price 0.25 --gpu-hour-price 2, or under [tool.autotune] in pyproject.toml."
        )


def counted(number: int, one: str, many: str = "") -> str:
    """Write a number with its noun, as in "1 study" or "3 trials"."""
    return f"{number} {one if number == 1 else many or one + 's'}"


def title_of(objective: str) -> str:
    """Write an objective's name as it stands in a sentence."""
    return {"edp": "EDP", "ed2p": "ED2P", "custom": "objective"}.get(objective, objective)
