"""The knobs and meters of AMD GPUs."""

import re
from functools import partial
from pathlib import Path

from autotune.hardware import hwmon, sysfs
from autotune.hardware.inventory import GpuGauge, Inventory, Scope
from autotune.hardware.knobs import KnobRefusedError, Range, State, Value

_MODE = "power_dpm_force_performance_level"
_VENDOR = "0x1002"


class CoreClock(sysfs.FileKnob):
    """Holds one of the listed levels. The driver does not show which are allowed, so only `auto` can be restored."""

    name = "gpu_clock_mhz"

    def __init__(self, device: Path, levels: dict[int, int]) -> None:
        super().__init__(device, _MODE)
        self._levels, self._table = levels, device / "pp_dpm_sclk"
        self.range = Range(tuple(sorted(levels)), max(levels))

    def accepts(self, state: State) -> bool:
        return state == ["auto"]

    def _probe(self) -> None:
        if self.read() != ["auto"]:
            raise KnobRefusedError(f"its clocks are set by hand already. Write `auto` to {_MODE}.")
        super()._probe()

    def _write(self, value: Value) -> None:
        self._restore(["manual"])
        sysfs.write(self._table, self._levels[int(value)])


def _levels(device: Path) -> dict[int, int]:
    """Level by MHz. Three levels with the middle one in use are the two ends and the present clock, not choices."""
    try:
        rows = re.findall(r"^(\d+): (\d+)mhz( \*)?", (device / "pp_dpm_sclk").read_text().lower(), re.MULTILINE)
    except OSError:
        return {}
    return {int(mhz): int(level) for level, mhz, _ in rows} if len(rows) > 3 else {}


def _counters(device: Path) -> dict[str, float]:
    shares = ((name, sysfs.number(device / f"{name}_percent")) for name in ("gpu_busy", "mem_busy"))
    return {name: percent / 100 for name, percent in shares if percent is not None}


def discover(scope: Scope, found: Inventory) -> None:
    """ROCm numbers GPUs in PCI order. Where the job also has NVIDIA GPUs, an AMD one is taken to drive the screen."""
    cards = (
        card / "device" for card in (sysfs.root() / "class/drm").glob("card*") if re.fullmatch(r"card\d+", card.name)
    )
    devices = sorted(device.resolve() for device in cards if sysfs.text(device / "vendor") == _VENDOR)
    if scope.gpus is not None:
        names = {str(i): d for i, d in enumerate(devices)} | {f"GPU-{sysfs.text(d / 'unique_id')}": d for d in devices}
        devices = [names[entry] for entry in dict.fromkeys(map(str.strip, scope.gpus.split(","))) if entry in names]
    for position, device in enumerate([] if found.gpus else devices):
        if not (monitor := next(device.glob("hwmon/hwmon*"), None)):
            continue
        found.gpus[device.name] = sysfs.text(device / "product_name") or f"AMD GPU {sysfs.text(device / 'device')}"
        domain = f"gpu-{position}"
        found.gpu_of |= dict.fromkeys((sysfs.identity(device), sysfs.identity(monitor), domain), device.name)
        found.gauges.append(GpuGauge(device.name, partial(_counters, device)))
        if meter := hwmon.meter_of(domain, monitor):
            found.meters.append(meter)
        if cap := hwmon.cap_of("gpu_cap_w", monitor):
            found.available(cap)
        if levels := _levels(device):
            found.available(CoreClock(device, levels))
