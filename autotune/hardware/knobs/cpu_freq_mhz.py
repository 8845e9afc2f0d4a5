"""The highest frequency that the CPU's cores may run at."""

from collections.abc import Sequence

from autotune.hardware.device_knob import State
from autotune.hardware.drivers import cpufreq, sysfs
from autotune.hardware.effects import CoreClock
from autotune.hardware.inventory import Inventory, Scope
from autotune.hardware.knob_spec import KnobSpec
from autotune.hardware.values import Range, Value

NAME = "cpu_freq_mhz"


class CoreCeiling(cpufreq.Ceiling):
    """The ceiling of one cpufreq policy."""

    name = NAME
    files = ("scaling_max_freq", "scaling_min_freq")
    alike: Sequence[str]
    """The policies that have its range and were found at its value. They share one command."""

    def commands(self, value: Value) -> tuple[str, str]:
        """Return the commands that set and restore it, without raising any policy that is slower or was found lower."""
        return _command(value, self.alike), _command(self.range.start, self.alike)

    def may_hide(self, state: State | None) -> bool:
        """Tell whether a lower ceiling shows while turbo is off. Few drivers say what the base frequency is."""
        is_lower = state is None or (self.accepts(state) and int(self.read()[0]) < int(state[0]))
        return is_lower and cpufreq.is_turbo_off(self._files[0].parent)


def discover(scope: Scope, found: Inventory) -> None:
    """Add the ceiling of each of the job's policies."""
    kinds: dict[Range, list[str]] = {}
    for policy in cpufreq.policies(scope):
        low_khz, high_khz, start_khz = (
            sysfs.number(policy / name) for name in ("cpuinfo_min_freq", "cpuinfo_max_freq", "scaling_max_freq")
        )
        if low_khz and high_khz and start_khz:
            knob = CoreCeiling(policy, low_khz, high_khz, start_khz)
            knob.alike = alike = kinds.setdefault(knob.range, [])
            alike.append(policy.name)
            found.add_knob(knob)
    if len(kinds) == 1 and scope.cpus is None:
        alike[:] = cpufreq.EVERY_POLICY
    found.add_gap(NAME, *cpufreq.NO_POLICY)


def _command(value: Value, policies: Sequence[str]) -> str:
    return cpufreq.write_command("scaling_max_freq", round(float(value) * 1e3), policies)


def command(value: Value, gpus: Sequence[str]) -> str:
    """Return the command that writes the ceiling of every policy."""
    return _command(value, cpufreq.EVERY_POLICY)


SPEC = KnobSpec(
    name=NAME,
    unit="MHz",
    write_order=70,
    effect=CoreClock(),
    discover=discover,
    command=command,
)
