"""A change stays on record while discovery cannot find its knob."""

import pytest

from autotune.cli.measure import _report_failed_repairs
from autotune.errors import MachineError
from autotune.hardware import discovery
from autotune.hardware.drivers.sysfs import identity
from autotune.hardware.guard import client, record
from autotune.hardware.guard.client import journal_folder
from autotune.hardware.guard.journal import Entry, Journal
from autotune.hardware.guard.leases import Leases
from autotune.hardware.guard.locks import Busy
from autotune.hardware.inventory import Scope
from autotune.runners.machine import Machine
from tests.conftest import apply, cli, kill
from tests.fakes.amd import AmdGpus
from tests.hardware.test_record import NOBODY, own_record


def test_a_knob_that_a_visible_gpu_no_longer_offers_fails_the_repair(sysfs, guard_of):
    device = AmdGpus(sysfs).add(3)
    guard = guard_of(["gpu_cap_w"])
    guard.set({"gpu_cap_w": 400})
    kill(guard)
    (cap := next(device.glob("hwmon/*/power1_cap"))).write_text("")
    failures = client.repair_leftovers().failures
    with pytest.raises(MachineError, match="does not offer this knob now"):
        _report_failed_repairs(failures, discovery.discover(Scope()))
    _report_failed_repairs(["Delete gpu-01.GPU-another.gpu_cap_w.json."], discovery.discover(Scope()))
    cap.write_text("400000000\n")
    cap.with_name("power1_cap_max").unlink()
    assert client.repair_leftovers().restored and cap.read_text() == "750000000\n"


@pytest.mark.parametrize(("fault", "warning"), [("range", "is not visible"), ("entry", "is damaged")])
def test_each_command_warns_of_a_leftover_that_it_cannot_repair(sysfs, guard_of, fault, warning):
    policy = sysfs.policy()
    guard, said = guard_of(["cpu_freq_mhz"]), []
    guard.set({"cpu_freq_mhz": 2000})
    kill(guard)
    (policy / "cpuinfo_max_freq" if fault == "range" else next(journal_folder().glob("*.json"))).write_text("")
    with Machine(said.append):
        assert warning in said[0]
    assert warning in cli("measure", "--", "true").stderr


def test_another_accounts_change_counts_while_its_knob_cannot_be_found(host, card, tmp_path, monkeypatch):
    journal, card.limit_mw = Journal(tmp_path / "other"), 300_000
    journal.put(Entry(card.uuid.decode(), "gpu_cap_w", [500_000], [300_000], held=True))
    monkeypatch.setattr(record, "every_journal", lambda: [(NOBODY, journal.folder)])
    host.fail(GetPowerManagementLimitConstraints=999)
    assert "still set by `autotune apply`" in client.restore().failures[0]
    with pytest.raises(Busy, match="still set by `autotune apply`"):
        Leases(lambda: discovery.discover(Scope()), own_record(), own_record().locks("test")).claim(["gpu_clock_mhz"])


def test_so_does_their_ceiling_on_a_cpu_that_has_gone_offline(sysfs, tmp_path, monkeypatch):
    sysfs.intel_machine()
    journal, policy = Journal(tmp_path / "other"), sysfs.cpus / "cpufreq/policy1"
    journal.put(Entry(identity(policy), "cpu_freq_mhz", [3_300_000, 800_000], [2_000_000, 800_000], held=True))
    monkeypatch.setattr(record, "every_journal", lambda: [(NOBODY, journal.folder)])
    sysfs.put(policy, scaling_governor="")
    assert "cpu_freq_mhz of policy1" in client.restore().failures[0]
    with pytest.raises(Busy, match="cpu_freq_mhz of policy1"):
        Leases(lambda: discovery.discover(Scope()), own_record(), own_record().locks("test")).claim(["cpu_boost"])


def test_their_stale_persistence_mode_is_still_ignored_once_idle_gpus_are_dropped(host, card, tmp_path, monkeypatch):
    host.add()
    journal, card.persistence = Journal(tmp_path / "other"), 0
    journal.put(Entry(card.uuid.decode(), "gpu_persistence_mode", [0], [1], held=True))
    monkeypatch.setattr(record, "every_journal", lambda: [(NOBODY, journal.folder)])
    leases = Leases(lambda: discovery.discover(Scope()), own_record(), held := own_record().locks("test"))
    leases.narrow([card.uuid.decode()])
    assert leases.claim(["gpu_cap_w"]) == {}
    held.release_all()


def test_a_governor_whose_preference_cannot_be_read_is_not_called_invalid(sysfs, guard_of):
    policy, before = sysfs.active_policy(), sysfs.snapshot()
    apply(guard_of(["cpu_governor"]), cpu_governor="performance")
    sysfs.put(policy, energy_performance_preference="")
    assert "cannot be read" in client.restore().failures[0]
    sysfs.put(policy, energy_performance_preference="performance")
    assert client.restore().restored and sysfs.snapshot() == before


def test_a_policys_unreadable_turbo_switch_is_not_replaced_by_the_whole_machines(sysfs):
    sysfs.put(sysfs.policy(boost="").parent, boost=1)
    found = discovery.discover(Scope())
    assert "cpu_boost" not in found.ranges()
    assert [gap.reason for gap in found.gaps if gap.name == "cpu_boost"] == ["the turbo switch cannot be read"]


@pytest.mark.parametrize("is_damaged", [False, True])
def test_an_amd_clock_is_not_set_over_a_cap_on_record_that_cannot_be_found(sysfs, guard_of, is_damaged):
    device = AmdGpus(sysfs).add(3)
    apply(guard_of(), gpu_cap_w=400)
    next(device.glob("hwmon/*/power1_cap_max")).write_text("")
    if is_damaged:
        next(journal_folder().glob("*.json")).write_text("")
    with pytest.raises(Busy, match="gpu_cap_w"):
        guard_of(["gpu_clock_mhz"])


def test_nor_a_cpu_ceiling_under_a_turbo_switch_that_cannot_be_found(sysfs, guard_of):
    sysfs.intel_machine()
    apply(guard_of(["cpu_boost"]), cpu_boost="off")
    sysfs.put(sysfs.cpus / "intel_pstate", no_turbo="")
    with pytest.raises(Busy, match="cpu_boost"):
        guard_of(["cpu_freq_mhz"])


def test_a_cap_that_can_no_longer_be_tuned_is_still_restored(sysfs, guard_of):
    limit = sysfs.zone() / "constraint_0_power_limit_uw"
    found = limit.read_text()
    apply(guard_of(["cpu_cap_w"]), cpu_cap_w=100)
    sysfs.put(limit.parent, constraint_0_time_window_us=600_000_000)
    with pytest.raises(MachineError):
        _report_failed_repairs([identity(limit.parent)], discovery.discover(Scope()))
    assert client.restore().restored and limit.read_text() == found
