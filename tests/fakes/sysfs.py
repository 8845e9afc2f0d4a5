"""Sysfs trees, with the layout and values of real machines."""

import errno
import os
from pathlib import Path

INTEL_RANGE_UJ, AMD_RANGE_UJ = 262143328850, 65532610987
GENERIC = "conservative ondemand userspace powersave performance schedutil "


class Sysfs:
    def __init__(self, root):
        self.root = root
        self.cpus = root / "devices/system/cpu"

    def put(self, folder, **files):
        folder.mkdir(parents=True, exist_ok=True)
        for name, value in files.items():
            (folder / name).write_text(f"{value}\n")
        return folder

    def policy(self, number=0, package=0, **files):
        self.put(self.cpus / f"cpu{number}/topology", physical_package_id=package)
        defaults = {
            "scaling_driver": "intel_cpufreq",
            "scaling_governor": "schedutil",
            "scaling_available_governors": GENERIC,
            "affected_cpus": number,
            "related_cpus": number,
            "cpuinfo_min_freq": 800000,
            "cpuinfo_max_freq": 2400000,
            "scaling_min_freq": 800000,
            "scaling_max_freq": 2400000,
        }
        return self.put(self.cpus / f"cpufreq/policy{number}", **defaults | files)

    def zone(self, number="0", name="package-0", kind="intel-rapl", limits=True, **files):
        folder = self.root / "devices/virtual/powercap" / kind
        for depth in range(number.count(":") + 1):
            folder /= ":".join([kind, *number.split(":")[: depth + 1]])
        defaults = {"name": name, "energy_uj": 10**9, "max_energy_range_uj": INTEL_RANGE_UJ, "enabled": int(limits)}
        if limits:
            defaults |= {
                "constraint_0_name": "long_term",
                "constraint_0_power_limit_uw": 165_000_000,
                "constraint_0_max_power_uw": 165_000_000,
                "constraint_0_time_window_us": 999424,
                "constraint_1_name": "short_term",
                "constraint_1_power_limit_uw": 198_000_000,
                "constraint_1_time_window_us": 2440,
            }
        self.put(folder, **defaults | files)
        links = self.put(self.root / "class/powercap")
        for target in (folder, self.root / "devices/virtual/powercap" / kind):
            if not (links / target.name).exists():
                (links / target.name).symlink_to(target)
        return folder

    def active_policy(self, number=0, **files):
        active = {"scaling_governor": "powersave", "scaling_available_governors": "performance powersave"}
        return self.policy(number, **active | {"energy_performance_preference": "balance_power"} | files)

    def intel_machine(self):
        self.active_policy(0)
        self.active_policy(1, cpuinfo_max_freq=3300000, scaling_max_freq=3300000)  # a faster kind of core
        self.put(self.cpus / "intel_pstate", no_turbo=0)
        limits = {"initial_min_freq_khz": 800000, "initial_max_freq_khz": 2400000}
        self.put(
            self.cpus / "intel_uncore_frequency/package_00_die_00", min_freq_khz=800000, max_freq_khz=2400000, **limits
        )
        self.zone()
        self.zone("0:0", "dram")

    def _link(self, name, target):
        (self.put(self.root / "class" / name.partition("/")[0]).parent / name).symlink_to(target)

    def amd_machine(self):
        self.active_policy(boost=1)
        self.zone(limits=False, max_energy_range_uj=AMD_RANGE_UJ)
        watts = {"power1_cap": 280 * 10**6, "power1_cap_max": 280 * 10**6, "power1_input": 150 * 10**6}
        self._link("hwmon/hwmon3", self.put(self.root / "devices/platform/hsmp/hwmon3", name="amd_hsmp_hwmon", **watts))
        levels = "0: 300Mhz\n1: 600Mhz *\n2: 900Mhz\n3: 1145Mhz\n4: 1340Mhz"
        files = {"pp_dpm_sclk": levels, "power_dpm_force_performance_level": "auto", "gpu_busy_percent": 88}
        device = self.put(self.root / "devices/pci/0000:03:00.0", vendor="0x1002", device="0x67df", **files)
        self.put(device / "hwmon/hwmon2", power1_cap_min=0, **watts)
        (card := self.put(device / "drm/card1")).joinpath("device").symlink_to(device)
        self._link("drm/card1", card)
        return device

    def snapshot(self):
        files = (path for path in (self.root / "devices").rglob("*") if path.is_file())
        return {str(path): path.read_text().strip() for path in files if path.name not in ("energy_uj", "pp_dpm_sclk")}


class PstateKernel:
    """Couples the files of active P-state policies as the kernel does. Put `write` in the place of `os.write`.

    The performance governor forces the energy preference, and refuses any other. With turbo off, the frequency limits
    show no more than the base frequency, while the kernel keeps what was asked for.
    """

    BASE_KHZ = 2400000
    LIMITS = ("scaling_max_freq", "scaling_min_freq")

    def __init__(self, sysfs, policies, *, remembers_preference):
        self._sysfs, self._remembers, self._write = sysfs, remembers_preference, os.write
        self._preferences = dict.fromkeys(policies, "balance_performance")
        self.asked_khz = {file: int(file.read_text()) for p in policies for file in (p / n for n in self.LIMITS)}
        self._show_limits()

    def write(self, descriptor, data):
        path = Path(os.readlink(f"/proc/self/fd/{descriptor}"))
        if not path.is_relative_to(self._sysfs.cpus):
            return self._write(descriptor, data)
        value = data.decode().strip()
        if path.name == "scaling_governor":
            self._change_governor(path.parent, value)
        elif path.name == "energy_performance_preference" and value != "performance" and self._is_forced(path.parent):
            raise OSError(errno.EBUSY, os.strerror(errno.EBUSY))
        elif path in self.asked_khz:
            self.asked_khz[path] = int(value)
        path.write_bytes(data)
        self._show_limits()
        return path.stat().st_size

    def _is_forced(self, policy):
        return (policy / "scaling_governor").read_text() == "performance\n"

    def _change_governor(self, policy, governor):
        if governor == "performance" and not self._is_forced(policy):
            self._preferences[policy] = (policy / "energy_performance_preference").read_text().strip()
            self._sysfs.put(policy, energy_performance_preference="performance")
        elif governor != "performance" and self._is_forced(policy) and self._remembers:
            self._sysfs.put(policy, energy_performance_preference=self._preferences[policy])

    def _show_limits(self):
        turbo = (self._sysfs.cpus / "intel_pstate/no_turbo").read_text() == "0\n"
        for file, khz in self.asked_khz.items():
            file.write_text(f"{khz if turbo else min(khz, self.BASE_KHZ)}\n")
