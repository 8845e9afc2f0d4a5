"""The state of the stand-in NVML library, as the tests and the fake job see it."""

import ctypes
import mmap
import time
import uuid

U32 = ctypes.c_uint32
# Limits and clocks of real cards: lowest and highest watts, top MHz, memory clocks, architecture.
CARDS = {
    "A100-SXM4-80GB": (100, 500, 1410, [1593], 7),
    "H100 80GB HBM3": (200, 700, 1980, [2619, 1593], 9),
    "RTX 3090": (100, 375, 2100, [9751, 9501, 5001, 810, 405], 7),
    "RTX 4080": (150, 400, 3165, [11501, 5001, 810, 405], 8),
    "Tesla T4": (60, 70, 1590, [5001, 405], 6),
    "Quadro P2000": (75, 75, 1721, [3504, 810, 405], 4),
}


class Card(ctypes.Structure):
    _fields_ = [
        *((name, ctypes.c_char * 64) for name in ("uuid", "name")),
        *((name, U32) for name in ("limit_mw", "low_mw", "high_mw", "top_mhz", "lock_mhz", "memory_lock_mhz")),
        ("memory_mhz", U32 * 6),
        *((name, U32) for name in ("architecture", "gpm", "reasons", "mig", "virtualization", "foreign_pid", "writes")),
        *((name, U32) for name in ("busy_percent", "ignores_lock")),
        *((name, U32) for name in ("handle_error", "minor", "persistence", "seen_mhz", "module_w")),
        *((name, ctypes.c_double) for name in ("since_s", "joules", "earlier_w")),
    ]

    @property
    def state(self):
        return self.limit_mw, self.lock_mhz, self.memory_lock_mhz

    @property
    def speed(self):
        capped = max(0.01, (self.limit_mw / self.high_mw - 0.2) / 0.8) ** (1 / 3)
        return min(capped, self.lock_mhz / self.top_mhz if self.lock_mhz and not self.ignores_lock else 1)

    @property
    def slowdown(self):
        return 0.5 + 0.5 / self.speed


class Host(ctypes.Structure):
    _fields_ = [
        *((name, U32) for name in ("count", "call_us", "one_at_a_time")),
        ("failing", ctypes.c_char * 508),
        ("cards", Card * 8),
    ]

    @classmethod
    def at(cls, path):
        with open(path, "a+b") as file:
            file.truncate(ctypes.sizeof(cls))
            return cls.from_buffer(mmap.mmap(file.fileno(), 0))

    def add(self, model="A100-SXM4-80GB", busy_percent=97):
        card = self.cards[self.count]
        low_w, high_w, card.top_mhz, memory_mhz, card.architecture = CARDS[model]
        card.uuid, card.name = f"GPU-{uuid.uuid4()}".encode(), model.encode()
        card.low_mw, card.high_mw, card.limit_mw = low_w * 1000, high_w * 1000, high_w * 1000
        card.memory_mhz[: len(memory_mhz)] = memory_mhz
        card.gpm, card.since_s, card.joules = card.architecture >= 9, time.monotonic() - 1, 1e5
        card.busy_percent, card.minor, card.persistence = busy_percent, self.count, 1
        self.count += 1
        return card

    def fail(self, **codes):
        """Makes each nvmlDevice... function return this code. With none, all work again."""
        self.failing = "".join(f"nvmlDevice{name}={code};" for name, code in codes.items()).encode()

    def deny(self):
        self.fail(SetPowerManagementLimit=4, SetGpuLockedClocks=4, ResetGpuLockedClocks=4)
