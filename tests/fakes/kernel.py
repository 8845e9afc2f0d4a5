"""A small machine in memory, whose files are coupled as the kernel couples them. It is quick, for a state machine.

It has two unequal cpufreq policies under one turbo switch, and two unequal GPUs.
"""

import errno
from dataclasses import dataclass

from autotune.errors import MachineError
from autotune.hardware.drivers import nvml

CEILING, FLOOR, GOVERNOR = "scaling_max_freq", "scaling_min_freq", "scaling_governor"
PREFERENCE, NO_TURBO = "energy_performance_preference", "no_turbo"
CAP, LOCK, PERSISTENCE = "PowerManagementLimit", "GpuLockedClocks", "PersistenceMode"
POLICIES, GPUS, SWITCH = ("policy0", "policy1"), ("GPU-a", "GPU-b"), "intel_pstate"
BASE_KHZ, TOP_KHZ = 2400000, {"policy0": 3300000, "policy1": 2800000}


class Killed(BaseException):
    """Stands for SIGKILL: no handler of the guard's catches it."""


@dataclass(frozen=True)
class Start:
    """How the machine is found, and which kind of kernel it has."""

    caps_w: tuple[int, int]
    persistence: int
    no_turbo: int
    governor: str
    first_ceiling_khz: int
    floor_khz: int
    remembers_preference: bool
    limits: str
    """How it takes frequency limits: "at once", "later", or "strictly", which refuses a floor above the ceiling."""


class Kernel:
    """`asked` holds what was last written to each file, by device and name. `shown` gives what a read returns."""

    def __init__(self, start):
        self.start, self.asked = start, {(SWITCH, NO_TURBO): start.no_turbo}
        for policy, ceiling_khz in zip(POLICIES, (start.first_ceiling_khz, TOP_KHZ["policy1"]), strict=True):
            files = {CEILING: ceiling_khz, FLOOR: min(start.floor_khz, ceiling_khz), GOVERNOR: start.governor}
            self.asked |= {(policy, name): value for name, value in (files | {PREFERENCE: "balance_power"}).items()}
        for gpu, cap_w in zip(GPUS, start.caps_w, strict=True):
            self.asked |= {(gpu, CAP): cap_w * 1000, (gpu, LOCK): 0, (gpu, PERSISTENCE): start.persistence}
        self.jammed, self.writes_left, self._pending, self._now_s = set(), None, {}, 0.0

    def shown(self, device, name):
        value = self.asked[device, name]
        if name == CEILING:
            return min(value, BASE_KHZ if self.asked[SWITCH, NO_TURBO] else TOP_KHZ[device])
        if name == FLOOR:
            return min(value, self.shown(device, CEILING))
        return "performance" if name == PREFERENCE and self.asked[device, GOVERNOR] == "performance" else value

    def snapshot(self):
        self.sleep(0)
        return {file: self.shown(*file) for file in self.asked}

    def put(self, device, name, value):
        """Take a write. With `writes_left`, the writer is killed just before or just after one."""
        self._count_down()
        if (device, name) not in self.jammed:
            self._take(device, name, value)
        self._count_down()

    def _count_down(self):
        if self.writes_left is not None:
            self.writes_left -= 1
            if self.writes_left < 0:
                raise Killed

    def _take(self, device, name, value):
        is_forced = self.asked.get((device, GOVERNOR)) == "performance"
        if name == PREFERENCE and is_forced:
            if value != "performance":
                raise OSError(errno.EBUSY, "busy")
            return
        if name == GOVERNOR and is_forced and not self.start.remembers_preference:
            self.asked[device, PREFERENCE] = "performance"
        if name in (CEILING, FLOOR):
            limits = {each: self.shown(device, each) for each in (CEILING, FLOOR)} | {name: value}
            if self.start.limits == "strictly" and limits[FLOOR] > limits[CEILING]:
                raise OSError(errno.EINVAL, "invalid")
            if self.start.limits == "later":
                self._pending[device, name] = value
                return
        self.asked[device, name] = value

    # In place of the `time` module

    def monotonic(self):
        return self._now_s

    def sleep(self, seconds):
        self._now_s += 10 * seconds  # fewer polls
        self.asked |= self._pending
        self._pending = {}

    # In place of `sysfs.text` and `sysfs.write`

    def text(self, path):
        device, name = str(path).rsplit("/", 2)[1:]
        if (device, name) in self.asked:
            return str(self.shown(device, name))
        if device in POLICIES:
            is_forced = self.asked[device, GOVERNOR] == "performance"
            return {
                "cpuinfo_min_freq": "800000",
                "cpuinfo_max_freq": str(TOP_KHZ[device]),
                "scaling_available_governors": "performance powersave",
                "energy_performance_available_preferences": "performance" if is_forced else None,
            }.get(name)
        return None

    def write(self, path, value):
        if value is not None:
            try:
                self.put(*str(path).rsplit("/", 2)[1:], value)
            except OSError as error:
                raise MachineError(f"{path.name} cannot be written.") from error

    def gpus(self):
        return [Gpu(self, uuid, "fake") for uuid in GPUS]


class Gpu(nvml.Gpu):
    """A GPU whose handle is the kernel. The second has the lower clocks."""

    def get(self, what, *args):
        if (self.uuid, what) in self.handle.asked:
            return self.handle.shown(self.uuid, what)
        return {
            "PowerManagementLimitConstraints": (100_000, 500_000),
            "SupportedMemoryClocks": [1593],
            "SupportedGraphicsClocks": [600, 900, 1200] + [1500] * (self.uuid == GPUS[0]),
        }.get(what)

    def set(self, setter, *args):
        name = setter.removeprefix("Set").removeprefix("Reset")
        value = args[-1] if args else 0
        if value != self.handle.shown(self.uuid, name):  # a probe writes what is there
            self.handle.put(self.uuid, name, value)
