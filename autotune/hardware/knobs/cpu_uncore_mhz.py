"""The highest frequency of an Intel CPU's uncore: its last-level cache and memory controllers."""

from collections.abc import Sequence

from autotune.hardware import shell
from autotune.hardware.drivers import cpufreq, sysfs
from autotune.hardware.effects import MemoryClock
from autotune.hardware.inventory import Inventory, Scope
from autotune.hardware.knob_spec import KnobSpec
from autotune.hardware.values import Value

NAME = "cpu_uncore_mhz"
_FOLDER = "devices/system/cpu/intel_uncore_frequency"


class UncoreCeiling(cpufreq.Ceiling):
    """The ceiling of one die."""

    name = NAME
    files = ("max_freq_khz", "min_freq_khz")

    def commands(self, value: Value) -> tuple[str, str]:
        """Return the commands that lower the ceiling, after a floor that is in its way, and that put both back."""
        ceiling, floor = self._files
        ceiling_khz = round(float(value) * 1e3)
        in_the_way = [(floor, ceiling_khz)] if (sysfs.number(floor) or 0) > ceiling_khz else []
        return shell.file_commands([*in_the_way, (ceiling, ceiling_khz)])


def discover(scope: Scope, found: Inventory) -> None:
    """Add the ceiling of each die on the job's sockets."""
    for die in sorted((sysfs.root() / _FOLDER).glob("package_*_die_*")):
        low_khz, high_khz, start_khz = (
            sysfs.number(die / f"{name}_freq_khz") for name in ("initial_min", "initial_max", "max")
        )
        if low_khz and high_khz and start_khz and sysfs.has_package(scope.cpus, int(die.name.split("_")[1])):
            found.add_knob(UncoreCeiling(die, low_khz, high_khz, start_khz))
    found.add_gap(NAME, "there is no uncore control", "On a Xeon, `sudo modprobe intel-uncore-frequency`.")


def command(value: Value, gpus: Sequence[str]) -> str:
    """Return the command that writes the ceiling of every die."""
    return shell.tee(round(float(value) * 1e3), f"/sys/{_FOLDER}/package_*/max_freq_khz")


SPEC = KnobSpec(
    name=NAME,
    unit="MHz",
    write_order=80,
    effect=MemoryClock(),
    thinning_weight=3,
    discover=discover,
    command=command,
)
