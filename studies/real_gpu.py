"""Checks our assumptions on a real card, changing nothing: python -m studies.real_gpu [--fake-nvml] [FILE]

It takes about 10 minutes, and writes one file. With --fake-nvml it runs on the CPU, over the tests' stand-in library.
"""

import argparse
import importlib.util
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise
from pathlib import Path
from statistics import fmean, median, quantiles, stdev
from typing import Any

from autotune.errors import AutotuneError
from autotune.hardware import discovery
from autotune.hardware.drivers import nvml
from autotune.hardware.inventory import Inventory, Scope
from autotune.job.listener import ProbeListener, with_probe
from autotune.job.target import Target
from autotune.measure.reading import Reading
from autotune.measure.steps import Steps
from autotune.robustness.variants import bundled_variant
from autotune.runners.live import Limits, LiveRunner
from autotune.runners.machine import Machine
from studies import probe_cost
from studies.common import RESULTS, markdown

TIMING = """
import json, sys, time
def timed(count, waits):
    began = time.monotonic()
    for _ in range(count):
        step()
        if waits: synchronise()
    dispatched = time.monotonic()
    synchronise()
    return began, dispatched, time.monotonic()
timed(5, True)
began, _, ended = timed(5, True)
count = max(20, round(float(sys.argv[1]) * 5 / (ended - began)))
print(json.dumps({"device": device, "count": count, "waiting": timed(count, True), "ahead": timed(count, False)}))
"""
JAX = """
import jax, jax.numpy as jnp
device = jax.devices()[0].platform
w = jnp.ones((8192, 8192) if device == "gpu" else (512, 512))
update = jax.jit(lambda w: jnp.tanh(jnp.tanh(w @ w) @ w), donate_argnums=0)
def step():
    global w
    w = update(w)
def synchronise(): w.block_until_ready()
"""
TORCH = """
import torch
device, size = ("cuda", 4096) if torch.cuda.is_available() else ("cpu", 256)
model = torch.nn.Sequential(*(torch.nn.Linear(size, size) for _ in range(4))).to(device)
x, synchronise = torch.rand(size, size, device=device), torch.cuda.synchronize if device == "cuda" else lambda: None
"""
TRAINING = "optimizer = torch.optim.SGD(model.parameters(), 0)\ndef step(): model(x).sum().backward(); optimizer.step()"
INFERENCE = "def step():\n    with torch.no_grad(): model(x)"
SMALL = "model, x = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.ReLU()).to(device), x[:8, :64].clone()\n"
COMPILED = "model = torch.compile(model, mode='reduce-overhead' if device == 'cuda' else None)\n"
MIXED_PRECISION = """
optimizer, scaler = torch.optim.AdamW(model.parameters(), 1e-6, fused=True), torch.amp.GradScaler(device)
def step():
    optimizer.zero_grad()
    with torch.autocast(device): loss = model(x).float().square().mean()
    scaler.scale(loss).backward(); scaler.step(optimizer); scaler.update()
"""
GRAPH = """
if device == "cuda":
    step(); graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph): step()
    step = graph.replay
"""
JOBS = {
    "JAX, with donation": ("jax", JAX),
    "JAX, tiny steps": ("jax", JAX + "w = w[:64, :64]"),
    "PyTorch, training": ("torch", TORCH + TRAINING),
    "PyTorch, tiny steps": ("torch", TORCH + SMALL + TRAINING),
    "PyTorch, mixed precision": ("torch", TORCH + MIXED_PRECISION),
    "PyTorch, compiled to CUDA graphs": ("torch", TORCH + COMPILED + MIXED_PRECISION),
    "PyTorch, inference": ("torch", TORCH + INFERENCE),
    "PyTorch, a replayed CUDA graph": ("torch", TORCH + INFERENCE + GRAPH),
}
CALLS = {
    "TotalEnergyConsumption": (),
    "PowerUsage": (),
    "UtilizationRates": (),
    "ClockInfo": (0,),
    "Temperature": (0,),
    "CurrentClocksEventReasons": (),
}
COUNTERS = {
    "Busy": "gpu_busy",
    "SM": "sm_active",
    "Tensor": "tensor_active",
    "DRAM": "dram_active",
    "Memory busy": "mem_busy",
    "MHz": "gpu_clock_seen_mhz",
    "At its cap": "gpu_power_throttled",
}
LONGEST_JOB_S = 80
CHECKOUT = Path(__file__).parents[1]
STEP_TIMES = (
    "Each job times its own steps twice: waiting for each, and then running ahead of the GPU as scripts do, with one "
    "wait at the end. The probe's figures are of the second part, so its mean should match Ahead. A probe that did not "
    "wait for the GPU would show Dispatch."
)
WORKLOADS = (
    "Each workload checks its results against NumPy as it runs. It is measured in {} windows in a row. A spread is "
    "their standard deviation, beside the mean error that they state. The counters are of the last window; SM, Tensor "
    "and DRAM come from GPM."
)


def step_times(seconds: float) -> str:
    """Compare the probe's steps with the job's own times."""
    rows = [["Job", "On", "Counted", "Waiting ms", "Ahead ms", "Dispatch ms", "Probe's mean ms", "Probe's median ms"]]
    for name, (framework, source) in JOBS.items():
        if not importlib.util.find_spec(framework):
            rows.append([name, "not installed", *"-" * 6])
            continue
        try:
            report, steps = _watch(source + TIMING, seconds)
            (began_s, _, waited_s), (start_s, dispatched_s, end_s) = report["waiting"], report["ahead"]
            ends_s = [mark.at_s for mark in steps.since(0)][-report["count"] :]
            lengths_s = [later - earlier for earlier, later in pairwise(ends_s)]
            own_s = (each / report["count"] for each in (waited_s - began_s, end_s - start_s, dispatched_s - start_s))
            figures = (f"{1e3 * each:.4g}" for each in (*own_s, fmean(lengths_s), median(lengths_s)))
            rows.append([name, report["device"], steps.failed_wait or str(steps.label), *figures])
        except ValueError as error:  # no report, or no steps
            rows.append([name, f"FAILED: {error}", *"-" * 6])
    return f"{STEP_TIMES}\n\n{markdown(rows)}"


def _watch(source: str, seconds: float) -> tuple[dict[str, Any], Steps]:
    listener, steps = ProbeListener(), Steps()
    command, env = [sys.executable, "-c", source, str(seconds)], with_probe(os.environ, listener.listen())
    with subprocess.Popen(command, env=env, stdout=subprocess.PIPE) as job:
        deadline_s = time.monotonic() + LONGEST_JOB_S
        while job.poll() is None and time.monotonic() < deadline_s:
            steps.add(listener.drain())
            time.sleep(0.15)
        job.kill()
        report = json.loads(job.communicate()[0])
    listener.wait_for_readers()
    steps.add(listener.drain(), final=True)
    listener.close()
    return report, steps


def workloads(names: Sequence[str], windows: int) -> str:
    """Measure each bundled workload several times at one setting, as a tuning would."""
    rows = [["Workload", "Step ms", "Watts", "Time's spread", "Stated", "Power's spread", "Stated", *COUNTERS]]
    for name in names:
        try:
            readings = _windows(name, windows)
        except AutotuneError as error:
            rows.append([name, f"FAILED: {' '.join(str(error).split())}", *"-" * (len(rows[0]) - 2)])
            continue
        times_s, powers_w = [each.time_s for each in readings], [each.power_w for each in readings]
        errors = (
            *(stdev(times_s) / fmean(times_s), fmean(each.time_error for each in readings)),
            *(stdev(powers_w) / fmean(powers_w), fmean(each.power_error for each in readings)),
        )
        seen = readings[-1].counters
        counters = (f"{seen[key]:.2f}".removesuffix(".00") if key in seen else "missing" for key in COUNTERS.values())
        rows.append([name, f"{1e3 * fmean(times_s):.4g}", f"{fmean(powers_w):.0f}", *map("{:.2%}".format, errors)])
        rows[-1] += counters
    return f"{WORKLOADS.format(windows)}\n\n{markdown(rows)}"


def _windows(workload: str, count: int) -> list[Reading]:
    with Machine(print) as machine, machine.launch(Target.parse([workload])) as observer:
        runner = LiveRunner(observer, machine, Limits(deadline_s=time.monotonic() + LONGEST_JOB_S), print)
        return [runner.baseline(), *(runner.measure({}) for _ in range(count - 1))]


def installed_workloads() -> list[str]:
    """Name the bundled workloads whose framework is installed."""
    names = sorted(file.stem for file in (CHECKOUT / "workloads").glob("*.py"))
    return [name for name in names if not bundled_variant(name).missing]


def counter_period(found: Inventory, seconds: float) -> str:
    """Poll each GPU's meter as fast as it answers, and time its advances."""
    rows = [["Meter", "Read by", "Period that we assume", "Median period", "5% to 95%", "Mean watts"]]
    for meter in [meter for meter in found.meters if meter.domain.startswith("gpu")][:2]:
        ticks: list[tuple[float, float]] = []
        deadline_s = time.monotonic() + seconds
        while time.monotonic() < deadline_s:
            if (joules := meter.read()) is not None and (not ticks or joules != ticks[-1][1]):
                ticks.append((time.monotonic(), joules))
            time.sleep(0.001)
        gaps_ms = [1e3 * (later[0] - earlier[0]) for earlier, later in pairwise(ticks[1:])]
        low, *_, high = quantiles(gaps_ms, n=20, method="inclusive")
        watts = (ticks[-1][1] - ticks[1][1]) / (ticks[-1][0] - ticks[1][0])
        periods = f"{1e3 * meter.tick_s:.0f} ms", f"{median(gaps_ms):.1f} ms", f"{low:.1f} to {high:.1f} ms"
        rows.append([meter.domain, meter.method, *periods, f"{watts:.0f}"])
    return markdown(rows)


def latency(found: Inventory) -> str:
    """Time NVML's getters, and one reading of all counters."""
    gpu = next(gpu for gpu in nvml.all_gpus() if gpu and gpu.uuid in found.gpus)
    calls: dict[str, Callable[[], object]] = {name: partial(gpu.get, name, *rest) for name, rest in CALLS.items()}
    rows = [["Call", "Median ms", "Longest ms", "Failed"]]
    for name, call in (calls | {"All counters, with GPM": found.gauges[0]}).items():
        took_ms, failures = [], 0
        for _ in range(8):
            time.sleep(0.12)
            began_s = time.perf_counter()
            failures += call() is None
            took_ms.append(1e3 * (time.perf_counter() - began_s))
        rows.append([name, f"{median(took_ms):.3f}", f"{max(took_ms):.3f}", f"{failures} of 8"])
    return markdown(rows)


def again_on_a_fake_card(arguments: list[str]) -> int:
    """Build the tests' stand-in for NVML, with one H100, and run this study over it."""
    with tempfile.TemporaryDirectory() as folder:
        library = Path(folder, "libnvidia-ml.so.1")
        subprocess.run(["cc", "-shared", "-fPIC", "-o", library, CHECKOUT / "tests/fakes/nvml.c", "-lm"], check=True)
        env = os.environ | {"LD_LIBRARY_PATH": folder, "FAKE_NVML": f"{folder}/state", "AUTOTUNE_SYSFS": folder}
        card = f"from tests.fakes.gpus import Host; Host.at({env['FAKE_NVML']!r}).add('H100 80GB HBM3')"
        subprocess.run([sys.executable, "-c", card], cwd=CHECKOUT, check=True)
        return subprocess.run([sys.executable, "-m", "studies.real_gpu", *arguments], env=env).returncode


def main(file: Path, seconds: float) -> None:
    os.environ["AUTOTUNE_READ_ONLY"] = "1"
    found = discovery.discover(Scope.of_this_process())
    if not (found.gauges and found.driver):
        sys.exit("No NVIDIA GPU was found. `autotune doctor` says why; --fake-nvml runs without one.")
    checks: dict[str, Callable[[], str]] = {
        "The energy counter": lambda: counter_period(found, seconds),
        "NVML's latency": lambda: latency(found),
        "Step times": lambda: step_times(seconds),
        "The workloads": lambda: workloads(installed_workloads(), windows=4),
        "The probe's cost": lambda: f"{probe_cost.METHOD}\n\n{probe_cost.table(turns=round(30 * seconds))}",
    }
    card = "**a stand-in for NVML, not a real card**" if "FAKE_NVML" in os.environ else f"driver {found.driver}"
    about = f"Measured on {', '.join(found.gpus.values())} ({card}), at its own settings."
    text = f"# On a real GPU\n\nMade by `python -m studies.real_gpu`. {about}\n"
    for title, check in checks.items():
        try:
            text += f"\n## {title}\n\n{check()}\n"
        except Exception as error:  # the other checks must still run
            text += f"\n## {title}\n\nFAILED: {error!r}\n"
        file.write_text(text)  # a run that is cut short keeps what it has
    print(text)
    sys.exit(1 if "FAILED" in text else 0)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", nargs="?", type=Path, default=RESULTS / "real_gpu.md")
    parser.add_argument("--fake-nvml", action="store_true")
    parser.add_argument("--seconds", type=float, default=5, help="of each timing")
    options = parser.parse_args()
    if options.fake_nvml:
        sys.exit(again_on_a_fake_card([str(options.file), "--seconds", str(options.seconds)]))
    main(options.file, options.seconds)
