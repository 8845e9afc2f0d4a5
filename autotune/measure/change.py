"""How a setting compares with the start: ratios, with their intervals."""

from autotune.record import Record


class Ratio(Record):
    """A quantity under one setting over the same at the start, with its 95% interval."""

    ratio: float = 1.0
    low: float = 1.0
    high: float = 1.0

    def scaled(self, factor: float) -> "Ratio":
        """Multiply the ratio and both ends of its interval."""
        return Ratio(ratio=factor * self.ratio, low=factor * self.low, high=factor * self.high)

    def after(self, other: "Ratio") -> "Ratio":
        """Chain this ratio to one that it was measured against. The interval allows for the worst of both."""
        return Ratio(ratio=self.ratio * other.ratio, low=self.low * other.low, high=self.high * other.high)

    def __str__(self) -> str:
        return f"{self.ratio - 1:+.1%} ({self.low - 1:+.1%} to {self.high - 1:+.1%})"


class Change(Record):
    """What a setting does to a job."""

    edp: Ratio = Ratio()
    time: Ratio = Ratio()
    energy: Ratio = Ratio()
    objective: Ratio = Ratio()
    """What was minimised."""

    def then(self, further: "Change | None") -> "Change":
        """Add a further change, which was measured against the result of this one."""
        return Change(**{name: ratio.after(getattr(self, name)) for name, ratio in further}) if further else self
