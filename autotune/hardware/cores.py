"""Pins a job's processes to CPUs, and estimates their energy where no sensor exists."""

import os
import time
from contextlib import suppress
from pathlib import Path

import psutil

from autotune.hardware.drivers import sysfs
from autotune.hardware.knobs import Range, require_writable

# The CPU-time model. These are assumptions, in the range of server processors; they are not fitted to any machine.
IDLE_W_PER_CPU = 1.5
BUSY_W_PER_CPU = 4.5


class ProcessTree:
    """A process and its descendants, less the branch of the process that is looking."""

    def __init__(self, pid: int, *, job_is_child: bool = False) -> None:
        self._root, self._job_is_child = psutil.Process(pid), job_is_child
        self._members: list[psutil.Process] = []
        self._listed_s = -1.0

    def members(self, stale_s: float = 0.0) -> list[psutil.Process]:
        """List the processes. A list younger than `stale_s` is used again."""
        if time.monotonic() - self._listed_s >= stale_s:
            self._listed_s = time.monotonic()
            with suppress(psutil.Error):
                everyone = [self._root, *self._root.children(recursive=True)]
                me = psutil.Process()
                mine = [me, *me.children(recursive=True)] if me in everyone[1:] else []
                self._members = [process for process in everyone if process not in mine]
        return self._members

    def cpu_time_s(self) -> float:
        """Add up the tree's CPU time, with that of children that have ended and were waited for."""
        total_s = 0.0
        # A job that is found late would bring all its time so far into one window.
        awaited = self._job_is_child and len(self._members) < 2
        for process in self.members(stale_s=0 if awaited else 0.5):
            try:
                total_s += sum(process.cpu_times()[:4])
            except psutil.Error:
                self._listed_s = -1.0
        return total_s


class CpuTimeMeter:
    """Estimates energy as an idle draw for every CPU that the job was given, plus more for its CPU time."""

    domain = "cpu-estimate"
    method = f"CPU-time model: {IDLE_W_PER_CPU} W a CPU, and {BUSY_W_PER_CPU} W more while it is busy"
    tick_s = 0.02

    def __init__(self, tree: ProcessTree, cpus: int) -> None:
        self._tree, self._idle_w = tree, cpus * IDLE_W_PER_CPU
        self._busy_s = 0.0

    def read(self) -> float:
        self._busy_s = max(self._busy_s, self._tree.cpu_time_s())  # a child that ends is missing until it is reaped
        # A trickle stands in for an idle share of zero, so that the meter is seen to be alive while the job waits.
        return max(self._idle_w, 1e-6) * time.monotonic() + BUSY_W_PER_CPU * self._busy_s


def given_cpus(pid: int = 0) -> list[int]:
    """List the CPUs of a process, one thread of each core before any sibling."""

    def rank_in_core(cpu: int) -> int:
        siblings = sysfs.text(Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list"))
        return len([other for other in sysfs.cpu_list(siblings) if other < cpu])

    return sorted(os.sched_getaffinity(pid), key=lambda cpu: (rank_in_core(cpu), cpu))


def cores_range(count: int) -> Range:
    """Return the range of `cpu_cores` for a job that was given this many CPUs."""
    return Range(tuple(range(1, count + 1)), start=count)


def pin(tree: ProcessTree, cpus: list[int]) -> None:
    """Keep every thread of the tree on these CPUs. Affinity ends with the job, so this needs no guard."""
    require_writable()
    for process in tree.members():
        with suppress(psutil.Error):
            for thread in process.threads():
                with suppress(ProcessLookupError, PermissionError):
                    os.sched_setaffinity(thread.id, cpus)
