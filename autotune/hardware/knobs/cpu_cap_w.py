"""The power limit of each CPU package: through RAPL on Intel, and through HSMP on AMD EPYC."""

import math
from collections.abc import Sequence
from contextlib import suppress

from autotune.errors import MachineError
from autotune.hardware.device_knob import Knob, State
from autotune.hardware.drivers import hsmp, hwmon, powercap, sysfs
from autotune.hardware.effects import CoreCap
from autotune.hardware.inventory import Inventory, Scope
from autotune.hardware.knob_spec import KnobSpec
from autotune.hardware.values import Range, Value

NAME = "cpu_cap_w"


class HsmpMonitorCap(hwmon.Cap):
    """The limit of one EPYC socket through hwmon."""

    def commands(self, value: Value) -> tuple[str, str]:
        """Return the commands that set this socket's limit, and that put it back."""
        socket = hsmp.monitors().index(self._files[0].parent)
        return hsmp.cap_command(float(value), socket), hsmp.cap_command(float(self.range.start), socket)


class HsmpCap(Knob):
    """The limit of one EPYC socket through /dev/hsmp, for kernels that do not offer it in hwmon."""

    name = NAME
    settle_s = hwmon.Cap.settle_s

    def __init__(self, socket: int) -> None:
        self._socket, self.device = socket, f"{sysfs.identity(hsmp.device())}.{socket}"
        high_w = hsmp.call(socket, hsmp.GET_MAX) / 1e3
        self.range = Range.spanning(math.ceil(0.4 * high_w), high_w, hsmp.call(socket, hsmp.GET_CAP) / 1e3, step=5)

    def read(self) -> State:
        return [hsmp.call(self._socket, hsmp.GET_CAP)]

    def describe(self, state: State) -> str:
        return f"{int(state[0]) / 1e3:g} W"

    def _write(self, value: Value) -> None:
        self._restore([round(float(value) * 1e3)])

    def _restore(self, state: State) -> None:
        hsmp.call(self._socket, hsmp.SET_CAP, int(state[0]))

    def _probe(self) -> None:
        self._restore(self.read())

    def commands(self, value: Value) -> tuple[str, str]:
        """Return the commands of AMD's E-SMI tool that set the limit, and that put it back."""
        tool = f"sudo e_smi_tool --setpowerlimit {self._socket}"
        return f"{tool} {round(float(value) * 1e3)}", f"{tool} {round(float(self.range.start) * 1e3)}"


def discover(scope: Scope, found: Inventory) -> None:
    """Add the limit of each of the job's sockets."""
    powercap.add_caps(NAME, "package", scope, found)
    monitors = hsmp.monitors()
    for socket, folder in enumerate(monitors):
        if sysfs.has_package(scope.cpus, socket):
            hwmon.add_cap(NAME, folder, found, HsmpMonitorCap)
    if not monitors and hsmp.device().exists():
        for socket in range(hsmp.MOST_SOCKETS):
            with suppress(MachineError):  # the socket does not exist, or does not answer
                knob = HsmpCap(socket)
                if sysfs.has_package(scope.cpus, socket):
                    found.add_knob(knob)


def command(value: Value, gpus: Sequence[str]) -> str:
    """Return the command that sets the limit of every package, through whichever of RAPL and HSMP it finds."""
    return f"{powercap.cap_command('package', float(value))}; {hsmp.cap_command(float(value))}"


SPEC = KnobSpec(
    name=NAME,
    unit="W",
    write_order=90,
    effect=CoreCap("cpu", peak_over_mean=1.15),
    policy_floor_share=0.5,
    discover=discover,
    command=command,
)
