"""Finds AMD GPUs, with their meters and counters."""

import re
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from autotune.hardware.drivers import hwmon, sysfs
from autotune.hardware.inventory import GpuGauge, Inventory, Scope

_VENDOR = "0x1002"


@dataclass(frozen=True)
class Card:
    """The two sysfs folders of one AMD GPU: its PCI device, and its hwmon monitor."""

    device: Path
    monitor: Path


def _counters(device: Path) -> dict[str, float]:
    shares = ((name, sysfs.number(device / f"{name}_percent")) for name in ("gpu_busy", "mem_busy"))
    return {name: percent / 100 for name, percent in shares if percent is not None}


def discover(scope: Scope, found: Inventory) -> None:
    """Add the job's AMD GPUs, in PCI order as ROCm numbers them.

    Where the job also has NVIDIA GPUs, an AMD one is taken to drive the screen, and is left out.
    """
    if found.gpus:
        return
    cards = (
        card / "device" for card in (sysfs.root() / "class/drm").glob("card*") if re.fullmatch(r"card\d+", card.name)
    )
    devices = sorted(device.resolve() for device in cards if sysfs.text(device / "vendor") == _VENDOR)
    if scope.gpus is not None:
        names = {str(i): d for i, d in enumerate(devices)} | {f"GPU-{sysfs.text(d / 'unique_id')}": d for d in devices}
        devices = [names[entry] for entry in dict.fromkeys(map(str.strip, scope.gpus.split(","))) if entry in names]
    for position, device in enumerate(devices):
        if not (monitor := next(device.glob("hwmon/hwmon*"), None)):
            continue
        found.gpus[device.name] = sysfs.text(device / "product_name") or f"AMD GPU {sysfs.text(device / 'device')}"
        domain = f"gpu-{position}"
        found.gpu_of |= dict.fromkeys((sysfs.identity(device), sysfs.identity(monitor), domain), device.name)
        found.gauges.append(GpuGauge(device.name, partial(_counters, device)))
        if meter := hwmon.meter_of(domain, monitor):
            found.meters.append(meter)
        found.tunable_gpus.append(Card(device, monitor))
