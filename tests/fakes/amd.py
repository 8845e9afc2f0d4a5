"""AMD GPUs in a sysfs tree, with the DRM and KFD nodes by which ROCm finds them."""

import os
import re
import struct
from pathlib import Path

MI300X, MI300A, MI250X, PHOENIX, NAVI31 = 0x74A1, 0x74A0, 0x7408, 0x15BF, 0x744C
MODE = "power_dpm_force_performance_level"


class AmdGpus:
    def __init__(self, sysfs):
        self._sysfs, self._root, self.devices = sysfs, sysfs.root, []
        self.kfd = sysfs.put(self._root / "class/kfd/kfd")
        self.dri = sysfs.put(self._root.parent / "dev/dri")
        sysfs.put(self.kfd / "topology/nodes/0", gpu_id=0, properties="cpu_cores_count 16\nsimd_count 0")
        self._nodes = 0

    def add(self, bus, watts=100, chip=MI300X, cap_w=750, partitions=1, hidden_by=None, **hwmon):
        """Add ROCm's next card. A "cgroup" hides its KFD node's files, and a "container" its device file."""
        put, number = self._sysfs.put, len(self.devices)
        device = self._root / f"devices/pci0000:{bus:02x}/0000:{bus:02x}:00.0"
        put(device, vendor="0x1002", device=hex(chip), unique_id=f"{0xABC0 + number:016x}", gpu_busy_percent=0)
        put(device, pp_dpm_sclk="S: 95Mhz *\n0: 500Mhz\n1: 2100Mhz", **{MODE: "auto"})
        put(device, pp_od_clk_voltage=ClockRangeKernel.TABLE.format(2100))
        caps = {"power1_cap": cap_w * 10**6, "power1_cap_max": cap_w * 10**6, "power1_cap_min": 0}
        put(device / f"hwmon/hwmon{9 - number}", name="amdgpu", power1_input=watts * 10**6, **caps | hwmon)
        (put(self._root / "bus/pci/devices") / device.name).symlink_to(device)
        for name in (f"card{number + 1}", f"renderD{128 + self._nodes}"):
            (put(device / "drm" / name) / "device").symlink_to(device)
            (put(self._root / "class/drm") / name).symlink_to(device / "drm" / name)
        for partition in range(partitions):
            self._add_node(bus << 8 | partition, 0xABC0 + number, hidden_by)
        self.devices.append(device)
        return device

    def _add_node(self, location, unique_id, hidden_by):
        minor, self._nodes = 128 + self._nodes, self._nodes + 1
        folder = self._sysfs.put(self.kfd / f"topology/nodes/{self._nodes}")
        if hidden_by == "cgroup":
            (folder / "properties").mkdir()  # reading it fails, for root too
            return
        facts = {"simd_count": 24, "location_id": location, "drm_render_minor": minor, "unique_id": unique_id}
        self._sysfs.put(folder, gpu_id=4000 + minor, properties="\n".join(f"{k} {v}" for k, v in facts.items()))
        if not hidden_by:
            (self.dri / f"renderD{minor}").touch()

    def add_apu(self, watts=45):
        device = self.add(0x64, watts, PHOENIX, cap_w=0)
        (device / "gpu_metrics").write_bytes(struct.pack("HBB", 120, 2, 1))
        return device

    def add_mi250(self, bus=0xC1):
        return self.add(bus, 420, MI250X, cap_w=560), self.add(bus + 5, 0, MI250X, cap_w=0)

    def caps_w(self):
        return [int(next(device.glob("hwmon/*/power1_cap")).read_text()) // 10**6 for device in self.devices]


class ClockRangeKernel:
    """Takes an Instinct's clock range as the kernel does. Put `write` in the place of `os.write`."""

    TABLE = "OD_SCLK:\n0: 500Mhz\n1: {}Mhz\nOD_MCLK:\n0: 900Mhz\n1: 1300Mhz"

    def __init__(self, device):
        self._device, self._write = device, os.write
        self.ceiling_mhz = self._staged_mhz = 2100

    def write(self, descriptor, data):
        path, text = Path(os.readlink(f"/proc/self/fd/{descriptor}")), data.decode().strip()
        if path == self._device / "pp_od_clk_voltage":
            assert (self._device / MODE).read_text() == "manual\n"
            if staged := re.fullmatch(r"s 1 (\d+)", text):
                self._staged_mhz = int(staged[1])
            else:
                assert text == "c" and 500 < self._staged_mhz <= 2100
                self.ceiling_mhz = self._staged_mhz
            return self._show()
        if path == self._device / MODE and text == "auto":
            self.ceiling_mhz = 2100
            self._show()
        return self._write(descriptor, data)

    def _show(self):
        return (self._device / "pp_od_clk_voltage").write_text(self.TABLE.format(self.ceiling_mhz))
