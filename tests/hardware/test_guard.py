import json
import os
import signal
import subprocess
from unittest.mock import Mock

import pytest

from autotune.errors import InputError, MachineError
from autotune.hardware.guard import client, pipe
from autotune.hardware.guard.client import journal_folder
from autotune.hardware.guard.locks import Busy
from autotune.hardware.guard.pipe import GuardPipe
from autotune.hardware.inventory import Scope
from autotune.hardware.knobs import KnobRefusedError
from tests.conftest import apply, cli, gone, kill, wait_until
from tests.fakes.amd import AmdGpus

SETTING = {"gpu_cap_w": 200, "gpu_clock_mhz": 900}


def edit_journal(**changes):
    for path in journal_folder().glob("*.json"):
        path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def test_the_old_value_comes_back_not_the_default(card, guard_of):
    card.limit_mw = 321_000
    guard = guard_of()
    guard.set(SETTING)
    assert card.state == (200_000, 900, 0)
    undone = guard.close()
    assert card.state == (321_000, 0, 0)
    assert any("reset" in line for line in undone.restored)
    assert not list(journal_folder().iterdir())


def test_a_knob_that_a_setting_leaves_out_goes_back(card, guard_of):
    guard = guard_of()
    guard.set(SETTING)
    guard.set({"gpu_clock_mhz": 1200})
    assert card.state == (500_000, 1200, 0)


def test_only_the_jobs_gpu_is_written(host, guard_of):
    cards = [host.add() for _ in range(3)]
    guard_of(scope=Scope("1")).set(SETTING)
    assert [card.writes > 0 for card in cards] == [False, True, False]


@pytest.mark.parametrize(
    "setting",
    [{"gpu_cap_w": 50}, {"gpu_clock_mhz": 901}, {"/etc/motd": 1}, {"gpu_cap_w": "200; true"}, {"cpu_governor": "x"}],
)
def test_only_named_knobs_in_range_are_accepted(card, guard_of, setting):
    guard = guard_of()
    writes = card.writes
    with pytest.raises(InputError):
        guard.set({"gpu_cap_w": 200} | setting)
    assert card.writes == writes


def test_a_scope_cannot_name_a_path(guard_of):
    with pytest.raises(InputError, match="numbers"):
        guard_of(scope=Scope(cpus=["0/../../elsewhere"]))


def test_a_second_tuner_is_refused_naming_the_first(card, guard_of, monkeypatch, tmp_path):
    guard_of()
    monkeypatch.setenv("AUTOTUNE_HOME", str(tmp_path / "someone else"))
    with pytest.raises(Busy, match=f"pid {os.getpid()}"):
        guard_of()


def test_a_lease_lapses_without_a_heartbeat(card, guard_of):
    guard = guard_of(lease_s=0.3)
    guard.set(SETTING)
    wait_until(lambda: card.state == (500_000, 0, 0))
    assert "lapsed" in guard.beat()


def test_a_knob_that_someone_else_changed_is_left_to_them(card, guard_of):
    guard = guard_of()
    guard.set(SETTING)
    card.limit_mw = 333_000
    assert "gpu_cap_w" in guard.beat()
    assert "someone else" in guard.close().warnings[0]
    assert card.state == (333_000, 0, 0)


def test_a_lapse_does_not_hide_that_someone_else_changed_a_knob(card, guard_of):
    guard = guard_of(lease_s=1.0)
    guard.set(SETTING)
    card.limit_mw = 333_000
    wait_until(lambda: card.state == (333_000, 0, 0))
    assert guard.beat() == "gpu_cap_w was changed by someone else"


def test_a_cap_that_someone_else_has_disabled_is_not_called_restored(sysfs, guard_of):
    zone = sysfs.zone()
    guard = guard_of(["cpu_cap_w"])
    guard.set({"cpu_cap_w": 100})
    sysfs.put(zone, enabled=0)
    undone = guard.close()
    (warning,) = undone.warnings
    assert not undone.restored and "enabled=0, and was found at" in warning and warning.endswith("enabled=1.")


def test_an_amd_cards_cap_and_clock_are_one_device(sysfs, guard_of):
    AmdGpus(sysfs).add(3)
    first = guard_of(["gpu_cap_w"])
    with pytest.raises(Busy, match="in use"):
        guard_of(["gpu_clock_mhz"])
    apply(first, gpu_cap_w=400)
    with pytest.raises(Busy, match="still set"):
        guard_of(["gpu_clock_mhz"])
    edit_journal(old=None)
    with pytest.raises(Busy, match="damaged"):
        guard_of(["gpu_clock_mhz"])


def test_a_forked_child_that_closes_the_guard_leaves_it_to_its_parent(card, spawn):
    script = """
import os
from autotune.hardware.guard.client import Guard
from autotune.hardware.inventory import Scope
guard = Guard()
guard.open(Scope()), guard.claim(["gpu_cap_w"]), guard.set({"gpu_cap_w": 200})
if not os.fork():
    print(guard.close().warnings)
else:
    os.wait()
    print(guard.beat(), len(guard.close().restored))
"""
    assert spawn("-c", script).communicate() == ("[]\nNone 1\n", "")


def test_a_refused_write_takes_the_rest_of_the_setting_back(host, card, guard_of):
    guard = guard_of()
    host.fail(SetPowerManagementLimit=4)
    with pytest.raises(KnobRefusedError, match="CAP_SYS_ADMIN") as refusal:
        guard.set(SETTING)
    assert (refusal.value.knob, card.state) == ("gpu_cap_w", (500_000, 0, 0))
    assert not guard.close().failures


def test_one_failed_restore_stops_no_other_and_stays_in_the_journal(host, card, guard_of):
    guard = guard_of()
    guard.set(SETTING)
    host.fail(ResetGpuLockedClocks=15)
    assert "COULD NOT BE RESTORED" in guard.close().failures[0]
    assert card.state == (500_000, 900, 0)
    cli("restore", status=1)
    host.fail()
    cli("restore")
    assert card.lock_mhz == 0


def test_nothing_is_written_without_a_journal(card, guard_of):
    guard = guard_of()
    journal_folder().write_text("a file in the folder's place")
    with pytest.raises(MachineError, match="journal"):
        guard.set(SETTING)
    assert card.state == (500_000, 0, 0)


def test_a_guard_that_is_told_to_end_restores(card, guard_of):
    guard = guard_of()
    guard.set(SETTING)
    os.kill(guard.pid, signal.SIGTERM)
    wait_until(lambda: card.state == (500_000, 0, 0))


def test_a_guard_outlasts_the_signals_that_a_batch_system_sends_to_a_job(card, guard_of):
    guard = guard_of()
    guard.set(SETTING)
    for number in (signal.SIGUSR1, signal.SIGUSR2, signal.SIGTSTP):
        os.kill(guard.pid, number)
    assert (guard.beat(), card.state) == (None, (200_000, 900, 0))


@pytest.mark.parametrize("command", [["restore"], ["doctor"], ["measure", "--", "true"]])
def test_the_next_command_repairs_after_a_killed_guard(card, sysfs, guard_of, command):
    sysfs.policy()
    before, setting = sysfs.snapshot(), SETTING | {"cpu_governor": "performance", "cpu_freq_mhz": 1500}
    guard = guard_of(setting)
    guard.set(setting)
    kill(guard)
    assert card.state == (200_000, 900, 0)
    cli(*command)
    assert (card.state, sysfs.snapshot()) == ((500_000, 0, 0), before)


def test_restore_leaves_a_living_tuner_alone(card, guard_of):
    guard_of().set(SETTING)
    assert "in use" in cli("restore").stdout
    assert card.state == (200_000, 900, 0)


@pytest.mark.parametrize(
    ("change", "is_damage"),
    [({"boot_id": "earlier"}, False), ({"knob": "../../x"}, True), ({"old": "x"}, True), ({"written": 1}, True)],
)
def test_a_stale_or_malformed_journal_is_not_replayed(card, guard_of, change, is_damage):
    guard = guard_of()
    guard.set(SETTING)
    kill(guard)
    edit_journal(**change)
    writes = card.writes
    assert bool(client.restore().failures) == is_damage
    assert card.writes == writes


def test_a_stopped_guard_is_woken(card, guard_of):
    guard = guard_of()
    guard.set(SETTING)
    os.kill(guard.pid, signal.SIGSTOP)
    assert not guard.close().failures
    assert card.state == (500_000, 0, 0)


@pytest.mark.parametrize("is_roots", [False, True])
def test_a_guard_that_stays_silent_is_replaced_or_else_named(card, guard_of, monkeypatch, is_roots):
    def send_signal(process, number):
        if is_roots or number == signal.SIGCONT:
            raise PermissionError
        os.kill(process.pid, number)

    guard = guard_of()
    guard.set(SETTING)
    os.kill(guard.pid, signal.SIGSTOP)
    monkeypatch.setattr(subprocess.Popen, "send_signal", send_signal)
    with monkeypatch.context() as patch, pytest.raises(MachineError, match="stopped answering"):
        patch.setattr(client, "PATIENCE_S", 0.1)
        guard.beat()
    if is_roots:
        monkeypatch.setattr("autotune.hardware.guard.pipe._EXIT_S", 0.01)
        command = guard.close().failures[0].split("`")[1]
        assert card.state == (200_000, 900, 0)
        subprocess.run(["bash", "-c", command.removeprefix("sudo ")], check=True)
        wait_until(lambda: gone(guard.pid))
    else:
        assert not guard.close().failures
    assert card.state == (500_000, 0, 0)


@pytest.mark.parametrize("interruption", [KeyboardInterrupt, SystemExit])
def test_after_ctrl_c_a_silent_guard_is_named_and_left_to_restore(card, guard_of, monkeypatch, interruption):
    guard = guard_of()
    guard.set(SETTING)
    os.kill(guard.pid, signal.SIGSTOP)
    monkeypatch.setattr(os, "kill", Mock())  # so that it is not woken
    for name in ("_WAKE_EVERY_S", "_HURRIED_PATIENCE_S", "_EXIT_S"):
        monkeypatch.setattr(pipe, name, 0.01)
    try:
        raise interruption
    except interruption:
        undone = guard.close()
    finally:
        os.killpg(guard.pid, signal.SIGCONT)
    assert "does not answer" in undone.failures[0]
    assert [call.args[1] for call in os.kill.call_args_list] == [signal.SIGCONT]
    wait_until(lambda: card.state == (500_000, 0, 0))


def test_the_answer_to_an_interrupted_request_is_not_taken_for_the_next(card, guard_of, monkeypatch):
    guard = guard_of()
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(GuardPipe, "receive", Mock(side_effect=KeyboardInterrupt))
        guard.set(SETTING)
    assert guard.beat() is None
    assert card.state == (200_000, 900, 0)


def test_an_elevated_guard_of_an_earlier_version_is_understood_or_named(tmp_path, monkeypatch):
    unknown = {"error": "InputError", "args": ["What?"]}
    answers = [{"error": "Refused", "args": ["No.", "gpu_cap_w"]}, unknown, {}, unknown]
    script = "".join(f"read _; echo '{json.dumps(answer)}'\n" for answer in answers)
    (tmp_path / "sudo").write_text(f"#!/bin/sh\n{script}")
    (tmp_path / "sudo").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(client.install, "chosen", lambda: tmp_path)
    guard = client.Guard()
    with pytest.raises(KnobRefusedError, match=r"^No\.$"):
        guard.set(SETTING)
    assert guard.hold() == []
    with pytest.raises(client.OutdatedGuardError, match="install-guard"):
        guard.open(Scope())
    guard.close()
