"""Power caps and sensors of hwmon, which AMD's processors and GPUs both use."""

import math
from pathlib import Path

from autotune.hardware.drivers import sysfs
from autotune.hardware.inventory import Inventory
from autotune.hardware.meters import PowerMeter
from autotune.hardware.values import Range, Value


class Cap(sysfs.FileKnob):
    """The power limit in one hwmon folder."""

    settle_s = 0.3

    def __init__(self, name: str, folder: Path, low_w: float, high_w: float, start_w: float) -> None:
        super().__init__(folder, "power1_cap")
        self.name, self.range = name, Range.spanning(low_w, high_w, start_w, step=5)

    def _write(self, value: Value) -> None:
        self._restore([round(float(value) * 1e6)])


def add_cap(name: str, folder: Path, found: Inventory, kind: type[Cap] = Cap) -> None:
    """Add the knob for a folder's limit, if it has one.

    Without a stated minimum, the lowest is 40% of the highest: below some such point, caps stop acting.
    """
    low_w, high_w, start_w = ((sysfs.number(folder / f"power1_cap{end}") or 0) / 1e6 for end in ("_min", "_max", ""))
    if high_w and start_w:
        found.add_knob(kind(name, folder, low_w or math.ceil(0.4 * high_w), high_w, start_w))
    elif start_w:
        found.only_restorable.append(kind(name, folder, start_w, start_w, start_w))


def sensor_of(folder: Path) -> Path | None:
    """Return the file of a folder's power sensor, if it has one that reads above zero."""
    return next((file for file in (folder / "power1_input", folder / "power1_average") if sysfs.number(file)), None)


def meter_of(domain: str, folder: Path) -> PowerMeter | None:
    """Build a meter from a folder's power sensor, if it has one."""
    if not (file := sensor_of(folder)):
        return None
    return PowerMeter(domain, "hwmon power, integrated", lambda: (sysfs.number(file) or 0) / 1e6)
