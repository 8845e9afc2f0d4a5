"""Runs every driver, to learn what this machine offers."""

import platform
import re
import sys
from collections import Counter
from pathlib import Path

from autotune.errors import MachineError
from autotune.hardware import amdgpu, cpu_policy, cpufreq, hsmp, nvidia, powercap, surroundings, sysfs
from autotune.hardware.inventory import Inventory, Scope
from autotune.hardware.knobs import part_of

DRIVERS = (nvidia, amdgpu, cpufreq, cpu_policy, powercap, hsmp, surroundings)


def require_linux() -> None:
    if not sys.platform.startswith("linux"):
        raise MachineError("Measuring and tuning need Linux. Reading a store and replaying a sweep work here.")


def discover(scope: Scope) -> Inventory:
    """Reads only. A driver records a gap for whatever it might miss; those that some device fills are dropped."""
    found = Inventory()
    for driver in DRIVERS:
        driver.discover(scope, found)
    present = {knob.name for knob in found.knobs} | {f"{part_of(meter.domain)}_energy" for meter in found.meters}
    found.gaps = [gap for gap in found.gaps if gap.name not in present]
    return found


def hardware_of(found: Inventory) -> dict[str, str]:
    """Model and count of the processors and of the job's GPUs: equal on two machines of one kind."""
    model = re.search(r"^model name\s*:\s*(.+)$", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    threads = len(sysfs.cpu_list(sysfs.text(Path("/sys/devices/system/cpu/online"))))
    hardware = {"cpu": f"{model[1].strip() if model else platform.machine()}, {threads} threads"}
    if found.gpus:
        hardware["gpu"] = " + ".join(f"{n} x {name}" for name, n in sorted(Counter(found.gpus.values()).items()))
    return hardware
