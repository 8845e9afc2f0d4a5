"""Times settings on a stand-in for a server with 256 CPUs, each with its own cpufreq policy."""

import os
import shutil
import statistics
import subprocess
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from autotune.hardware.guard.record import state_folder
from autotune.hardware.inventory import Scope
from autotune.hardware.knobs import Setting
from autotune.runners.machine import Machine
from studies.common import AUTOTUNE, markdown, publish

CPUS, REPEATS = 256, 5
POLICY = {
    "scaling_governor": "powersave",
    "scaling_available_governors": "performance powersave",
    "energy_performance_preference": "balance_power",
    "cpuinfo_min_freq": 800000,
    "cpuinfo_max_freq": 3300000,
    "scaling_min_freq": 800000,
    "scaling_max_freq": 3300000,
    "boost": 1,
}
FIRST: Setting = {"cpu_boost": "off", "cpu_governor": "performance", "cpu_epp": "performance", "cpu_freq_mhz": 2000}
SECOND: Setting = {**FIRST, "cpu_freq_mhz": 1500}


def build(root: Path) -> list[Path]:
    """Write the stand-in, and return its files."""
    files = []
    for cpu in range(CPUS):
        (policy := root / f"devices/system/cpu/cpufreq/policy{cpu}").mkdir(parents=True)
        for name, value in (POLICY | {"affected_cpus": cpu}).items():
            (policy / name).write_text(f"{value}\n")
            files.append(policy / name)
    return files


def main() -> None:
    times_s: dict[str, list[float]] = defaultdict(list)

    @contextmanager
    def timed(what: str, files_changed: int) -> Iterator[None]:
        began_s = time.perf_counter()
        yield
        times_s[what].append(time.perf_counter() - began_s)
        assert sum(file.read_text() != text for file, text in found.items()) == files_changed, what

    with tempfile.TemporaryDirectory() as top:
        os.environ.update(AUTOTUNE_SYSFS=f"{top}/sys", AUTOTUNE_HOME=f"{top}/home", CUDA_VISIBLE_DEVICES="")
        found = {file: file.read_text() for file in build(Path(top, "sys"))}
        typed, changed = ",".join(f"{name}={value}" for name, value in FIRST.items()), CPUS * len(FIRST)
        for _ in range(REPEATS):
            with timed("`autotune apply`, the whole command", changed):
                subprocess.run([*AUTOTUNE, "apply", "--setting", typed], check=True, capture_output=True)
            with timed("`autotune restore`, the whole command", 0):
                subprocess.run([*AUTOTUNE, "restore"], check=True, capture_output=True)
            with timed("Start the guard, lock, and set a first trial", changed):
                machine = Machine(print, scope=Scope(gpus=""))
                machine.claim(FIRST)
                machine.apply(FIRST)
            with timed("Set the next trial", changed):
                machine.apply(SECOND)
            with timed("Renew the lease", changed):
                machine.beat()
            with timed("Restore, and end the guard", 0):
                machine.release()
        shutil.rmtree(state_folder())
    rows = [(what, f"{statistics.median(each):.2f}", f"{max(each):.2f}") for what, each in times_s.items()]
    publish(
        "many_cpus",
        "",
        f"Settings on {CPUS} CPUs",
        f"Measured on a stand-in for /sys made of ordinary files, {REPEATS} times. Each setting changes turbo, the "
        "governor, the energy preference and the ceiling of every CPU. A real kernel's time to write is not included.",
        markdown([("", "Median (s)", "Longest (s)"), *rows]),
    )


if __name__ == "__main__":
    main()
