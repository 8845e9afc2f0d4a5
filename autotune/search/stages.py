"""Splits the knobs of a whole server into groups that are searched one after another, and spots futile settings."""

from collections.abc import Collection, Sequence

from autotune.hardware.knobs import Setting, part_of
from autotune.surrogate.data import Situation

_LAST_KNOBS = ("cpu_governor", "cpu_epp", "dram_cap_w")
_CAPPED = {"gpu_cap_w": ("gpu", 1.3), "cpu_cap_w": ("cpu", 1.15), "dram_cap_w": ("dram", 1.0)}
"""For each cap, its device, and how far the device's peaks may lie above its mean draw while it works."""


def stages_of(knobs: Collection[str]) -> list[list[str]]:
    """First the GPU, which does the work; then the host's speed; then its policies and its memory's cap.

    A host's cap and turbo switch act only through its frequency, so they come last where that can be set itself.
    """
    is_host = "cpu_freq_mhz" in knobs and any(part_of(name) == "gpu" for name in knobs)
    last = (*_LAST_KNOBS, *(("cpu_cap_w", "cpu_boost") if is_host else ()))
    stages: list[list[str]] = [[], [], []]
    for name in knobs:
        stages[2 if name in last else 0 if part_of(name) == "gpu" else 1].append(name)
    return [stage for stage in stages if stage]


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
