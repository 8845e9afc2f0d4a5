"""What autotune costs its user, beside peers: python -m studies.overhead TESTBED SWEEPS ZEUS_PYTHON"""

import json
import subprocess
import sys
import time
from pathlib import Path
from statistics import median

from studies.common import AUTOTUNE, Testbed, markdown, publish

CASE = ("a100-clock-cap", "breeze-benchmarks")
IMPORT = "import time; t = time.perf_counter(); import {}; print(time.perf_counter() - t)"
# A million steps of 50 microseconds under the real tuner, which it watches from outside.
MILLION_STEPS = """
import json, statistics, time, psutil, autotune
calls, marks = [], []
with autotune.tuning(strict=True) as tuner:
    (helper,), me = psutil.Process().children(), psutil.Process()
    for n in range(1_000_001):
        began = time.perf_counter(); tuner.step(); ended = time.perf_counter()
        if n % 101 == 0: calls.append(ended - began)
        if n in (500_000, 750_000, 1_000_000): marks.append([p.memory_info().rss >> 20 for p in (helper, me)])
        while time.perf_counter() < began + 5e-5: pass
print(json.dumps({"step_us": 1e6 * statistics.median(calls), "mib": marks}))
"""
# The processor time of the tuner and its guard while they watch a job of 50 ms steps.
WATCHING = """
import time, psutil, autotune
def used(): return sum(sum(p.cpu_times()[:2]) for p in psutil.Process().children(recursive=True)), time.monotonic()
with autotune.tuning(total_steps=10, strict=True) as tuner:
    while not tuner.recommendation: time.sleep(0.05); tuner.step()
    marks = []
    for n in range(361):
        time.sleep(0.05); tuner.step()
        if n in (60, 360): marks.append(used())
print((marks[1][0] - marks[0][0]) / (marks[1][1] - marks[0][1]))
"""
ZEUS_STEP = """
import time, statistics, zeus.monitor, zeus.monitor.energy, zeus.optimizer.power_limit as limit
zeus.monitor.energy.sync_execution_fn = limit.is_distributed = lambda *_, **__: False
monitor = zeus.monitor.ZeusMonitor(gpu_indices=[0], cpu_indices=[])
optimizer, calls = limit.GlobalPowerLimitOptimizer(monitor, wait_steps=10**6), []
for _ in range(10_000):
    began = time.perf_counter(); optimizer.on_step_begin(); calls.append(time.perf_counter() - began)
print(1e6 * statistics.median(calls))
"""


def import_ms(python: str, module: str) -> str:
    each_s = [float(subprocess.check_output([python, "-c", IMPORT.format(module)])) for _ in range(5)]
    return f"{1e3 * median(each_s):.1f} ms"


def help_s(*command: str) -> str:
    def once() -> float:
        began = time.perf_counter()
        subprocess.run([*command, "--help"], capture_output=True, check=True)
        return time.perf_counter() - began

    return f"{median(once() for _ in range(5)):.2f} s"


def main(testbed: Testbed, zeus_python: str) -> None:
    def last_line(python: str, source: str) -> str:
        report, output = testbed.play(*CASE, [python, "-c", source])
        if report["exit_code"]:
            raise RuntimeError(report["stderr"])
        return output.splitlines()[-1]

    million = json.loads(last_line(sys.executable, MILLION_STEPS))
    rows = [
        ["", "autotune", "Peer"],
        [
            "Import",
            import_ms(sys.executable, "autotune"),
            f"Zeus: {import_ms(zeus_python, 'zeus.optimizer.power_limit')}",
        ],
        ["`--help`", help_s(*AUTOTUNE), f"optuna: {help_s(str(Path(sys.executable).with_name('optuna')))}"],
        [
            "Marking a step",
            f"{million['step_us']:.2f} µs",
            f"Zeus, idle: {float(last_line(zeus_python, ZEUS_STEP)):.2f} µs",
        ],
        ["Tuner and guard, with a window open", f"{float(last_line(sys.executable, WATCHING)):.1%} of a core", ""],
        *(
            [f"MiB in the {who} at 0.5, 0.75 and 1 million steps", ", ".join(str(m[i]) for m in million["mib"]), ""]
            for i, who in enumerate(("tuner", "job"))
        ),
    ]
    publish(
        "overhead",
        "TESTBED SWEEPS ZEUS_PYTHON",
        "Overhead",
        "Measured medians, over the testbed's stand-in NVML.",
        markdown(rows),
    )


if __name__ == "__main__":
    main(Testbed(Path(sys.argv[1]).resolve(), Path(sys.argv[2]).resolve()), sys.argv[3])
