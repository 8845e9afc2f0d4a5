"""The parts of a recommendation."""

from typing import Literal

from autotune.hardware.knobs import Value, describe
from autotune.hardware.positions import name_gpus
from autotune.measure.change import Change, Ratio
from autotune.record import Record
from autotune.store.records import Software, StoredSetting

_SMALLEST_SLACK = 0.03


class Candidate(Record):
    """A setting that was tried and not recommended, with what it did."""

    setting: StoredSetting
    change: Change


class TypicalHost(Record):
    """What the answer would be if the rest of the node drew as much as a typical one. Assumed, not measured."""

    static_power_w: float
    objective: Ratio
    """At the recommended setting."""
    setting: StoredSetting
    """The best one then, as the trials predict it. Empty for the start."""
    predicted: float
    """The objective's ratio there."""
    with_devices: Ratio | None = None
    """The objective under the setting for each GPU, where the result has one."""

    def __str__(self) -> str:
        best = f"{describe(self.setting)} (predicted {self.predicted - 1:+.1%})" if self.setting else "the start"
        return (
            f"Assuming a typical host of {self.static_power_w:g} W, this setting would give {self.objective}, "
            f"and the best would be {best}."
        )


class GpuSlack(Record):
    """How long one GPU waits for the others, when all have the same setting."""

    uuid: str
    slack: float
    """The share of a step."""
    power_w: float


class Balance(Record):
    """How evenly a job's GPUs are loaded."""

    gpus: list[GpuSlack]
    """By position in the job."""
    basis: Literal["trials", "activity"]
    """Trials show the slack that a GPU has at least. The counters of its activity only suggest how much."""
    was_searched: bool = False
    """Whether the search for a setting for each GPU ran to its end."""

    @property
    def stragglers(self) -> list[int]:
        """The positions of the GPUs that the others wait for. None, if no GPU waits."""
        slowest = [position for position, gpu in enumerate(self.gpus) if gpu.slack < _SMALLEST_SLACK]
        return slowest if len(slowest) < len(self.gpus) else []

    def __str__(self) -> str:
        basis = "shown by trials" if self.basis == "trials" else "estimated from their activity"
        if not self.stragglers:
            return f"none: the {len(self.gpus)} GPUs are evenly loaded ({basis})"
        most = max(gpu.slack for gpu in self.gpus)
        how_much = "at least" if self.basis == "trials" else "about"
        return f"{name_gpus(self.stragglers)}; the least loaded waits for {how_much} {most:.0%} of a step ({basis})"


class Payback(Record):
    """What a search inside a training cost, as estimated against running the same steps under its result."""

    search_steps: int
    cost_s: float
    cost_j: float
    break_even_step: int | None
    """The step by which the run was ahead of an untuned one. None without a gain."""

    def __str__(self) -> str:
        even = "" if self.break_even_step is None else f"; broke even by step {self.break_even_step}"
        return f"{self.search_steps} steps, about {self.cost_s:+.1f} s and {self.cost_j:+.0f} J{even}"


class VariantResult(Record):
    """What the recommended setting does to one variant of a job."""

    status: Literal["checked", "not checked"] = "checked"
    reason: str | None = None
    """Why it was not checked, or is unstable."""
    software: Software = Software()
    change: Change | None = None
    """At the recommended setting."""
    own_best: StoredSetting = {}
    loss: Ratio | None = None
    """The objective at the recommended setting over that at `own_best`."""
    spread: float | None = None
    spread_at_start: float | None = None
    """The standard deviation of step times over their mean."""
    neighbours: list[Candidate] = []
    failed_settings: list[StoredSetting] = []
    unstable: bool = False

    def __str__(self) -> str:
        if self.status != "checked":
            return f"not checked: {self.reason}"
        parts = [self.reason] if self.reason else []
        if self.change and self.loss:
            parts += [f"objective {self.change.objective}", f"loss against its own best {self.loss}"]
        elif not (self.reason or self.failed_settings):
            return "too little time to tell"
        if self.spread is not None:
            parts.append(f"step spread {self.spread:.0%}")
        return "; ".join([*parts, *(f"fails at {describe(setting)}" for setting in self.failed_settings)])


class Robustness(Record):
    """Whether a setting holds across the variants of a job."""

    result: Literal["robust", "framework-specific", "unstable", "inconclusive"]
    basis: Literal["variants", "keras", "proxy"] | None = None
    """What was compared. A proxy is a pair of bundled workloads, not the user's job."""
    recommended: StoredSetting = {}
    setting: StoredSetting = {}
    """Of the settings that are safe for all variants, the one whose worst loss is smallest."""
    safe_range: dict[str, list[int | Value]] = {}
    """For each knob, the lowest and highest value, or the words, that every variant ran at."""
    variants: dict[str, VariantResult] = {}
    reason: str | None = None

    @property
    def brief(self) -> str:
        """In one line where all is well, and in none where nothing was checked."""
        if self.result != "robust":
            return str(self) if self.variants else ""
        proxy = " (a proxy)" if self.basis == "proxy" else ""
        return f"Robust: it is within 5% of the best on {', '.join(self.variants)}{proxy}."

    def __str__(self) -> str:
        basis = {
            "keras": "the script on each Keras back end",
            "proxy": "a proxy, not your job",
            "variants": "your variants",
        }
        lines = [f"Robustness: {self.result} ({basis[self.basis] if self.basis else self.reason})"]
        lines += [f"  {name}: {variant}" for name, variant in self.variants.items()]
        if self.safe_range:
            safe = (
                f"{n} {(', ' if isinstance(v[0], str) else ' to ').join(map(str, v))}"
                for n, v in self.safe_range.items()
                if v
            )
            lines.append(f"  safe for all: {'; '.join(safe)}")
        return "\n".join(lines)


class TechniqueResult(Record):
    """The best that one kind of knob achieved."""

    verdict: str
    setting: StoredSetting
    change: Change
    conclusive: bool | None = None
