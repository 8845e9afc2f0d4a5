"""The core clock of each GPU, locked at one value or kept under it."""

import re
from collections.abc import Sequence
from pathlib import Path

from autotune.hardware import shell
from autotune.hardware.device_knob import KnobRefusedError, State
from autotune.hardware.drivers import amdgpu, nvml, sysfs
from autotune.hardware.effects import CoreClock
from autotune.hardware.inventory import Inventory, Scope
from autotune.hardware.knob_spec import KnobSpec
from autotune.hardware.values import Range, Value

NAME = "gpu_clock_mhz"
_AMD_MODE, _AMD_LEVELS, _AMD_RANGE = "power_dpm_force_performance_level", "pp_dpm_sclk", "pp_od_clk_voltage"
_FEWEST_LEVELS = 4  # a table of three holds the two ends and the present clock, which are no choices
_UNLISTED_STEP_MHZ = 30
_LOWEST_UNLISTED_MHZ = 300


class AmdClock(sysfs.FileKnob):
    """The core clock of one AMD GPU. The driver does not show all that is set by hand, so only `auto` is restored."""

    name = NAME

    def accepts(self, state: State) -> bool:
        return state == ["auto"]

    def _probe(self) -> None:
        if self.read() != ["auto"]:
            raise KnobRefusedError(
                "its clocks are set already. If `autotune doctor` lists that change, it names the command that undoes "
                f"it. Otherwise write `auto` to {_AMD_MODE}."
            )
        super()._probe()


class AmdClockLevel(AmdClock):
    """Holds the clock at one of the levels that the card lists."""

    def __init__(self, device: Path, levels: dict[int, int]) -> None:
        super().__init__(device, _AMD_MODE)
        self._levels, self._table = levels, device / _AMD_LEVELS
        self.range = Range(tuple(sorted(levels)), max(levels))

    def _write(self, value: Value) -> None:
        self._restore(["manual"])
        sysfs.write(self._table, self._levels[int(value)])


class AmdClockCeiling(AmdClock):
    """Lowers the top of an Instinct's range of clocks, which must stay above the bottom. `auto` resets the range."""

    def __init__(self, device: Path, low_mhz: int, high_mhz: int) -> None:
        super().__init__(device, _AMD_MODE)
        self._table = device / _AMD_RANGE
        self.range = _steps(low_mhz + 1, high_mhz)

    def _write(self, value: Value) -> None:
        self._restore(["manual"])
        sysfs.write(self._table, f"s 1 {int(value)}")
        sysfs.write(self._table, "c")


def _steps(low_mhz: int, high_mhz: int) -> Range:
    """Return round clocks from one on, and the highest, for a card that lists none."""
    steps = (mhz for mhz in range(0, high_mhz, _UNLISTED_STEP_MHZ) if mhz >= low_mhz)
    return Range((*steps, high_mhz), high_mhz)


def _matches(pattern: str, file: Path) -> list[tuple[str, str]]:
    try:
        return re.findall(pattern, file.read_text(), re.MULTILINE | re.IGNORECASE)
    except OSError:
        return []


def _amd_clock(card: amdgpu.Card) -> AmdClock | None:
    """Build a card's knob. A Radeon's range is left alone: it holds the owner's overclock, and outlasts `auto`."""
    levels = _matches(r"^(\d+): (\d+)mhz", card.device / _AMD_LEVELS)
    if len(levels) >= _FEWEST_LEVELS:
        return AmdClockLevel(card.device, {int(mhz): int(level) for level, mhz in levels})
    ends = _matches(r"^(?:OD_SCLK|GFXCLK):\s+0:\s+(\d+)mhz[\s*]+1:\s+(\d+)mhz", card.device / _AMD_RANGE)
    return AmdClockCeiling(card.device, *map(int, ends[0])) if ends and card.is_instinct else None


def _nvidia_clocks_mhz(gpu: nvml.Gpu) -> list[int]:
    """List a card's core clocks. Some, such as the GB10, tell only the highest."""
    memory_mhz = gpu.memory_clocks_mhz()
    if memory_mhz and any(listed := gpu.core_clocks_mhz(max(memory_mhz))):
        return listed
    top_mhz = gpu.get("MaxClockInfo", 0)
    return [int(mhz) for mhz in _steps(_LOWEST_UNLISTED_MHZ, top_mhz).values] if top_mhz else []


def discover(scope: Scope, found: Inventory) -> None:
    """Add the clock of each NVIDIA GPU from Volta on, and of each AMD GPU that lists levels or takes a ceiling."""
    for gpu in found.tunable(nvml.Gpu):
        if gpu.architecture >= nvml.VOLTA and (clocks_mhz := _nvidia_clocks_mhz(gpu)):
            found.add_knob(nvml.ClockLock(gpu, NAME, "Gpu", clocks_mhz))
    for card in found.tunable(amdgpu.Card):
        if clock := _amd_clock(card):
            found.knobs.append(clock)  # even with one value: a ceiling that was left at the lowest must be restored
    found.add_gap(NAME, *found.gpu_obstacle)


def command(value: Value, gpus: Sequence[str]) -> str:
    """Return the command that locks the clock. On AMD, it looks the level up, and else lowers the ceiling."""
    mhz = round(float(value))
    if not amdgpu.are_named(gpus):
        return f"{nvml.smi_command(gpus)} -lgc {mhz},{mhz}"
    has_levels = f'[ "$(grep -c "^[0-9]" $d/{_AMD_LEVELS})" -ge {_FEWEST_LEVELS} ]'
    find_level = f'level=$(grep -im1 ": {mhz}mhz" $d/{_AMD_LEVELS})'
    choose_level = f"{find_level} && echo ${{level%%:*}} | sudo tee $d/{_AMD_LEVELS}"
    lower_ceiling = " && ".join(shell.tee(line, f"$d/{_AMD_RANGE}") for line in (f"s 1 {mhz}", "c"))
    by_hand = shell.tee("manual", f"$d/{_AMD_MODE}")
    return amdgpu.for_each(gpus, f"{by_hand} && if {has_levels}; then {choose_level}; else {lower_ceiling}; fi")


def reset_command(gpus: Sequence[str]) -> str:
    """Return the command that frees the clock."""
    if amdgpu.are_named(gpus):
        return amdgpu.for_each(gpus, shell.tee("auto", f"$d/{_AMD_MODE}"))
    return f"{nvml.smi_command(gpus)} -rgc"


SPEC = KnobSpec(
    name=NAME,
    unit="MHz",
    write_order=20,
    effect=CoreClock(seen_counter="gpu_clock_seen_mhz"),
    thinning_weight=1,
    reset_command=reset_command,
    discover=discover,
    command=command,
)
