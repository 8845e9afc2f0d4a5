"""Package caps of AMD EPYC, which has no RAPL limits: through hwmon on recent kernels, else through /dev/hsmp."""

import itertools
import math
import os
import struct
from contextlib import suppress
from pathlib import Path

from autotune.errors import MachineError
from autotune.hardware import hwmon, sysfs
from autotune.hardware.inventory import Inventory, Scope
from autotune.hardware.knobs import Knob, KnobRefusedError, Range, State, Value, require_writable

_MESSAGE = struct.Struct("IHH8IH2x")
_IOCTL = 0xC02CF800
_SET_CAP, _GET_CAP, _GET_MAX = 5, 6, 7


def _device() -> Path:
    return sysfs.root().parent / "dev/hsmp"  # beside /sys, wherever that is mounted


def _call(socket: int, message: int, argument: int | None = None) -> int:
    import fcntl  # Windows has none

    if setting := argument is not None:
        require_writable()
    try:
        file = os.open(_device(), os.O_RDWR if setting else os.O_RDONLY)
        try:
            request = _MESSAGE.pack(message, setting, not setting, argument or 0, *[0] * 7, socket)
            return int(_MESSAGE.unpack(fcntl.ioctl(file, _IOCTL, request))[3])
        finally:
            os.close(file)
    except PermissionError:
        raise KnobRefusedError("/dev/hsmp cannot be written. Run `sudo autotune ...`.") from None
    except OSError as error:
        raise MachineError(f"HSMP does not answer ({error.strerror}). Check that the BIOS enables it.") from None


class SocketCap(Knob):
    name = "cpu_cap_w"
    settle_s = hwmon.Cap.settle_s

    def __init__(self, socket: int) -> None:
        self._socket, self.device = socket, f"{sysfs.identity(_device())}.{socket}"
        high_w = _call(socket, _GET_MAX) / 1e3
        self.range = Range.spanning(math.ceil(0.4 * high_w), high_w, _call(socket, _GET_CAP) / 1e3, step=5)

    def read(self) -> State:
        return [_call(self._socket, _GET_CAP)]

    def _write(self, value: Value) -> None:
        self._restore([round(float(value) * 1e3)])

    def _restore(self, state: State) -> None:
        _call(self._socket, _SET_CAP, int(state[0]))

    def _probe(self) -> None:
        self._restore(self.read())


def discover(scope: Scope, found: Inventory) -> None:
    monitors = sorted((sysfs.root() / "class/hwmon").glob("hwmon*"), key=lambda path: (len(path.name), path.name))
    folders = [folder for folder in monitors if sysfs.text(folder / "name") == "amd_hsmp_hwmon"]
    metered = any(meter.domain.startswith("package") for meter in found.meters)
    for socket, folder in enumerate(folders):  # they have no label, and register in the order of their sockets
        if sysfs.has_package(scope.cpus, socket):
            if cap := hwmon.cap_of("cpu_cap_w", folder):
                found.available(cap)
            if not metered and (meter := hwmon.meter_of(f"package-{socket}", folder)):
                found.meters.append(meter)
    if not folders and _device().exists():
        with suppress(MachineError):  # the first socket that does not exist ends the list
            for socket in itertools.count():
                if (knob := SocketCap(socket)) and sysfs.has_package(scope.cpus, socket):
                    found.available(knob)
