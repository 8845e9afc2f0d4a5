"""Finds the meter that sees the whole node, and reads the two kinds that sysfs offers."""

import re
from pathlib import Path

from autotune.errors import MachineError
from autotune.hardware.drivers import node_ipmi, node_redfish, sysfs
from autotune.hardware.node_meter import BackgroundMeter, NodeMeter

__all__ = ["SECRET_VARIABLES", "NodeMeter", "node_meter"]

SECRET_VARIABLES = (*node_ipmi.LOGIN_VARIABLES, *node_redfish.LOGIN_VARIABLES)
"""The BMC's logins, which a job has no need to inherit."""

_PART_OF_NODE = re.compile(r"(?<![a-z])(module|socket|cpu|gpu|processor|memory|dram)(?![a-z])", re.IGNORECASE)
_CRAY_ENERGY = re.compile(r"(\d+) J (\d+) us")
_CRAY_POWER = re.compile(r"(\d+) W")
_CRAY_INTERVAL_S = 1.0
_SYSFS_PERIOD_S = 0.1


def node_meter() -> NodeMeter | None:
    """Find the node's meter: the one that the user configured, else Cray's counters, else ACPI's meter.

    Never raises: a meter that is configured wrongly says so in its `trouble`, once it is read.
    """
    return node_redfish.configured() or node_ipmi.configured() or _cray_meter() or _acpi_meter()


class _CrayCounter:
    """Turns the node's energy counter into mean watts, by the counter's own time stamps."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._last: tuple[int, float] | None = None

    def fetch_w(self) -> float | None:
        if stamped := _CRAY_ENERGY.match(sysfs.text(self._folder / "energy") or ""):
            return self._mean_w(int(stamped[1]), int(stamped[2]) / 1e6)
        if power := _CRAY_POWER.match(sysfs.text(self._folder / "power") or ""):  # older systems have no stamps
            return float(power[1])
        raise MachineError(f"The counters in {self._folder} cannot be read. Ask for access, or give --static-power.")

    def _mean_w(self, energy_j: int, stamp_s: float) -> float | None:
        last_j, last_s = self._last or (energy_j, -1e9)
        span_s = stamp_s - last_s
        if 0 <= span_s < 0.95 * _CRAY_INTERVAL_S:
            return None
        self._last = energy_j, stamp_s
        continuous = 0 < span_s < 3 * _CRAY_INTERVAL_S and energy_j >= last_j
        return (energy_j - last_j) / span_s if continuous else None


def _cray_meter() -> NodeMeter | None:
    folder = sysfs.root() / "cray/pm_counters"
    if sysfs.text(folder / "energy") is None:
        return None
    return BackgroundMeter("Cray pm_counters", _CRAY_INTERVAL_S, _CrayCounter(folder).fetch_w, _SYSFS_PERIOD_S)


def _acpi_meter() -> NodeMeter | None:
    for hwmon in sorted(sysfs.root().glob("class/hwmon/hwmon*")):
        places = (hwmon, hwmon / "device")
        if all(sysfs.text(place / "name") != "power_meter" for place in places):
            continue
        # The power itself is not read here: the firmware asks the BMC for it, which can take seconds.
        for file in (file for place in places for file in place.glob("power1_average")):
            if _covers_node(file.parent):
                return _acpi_meter_of(file)
    return None


def _covers_node(folder: Path) -> bool:
    description = sysfs.text(folder / "power1_oem_info") or ""
    return not sysfs.number(folder / "power1_is_battery") and not _PART_OF_NODE.search(description)


def _acpi_meter_of(file: Path) -> NodeMeter:
    def fetch_w() -> float:
        if (microwatts := sysfs.number(file)) is None:
            raise MachineError(f"{file} cannot be read. Load the acpi_ipmi module, or give --static-power.")
        return microwatts / 1e6

    interval_ms = sysfs.number(file.with_name("power1_average_interval")) or 0
    return BackgroundMeter("ACPI power meter", interval_ms / 1e3 if interval_ms > 0 else 1.0, fetch_w, _SYSFS_PERIOD_S)
