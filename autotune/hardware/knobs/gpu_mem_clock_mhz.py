"""The memory clock of each NVIDIA GPU, locked at one value."""

import shlex
from collections.abc import Sequence

from autotune.hardware.drivers import nvml
from autotune.hardware.effects import MemoryClock
from autotune.hardware.inventory import Inventory, Scope
from autotune.hardware.knob_spec import KnobSpec
from autotune.hardware.values import Value

NAME = "gpu_mem_clock_mhz"


def discover(scope: Scope, found: Inventory) -> None:
    """Add the clock of each GPU from Ampere on, except Hopper."""
    for gpu in found.tunable(nvml.Gpu):
        can_lock = gpu.architecture >= nvml.AMPERE and gpu.architecture != nvml.HOPPER
        if can_lock and (memory_mhz := gpu.memory_clocks_mhz()):
            # An idle-state memory clock allows few core clocks; leaving it out makes every combination possible.
            top_core_mhz = max(gpu.core_clocks_mhz(max(memory_mhz)))
            usable_mhz = [mhz for mhz in memory_mhz if max(gpu.core_clocks_mhz(mhz)) >= top_core_mhz]
            found.add_knob(nvml.ClockLock(gpu, NAME, "Memory", usable_mhz))
    found.add_gap(NAME, *found.gpu_obstacle)


def command(value: Value, gpus: Sequence[str]) -> str:
    """Return the nvidia-smi command that locks the clock."""
    mhz = shlex.quote(str(value))
    return f"{nvml.smi_command(gpus)} -lmc {mhz},{mhz}"


SPEC = KnobSpec(
    name=NAME,
    unit="MHz",
    write_order=10,
    effect=MemoryClock(seen_counter="gpu_mem_clock_seen_mhz"),
    thinning_weight=1,
    reset_command=lambda gpus: f"{nvml.smi_command(gpus)} -rmc",
    discover=discover,
    command=command,
)
