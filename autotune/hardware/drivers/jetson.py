"""The power of NVIDIA's Jetson modules, from the INA3221 monitors on their supply rails."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

from autotune.hardware.drivers import sysfs
from autotune.hardware.inventory import Inventory, Scope
from autotune.hardware.meters import PowerMeter, SlowMeter

# For each kind of module, rails that do not overlap, by domain. The first domain holds the GPU.
_LAYOUTS: tuple[dict[str, tuple[str, ...]], ...] = (
    {"package-0": ("VDD_IN",)},  # Orin Nano, Orin NX and Xavier NX, whose other rails are parts of this one
    {"gpu-0": ("VDD_GPU_SOC",), "package-0": ("VDD_CPU_CV",), "board": ("VIN_SYS_5V0",)},  # AGX Orin
    {"gpu-0": ("VDD_GPU",), "package-0": ("VDD_CPU_SOC_MSS",), "board": ("VIN_SYS_5V0",)},  # AGX Thor
    {"gpu-0": ("GPU",), "package-0": ("CPU", "SOC", "CV"), "dram-0": ("VDDRQ",), "board": ("SYS5V",)},  # AGX Xavier
)
Rail = tuple[Path, Path]
"""The files of one rail's millivolts and milliamperes."""


def _rails() -> dict[str, Rail]:
    rails = {}
    for monitor in sysfs.root().glob("class/hwmon/hwmon*"):
        if sysfs.text(monitor / "name") == "ina3221":
            for channel in (1, 2, 3):
                label = sysfs.text(monitor / f"in{channel}_label") or ""
                rails[label] = monitor / f"in{channel}_input", monitor / f"curr{channel}_input"
    return rails


def _power_w(rails: Sequence[Rail]) -> float | None:
    total_w = 0.0
    for voltage, current in rails:
        millivolts, milliamperes = sysfs.number(voltage), sysfs.number(current)
        if millivolts is None or milliamperes is None:
            return None
        total_w += millivolts * milliamperes / 1e6
    return total_w


def discover(scope: Scope, found: Inventory) -> None:
    """Add a meter for each of the module's domains that NVML has not given one."""
    rails = _rails()
    fitting = (layout for layout in _LAYOUTS if all(name in rails for names in layout.values() for name in names))
    if not (layout := next(fitting, None)):
        return
    holds_gpu = next(iter(layout))
    if holds_gpu == "package-0":
        found.meters.clear()  # the module's input holds whatever NVML measures
        found.second_meters.clear()
    metered = {meter.domain for meter in found.meters}
    for domain, names in layout.items():
        read_w = partial(_power_w, [rails[name] for name in names])
        if domain not in metered and read_w() is not None:
            meter = PowerMeter(domain, f"INA3221 {' + '.join(names)}, integrated", read_w, may_read_zero=True)
            found.meters.append(SlowMeter(meter))
    found.shared_by[holds_gpu] = set(list(found.gpus)[:1])
    found.add_gap("cpu_energy", "the module's power rails cannot be read", "Run `sudo autotune ...`.", overrule=True)
