"""Finds the devices, meters and knobs of this machine."""

import platform
import re
import sys
from collections import Counter
from pathlib import Path

from autotune.errors import MachineError
from autotune.hardware.drivers import amdgpu, hsmp, nvidia, powercap, surroundings, sysfs
from autotune.hardware.inventory import Inventory, Scope
from autotune.hardware.knobs import SPECS, part_of

DRIVERS = (nvidia, amdgpu, powercap, hsmp)
"""Those that find GPUs and meters. Of two that offer the same, the earlier one is used."""


def require_linux() -> None:
    """Raise MachineError on any system but Linux."""
    if not sys.platform.startswith("linux"):
        raise MachineError("Measuring and tuning need Linux. Reading a store and replaying a sweep work here.")


def discover(scope: Scope) -> Inventory:
    """Ask each driver for its devices and meters, and then each knob for its controls. Changes nothing.

    Each records a gap for whatever might be missing. The gaps that some device fills are dropped.
    """
    found = Inventory()
    for driver in DRIVERS:
        driver.discover(scope, found)
    for spec in SPECS.values():
        if spec.discover:
            spec.discover(scope, found)
    surroundings.discover(scope, found)
    present = {knob.name for knob in found.knobs} | {f"{part_of(meter.domain)}_energy" for meter in found.meters}
    found.gaps = [gap for gap in found.gaps if gap.name not in present]
    found.gaps.sort(key=lambda gap: part_of(gap.name) != "gpu")  # gaps with one cause stay together
    return found


def hardware_of(found: Inventory) -> dict[str, str]:
    """Name the model and count of the processors and of the job's GPUs: equal on two machines of one kind."""
    model = re.search(r"^model name\s*:\s*(.+)$", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    threads = len(sysfs.cpu_list(sysfs.text(Path("/sys/devices/system/cpu/online"))))
    hardware = {"cpu": f"{model[1].strip() if model else platform.machine()}, {threads} threads"}
    if found.gpus:
        hardware["gpu"] = " + ".join(f"{n} x {name}" for name, n in sorted(Counter(found.gpus.values()).items()))
    return hardware
