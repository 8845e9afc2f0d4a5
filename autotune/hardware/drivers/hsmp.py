"""Reaches AMD EPYC's power management (HSMP): through hwmon on recent kernels, else through /dev/hsmp."""

import os
import struct
from pathlib import Path

from autotune.errors import MachineError
from autotune.hardware import shell
from autotune.hardware.device_knob import KnobRefusedError, require_writable
from autotune.hardware.drivers import hwmon, sysfs
from autotune.hardware.inventory import Inventory, Scope

_MESSAGE = struct.Struct("IHH8IH2x")
_IOCTL = 0xC02CF800
_MONITOR = "amd_hsmp_hwmon"
SET_CAP, GET_CAP, GET_MAX = 5, 6, 7
MOST_SOCKETS = 8


def device() -> Path:
    """Return the path of /dev/hsmp."""
    return sysfs.root().parent / "dev/hsmp"  # beside /sys, wherever that is mounted


def call(socket: int, message: int, argument: int | None = None) -> int:
    """Send a message to one socket, and return the answer. One with an argument sets a value."""
    import fcntl  # Windows has none

    if argument is None:
        mode, arguments, responses = os.O_RDONLY, 0, 1
    else:
        require_writable()
        mode, arguments, responses = os.O_RDWR, 1, 0
    try:
        file = os.open(device(), mode)
        try:
            request = _MESSAGE.pack(message, arguments, responses, argument or 0, *[0] * 7, socket)
            return int(_MESSAGE.unpack(fcntl.ioctl(file, _IOCTL, request))[3])
        finally:
            os.close(file)
    except PermissionError:
        raise KnobRefusedError("/dev/hsmp cannot be written. Run `sudo autotune ...`.") from None
    except OSError as error:
        raise MachineError(f"HSMP does not answer ({error.strerror}). Check that the BIOS enables it.") from None


def monitors() -> list[Path]:
    """List the hwmon folders by socket. They have no label, but register in the order of their sockets."""
    folders = sorted((sysfs.root() / "class/hwmon").glob("hwmon*"), key=lambda path: (len(path.name), path.name))
    return [folder for folder in folders if sysfs.text(folder / "name") == _MONITOR]


def cap_command(cap_w: float, socket: int | None = None) -> str:
    """Return the shell command that sets one socket's limit, or all. It goes by name, as hwmon's numbers vary."""
    names = f"grep -ls {_MONITOR} /sys/class/hwmon/hwmon*/name"
    chosen = names if socket is None else f"{names} | sort -V | sed -n {socket + 1}p"
    write = shell.tee(round(cap_w * 1e6), "${name%name}power1_cap")
    return f"for name in $({chosen}); do {write}; done"


def discover(scope: Scope, found: Inventory) -> None:
    """Add a meter for each of the job's sockets, unless powercap has given some."""
    if any(meter.domain.startswith("package") for meter in found.meters):
        return
    for socket, folder in enumerate(monitors()):
        if sysfs.has_package(scope.cpus, socket) and (meter := hwmon.meter_of(f"package-{socket}", folder)):
            found.meters.append(meter)
