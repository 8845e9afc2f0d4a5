"""Runs the guard's state machine on the fake kernel."""

import pytest

from autotune.hardware import discovery
from autotune.hardware.drivers import cpufreq, nvml, sysfs
from autotune.hardware.guard import locks, record, restoring
from autotune.hardware.inventory import Inventory
from autotune.hardware.knobs import SPECS
from tests.fakes import kernel as k
from tests.hardware.state_machine import CHOICES, USER, Host


@pytest.fixture
def new_host(tmp_path, monkeypatch):
    cpus = tmp_path / "sys/devices/system/cpu"
    policies = [cpus / "cpufreq" / name for name in k.POLICIES]
    for folder in (*policies, cpus / k.SWITCH, tmp_path / "shared"):
        folder.mkdir(parents=True)
    (cpus / k.SWITCH / "no_turbo").touch()
    identities = {folder: folder.name for folder in (*policies, cpus / k.SWITCH)}
    journals = [(uid, tmp_path / str(uid) / "journal") for uid in (0, USER)]

    def discover(scope):
        found = Inventory(tunable_gpus=nvml.all_gpus(), gpus=dict.fromkeys(k.GPUS, "fake"))
        found.gpu_of = {gpu: gpu for gpu in k.GPUS}
        for name in CHOICES:
            SPECS[name].discover(scope, found)
        return found

    def switch_to(kernel):
        sysfs.text, sysfs.write, nvml.all_gpus, restoring.time = kernel.text, kernel.write, kernel.gpus, kernel

    for module, name in ((sysfs, "text"), (sysfs, "write"), (nvml, "all_gpus"), (restoring, "time")):
        monkeypatch.setattr(module, name, None)  # so that they are put back
    monkeypatch.setattr(discovery, "discover", discover)
    monkeypatch.setattr(cpufreq, "policies", lambda scope: policies)
    monkeypatch.setattr(sysfs, "identity", identities.get)
    monkeypatch.setattr(record, "every_journal", lambda: journals)
    monkeypatch.setattr(locks, "_shared_folder", lambda: tmp_path / "shared")
    return lambda: Host(tmp_path, switch_to)
