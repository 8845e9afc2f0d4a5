"""The guard's leases over knobs that move each other: governor and energy preference, turbo and frequency."""

import os
import random
from types import SimpleNamespace

import pytest

from autotune.hardware import discovery
from autotune.hardware.guard.journal import Journal
from autotune.hardware.guard.leases import Leases, repair
from autotune.hardware.guard.locks import Locks
from autotune.hardware.inventory import Scope
from autotune.hardware.knobs import KnobRefusedError
from tests.fakes.sysfs import PstateKernel

CHOICES = {
    "cpu_boost": ["on", "off"],
    "cpu_governor": ["performance", "powersave"],
    "cpu_epp": ["performance", "balance_performance", "power"],
    "cpu_freq_mhz": [1200, 2400, 3000],
}
FOUND = {
    "powersave": {},
    "performance": {"scaling_governor": "performance", "energy_performance_preference": "performance"},
    "high floor": {"scaling_min_freq": 2600000},
}


@pytest.fixture
def cpu_of(sysfs, tmp_path, monkeypatch):
    locks, knobs = Locks("test"), []

    def build(kernel, found="powersave", no_turbo=0):
        files = {"cpuinfo_max_freq": 3300000, "scaling_max_freq": 3300000} | FOUND[found]
        policies = [sysfs.active_policy(number, **files) for number in range(2)]
        sysfs.put(sysfs.cpus / "intel_pstate", no_turbo=no_turbo)
        asked_khz = {}
        if kernel != "uncoupled":
            coupling = PstateKernel(sysfs, policies, remembers_preference=kernel == "remembers")
            monkeypatch.setattr(os, "write", coupling.write)
            asked_khz = coupling.asked_khz
        monkeypatch.setattr("autotune.hardware.drivers.sysfs.time", SimpleNamespace(sleep=lambda _: None))
        monkeypatch.setattr(os, "fsync", lambda _: None)
        inventory, journal = discovery.discover(Scope()), Journal(tmp_path / "journal")
        knobs.extend(inventory.knobs)
        leases = Leases(inventory, journal, locks)
        assert not leases.claim(CHOICES)
        return SimpleNamespace(
            leases=leases,
            policies=policies,
            state=lambda: (sysfs.snapshot(), dict(asked_khz)),
            repair=lambda: repair(inventory.knobs, journal, locks, held=False),
        )

    yield build
    for knob in knobs:
        locks.release(knob.device)


def shown_by(policy):
    def text(name):
        return (policy / name).read_text().strip()

    return {
        "cpu_boost": "on" if text("../../intel_pstate/no_turbo") == "0" else "off",
        "cpu_governor": text("scaling_governor"),
        "cpu_epp": text("energy_performance_preference"),
        "cpu_freq_mhz": int(text("scaling_max_freq")) / 1e3,
    }


def expected_of(setting, start, kernel):
    """What a policy must show under a setting, or None if the kernel refuses it."""
    expected = start | setting
    if kernel == "uncoupled":
        return expected
    if expected["cpu_boost"] == "off":
        expected["cpu_freq_mhz"] = min(expected["cpu_freq_mhz"], 2400)
    if expected["cpu_governor"] == "performance":
        return expected | {"cpu_epp": "performance"} if setting.get("cpu_epp") in (None, "performance") else None
    if start["cpu_governor"] == "performance" and kernel == "remembers":
        expected["cpu_epp"] = setting.get("cpu_epp", "balance_performance")
    return expected


@pytest.mark.parametrize("found", FOUND)
@pytest.mark.parametrize("kernel", ["uncoupled", "remembers", "forgets"])
def test_any_sequence_of_settings_is_in_force_and_ends_as_found(cpu_of, kernel, found):
    cpu, rng = cpu_of(kernel, found), random.Random(f"{kernel} {found}")
    before, start = cpu.state(), shown_by(cpu.policies[0])
    for _ in range(25):
        sequence = []
        for _ in range(rng.randint(1, 6)):
            setting = {name: rng.choice(values) for name, values in CHOICES.items() if rng.random() < 0.6}
            sequence.append(setting)
            if expected := expected_of(setting, start, kernel):
                cpu.leases.set(setting)
            else:
                with pytest.raises(KnobRefusedError, match="performance governor") as refusal:
                    cpu.leases.set(setting)
                assert refusal.value.knob == "cpu_epp"
            assert [shown_by(policy) for policy in cpu.policies] == [expected or start] * 2, sequence
            assert not cpu.leases.changed_outside(), sequence
        cpu.leases.release()
        assert cpu.state() == before, sequence
    assert (cpu.leases.undone.warnings, cpu.leases.undone.failures) == ([], [])


@pytest.mark.parametrize("kernel", ["uncoupled", "remembers", "forgets"])
def test_the_journal_alone_undoes_a_mixed_sequence(cpu_of, kernel):
    cpu = cpu_of(kernel)
    before = cpu.state()
    cpu.leases.set({"cpu_epp": "performance", "cpu_boost": "off"})
    cpu.leases.set({"cpu_epp": "performance", "cpu_boost": "off", "cpu_governor": "performance", "cpu_freq_mhz": 1200})
    undone = cpu.repair()
    assert (cpu.state(), undone.warnings, undone.failures) == (before, [], [])


def test_turning_turbo_on_under_a_ceiling_keeps_the_limit_that_was_hidden(cpu_of):
    cpu = cpu_of("remembers", no_turbo=1)
    before = cpu.state()
    cpu.leases.set({"cpu_boost": "on", "cpu_freq_mhz": 1200})
    cpu.leases.release()
    assert cpu.state() == before
