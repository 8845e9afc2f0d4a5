"""Sysfs trees, with the layout and values of real machines."""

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

    def snapshot(self):
        files = (path for path in (self.root / "devices").rglob("*") if path.is_file())
        return {str(path): path.read_text().strip() for path in files if path.name != "energy_uj"}
