"""Splits the knobs of a whole server into groups that are searched one after another, and spots futile settings."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence

from autotune.hardware.effects import Cap, ClockSwitch, CoreCap, CoreClock, Governor, MemoryCap, Preference
from autotune.hardware.knobs import SPECS, Setting, knobs_with, part_of
from autotune.surrogate.data import Situation


class Stage(ABC):
    """A group of knobs that is searched on its own, around the best setting of the stages before it."""

    most_trials: int

    @abstractmethod
    def takes(self, name: str, knobs: Collection[str]) -> bool:
        """Tell whether this knob, of all the `knobs` in the space, belongs here. An earlier stage chooses first."""


class GpuStage(Stage):
    """Searches the GPU's knobs."""

    most_trials = 5

    def takes(self, name: str, knobs: Collection[str]) -> bool:
        return part_of(name) == "gpu"


class CpuSpeedStage(Stage):
    """Searches the knobs that set the CPU's speed.

    Beside a GPU, a cap and the turbo switch are left for later, as they only act through the frequency.
    """

    most_trials = 10

    def takes(self, name: str, knobs: Collection[str]) -> bool:
        effect = SPECS[name].effect
        if part_of(name) == "cpu" and isinstance(effect, CoreCap | ClockSwitch):
            has_clock = any(clock in knobs for clock in knobs_with(CoreClock, "cpu"))
            has_gpu = any(part_of(each) == "gpu" for each in knobs)
            return not (has_clock and has_gpu)
        return not isinstance(effect, Governor | Preference | MemoryCap)


class PolicyStage(Stage):
    """Searches the governor, the energy preference, and whatever else is left."""

    most_trials = 2

    def takes(self, name: str, knobs: Collection[str]) -> bool:
        return True


DEFAULT_STAGES = (GpuStage(), CpuSpeedStage(), PolicyStage())


def split(knobs: Collection[str], stages: Sequence[Stage]) -> list[tuple[list[str], int]]:
    """Return the knobs of each stage that has any, and the most trials that it may take.

    Where only two stages have knobs, each may take as many trials as the largest stage.
    """
    groups, left = [], list(knobs)
    for stage in stages:
        if taken := [name for name in left if stage.takes(name, knobs)]:
            groups.append((taken, stage.most_trials))
            left = [name for name in left if name not in taken]
    most = max(stage.most_trials for stage in stages)
    return groups if len(groups) > 2 else [(taken, most) for taken, _ in groups]


def futile(settings: Sequence[Setting], situation: Situation) -> list[bool]:
    """Mark each setting that turns a knob which cannot matter: a lowered cap never reached, or any of an idle GPU."""
    unreached_w: dict[str, tuple[float, float]] = {}  # for each cap, from the device's peaks to the starting cap
    for name, cap in knobs_with(Cap).items():
        draw_w = situation.device_w(cap.device)
        if draw_w and "total" not in situation.watts:
            working_share = max(0.05, 1 - situation.gpu_waits) if cap.device == "gpu" else 1
            unreached_w[name] = cap.peak_over_mean * draw_w / working_share, float(situation.start.get(name, "inf"))

    def is_futile(name: str, value: object) -> bool:
        if part_of(name) == "gpu" and situation.gpu_waits == 1:
            return True
        if name not in unreached_w or not isinstance(value, int | float):
            return False
        peak_w, start_w = unreached_w[name]
        return peak_w < value < start_w

    return [any(is_futile(*item) for item in setting.items()) for setting in settings]
