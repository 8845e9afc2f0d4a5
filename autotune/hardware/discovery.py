"""Finds the devices, meters and knobs of this machine."""

import platform
import re
import sys
from collections import Counter
from collections.abc import Callable
from pathlib import Path

from autotune.errors import MachineError
from autotune.hardware import driver_calls
from autotune.hardware.drivers import amdgpu, grace, hsmp, jetson, nvidia, powercap, surroundings, sysfs
from autotune.hardware.inventory import UNKNOWN_GPUS, Inventory, Scope
from autotune.hardware.knobs import SPECS, part_of

DRIVERS = (nvidia, powercap, hsmp, grace, jetson, amdgpu)
"""Those that find GPUs and meters. Each leaves out what would repeat a meter of an earlier one."""
_GPU_DRIVERS = (nvidia, amdgpu)
_ON_MIG = "the job runs on a MIG instance, which shares its board's power and settings", "Tune on a whole GPU."
_UNKNOWN = (
    "it cannot be known which cards the job's *_VISIBLE_DEVICES variables mean",
    "Name them by UUID, and for one vendor only; with NVIDIA, CUDA_DEVICE_ORDER=PCI_BUS_ID also settles the order.",
)


def require_linux() -> None:
    """Raise MachineError on any system but Linux."""
    if not sys.platform.startswith("linux"):
        raise MachineError("Measuring and tuning need Linux. Reading a store and replaying a sweep work here.")


def discover(scope: Scope) -> Inventory:
    """Ask each driver for its devices and meters, and then each knob for its controls. Changes nothing.

    Each records a gap for whatever might be missing. The gaps that some device fills are dropped.
    """
    return driver_calls.opening(lambda: _discover(scope))


def _discover(scope: Scope) -> Inventory:
    found = Inventory()
    for driver in DRIVERS if scope.has_cpus else _GPU_DRIVERS:
        if failure := _failure_of(driver.discover, scope, found):
            found.notes.append(f"The {driver.__name__.rpartition('.')[2]} driver failed ({failure}).")
    _explain_unnamed_gpus(scope, found)
    found.add_gap("gpu_energy", *found.gpu_obstacle)
    for name, spec in SPECS.items():
        is_in_scope = scope.has_cpus or part_of(name) == "gpu"
        if spec.discover and is_in_scope and (failure := _failure_of(spec.discover, scope, found)):
            found.only_restorable += [knob for knob in found.knobs if knob.name == name]
            found.knobs = [knob for knob in found.knobs if knob.name != name]  # it would reach only some devices
            found.add_gap(name, f"its driver failed ({failure})", "Look for the cause in `dmesg`.", overrule=True)
    found.notes += found.warnings()
    surroundings.discover(scope, found)
    present = {knob.name for knob in found.knobs} | {f"{part}_energy" for part in found.metered_parts()}
    found.gaps = [gap for gap in found.gaps if gap.name not in present]
    found.gaps.sort(key=lambda gap: part_of(gap.name) != "gpu")  # gaps with one cause stay together
    return found


def _failure_of(find: Callable[[Scope, Inventory], None], scope: Scope, found: Inventory) -> str | None:
    """Run one part of the discovery, and return what it raised. The rest of the machine is still of use."""
    try:
        find(scope, found)
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    return None


def _explain_unnamed_gpus(scope: Scope, found: Inventory) -> None:
    """Record why the job has a GPU that no driver can meter or set."""
    for entry in map(str.strip, (scope.gpus or "").split(",")):
        if entry == UNKNOWN_GPUS or entry.startswith("MIG-"):
            reason, remedy = found.gpu_obstacle = _UNKNOWN if entry == UNKNOWN_GPUS else _ON_MIG
            found.caveats[entry] = f"The job's GPU is not tuned, and its energy is not counted: {reason}. {remedy}"


def hardware_of(found: Inventory) -> dict[str, str]:
    """Name the model and count of the processors and of the job's GPUs: equal on two machines of one kind."""
    model = re.search(r"^model name\s*:\s*(.+)$", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    threads = len(sysfs.cpu_list(sysfs.text(Path("/sys/devices/system/cpu/online"))))
    hardware = {"cpu": f"{model[1].strip() if model else platform.machine()}, {threads} threads"}
    if found.gpus:
        hardware["gpu"] = " + ".join(f"{n} x {name}" for name, n in sorted(Counter(found.gpus.values()).items()))
    return hardware
