"""Package and DRAM energy and caps, through powercap (RAPL)."""

import os
import re
from pathlib import Path

from autotune.hardware import shell
from autotune.hardware.device_knob import State
from autotune.hardware.drivers import sysfs
from autotune.hardware.inventory import Inventory, Scope
from autotune.hardware.meters import CounterMeter
from autotune.hardware.values import Range, Value

_LONGEST_WINDOW_S = 2.5  # a cap that averages over more than this would need minutes for a handful of trials
_LOWEST_SHARE = 0.3  # powercap states no minimum, and a machine capped near zero stops answering
_NO_ZONE = (
    "powercap has no such zone",
    "On bare metal, `sudo modprobe intel_rapl_msr` (on AMD too). In a container, mount the host's /sys and name "
    "the mount in AUTOTUNE_SYSFS. A virtual machine cannot have it.",
)


class Cap(sysfs.FileKnob):
    """The long-term limit of one zone.

    Its time window is never written: the hardware does not take back what it reports.
    """

    def __init__(self, name: str, zone: Path, constraint: str, start_w: float, top_w: float, window_s: float) -> None:
        super().__init__(zone, f"{constraint}_power_limit_uw", "enabled")
        self.name, self.settle_s = name, max(window_s, self.settle_s)
        self.range = Range.spanning(round(_LOWEST_SHARE * min(start_w, top_w)), top_w, start_w, step=1)

    def _write(self, value: Value) -> None:
        self._restore([round(float(value) * 1e6), 1])

    def _restore(self, state: State) -> None:
        _, enabled = state
        if enabled:  # the limit goes first, so that one which is not the wanted one is never in force
            self._put(self._files, state)
        else:
            self._put(self._files[::-1], state[::-1])

    def _probe(self) -> None:
        sysfs.write(self._files[0], self.read()[0])  # only a write shows a BIOS lock

    def commands(self, value: Value) -> tuple[str, str]:
        """Return the commands that set and enable the limit, and that put both files back."""
        return shell.file_commands(list(zip(self._files, (round(float(value) * 1e6), 1), strict=True)))


class EnergyFile:
    """Reads a zone's joules when called. It keeps the file open, to go on after the tuner has given up root."""

    def __init__(self, path: Path) -> None:
        self._path, self._held = path, path.open("rb", buffering=0)

    def __call__(self) -> float | None:
        try:
            try:
                return int(self._path.read_bytes()) / 1e6
            except PermissionError:
                return int(os.pread(self._held.fileno(), 32, 0)) / 1e6
        except (OSError, ValueError):
            return None

    def __del__(self) -> None:
        if hasattr(self, "_held"):
            self._held.close()


def zones() -> dict[str, Path]:
    """Return the zones that do not overlap, by domain. A package holds core and uncore; psys and mmio repeat it."""
    chosen = {}
    folder = sysfs.root() / "class/powercap"
    for zone in sorted(folder.glob("intel-rapl:*")):
        if zone.name.count(":") == 1 and (match := re.fullmatch(r"package-(.+)", sysfs.text(zone / "name") or "")):
            chosen[match[0]] = zone
            for child in folder.glob(f"{zone.name}:*"):
                if sysfs.text(child / "name") == "dram":
                    chosen[f"dram-{match[1]}"] = child
    # On AMD, which has no constraints, the dies of one socket mirror one counter.
    return {
        domain: zone
        for domain, zone in chosen.items()
        if not re.search(r"-die-[1-9]", domain) or (zone / "constraint_0_name").exists()
    }


def wrap_j(zone: Path) -> float | None:
    """Return the energy at which a zone's counter wraps, if it tells."""
    return (sysfs.number(zone / "max_energy_range_uj") or 0) / 1e6 or None


def _add_meter(domain: str, zone: Path, found: Inventory) -> None:
    try:
        read_j = EnergyFile(zone / "energy_uj")
    except OSError as error:
        remedy = "Run `sudo autotune ...`, or `sudo chmod a+r /sys/class/powercap/intel-rapl:*/energy_uj`."
        found.add_gap("cpu_energy", f"energy_uj cannot be read ({error.strerror})", remedy)
        return
    if read_j() is not None:
        found.meters.append(CounterMeter(domain, "powercap", read_j, tick_s=0.01, wrap_j=wrap_j(zone)))


def _add_cap(name: str, zone: Path, found: Inventory) -> None:
    names = (path for path in sorted(zone.glob("constraint_*_name")) if sysfs.text(path) == "long_term")
    if not (constraint := next((path.name.removesuffix("_name") for path in names), None)):
        found.add_gap(
            name, "this processor has no RAPL limits", "On AMD EPYC, enable HSMP in the BIOS and load amd_hsmp."
        )
        return
    limit_w, rated_w, window_s = (
        (sysfs.number(zone / f"{constraint}_{file}") or 0) / 1e6
        for file in ("power_limit_uw", "max_power_uw", "time_window_us")
    )
    enforced = limit_w and sysfs.number(zone / "enabled") and limit_w < 3 * (rated_w or 500)
    start_w = limit_w if enforced else rated_w
    if limit_w and (not start_w or window_s > _LONGEST_WINDOW_S):
        found.only_restorable.append(Cap(name, zone, constraint, limit_w, limit_w, window_s))
    if not start_w:
        found.add_gap(name, "neither the limit nor the rated power can be read", "Run `sudo autotune ...`.")
    elif window_s > _LONGEST_WINDOW_S:
        remedy = f"Shorten it: `echo 1000000 | sudo tee /sys/class/powercap/{zone.name}/{constraint}_time_window_us`."
        found.add_gap(name, f"the cap averages over {window_s:.0f} s, too long for a trial to see it", remedy)
    else:
        found.add_knob(Cap(name, zone, constraint, start_w, max(start_w, rated_w), window_s))
        twin = zone.with_name(zone.name.replace("intel-rapl", "intel-rapl-mmio"))
        twin_w = (sysfs.number(twin / "constraint_0_power_limit_uw") or 0) / 1e6
        if 0 < twin_w < start_w:
            found.notes.append(
                f"{twin.name} has its own limit of {twin_w:g} W, under {name}'s {start_w:g} W. thermald may set it."
            )


def _zones_of(scope: Scope) -> dict[str, Path]:
    return {
        domain: zone for domain, zone in zones().items() if sysfs.has_package(scope.cpus, int(domain.split("-")[1]))
    }


def add_caps(name: str, kind: str, scope: Scope, found: Inventory) -> None:
    """Add a knob of this name for each "package" or "dram" zone of the job's sockets."""
    for domain, zone in _zones_of(scope).items():
        if domain.startswith(kind):
            _add_cap(name, zone, found)
    found.add_gap(name, *_NO_ZONE)


def cap_command(kind: str, cap_w: float) -> str:
    """Return the shell command that sets and enables the limit of every "package" or "dram" zone."""
    write = f"{shell.tee(round(cap_w * 1e6), '$z/constraint_0_power_limit_uw')} && {shell.tee(1, '$z/enabled')}"
    has_limit = f"grep -qs ^{kind} $z/name && grep -qs long_term $z/constraint_0_name"
    return f"for z in /sys/class/powercap/intel-rapl:*; do if {has_limit}; then {write}; fi; done"


def discover(scope: Scope, found: Inventory) -> None:
    """Add a meter for each package and DRAM zone of the job's sockets."""
    for domain, zone in _zones_of(scope).items():
        _add_meter(domain, zone, found)
    found.add_gap("cpu_energy", *_NO_ZONE)
