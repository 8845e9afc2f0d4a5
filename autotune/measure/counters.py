"""Reads the counters of the job's processes, and averages all counters over a window."""

import ctypes
import os
import platform
import struct
import time
from collections import defaultdict
from collections.abc import Callable, Container, Mapping, Sequence
from pathlib import Path

from autotune.hardware.cores import ProcessTree
from autotune.hardware.driver_calls import side_by_side
from autotune.hardware.drivers import sysfs
from autotune.hardware.gpu_use import CountersByGpu
from autotune.hardware.inventory import GpuGauge
from autotune.hardware.meters import reading_of

Gauge = Callable[[], Mapping[str, float]]

_PERF_SYSCALL = {"x86_64": 298, "aarch64": 241}
_PERF_EVENTS = {"cycles": 0, "instructions": 1, "cache_references": 2, "cache_misses": 3}
_INHERIT, _EXCLUDE_KERNEL, _EXCLUDE_HYPERVISOR = 1 << 1, 1 << 5, 1 << 6
_WITH_TIMES = 3
_CLOSE_ON_EXEC = 8
_GPU_TIME_PER_POLL_S = 0.06
_MOST_SKIPPED_POLLS = 8


class Rates:
    """Turns running totals into rates a second."""

    def __init__(self, totals: Gauge, now: Callable[[], float] = time.monotonic) -> None:
        self._totals, self._now = totals, now
        self._last: tuple[float, Mapping[str, float]] = (0.0, {})

    def __call__(self) -> dict[str, float]:
        before_s, before = self._last
        now_s, totals = self._now(), self._totals()
        self._last = now_s, totals
        return {name: max(0, totals[name] - before[name]) / (now_s - before_s) for name in totals if name in before}


def open_perf_event(config: int, pid: int) -> int:
    """Start counting a hardware event in `pid` and its later children. Return a descriptor, negative on failure."""
    if not (number := _PERF_SYSCALL.get(platform.machine())):
        return -1
    flags = _INHERIT | _EXCLUDE_KERNEL | _EXCLUDE_HYPERVISOR
    attributes = ctypes.create_string_buffer(struct.pack("IIQQQQQ", 0, 64, config, 0, 0, _WITH_TIMES, flags), 64)
    arguments = (ctypes.c_long(value) for value in (pid, -1, -1, _CLOSE_ON_EXEC))
    return int(ctypes.CDLL(None).syscall(ctypes.c_long(number), attributes, *arguments))


class PerfTotals:
    """The running totals of the CPU's hardware events, for a process and its later children."""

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
        """Stop counting."""
        for file in (file for tasks in self._files.values() for files in tasks for file in files):
            os.close(file)
        self._files = {}


def process_gauge(tree: ProcessTree, cpus: int) -> Gauge:
    """Return a gauge of the share of `cpus` that a tree of processes keeps busy."""
    return Rates(lambda: {"cpu_busy": tree.cpu_time_s() / cpus})


class Counters(dict[str, float]):
    """Mean counters by name, which also carry each GPU's own means. A copy into a plain dict has only the former."""

    by_gpu: CountersByGpu = {}


def by_gpu_of(counters: Mapping[str, float]) -> CountersByGpu:
    """Return each GPU's own means by UUID, or nothing where the counters do not carry them."""
    return counters.by_gpu if isinstance(counters, Counters) else {}


class _RunningMeans:
    def __init__(self) -> None:
        self._sums: dict[str, float] = defaultdict(float)
        self._samples: dict[str, int] = defaultdict(int)

    def add(self, counters: Mapping[str, float]) -> None:
        for name, value in counters.items():
            self._sums[name] += value
            self._samples[name] += 1

    def means(self) -> dict[str, float]:
        return {name: total / self._samples[name] for name, total in self._sums.items()}


class CounterMeans:
    """Averages counters over time: for each GPU, and over all the devices that have a counter."""

    def __init__(self, gauges: Sequence[Gauge]) -> None:
        self._gpu_gauges = [gauge for gauge in gauges if isinstance(gauge, GpuGauge)]
        self._other_gauges = [gauge for gauge in gauges if not isinstance(gauge, GpuGauge)]
        self._forget()

    def _forget(self) -> None:
        self._gpus = {gauge.uuid: _RunningMeans() for gauge in self._gpu_gauges}
        self._others = _RunningMeans()
        self._polls_to_skip = 0

    def keep_gpus(self, uuids: Container[str]) -> None:
        """Stop reading every other GPU, and leave it out of the means."""
        self._gpu_gauges = [gauge for gauge in self._gpu_gauges if gauge.uuid in uuids]
        self._gpus = {uuid: own for uuid, own in self._gpus.items() if uuid in uuids}

    def reset(self) -> None:
        """Start the means afresh."""
        self._polls_to_skip = 0
        self.poll()  # rates begin here
        self._forget()

    def poll(self, also: Callable[[Mapping[str, float]], None] = lambda _: None) -> None:
        """Take a sample, and show each gauge's counters to `also`."""
        for uuid, counters in self._read_gpus().items():
            self._gpus[uuid].add(counters)
            also(counters)
        for gauge in self._other_gauges:
            counters = reading_of(gauge) or {}
            self._others.add(counters)
            also(counters)

    def _read_gpus(self) -> CountersByGpu:
        """Read the GPUs side by side. Energy is not polled meanwhile, so the longer it takes, the rarer it is done."""
        if self._polls_to_skip:
            self._polls_to_skip -= 1
            return {}
        began_s = time.monotonic()
        ask_each = side_by_side if len(self._gpu_gauges) > 1 else map  # a driver's gauge bounds its own wait
        answers = dict(ask_each(lambda gauge: (gauge.uuid, gauge()), self._gpu_gauges))
        self._polls_to_skip = min(int((time.monotonic() - began_s) / _GPU_TIME_PER_POLL_S), _MOST_SKIPPED_POLLS)
        return answers

    def by_gpu(self) -> dict[str, dict[str, float]]:
        """Return each GPU's own means, by UUID."""
        return {uuid: own.means() for uuid, own in self._gpus.items()}

    def means(self) -> Counters:
        """Return the means over the window so far, with those of the GPUs averaged."""
        by_gpu, overall = self.by_gpu(), _RunningMeans()
        for own in (*by_gpu.values(), self._others.means()):
            overall.add(own)
        counters = Counters(overall.means())
        counters.by_gpu = by_gpu
        return counters
