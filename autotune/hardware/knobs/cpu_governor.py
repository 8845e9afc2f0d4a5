"""The cpufreq governor, which decides how the CPU's frequency follows its load."""

import re
from collections.abc import Sequence
from pathlib import Path

from autotune.errors import MachineError
from autotune.hardware.device_knob import KnobRefusedError, State
from autotune.hardware.drivers import cpufreq, sysfs
from autotune.hardware.effects import Governor
from autotune.hardware.inventory import Inventory, Scope
from autotune.hardware.knob_spec import KnobSpec
from autotune.hardware.values import Range, Value

NAME = "cpu_governor"


class PolicyGovernor(sysfs.FileKnob):
    """The governor of one policy. Changing it alters the energy preference, so both are saved and restored."""

    name = NAME

    def __init__(self, policy: Path, start: str) -> None:
        preference = [cpufreq.PREFERENCE] if sysfs.text(policy / cpufreq.PREFERENCE) else []
        super().__init__(policy, "scaling_governor", *preference)
        offered = (sysfs.text(policy / "scaling_available_governors") or "").split()
        # "userspace" would hold whatever frequency the core happened to have.
        self.range = Range(tuple(sorted({*offered} - {"userspace"} | {start})), start)

    def _write(self, value: Value) -> None:
        self._require_no_speed_to_lose()
        self._put(self._files[:1], [str(value)])

    def _probe(self) -> None:
        super()._probe()
        self._require_no_speed_to_lose()

    def _require_no_speed_to_lose(self) -> None:
        """Raise KnobRefusedError under the userspace governor, which comes back without its scaling_setspeed."""
        if self.read()[0] == "userspace":
            raise KnobRefusedError(
                f"{self._files[0].parent.name} runs at a speed that someone chose under the userspace governor, "
                "which could not be restored. Choose another governor first."
            )

    def own_part(self, state: State) -> State:
        return state[:1]

    def yielding_part(self, old: State) -> State:
        """Leave out the preference that goes with the performance governor, which allows no other."""
        return old[:1] if "performance" in (old[0], self.read()[0]) else old

    def accepts(self, state: State) -> bool:
        was_saved_with_preference, has_preference = len(state) == 2, len(self._files) == 2
        if was_saved_with_preference and not has_preference:  # the entry is sound, and must not be given up as invalid
            raise MachineError(f"{cpufreq.PREFERENCE} of {self._files[0].parent.name} cannot be read. See `dmesg`.")
        return len(state) == len(self._files) and all(re.fullmatch(r"\w+", str(part)) for part in state)


def discover(scope: Scope, found: Inventory) -> None:
    """Add the governor of each of the job's policies."""
    for policy in cpufreq.policies(scope):
        found.add_knob(PolicyGovernor(policy, sysfs.text(policy / "scaling_governor") or ""))
    found.add_gap(NAME, *cpufreq.NO_POLICY)


def command(value: Value, gpus: Sequence[str]) -> str:
    """Return the command that chooses the governor of every policy."""
    return cpufreq.write_command("scaling_governor", value)


SPEC = KnobSpec(
    name=NAME,
    unit=None,
    write_order=50,
    effect=Governor(),
    moves="cpu_epp",
    discover=discover,
    command=command,
)
