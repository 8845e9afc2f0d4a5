"""The values that knobs take: settings, and the range that a device offers."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from autotune.errors import InputError

Value = float | str
Setting = Mapping[str, Value]
"""Values by knob name. A knob that is left out stays as it was found."""


def part_of(name: str) -> str:
    """Return the part of the machine, "gpu" or "cpu", that a knob or an energy domain belongs to."""
    return "gpu" if name.startswith("gpu") else "cpu"


def tidy(number: float) -> float:
    """Round a number to three decimals, and make a whole one an int, so that it prints without ".0"."""
    return int(number) if float(number).is_integer() else round(number, 3)


@dataclass(frozen=True)
class Range:
    """The values that a knob takes. Numbers ascend; a continuous range takes any value between its ends."""

    values: tuple[Value, ...]
    start: Value
    continuous: bool = False

    @classmethod
    def spanning(cls, low: float, high: float, start: float, step: float) -> "Range":
        """Build a continuous range that lists both ends, the start, and round values between them.

        Those are at most about 25, `step` or a multiple of it apart.
        """
        step *= next((n for n in (1, 2, 5, 10, 20, 50) if (high - low) / (step * n) <= 26), 100)
        between = (n * step for n in range(int(low // step) + 1, int(high // step) + 1))
        ends = {low, high, min(max(start, low), high)}
        return cls(tuple(sorted(tidy(value) for value in {*ends, *between})), tidy(start), continuous=True)

    @classmethod
    def joining(cls, ranges: "Iterable[Range]") -> "Range":
        """Merge the ranges of several devices. Words must suit all; each device takes its nearest number."""
        ranges = list(ranges)
        first, *others = ranges
        if isinstance(first.start, str):
            return cls(tuple(v for v in first.values if all(v in other.values for other in others)), first.start)
        values = sorted({value for each in ranges for value in each.values}, key=float)
        return cls(
            tuple(values), tidy(max(float(each.start) for each in ranges)) if others else first.start, first.continuous
        )

    def __contains__(self, value: object) -> bool:
        if self.continuous and isinstance(value, int | float):
            return float(self.values[0]) <= value <= float(self.values[-1])
        return value in self.values

    def nearest(self, value: Value) -> Value:
        """Return the closest value in the range. A word is returned as it is."""
        if isinstance(value, str) or value in self:
            return value
        return min(self.values, key=lambda known: abs(float(known) - value))

    def check(self, name: str, value: Value) -> None:
        """Raise InputError unless the range holds this value of the knob `name`."""
        if value not in self:
            hint = "" if isinstance(value, str) else f" The nearest value is {self.nearest(value)}."
            raise InputError(f"{name}={value} is not offered by this machine, which takes {self}.{hint}")

    def __str__(self) -> str:
        if isinstance(self.start, str) or (len(self.values) <= 5 and not self.continuous):
            return ", ".join(map(str, self.values))
        return f"{self.values[0]} to {self.values[-1]}" + ("" if self.continuous else f" in {len(self.values)} steps")
