"""The power of NVIDIA's Grace CPUs, which the firmware offers as ACPI meters."""

import re
from pathlib import Path

from autotune.hardware.drivers import hwmon, sysfs
from autotune.hardware.inventory import Inventory, Scope
from autotune.hardware.meters import SlowMeter

_RAIL = re.compile(r"(Grace|CPU) Power Socket (\d+)")


def sockets() -> dict[int, Path]:
    """Return the folder of one meter for each socket.

    "Grace" holds the cores, the I/O and the memory, and "CPU" only the cores. "Module" would repeat the GPU.
    """
    rails = {}
    for monitor in sysfs.root().glob("class/hwmon/hwmon*"):
        for folder in (monitor, monitor / "device"):
            if rail := _RAIL.fullmatch(sysfs.text(folder / "power1_oem_info") or ""):
                rails[rail[1], int(rail[2])] = folder
    return {socket: rails.get(("Grace", socket), folder) for (_, socket), folder in sorted(rails.items())}


def _socket_numbers(cpus: list[int] | None) -> set[int] | None:
    """Return the sockets of these CPUs. Arm's package ids are arbitrary numbers, so their rank stands for them."""
    files = sysfs.root().glob("devices/system/cpu/cpu*/topology/physical_package_id")
    packages = {int(file.parent.parent.name.removeprefix("cpu")): sysfs.number(file) or 0 for file in files}
    ranked = sorted(set(packages.values()))
    return {ranked.index(packages[cpu]) for cpu in cpus or [] if cpu in packages} or None


def discover(scope: Scope, found: Inventory) -> None:
    """Add a meter for each of the job's sockets."""
    if not (folders := sockets()):
        return
    own = _socket_numbers(scope.cpus)
    for socket, folder in folders.items():
        if (own is None or socket in own) and (meter := hwmon.meter_of(f"package-{socket}", folder)):
            found.meters.append(SlowMeter(meter))
            interval_s = (sysfs.number(folder / "power1_average_interval") or 1000) / 1e3
            # The first mean that holds nothing older is complete after at most two intervals.
            found.meter_lag_s = max(found.meter_lag_s, 2 * interval_s)
