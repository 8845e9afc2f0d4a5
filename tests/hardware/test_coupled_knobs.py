"""The guard's leases over knobs that move each other: governor and energy preference, turbo and frequency."""

import os
import random
from contextlib import nullcontext
from types import SimpleNamespace

import pytest

from autotune.hardware import discovery
from autotune.hardware.guard.leases import Leases
from autotune.hardware.guard.locks import Busy
from autotune.hardware.guard.record import Record, state_folder
from autotune.hardware.guard.restoring import Repair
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
def cpu_of(sysfs, monkeypatch):
    record, discover = Record(state_folder(), os.geteuid()), lambda: discovery.discover(Scope())
    locks = record.locks("test")

    def build(kernel, found="powersave", no_turbo=0):
        files = {"cpuinfo_max_freq": 3300000, "scaling_max_freq": 3300000} | FOUND[found]
        policies = [sysfs.active_policy(number, **files) for number in range(2)]
        sysfs.put(sysfs.cpus / "intel_pstate", no_turbo=no_turbo)
        asked_khz = {}
        if kernel != "uncoupled":
            coupling = PstateKernel(sysfs, policies, remembers_preference=kernel == "remembers")
            monkeypatch.setattr(os, "write", coupling.write)
            asked_khz = coupling.asked_khz
        monkeypatch.setattr("autotune.hardware.guard.restoring._LANDING_S", 0)
        leases = Leases(discover, record, locks)
        assert not leases.claim(CHOICES)
        return SimpleNamespace(
            leases=leases,
            policies=policies,
            state=lambda: (sysfs.snapshot(), dict(asked_khz)),
            repair=lambda: Repair().run(record, discover, locks),
        )

    yield build
    locks.release_all()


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
    for _ in range(8):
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


def test_a_ceiling_comes_back_beside_a_floor_that_someone_else_changed(cpu_of, sysfs):
    cpu = cpu_of("uncoupled")
    cpu.leases.set({"cpu_freq_mhz": 1200})
    sysfs.put(cpu.policies[0], scaling_min_freq=900000)
    cpu.leases.release()
    limits = [(cpu.policies[0] / name).read_text() for name in PstateKernel.LIMITS]
    assert limits == ["3300000\n", "900000\n"]


def test_a_value_that_does_not_read_back_is_not_called_restored(cpu_of, monkeypatch):
    cpu = cpu_of("uncoupled")
    cpu.leases.set({"cpu_epp": "power"})
    with monkeypatch.context() as patch:
        patch.setattr("autotune.hardware.drivers.sysfs.write", lambda *_: None)
        patch.setattr("autotune.hardware.guard.restoring._READ_BACK_S", 0)
        cpu.leases.release()
    assert not cpu.leases.undone.restored
    assert "it shows energy_performance_preference=power" in cpu.leases.undone.failures[0]
    assert len(cpu.repair().restored) == 2


@pytest.mark.parametrize("order", [1, -1])
def test_turbo_and_the_ceilings_are_not_changed_by_two_guards(sysfs, guard_of, order):
    sysfs.intel_machine()
    settings = [{"cpu_boost": "off"}, {"cpu_freq_mhz": 1200}][::order]
    first, second = map(guard_of, settings)
    first.set(settings[0])
    with pytest.raises(Busy, match=f"whose guard is pid {first.pid}"):
        second.set(settings[1])


@pytest.mark.parametrize("switch", ["cpufreq", "cpufreq/policy0"])
@pytest.mark.parametrize(
    ("driver", "ceiling_khz", "is_refused"),
    [("cppc_cpufreq", 2000000, True), ("cppc_cpufreq", 2400000, False), ("acpi-cpufreq", 2000000, False)],
)
def test_turbo_is_not_switched_where_that_would_lift_a_ceiling(sysfs, switch, driver, ceiling_khz, is_refused):
    sysfs.policy(scaling_driver=driver, scaling_max_freq=ceiling_khz)
    sysfs.put(sysfs.cpus / switch, boost=1)
    (turbo,) = (knob for knob in discovery.discover(Scope()).knobs if knob.name == "cpu_boost")
    for act in (turbo.probe, lambda: turbo.write("off")):
        with pytest.raises(KnobRefusedError, match="limited to 2000 MHz") if is_refused else nullcontext():
            act()
    assert turbo.read() == [1 if is_refused else 0]
