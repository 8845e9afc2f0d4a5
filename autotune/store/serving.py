"""The record of a server that `autotune serving` has followed. It is an attribute of the server's study."""

from typing import Annotated, Any, Literal

from pydantic import Field, NonNegativeFloat

from autotune.hardware.knobs import describe
from autotune.measure.traffic import Traffic
from autotune.record import Record
from autotune.store.records import Origin, StoredSetting

OBJECTIVE = "serving"
Unit = Literal["request", "token"]


class Cell(Record):
    """All that was seen under one setting at one level of load. Older traffic counts for less."""

    level: Annotated[int, Field(ge=-100, le=100)]
    setting: StoredSetting
    traffic: Traffic
    seen_s: float
    """When it was last added to, as Unix time."""


class Point(Record):
    """A stretch of serving, summed up for a table or a chart."""

    setting: StoredSetting
    """The one that was held longest."""
    seconds: NonNegativeFloat
    load: NonNegativeFloat
    power_w: float
    latencies_s: dict[str, float]
    """By the statistic that a limit is on."""
    at_s: Annotated[float, Field(ge=0, lt=1e11)] = 0.0
    """In a timeline: when the stretch began, as Unix time."""
    power_ratio: float | None = None
    """Against the start at like load, where both were measured."""

    def text(self, unit: Unit) -> str:
        """Describe the stretch in one line."""
        latencies = "".join(f", {name} about {1e3 * value_s:,.0f}ms" for name, value_s in self.latencies_s.items())
        return f"{describe(self.setting)} at {self.load:,.1f} {unit}s a second: {self.power_w:.0f} W{latencies}"


class ServingResult(Record):
    """What was learnt of a server, and how its latest run went."""

    study: str
    unit: Unit
    start: StoredSetting
    limits_s: dict[str, float]
    """By statistic."""
    levels: list[Point] = []
    """For each level of load, the setting that is held there."""
    tried: list[Point] = []
    timeline: list[Point] = []
    time_s: float
    energy_j: float
    """Measured, for the part of the machine that is set."""
    work: float
    saved_j: float
    """Estimated, against the start at like load."""
    spans: int
    spans_missed: int
    """Of five minutes each: all of them, and those that missed a limit."""
    notes: list[str] = []
    cells: list[Cell] = []
    origin: Origin = Field(default_factory=Origin)

    @property
    def saved_share(self) -> float:
        """The estimated saving, as a share of what the start would have used."""
        return self.saved_j / (self.energy_j + self.saved_j) if self.energy_j + self.saved_j > 0 else 0.0

    @property
    def limits(self) -> str:
        """The limits, as the user would write them."""
        return ", ".join(f"{name}={1e3 * limit_s:g}ms" for name, limit_s in self.limits_s.items())

    @property
    def headline(self) -> str:
        """The result in one line."""
        missed = f" The limit was missed in {self.spans_missed} of {self.spans} spans." if self.spans_missed else ""
        if not self.saved_j:
            return f"The starting setting was held throughout.{missed}"
        saving = f"{abs(self.saved_share):.0%} {'fewer' if self.saved_j >= 0 else 'more'} joules"
        return f"About {saving} than at the starting setting (estimated).{missed}"

    def summary(self) -> dict[str, Any]:
        """Return the result as JSON, without the cells, which only a later run needs."""
        return self.model_dump(mode="json", exclude={"cells"})

    def __str__(self) -> str:
        each = f", {self.energy_j / self.work:.3g} J a {self.unit}" if self.work else ""
        rows = [
            ("served", f"{self.work:,.0f} {self.unit}s in {self.time_s:,.0f} s, with {self.energy_j:,.0f} J{each}"),
            ("limit", f"{self.limits}: missed in {self.spans_missed} of {self.spans} spans of up to five minutes"),
            *(("held", point.text(self.unit)) for point in self.levels),
            ("study", self.study),
        ]
        return "\n".join([self.headline, *(f"  {name:<8}{value}" for name, value in rows), *self.notes])
