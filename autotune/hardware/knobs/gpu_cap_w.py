"""The power limit of each GPU."""

import math
import shlex
from collections.abc import Sequence

from autotune.errors import MachineError
from autotune.hardware import shell
from autotune.hardware.device_knob import Knob, State
from autotune.hardware.drivers import amdgpu, hwmon, nvml
from autotune.hardware.effects import CoreCap
from autotune.hardware.inventory import Inventory, Scope
from autotune.hardware.knob_spec import KnobSpec
from autotune.hardware.values import Range, Value

NAME = "gpu_cap_w"


class NvidiaPowerLimit(Knob):
    """The power limit of one NVIDIA GPU. Its state is in milliwatts."""

    name = NAME
    settle_s = 0.2

    def __init__(self, gpu: nvml.Gpu, low_mw: int, high_mw: int, start_mw: int) -> None:
        self._gpu, self.device = gpu, gpu.uuid
        self.range = Range.spanning(low_mw / 1e3, high_mw / 1e3, start_mw / 1e3, step=5)

    def read(self) -> State:
        if (limit_mw := self._gpu.get("PowerManagementLimit")) is None:
            raise MachineError(f"The power limit of {self.device} cannot be read. Check the card with nvidia-smi.")
        return [limit_mw]

    def describe(self, state: State) -> str:
        return f"{int(state[0]) / 1e3:g} W"

    def _write(self, value: Value) -> None:
        self._restore([round(float(value) * 1e3)])

    def _restore(self, state: State) -> None:
        self._gpu.set("SetPowerManagementLimit", int(state[0]))

    def _probe(self) -> None:
        self._restore(self.read())


def discover(scope: Scope, found: Inventory) -> None:
    """Add the limit of each NVIDIA and AMD GPU that has one."""
    for gpu in found.tunable(nvml.Gpu):
        limits_mw, start_mw = gpu.get("PowerManagementLimitConstraints"), gpu.get("PowerManagementLimit")
        if limits_mw and start_mw:
            found.add_knob(NvidiaPowerLimit(gpu, limits_mw[0], limits_mw[1], start_mw))
    for card in found.tunable(amdgpu.Card):
        hwmon.add_cap(NAME, card.monitor, found)
    found.add_gap(NAME, *found.gpu_obstacle)


def command(value: Value, gpus: Sequence[str]) -> str:
    """Return the command that sets the limit. Some AMD GPUs have none: an APU, and the second die of an MI250."""
    if amdgpu.are_named(gpus):
        write = shell.tee(round(float(value) * 1e6), "$h/power1_cap")
        return amdgpu.for_each(
            gpus, f'for h in $d/hwmon/*; do if grep -qs "[1-9]" $h/power1_cap; then {write}; fi; done'
        )
    return f"{nvml.smi_command(gpus)} -pl {shlex.quote(str(value))}"


SPEC = KnobSpec(
    name=NAME,
    unit="W",
    write_order=30,
    effect=CoreCap("gpu", peak_over_mean=math.inf),  # a training's bursts meet a cap far above its mean
    discover=discover,
    command=command,
)
