"""The CPU's frequency ceiling and governor, through cpufreq."""

import re
from pathlib import Path

from autotune.hardware import sysfs
from autotune.hardware.inventory import Inventory, Scope
from autotune.hardware.knobs import Range, State, Value, tidy

PREFERENCE = "energy_performance_preference"


class Ceiling(sysfs.FileKnob):
    name = "cpu_freq_mhz"
    files = ("scaling_max_freq", "scaling_min_freq")

    def __init__(self, policy: Path, low_khz: int, high_khz: int, start_khz: int) -> None:
        super().__init__(policy, *self.files)
        table = {tidy(int(khz) / 1e3) for khz in (sysfs.text(policy / "scaling_available_frequencies") or "").split()}
        start = tidy(start_khz / 1e3)
        if table:
            self.range = Range(tuple(sorted({*table, start})), start)
        else:
            self.range = Range.spanning(low_khz / 1e3, high_khz / 1e3, start, step=100)

    def _write(self, value: Value) -> None:
        ceiling_khz = round(float(value) * 1e3)
        self._restore([ceiling_khz, min(ceiling_khz, int(self.read()[1]))])

    def state_to_save(self, unmoved: State, now: State) -> State:
        """Takes the higher ceiling. With turbo off the kernel shows a lower one, which would last if written back."""
        return max(unmoved, now)

    def _restore(self, state: State) -> None:
        # Old kernels refuse a floor above the ceiling, even for a moment.
        order = 1 if int(state[0]) >= int(self.read()[0]) else -1
        self._put(self._files[::order], state[::order])


class Governor(sysfs.FileKnob):
    """A change of governor alters the energy preference, so that is saved and restored with it."""

    name = "cpu_governor"

    def __init__(self, policy: Path, start: str) -> None:
        super().__init__(policy, "scaling_governor", *[PREFERENCE] * bool(sysfs.text(policy / PREFERENCE)))
        offered = (sysfs.text(policy / "scaling_available_governors") or "").split()
        # "userspace" would hold whatever frequency the core happened to have.
        self.range = Range(tuple(sorted({*offered} - {"userspace"} | {start})), start)

    def _write(self, value: Value) -> None:
        self._put(self._files[:1], [str(value)])

    def own_part(self, state: State) -> State:
        return state[:1]

    def accepts(self, state: State) -> bool:
        return len(state) == len(self._files) and all(re.fullmatch(r"\w+", str(part)) for part in state)


def policies(scope: Scope) -> list[Path]:
    """The policies that have an online core of the job's."""
    chosen = []
    for policy in sorted((sysfs.root() / "devices/system/cpu/cpufreq").glob("policy*")):
        online = sysfs.cpu_list(sysfs.text(policy / "affected_cpus"))
        if sysfs.text(policy / "scaling_governor") and (scope.cpus is None or online & set(scope.cpus)):
            chosen.append(policy)
    return chosen


def discover(scope: Scope, found: Inventory) -> None:
    for policy in policies(scope):
        low, high, start = (
            sysfs.number(policy / name) for name in ("cpuinfo_min_freq", "cpuinfo_max_freq", "scaling_max_freq")
        )
        if low and high and start:
            found.available(Ceiling(policy, low, high, start))
        found.available(Governor(policy, sysfs.text(policy / "scaling_governor") or ""))
    found.lack(
        "cpu_freq_mhz cpu_governor",
        "the kernel has no cpufreq policy, as in a virtual machine or when the BIOS owns frequency scaling",
        "On bare metal, choose OS-controlled power management in the BIOS and load intel_pstate, amd_pstate or "
        "acpi-cpufreq. A virtual machine cannot have it.",
    )
