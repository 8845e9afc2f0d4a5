"""Finds the kernel's cpufreq policies, and writes frequency ceilings."""

from collections.abc import Sequence
from pathlib import Path

from autotune.hardware import shell
from autotune.hardware.device_knob import RestorePlan, State
from autotune.hardware.drivers import sysfs
from autotune.hardware.inventory import Scope
from autotune.hardware.values import Range, Value, tidy

_FOLDER = "devices/system/cpu/cpufreq"
EVERY_POLICY = ("policy*",)
PREFERENCE = "energy_performance_preference"
NO_POLICY = (
    "the kernel has no cpufreq policy, as in a virtual machine or when the BIOS owns frequency scaling",
    "On bare metal, choose OS-controlled power management in the BIOS and load intel_pstate, amd_pstate or "
    "acpi-cpufreq. A virtual machine cannot have it.",
)
"""The reason and the remedy for a knob that needs a policy."""
_OR_CLAMPED = "or else the kernel clamps it, as for heat or while turbo is off."


class Ceiling(sysfs.FileKnob):
    """A highest frequency. Where it goes below the lowest one, that is lowered with it."""

    files: tuple[str, str]
    """The names of the files that hold the ceiling and the floor, in kHz."""

    def __init__(self, policy: Path, low_khz: int, high_khz: int, start_khz: int) -> None:
        super().__init__(policy, *self.files)
        self._asked_khz = 0
        table = {tidy(int(khz) / 1e3) for khz in (sysfs.text(policy / "scaling_available_frequencies") or "").split()}
        start = tidy(start_khz / 1e3)
        if table:
            self.range = Range(tuple(sorted({*table, start})), start)
        else:
            self.range = Range.spanning(low_khz / 1e3, high_khz / 1e3, start, step=100)

    def _write(self, value: Value) -> None:
        self._asked_khz = round(float(value) * 1e3)
        self._restore([self._asked_khz, min(self._asked_khz, int(self.read()[1]))])

    def settle(self) -> State:
        """Ask for no more than shows. The rest would appear when turbo is turned on, and pass for another's change."""
        shown = self.read()
        if int(shown[0]) < self._asked_khz:
            sysfs.write(self._files[0], shown[0])
        return shown

    def state_to_save(self, unmoved: State, now: State) -> State:
        """Take the higher ceiling. With turbo off the kernel shows a lower one, which would last if written back."""
        return max(unmoved, now)

    def plan_restore(self, old: State, written: State) -> RestorePlan:
        """Go back as far as others' changes allow, and never leave a raise of ours to return by itself.

        The kernel clamps the ceiling that shows, for heat or while turbo is off. That looks like someone else's lower
        ceiling, but our own value shows again when the clamp goes, unless it is overwritten.
        """
        if not (self.accepts(old) and self.accepts(written)):
            return super().plan_restore(old, written)
        found, found_floor, ours, our_floor, shown, floor = map(int, (*old, *written, *self.read()))
        if shown not in (ours, found) and not (found < shown and self.may_hide(written)):
            if shown > ours:
                return super().plan_restore(old, written)
            if ours <= found:
                return RestorePlan(None, f"{_OR_CLAMPED} It is left, so autotune's own {ours} may return")
            return RestorePlan([shown, floor], f"{_OR_CLAMPED} autotune wrote what shows over its own {ours}")
        if floor in (found_floor, min(our_floor, shown)):
            return RestorePlan(old)
        if found < floor <= shown:
            return RestorePlan([floor, floor], f"whose floor keeps it up. autotune wrote {floor} over its own {ours}")
        return RestorePlan([found] if floor == shown < found else [found, floor])  # our ceiling may hide a higher floor

    def _restore(self, state: State) -> None:
        # Old kernels refuse a floor above the ceiling, even for a moment. With turbo off, the ceiling that shows need
        # not be the one that was asked for, so it is written in any case.
        files = self._files[: len(state)]
        if int(state[0]) >= int(self.read()[0]):
            self._put(files, state, always=files[0])
        else:
            self._put(files[::-1], state[::-1])


def write_command(file: str, value: Value, names: Sequence[str] = EVERY_POLICY) -> str:
    """Return the shell command that writes a value to one file of some policies; by default, of all."""
    return shell.tee(value, " ".join(f"/sys/{_FOLDER}/{name}/{file}" for name in names))


def is_turbo_off(policy: Path) -> bool:
    """Tell whether any switch keeps a policy's cores at their base frequency."""
    boosts = (sysfs.number(folder / "boost") for folder in (policy, policy.parent))
    return 0 in boosts or sysfs.number(policy.parents[1] / "intel_pstate/no_turbo") == 1


def policies(scope: Scope) -> list[Path]:
    """List the policies that have an online core of the job's."""
    chosen = sorted((sysfs.root() / _FOLDER).glob("policy*"), key=str)
    if scope.cpus is not None:
        own = set(scope.cpus)
        chosen = [policy for policy in chosen if own & sysfs.cpu_list(sysfs.text(policy / "affected_cpus"))]
    return [policy for policy in chosen if sysfs.text(policy / "scaling_governor")]
