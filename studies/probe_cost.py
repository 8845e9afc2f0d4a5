"""What the probe costs a PyTorch step of 5 ms: python -m studies.probe_cost"""

import json
import os
import subprocess
import sys
from collections.abc import Iterator
from statistics import median

from scipy.stats import bootstrap

from autotune.job.listener import ProbeListener, with_probe
from studies.common import markdown, publish

# One process takes turns with and without the probe, as two processes would differ by more than it costs.
JOB = """
import json, os, random, sys, time
from autotune import probe
probe.connection()
threads = set(os.listdir("/proc/self/task")) - {str(os.getpid())}
import torch
from torch import nn
torch.set_num_threads(1)
device, synchronise = ("cuda", torch.cuda.synchronize) if torch.cuda.is_available() else ("cpu", lambda: None)
step_hooks = sys.modules["torch.optim.optimizer"]._global_optimizer_post_hooks
probed = nn.Module.__call__, torch.autograd._engine_run_backward, dict(step_hooks)
plain = probed[0].__wrapped__, probed[1].__wrapped__, {}
blocks = ((nn.Linear(64, 64), nn.LayerNorm(64), nn.ReLU()) for _ in range(int(sys.argv[2]) // 3))
model = nn.Sequential(*(layer for layers in blocks for layer in layers))
optimizer, x = torch.optim.SGD(model.to(device).parameters(), lr=1e-6), torch.rand(8, 64, device=device)
def train(): optimizer.zero_grad(); model(x).sum().backward(); optimizer.step()
def infer():
    with torch.no_grad(): model(x)
def block(step, how, count=2):
    nn.Module.__call__, torch.autograd._engine_run_backward, hooks = probed if how == "probe" else plain
    step_hooks.clear(); step_hooks.update(hooks)
    peer = how == "peer" and nn.modules.module.register_module_forward_hook(lambda *_: None)
    step(); synchronise()
    began = time.perf_counter()
    for _ in range(count): step()
    synchronise()
    took = (time.perf_counter() - began) / count
    if peer: peer.remove()
    return took
def probes_threads_s(): return sum(int(open(f"/proc/self/task/{t}/schedstat").read().split()[0]) for t in threads) / 1e9
found = {}
for step in (infer, train):
    x = x[:8]
    while min(block(step, "plain") for _ in range(12)) < 0.0048:
        x = torch.rand(len(x) * 21 // 20 + 16, 64, device=device)
    times, turns = {how: [] for how in ("plain", "probe", "plain again", "peer")}, int(sys.argv[1])
    for turn in range(turns):
        for how in random.sample([*times], 4): times[how].append(block(step, how))
    before_s = probes_threads_s()
    block(step, "probe", turns)
    found[step.__name__] = times, (probes_threads_s() - before_s) / turns
print(json.dumps([device, found]))
"""
METHOD = (
    "One process runs a model of 6 or 48 layers, with a batch that makes its step take about 5 ms, "
    "in short blocks, in random order: plain, with the probe, plain again, "
    "and with an empty global forward hook of PyTorch's own. Each figure is the median of the turns' ratios to plain, "
    "with its 95% interval. A median misses the probe's own threads, which wake seldom. So their processor time is "
    "measured over a long stretch, and added as if the job had waited for all of it."
)


def _cost(times_s: list[float], plain_s: list[float]) -> tuple[float, str]:
    costs = [each / plain - 1 for each, plain in zip(times_s, plain_s, strict=True)]
    low, high = bootstrap([costs], median, method="percentile", n_resamples=999).confidence_interval
    return median(costs), f"{median(costs):+.2%} ({low:+.2%} to {high:+.2%})"


def _rows(turns: int, layers: int) -> Iterator[list[str]]:
    listener = ProbeListener()
    command, env = [sys.executable, "-c", JOB, str(turns), str(layers)], with_probe(os.environ, listener.listen())
    device, found = json.loads(subprocess.check_output(command, env=env))
    listener.close()
    if not {"call", "forward"} <= {event.kind for event in listener.events}:
        raise RuntimeError("The probe reported no steps.")
    for name, (times, threads_s) in found.items():
        plain_s, *others = times.values()
        (in_step, probed), (_, again), (_, peer) = (_cost(each, plain_s) for each in others)
        step_s = median(plain_s)
        aside = threads_s / step_s
        job = f"{'Training' if name == 'train' else 'Inference'}, {layers} layers, on {device}"
        yield [job, f"{1e3 * step_s:.1f} ms", f"{in_step + aside:+.2%}", probed, f"{aside:+.2%}", again, peer]


def table(turns: int) -> str:
    """Measure on a GPU if PyTorch has one, and return the figures."""
    header = ["", "Plain step", "Probe, in all", "In the step", "Its threads", "Plain again", "PyTorch's hook"]
    return markdown([header, *_rows(turns, layers=6), *_rows(turns, layers=48)])


if __name__ == "__main__":
    publish("probe_cost", "", "The probe's cost", f"Measured. {METHOD}", table(turns=400))
