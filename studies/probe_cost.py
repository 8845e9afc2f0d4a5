"""What the probe costs a PyTorch step of 5 ms: python -m studies.probe_cost"""

import json
import os
import subprocess
import sys
from statistics import median

from scipy.stats import bootstrap

from autotune.job.listener import ProbeListener, with_probe
from studies.common import markdown, publish

# One process takes turns with and without the probe, as two processes would differ by more than it costs.
JOB = """
import json, os, sys, time, torch
from torch import nn
from autotune import probe
torch.set_num_threads(1)
device, address = "cuda" if torch.cuda.is_available() else "cpu", os.environ["AUTOTUNE_PROBE"]
step_hooks = sys.modules["torch.optim.optimizer"]._global_optimizer_post_hooks
probed = nn.Module.__call__, torch.autograd._engine_run_backward, dict(step_hooks)
plain = probed[0].__wrapped__, probed[1].__wrapped__, {}
model = nn.Sequential(*(layer for _ in range(16) for layer in (nn.Linear(64, 64), nn.LayerNorm(64), nn.ReLU())))
optimizer, x = torch.optim.SGD(model.to(device).parameters(), lr=1e-6), torch.rand(8, 64, device=device)
def train(): optimizer.zero_grad(); model(x).sum().backward(); optimizer.step()
def infer():
    with torch.no_grad(): model(x)
def block(step, how):
    nn.Module.__call__, torch.autograd._engine_run_backward, hooks = probed if how == "probe" else plain
    step_hooks.clear(); step_hooks.update(hooks)
    probe.report_to(address if how == "probe" else None)
    peer = how == "peer" and nn.modules.module.register_module_forward_hook(lambda *_: None)
    step()
    began = time.perf_counter()
    for _ in range(24): step()
    if device == "cuda": torch.cuda.synchronize()
    took = (time.perf_counter() - began) / 24
    if peer: peer.remove()
    return took
found = {}
for step in (infer, train):
    x = x[:8]
    while block(step, "plain") < 0.0047 and len(x) < 1e6: x = torch.rand(len(x) * 9 // 8 + 1, 64, device=device)
    found[step.__name__] = times = {how: [] for how in ("plain", "probe", "plain again", "peer")}
    for turn in range(int(sys.argv[1])):
        for how in [*times, *times][turn % 4 :][:4]: times[how].append(block(step, how))
print(json.dumps([device, found]))
"""
METHOD = (
    "One process runs a model of 48 small layers in blocks of 24 steps, by turns plain, with the probe, plain again, "
    "and with an empty global forward hook of PyTorch's own. Each figure is the median of the turns' ratios to plain, "
    "with its 95% interval. A listener in another process reads the probe's events."
)


def _cost(times_s: list[float], plain_s: list[float]) -> str:
    costs = [each / plain - 1 for each, plain in zip(times_s, plain_s, strict=True)]
    low, high = bootstrap([costs], median, method="percentile", n_resamples=999).confidence_interval
    return f"{median(costs):+.2%} ({low:+.2%} to {high:+.2%})"


def table(turns: int) -> str:
    """Measure on a GPU if PyTorch has one, and return the figures."""
    listener = ProbeListener()
    env = with_probe(os.environ, listener.listen())
    device, found = json.loads(subprocess.check_output([sys.executable, "-c", JOB, str(turns)], env=env))
    listener.close()
    if not {"call", "forward"} <= {event.kind for event in listener.events}:
        raise RuntimeError("The probe reported no steps.")
    rows = [[f"On {device}", "Plain step", "Probe", "Plain again", "PyTorch's hook"]]
    for name, times in found.items():
        plain_s, *others = times.values()
        step = {"train": "Training", "infer": "Inference"}[name]
        rows.append([step, f"{1e3 * median(plain_s):.1f} ms", *(_cost(each, plain_s) for each in others)])
    return markdown(rows)


if __name__ == "__main__":
    publish("probe_cost", "", "The probe's cost", f"Measured. {METHOD}", table(turns=100))
