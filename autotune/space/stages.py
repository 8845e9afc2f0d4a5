"""Splits the knobs of a whole server into groups that are searched one after another, and spots futile settings."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence

from autotune.hardware.knobs import Setting, part_of
from autotune.surrogate.data import Situation

_CAPPED = {"gpu_cap_w": ("gpu", 1.3), "cpu_cap_w": ("cpu", 1.15), "dram_cap_w": ("dram", 1.0)}
"""For each cap, its device, and how far the device's peaks may lie above its mean draw while it works."""


class Stage(ABC):
    """A group of knobs that is searched on its own, around the best setting of the stages before it."""

    most_trials: int

    @abstractmethod
    def takes(self, name: str, knobs: Collection[str]) -> bool:
        """Whether this knob, of all the `knobs` in the space, belongs here. An earlier stage has the first claim."""


class GpuStage(Stage):
    """The part that does the work."""

    most_trials = 5

    def takes(self, name: str, knobs: Collection[str]) -> bool:
        return part_of(name) == "gpu"


class CpuSpeedStage(Stage):
    """The CPU's speed. Beside a GPU, a cap and the turbo switch wait, as they only act through the frequency."""

    most_trials = 10

    def takes(self, name: str, knobs: Collection[str]) -> bool:
        if name in ("cpu_cap_w", "cpu_boost"):
            return "cpu_freq_mhz" not in knobs or all(part_of(each) == "cpu" for each in knobs)
        return name not in ("cpu_governor", "cpu_epp", "dram_cap_w")


class PolicyStage(Stage):
    """Governor and EPP, and whatever else is left."""

    most_trials = 2

    def takes(self, name: str, knobs: Collection[str]) -> bool:
        return True


DEFAULT_STAGES = (GpuStage(), CpuSpeedStage(), PolicyStage())


def split(knobs: Collection[str], stages: Sequence[Stage]) -> list[tuple[list[str], int]]:
    """The knobs of each stage that has any, and its most trials. Of only two, each may take as many as any stage."""
    groups, left = [], list(knobs)
    for stage in stages:
        if taken := [name for name in left if stage.takes(name, knobs)]:
            groups.append((taken, stage.most_trials))
            left = [name for name in left if name not in taken]
    most = max(stage.most_trials for stage in stages)
    return groups if len(groups) > 2 else [(taken, most) for taken, _ in groups]


def futile(settings: Sequence[Setting], situation: Situation) -> list[bool]:
    """Those that turn a knob which cannot matter: a lowered cap that is never reached, or any of an idle GPU."""
    unreached: dict[str, tuple[float, float]] = {}
    for name, (kind, peak) in _CAPPED.items():
        if (draw_w := situation.device_w(kind)) and "total" not in situation.watts:
            working = max(0.05, 1 - situation.gpu_waits) if kind == "gpu" else 1
            unreached[name] = peak * draw_w / working, float(situation.start.get(name, "inf"))

    def is_futile(name: str, value: object) -> bool:
        if part_of(name) == "gpu" and situation.gpu_waits == 1:
            return True
        return name in unreached and isinstance(value, int | float) and unreached[name][0] < value < unreached[name][1]

    return [any(is_futile(*item) for item in setting.items()) for setting in settings]
