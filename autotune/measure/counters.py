"""Counters of the job's processes, and the means of all counters over a window."""

import ctypes
import os
import platform
import struct
import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from autotune.hardware import sysfs
from autotune.hardware.cores import ProcessTree

Gauge = Callable[[], Mapping[str, float]]

_PERF_SYSCALL = {"x86_64": 298, "aarch64": 241}
_PERF_EVENTS = {"cycles": 0, "instructions": 1, "cache_references": 2, "cache_misses": 3}
_INHERIT, _EXCLUDE_KERNEL, _EXCLUDE_HYPERVISOR = 1 << 1, 1 << 5, 1 << 6
_WITH_TIMES = 3
_CLOSE_ON_EXEC = 8


class Rates:
    """Turns running totals into rates a second."""

    def __init__(self, totals: Gauge, now: Callable[[], float] = time.monotonic) -> None:
        self._totals, self._now = totals, now
        self._last: tuple[float, Mapping[str, float]] = (0.0, {})

    def __call__(self) -> dict[str, float]:
        (before_s, before), self._last = self._last, (self._now(), self._totals())
        now_s, totals = self._last
        return {name: max(0, totals[name] - before[name]) / (now_s - before_s) for name in totals if name in before}


def open_perf_event(config: int, pid: int) -> int:
    """A descriptor that counts a hardware event in `pid` and its later children; negative if it cannot be had."""
    if not (number := _PERF_SYSCALL.get(platform.machine())):
        return -1
    flags = _INHERIT | _EXCLUDE_KERNEL | _EXCLUDE_HYPERVISOR
    attributes = ctypes.create_string_buffer(struct.pack("IIQQQQQ", 0, 64, config, 0, 0, _WITH_TIMES, flags), 64)
    arguments = (ctypes.c_long(value) for value in (pid, -1, -1, _CLOSE_ON_EXEC))
    return int(ctypes.CDLL(None).syscall(ctypes.c_long(number), attributes, *arguments))


class PerfTotals:
    def __init__(self, pid: int, open_event: Callable[[int, int], int] = open_perf_event) -> None:
        # A hybrid processor has one unit for each kind of core, and the default one sees only the fast cores.
        units = [sysfs.number(sysfs.root() / f"devices/{kind}/type") for kind in ("cpu_core", "cpu_atom")]
        tasks = [int(task.name) for task in Path(f"/proc/{pid}/task").glob("*")][:64]
        self._files: dict[str, list[list[int]]] = {}
        for name, event in _PERF_EVENTS.items():
            configs = [unit << 32 | event for unit in units if unit] or [event]
            opened = ([file for config in configs if (file := open_event(config, task)) >= 0] for task in tasks)
            self._files[f"{name}_per_s"] = [files for files in opened if files]

    def __call__(self) -> dict[str, float]:
        totals: dict[str, float] = defaultdict(float)
        for name, tasks in self._files.items():
            for files in tasks:
                values, enabled, running = zip(*(struct.unpack("QQQ", os.read(f, 24)) for f in files), strict=True)
                if sum(running):  # events take turns on the hardware, so each is scaled to the whole time
                    totals[name] += sum(values) * max(enabled) / sum(running)
        return totals

    def close(self) -> None:
        for file in (file for tasks in self._files.values() for files in tasks for file in files):
            os.close(file)
        self._files = {}


def process_gauge(tree: ProcessTree, cpus: int) -> Gauge:
    return Rates(lambda: {"cpu_busy": tree.cpu_time_s() / cpus})


class CounterMeans:
    """Averages over time, and over the devices that have a counter."""

    def __init__(self, gauges: Sequence[Gauge]) -> None:
        self._gauges = gauges
        self._sums: dict[str, list[float]] = {}

    def reset(self) -> None:
        self.poll()  # rates begin here
        self._sums = {}

    def poll(self, also: Callable[[Mapping[str, float]], None] = lambda _: None) -> None:
        for gauge in self._gauges:
            also(counters := gauge())
            for name, value in counters.items():
                total = self._sums.setdefault(name, [0.0, 0])
                total[0] += value
                total[1] += 1

    def means(self) -> dict[str, float]:
        return {name: total / count for name, (total, count) in self._sums.items()}
