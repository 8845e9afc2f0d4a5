"""Faults at random moments. FAULT_SEEDS=500 runs the full set."""

import os
import random
import resource
import time
from contextlib import suppress

import psutil
import pytest

from tests.conftest import FAKES, cli, descendant, gone, wait_until

FAULTS = ("tuner", "job", "guard", "everyone", "write", "restore", "disk")


@pytest.mark.parametrize("seed", range(int(os.environ.get("FAULT_SEEDS", 21))))
def test_no_fault_leaves_a_setting_changed(seed, host, card, sysfs, spawn):
    rng, fault = random.Random(seed), FAULTS[seed % len(FAULTS)]
    if fault != "disk":  # a limit on file sizes would also hit the stand-in for sysfs
        sysfs.policy(scaling_min_freq=1500000)
        sysfs.zone(enabled=0)
    card.limit_mw = 450_000
    before = card.state, sysfs.snapshot()
    tuner = spawn(FAKES / "busy_tuner.py", seed)
    wait_until(lambda: tuner.stdout.readline() == "ready\n")
    job = wait_until(lambda: descendant(tuner.pid, "supervisor").children())[0]
    guard, family = (
        descendant(tuner.pid, "guard"),
        [psutil.Process(tuner.pid), *psutil.Process(tuner.pid).children(True)],
    )
    wait_until(lambda: card.writes > 3)
    time.sleep(rng.uniform(0, 0.05))

    if fault == "write":
        host.fail(SetGpuLockedClocks=rng.choice([2, 4, 15, 999]))
    elif fault == "restore":
        host.fail(ResetGpuLockedClocks=rng.choice([15, 999]))
    elif fault == "disk":
        guard.rlimit(resource.RLIMIT_FSIZE, (0, 0))
    for victim in {
        "tuner": family[:1],
        "job": [job],
        "guard": [guard],
        "everyone": rng.sample(family, len(family)),
    }.get(fault, []):
        with suppress(psutil.NoSuchProcess):
            victim.kill()
    wait_until(lambda: all(gone(process.pid) for process in family))

    if fault == "restore":
        assert "COULD NOT BE RESTORED" in tuner.stderr.read()
        assert (card.limit_mw, sysfs.snapshot()) == (450_000, before[1])
        host.fail()
    if fault in ("everyone", "restore"):
        cli("restore")
    assert (card.state, sysfs.snapshot()) == before
