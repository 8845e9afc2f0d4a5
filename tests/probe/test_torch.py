"""PyTorch scripts in each style. They are forked from one process, which imports PyTorch once."""

import json
import os
import subprocess
import sys
import textwrap

import pytest

from autotune.job.listener import ProbeListener, with_probe
from autotune.measure.steps import Steps

pytest.importorskip("lightning_utilities", reason="the PyTorch tests need `make test TORCH=1`")

PRELUDE = """
import json, os, sys, traceback, torch, torch._dynamo
from torch import nn
from autotune import probe
class Net(nn.Module):
    def __init__(self): super().__init__(); self.layers = nn.Sequential(nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 8))
    def forward(self, x): return self.layers(x)
    def generate(self, x, tokens):
        for _ in range(tokens): x = self(x)
        return x
model, x, criterion = Net(), torch.ones(4, 8), nn.MSELoss()
for address, source in json.load(sys.stdin):
    if not os.fork():
        probe.report_to(address)
        try: exec(source); probe.connection().close(); os._exit(0)
        except BaseException: traceback.print_exc(); os._exit(1)
    assert not os.wait()[1]
"""
STYLES = {
    "calls of Net.forward": """
        with torch.no_grad():
            for _ in range(6): criterion(model.generate(x, 10), x)
    """,
    "calls of backward": """
        for step in range(60):
            model.zero_grad(); criterion(model(x), x).backward()
            for weight in model.parameters(): weight.data.add_(weight.grad, alpha=-0.1)
            if step % 20 == 19:
                with torch.no_grad(): model.generate(x, 9)
    """,
    "calls of autograd.grad": """
        for _ in range(60): torch.autograd.grad(model(x).sum(), list(model.parameters()))
    """,
    "calls of AdamW.step": """
        optimizer = torch.optim.AdamW(model.parameters())
        for _ in range(60):
            for _ in range(20): model(x).sum().backward()
            optimizer.step(); optimizer.zero_grad()
    """,
    "calls of Adam.step + Adam.step #2": """
        critic = Net(); optimizers = [torch.optim.Adam(each.parameters()) for each in (model, critic)]
        for _ in range(60):
            for optimizer in optimizers: critic(model(x)).sum().backward(); optimizer.step()
    """,
    "calls of SGD.step": """
        optimizer, fast = torch.optim.SGD(model.parameters()), torch.compile(model, backend="eager")
        for rows in [4, 4, 6] * 20: fast(torch.ones(rows, 8)).sum().backward(); optimizer.step()
    """,
}


def test_steps_are_counted_in_every_style():
    listeners = {label: ProbeListener() for label in STYLES}
    scripts = [(listeners[label].listen(), textwrap.dedent(source)) for label, source in STYLES.items()]
    command = [sys.executable, "-c", PRELUDE]
    subprocess.run(command, input=json.dumps(scripts), text=True, env=with_probe(os.environ, ""), check=True)
    found = {}
    for label, listener in listeners.items():
        listener.wait_for_readers()
        found[label], events = Steps(), listener.drain()
        found[label].add(events, final=True)
        compilations = sum(event.kind == "compile" for event in events)
        listener.close()
    assert [(steps.label, steps.count) for steps in found.values()] == [(label, 60) for label in STYLES]
    marks = found["calls of SGD.step"].since(0)
    assert [mark.size for mark in marks[-3:]] == [128, 128, 192]
    assert compilations == 2  # the third batch's shape is new
