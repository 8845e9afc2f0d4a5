"""The CPU's energy-performance preference (EPP), a hint to a processor that chooses its own frequency."""

import errno
import re
from collections.abc import Sequence
from pathlib import Path

from autotune.errors import MachineError
from autotune.hardware.device_knob import KnobRefusedError, State
from autotune.hardware.drivers import cpufreq, sysfs
from autotune.hardware.effects import Preference
from autotune.hardware.inventory import Inventory, Scope
from autotune.hardware.knob_spec import KnobSpec
from autotune.hardware.values import Range, Setting, Value

NAME = "cpu_epp"
_PREFERENCES = ("performance", "balance_performance", "balance_power", "power")


class EnergyPreference(sysfs.FileKnob):
    """The preference of one cpufreq policy."""

    name = NAME

    def __init__(self, policy: Path, start: str) -> None:
        super().__init__(policy, cpufreq.PREFERENCE)
        listed = (sysfs.text(policy / "energy_performance_available_preferences") or "").split()
        offered = listed if len(listed) > 1 else _PREFERENCES  # under the performance governor, AMD lists only one
        self.range = Range(tuple(sorted({*offered} - {"default"} | {start})), start)  # Intel may show a number

    def accepts(self, state: State) -> bool:
        """Take any word or number: the old one need not be among those that are listed now."""
        return len(state) == 1 and bool(re.fullmatch(r"\w+", str(state[0])))

    def _write(self, value: Value) -> None:
        try:
            self._restore([str(value)])
        except MachineError as error:
            if getattr(error.__cause__, "errno", None) == errno.EBUSY:
                raise KnobRefusedError(
                    "the performance governor allows no other preference. Use powersave with it."
                ) from error
            raise


def conflicts(changes: Setting, start: Setting) -> bool:
    """Rule out what the kernel refuses: any preference but "performance" under the performance governor."""
    governor = changes.get("cpu_governor", start.get("cpu_governor"))
    return governor == "performance" and changes[NAME] != "performance"


def discover(scope: Scope, found: Inventory) -> None:
    """Add the preference of each of the job's policies that has one."""
    for policy in cpufreq.policies(scope):
        if start := sysfs.text(policy / cpufreq.PREFERENCE):
            found.add_knob(EnergyPreference(policy, start))
    found.add_gap(NAME, "the frequency driver has no energy preference", "Use intel_pstate or amd_pstate=active.")


def command(value: Value, gpus: Sequence[str]) -> str:
    """Return the command that writes the preference of every policy."""
    return cpufreq.write_command(cpufreq.PREFERENCE, value)


SPEC = KnobSpec(
    name=NAME,
    unit=None,
    write_order=60,
    effect=Preference({"performance": -0.3, "balance_power": 0.5, "power": 1.0}),
    conflicts=conflicts,
    discover=discover,
    command=command,
)
