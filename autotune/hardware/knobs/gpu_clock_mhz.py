"""The core clock of each GPU, locked at one value."""

import re
import shlex
from collections.abc import Sequence
from pathlib import Path

from autotune.hardware.device_knob import KnobRefusedError, State
from autotune.hardware.drivers import amdgpu, nvml, sysfs
from autotune.hardware.effects import CoreClock
from autotune.hardware.inventory import Inventory, Scope
from autotune.hardware.knob_spec import KnobSpec
from autotune.hardware.values import Range, Value

NAME = "gpu_clock_mhz"
_AMD_MODE = "power_dpm_force_performance_level"


class AmdClockLevel(sysfs.FileKnob):
    """The core clock of one AMD GPU, held at one of its listed levels.

    The driver does not show which levels are allowed, so only `auto` can be restored.
    """

    name = NAME

    def __init__(self, device: Path, levels: dict[int, int]) -> None:
        super().__init__(device, _AMD_MODE)
        self._levels, self._table = levels, device / "pp_dpm_sclk"
        self.range = Range(tuple(sorted(levels)), max(levels))

    def accepts(self, state: State) -> bool:
        return state == ["auto"]

    def _probe(self) -> None:
        if self.read() != ["auto"]:
            raise KnobRefusedError(f"its clocks are set by hand already. Write `auto` to {_AMD_MODE}.")
        super()._probe()

    def _write(self, value: Value) -> None:
        self._restore(["manual"])
        sysfs.write(self._table, self._levels[int(value)])


def _amd_levels(device: Path) -> dict[int, int]:
    """Return the levels by MHz. A table of three holds the two ends and the present clock, which are no choices."""
    try:
        rows = re.findall(r"^(\d+): (\d+)mhz( \*)?", (device / "pp_dpm_sclk").read_text().lower(), re.MULTILINE)
    except OSError:
        return {}
    return {int(mhz): int(level) for level, mhz, _ in rows} if len(rows) > 3 else {}


def discover(scope: Scope, found: Inventory) -> None:
    """Add the clock of each NVIDIA GPU from Volta on, and of each AMD GPU that lists its levels."""
    for gpu in found.tunable(nvml.Gpu):
        if gpu.architecture >= nvml.VOLTA and (memory_mhz := gpu.memory_clocks_mhz()):
            found.add_knob(nvml.ClockLock(gpu, NAME, "Gpu", gpu.core_clocks_mhz(max(memory_mhz))))
    found.add_gap(NAME, *found.gpu_obstacle)
    for card in found.tunable(amdgpu.Card):
        if levels := _amd_levels(card.device):
            found.add_knob(AmdClockLevel(card.device, levels))


def command(value: Value, gpus: Sequence[str]) -> str:
    """Return the nvidia-smi command that locks the clock."""
    mhz = shlex.quote(str(value))
    return f"{nvml.smi_command(gpus)} -lgc {mhz},{mhz}"


SPEC = KnobSpec(
    name=NAME,
    unit="MHz",
    write_order=20,
    effect=CoreClock(seen_counter="gpu_clock_seen_mhz"),
    thinning_weight=1,
    reset_command=lambda gpus: f"{nvml.smi_command(gpus)} -rgc",
    discover=discover,
    command=command,
)
