"""The CPU's turbo switch."""

from collections.abc import Sequence
from pathlib import Path

from autotune.hardware.device_knob import KnobRefusedError
from autotune.hardware.drivers import cpufreq, sysfs
from autotune.hardware.effects import ClockSwitch
from autotune.hardware.inventory import Inventory, Scope
from autotune.hardware.knob_spec import KnobSpec
from autotune.hardware.values import Range, Setting, Value

NAME = "cpu_boost"
_BASE_OVER_TURBO = 0.72
_KEEP_CEILINGS = ("acpi-cpufreq", "intel_pstate", "intel_cpufreq")
"""The drivers whose switch leaves scaling_max_freq as it was asked for. Others, as cppc_cpufreq, overwrite it."""


class TurboSwitch(sysfs.FileKnob):
    """A file that holds 0 or 1. Intel's `no_turbo` has the opposite sense of the others."""

    name = NAME

    def __init__(self, file: Path) -> None:
        super().__init__(file.parent, file.name)
        self._on, self._off = (0, 1) if file.name == "no_turbo" else (1, 0)
        self.range = Range(("off", "on"), "on" if self.read() == [self._on] else "off")

    def _write(self, value: Value) -> None:
        wanted = self._on if value == "on" else self._off
        if self.read() != [wanted]:
            self._require_no_ceiling_to_lose()
        self._restore([wanted])

    def _probe(self) -> None:
        super()._probe()
        self._require_no_ceiling_to_lose()

    def _require_no_ceiling_to_lose(self) -> None:
        """Raise KnobRefusedError if the driver would lift a lowered ceiling, which switching back does not undo."""
        folder = self._files[0].parent
        for policy in [folder] if folder.name.startswith("policy") else folder.glob("policy*"):
            driver = sysfs.text(policy / "scaling_driver")
            ceiling_khz, top_khz = (sysfs.number(policy / name) for name in ("scaling_max_freq", "cpuinfo_max_freq"))
            if driver and driver not in _KEEP_CEILINGS and ceiling_khz and top_khz and ceiling_khz < top_khz:
                raise KnobRefusedError(
                    f"{policy.name} is limited to {ceiling_khz // 1000} MHz, and {driver} may drop that limit when "
                    "turbo is switched. Tune cpu_freq_mhz instead."
                )


def conflicts(changes: Setting, start: Setting) -> bool:
    """Rule out a change of the frequency ceiling, whose range this switch moves."""
    return "cpu_freq_mhz" in changes


def discover(scope: Scope, found: Inventory) -> None:
    """Add the switch of each policy, or else the one for the whole machine."""
    cpus = sysfs.root() / "devices/system/cpu"
    of_policies = [policy / "boost" for policy in cpufreq.policies(scope)]
    for switches in (of_policies, [cpus / "intel_pstate/no_turbo"], [cpus / "cpufreq/boost"]):
        if any(file.exists() for file in switches):  # even if unreadable: the next kind would go past their record
            for file in switches:
                if sysfs.number(file) is not None:
                    found.add_knob(TurboSwitch(file))
            found.add_gap(NAME, "the turbo switch cannot be read", "See `dmesg`.")
            return
    found.add_gap(NAME, "the frequency driver has no turbo switch", "Enable turbo in the BIOS, on bare metal.")


def command(value: Value, gpus: Sequence[str]) -> str:
    """Return the command that turns turbo on or off, by whichever switch the machine that runs it has."""
    boost, no_turbo = (1, 0) if value == "on" else (0, 1)
    return (
        f"(cd /sys/devices/system/cpu && if [ -e cpufreq/policy0/boost ]; "
        f"then echo {boost} | sudo tee cpufreq/policy*/boost; "
        f"elif [ -e intel_pstate/no_turbo ]; then echo {no_turbo} | sudo tee intel_pstate/no_turbo; "
        f"else echo {boost} | sudo tee cpufreq/boost; fi)"
    )


SPEC = KnobSpec(
    name=NAME,
    unit=None,
    write_order=40,
    effect=ClockSwitch({"off": _BASE_OVER_TURBO}),
    moves="cpu_freq_mhz",
    conflicts=conflicts,
    discover=discover,
    command=command,
)
