"""The highest frequency that the CPU's cores may run at."""

from collections.abc import Sequence

from autotune.hardware.drivers import cpufreq, sysfs
from autotune.hardware.effects import CoreClock
from autotune.hardware.inventory import Inventory, Scope
from autotune.hardware.knob_spec import KnobSpec
from autotune.hardware.values import Value

NAME = "cpu_freq_mhz"


class CoreCeiling(cpufreq.Ceiling):
    """The ceiling of one cpufreq policy."""

    name = NAME
    files = ("scaling_max_freq", "scaling_min_freq")


def discover(scope: Scope, found: Inventory) -> None:
    """Add the ceiling of each of the job's policies."""
    for policy in cpufreq.policies(scope):
        low_khz, high_khz, start_khz = (
            sysfs.number(policy / name) for name in ("cpuinfo_min_freq", "cpuinfo_max_freq", "scaling_max_freq")
        )
        if low_khz and high_khz and start_khz:
            found.add_knob(CoreCeiling(policy, low_khz, high_khz, start_khz))
    found.add_gap(NAME, *cpufreq.NO_POLICY)


def command(value: Value, gpus: Sequence[str]) -> str:
    """Return the command that writes the ceiling of every policy."""
    return cpufreq.write_command("scaling_max_freq", round(float(value) * 1e3))


SPEC = KnobSpec(
    name=NAME,
    unit="MHz",
    write_order=70,
    effect=CoreClock(),
    discover=discover,
    command=command,
)
