"""The CPU's energy preference, turbo switch and uncore frequency."""

import errno
from pathlib import Path

from autotune.errors import MachineError
from autotune.hardware import cpufreq, sysfs
from autotune.hardware.inventory import Inventory, Scope
from autotune.hardware.knobs import KnobRefusedError, Range, Value

_PREFERENCES = ("performance", "balance_performance", "balance_power", "power")


class EnergyPreference(sysfs.FileKnob):
    name = "cpu_epp"

    def __init__(self, policy: Path, start: str) -> None:
        super().__init__(policy, cpufreq.PREFERENCE)
        offered = (sysfs.text(policy / "energy_performance_available_preferences") or " ".join(_PREFERENCES)).split()
        self.range = Range(tuple(sorted({*offered} - {"default"} | {start})), start)  # Intel may show a number

    def _write(self, value: Value) -> None:
        try:
            self._restore([str(value)])
        except MachineError as error:
            if getattr(error.__cause__, "errno", None) == errno.EBUSY:
                raise KnobRefusedError(
                    "the performance governor allows no other preference. Use powersave with it."
                ) from error
            raise


class Turbo(sysfs.FileKnob):
    name = "cpu_boost"

    def __init__(self, file: Path) -> None:
        super().__init__(file.parent, file.name)
        self._on = int(file.name != "no_turbo")
        self.range = Range(("off", "on"), "on" if self.read() == [self._on] else "off")

    def _write(self, value: Value) -> None:
        self._restore([self._on if value == "on" else 1 - self._on])


class Uncore(cpufreq.Ceiling):
    name = "cpu_uncore_mhz"
    files = ("max_freq_khz", "min_freq_khz")


def discover(scope: Scope, found: Inventory) -> None:
    cpus, policies = sysfs.root() / "devices/system/cpu", cpufreq.policies(scope)
    for policy in policies:
        if start := sysfs.text(policy / cpufreq.PREFERENCE):
            found.available(EnergyPreference(policy, start))
    for switches in ([p / "boost" for p in policies], [cpus / "intel_pstate/no_turbo"], [cpus / "cpufreq/boost"]):
        if present := [file for file in switches if sysfs.number(file) is not None]:
            for file in present:
                found.available(Turbo(file))
            break
    for die in sorted(cpus.glob("intel_uncore_frequency/package_*_die_*")):
        low, high, now = (sysfs.number(die / f"{n}_freq_khz") for n in ("initial_min", "initial_max", "max"))
        if low and high and now and sysfs.has_package(scope.cpus, int(die.name.split("_")[1])):
            found.available(Uncore(die, low, high, now))
    found.lack("cpu_epp", "the frequency driver has no energy preference", "Use intel_pstate or amd_pstate=active.")
    found.lack("cpu_boost", "the frequency driver has no turbo switch", "Enable turbo in the BIOS, on bare metal.")
    found.lack("cpu_uncore_mhz", "there is no uncore control", "On a Xeon, `sudo modprobe intel-uncore-frequency`.")
