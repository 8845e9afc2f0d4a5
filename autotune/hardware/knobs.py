"""The vocabulary of settings, and the interface that every knob implements."""

import os
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import final

from autotune.errors import InputError, MachineError
from autotune.units import one_of, quantity

Value = float | str
Setting = Mapping[str, Value]
"""Values by knob name. A knob that is left out stays as it was found."""
State = list[int | str]
"""What a device holds for one knob, in its own units: enough to put it back exactly."""

# Unit by knob name; None for a choice of words. The order is the order of writing: the turbo switch moves the
# highest frequency, and a change of governor alters the energy preference.
UNITS: dict[str, str | None] = {
    "gpu_mem_clock_mhz": "MHz",
    "gpu_clock_mhz": "MHz",
    "gpu_cap_w": "W",
    "cpu_boost": None,
    "cpu_governor": None,
    "cpu_epp": None,
    "cpu_freq_mhz": "MHz",
    "cpu_uncore_mhz": "MHz",
    "cpu_cap_w": "W",
    "dram_cap_w": "W",
    "cpu_cores": "",
}
MOVES = {"cpu_boost": "cpu_freq_mhz", "cpu_governor": "cpu_epp"}
"""Writing the first knob of each pair changes what the second one shows."""


def part_of(name: str) -> str:
    """Whether a knob or an energy domain belongs to the "gpu" or the "cpu" side of the machine."""
    return "gpu" if name.startswith("gpu") else "cpu"


def parse_value(name: str, written: object) -> Value:
    if (unit := UNITS[name]) is None:
        if not re.fullmatch(r"\w{1,40}", word := str(written).strip().lower(), re.ASCII):
            raise InputError(f"{name} cannot be {written!r}. It takes one word; `autotune doctor` lists them.")
        return {"true": "on", "false": "off"}.get(word, word)
    return tidy(quantity(written, unit, name))


def parse_setting(written: Mapping[str, object]) -> dict[str, Value]:
    """Validates names and values from outside: typed, read from a file or found in a store."""
    named = {one_of(name, UNITS, "knob"): value for name, value in written.items()}
    return {name: parse_value(name, named[name]) for name in UNITS if name in named}


def tidy(number: float) -> float:
    return int(number) if float(number).is_integer() else round(number, 3)


def describe(setting: Setting) -> str:
    return " ".join(f"{name}={setting[name]}" for name in UNITS if name in setting) or "the starting setting"


def read_only() -> bool:
    return os.environ.get("AUTOTUNE_READ_ONLY", "").strip().lower() not in ("", "0", "false", "no")


def require_writable() -> None:
    if read_only():
        raise KnobRefusedError("AUTOTUNE_READ_ONLY is set, so nothing may be changed. Unset it to tune.")


class KnobRefusedError(MachineError):
    """The machine does not let this knob be set: no permission, a firmware lock, no support."""

    def __init__(self, reason: str, knob: str | None = None) -> None:
        super().__init__(reason, knob)
        self.reason, self.knob = reason, knob

    def __str__(self) -> str:
        return self.reason


@dataclass(frozen=True)
class Range:
    """The values that a knob takes. Numbers ascend; a continuous range takes any value between its ends."""

    values: tuple[Value, ...]
    start: Value
    continuous: bool = False

    @classmethod
    def spanning(cls, low: float, high: float, start: float, step: float) -> "Range":
        """Both ends, and round values between them: at most about 25, `step` or a multiple of it apart."""
        step *= next((n for n in (1, 2, 5, 10, 20, 50) if (high - low) / (step * n) <= 26), 100)
        between = (n * step for n in range(int(low // step) + 1, int(high // step) + 1))
        ends = {low, high, min(max(start, low), high)}
        return cls(tuple(sorted(tidy(value) for value in {*ends, *between})), tidy(start), continuous=True)

    @classmethod
    def joining(cls, ranges: "Iterable[Range]") -> "Range":
        """One range for several devices. Words must suit all; each device takes its nearest number."""
        first, *others = ranges = list(ranges)
        if isinstance(first.start, str):
            return cls(tuple(v for v in first.values if all(v in other.values for other in others)), first.start)
        values = sorted({value for each in ranges for value in each.values}, key=float)
        return cls(
            tuple(values), max(float(each.start) for each in ranges) if others else first.start, first.continuous
        )

    def __contains__(self, value: object) -> bool:
        if self.continuous and isinstance(value, int | float):
            return float(self.values[0]) <= value <= float(self.values[-1])
        return value in self.values

    def nearest(self, value: Value) -> Value:
        if isinstance(value, str) or value in self:
            return value
        return min(self.values, key=lambda known: abs(float(known) - value))

    def check(self, name: str, value: Value) -> None:
        if value not in self:
            hint = "" if isinstance(value, str) else f" The nearest value is {self.nearest(value)}."
            raise InputError(f"{name}={value} is not offered by this machine, which takes {self}.{hint}")

    def __str__(self) -> str:
        if isinstance(self.start, str) or (len(self.values) <= 5 and not self.continuous):
            return ", ".join(map(str, self.values))
        return f"{self.values[0]} to {self.values[-1]}" + ("" if self.continuous else f" in {len(self.values)} steps")


class Knob(ABC):
    """One setting of one device. Making a knob changes nothing, and only the guard calls the methods that write."""

    name: str
    device: str
    """Identifies the device to every user of the host; locks and journal entries carry it."""
    range: Range
    settle_s = 0.1
    """How long the hardware needs before a new value shows in its power."""
    readable = True
    """False for a clock lock, which can only be reset."""

    @abstractmethod
    def read(self) -> State: ...

    @final
    def write(self, value: Value) -> None:
        require_writable()
        self._write(value)

    @final
    def restore(self, state: State) -> None:
        require_writable()
        self._restore(state)

    @final
    def probe(self) -> None:
        """Raises Refused unless the knob can be set. Leaves it as it is."""
        require_writable()
        self._probe()

    def own_part(self, state: State) -> State:
        """The part of a state by which to tell whether someone else has written."""
        return state

    def state_to_save(self, unmoved: State, now: State) -> State:
        """Chooses the state to restore, of those shown before and after the knob that moves this one was written."""
        return now

    def accepts(self, state: State) -> bool:
        """Whether a state from a journal has the form of this knob's."""
        now = self.read()
        return len(state) == len(now) and all(
            type(old) is type(new) and (old in self.range if isinstance(old, str) else old >= 0)
            for old, new in zip(state, now, strict=True)
        )

    @abstractmethod
    def _write(self, value: Value) -> None: ...

    @abstractmethod
    def _restore(self, state: State) -> None: ...

    @abstractmethod
    def _probe(self) -> None: ...
