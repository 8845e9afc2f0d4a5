"""Settings that `apply` holds after its guard has ended: interruptions, lapses and persistence mode."""

import os

import pytest

from autotune.cli.apply import apply as apply_command
from autotune.errors import MachineError
from autotune.hardware import discovery
from autotune.hardware.guard import client, record
from autotune.hardware.guard.client import journal_folder
from autotune.hardware.guard.journal import Entry
from autotune.hardware.guard.leases import Leases
from autotune.hardware.inventory import Scope
from tests.conftest import apply, wait_until


@pytest.mark.parametrize(("after", "state"), [("prepare_hold", (500_000, 0)), ("hold", (300_000, 1))])
def test_an_interrupted_apply_restores_or_names_the_command(card, monkeypatch, capsys, after, state):
    card.persistence, ask = 0, client.Guard._ask

    def interrupted(guard, **request):
        answer = ask(guard, **request)
        if request["op"] == after:
            raise KeyboardInterrupt
        return answer

    monkeypatch.setattr(client.Guard, "_ask", interrupted)
    with pytest.raises(KeyboardInterrupt):
        apply_command(setting="gpu_cap_w=300")
    assert (card.limit_mw, card.persistence) == state
    assert ("autotune restore" in capsys.readouterr().err) == (after == "hold")


def test_a_guard_that_cannot_prepare_a_hold_still_holds(card, guard_of, monkeypatch):
    card.persistence, guard = 0, guard_of()
    send = guard._pipe.send
    monkeypatch.setattr(guard._pipe, "send", lambda asked: send({} if asked == {"op": "prepare_hold"} else asked))
    apply(guard, gpu_cap_w=300)
    assert (card.limit_mw, card.persistence) == (300_000, 1)


def test_a_setting_that_has_lapsed_is_not_reported_as_held(card, guard_of):
    guard = guard_of(lease_s=0)
    guard.set({"gpu_cap_w": 300})
    wait_until(lambda: card.limit_mw == 500_000)
    with pytest.raises(MachineError, match="went back"):
        guard.hold()


@pytest.mark.parametrize("is_left_to_another", [True, False])
def test_persistence_mode_stays_on_while_a_cap_stays(host, card, guard_of, is_left_to_another):
    card.persistence = 0
    apply(guard_of(), gpu_cap_w=300)
    if is_left_to_another:
        card.limit_mw = 250_000
    else:
        host.fail(SetPowerManagementLimit=999)
    assert "is left on" in client.restore().warnings[-1]
    assert card.persistence
    host.fail()
    assert not client.restore().failures
    assert (card.limit_mw, card.persistence) == ((250_000, 1) if is_left_to_another else (500_000, 0))


def test_persistence_mode_stays_on_beside_a_damaged_entry(card, guard_of):
    card.persistence = 0
    apply(guard_of(), gpu_cap_w=300)
    (entry,) = journal_folder().glob("*.gpu_cap_w.json")
    entry.write_text("{")
    assert client.restore().failures and card.persistence
    entry.unlink()
    assert not client.restore().failures and not card.persistence


def test_a_journal_that_fails_at_persistence_mode_is_an_error(card, tmp_path):
    card.persistence = 0
    own = record.Record(tmp_path / "own", os.geteuid())
    leases = Leases(lambda: discovery.discover(Scope()), own, own.locks("test"))
    leases.claim(["gpu_cap_w"])
    leases.set({"gpu_cap_w": 300})
    (cap,) = own.journal.entries()
    os.mkdir(own.journal.path(Entry(cap.device, "gpu_persistence_mode", [0])) + ".draft")
    with pytest.raises(MachineError, match="cannot be written"):
        leases.prepare_hold()
    leases.release()


def test_ctrl_c_during_restore_keeps_the_warning(card, guard_of, monkeypatch, capfd):
    apply(guard_of(), gpu_cap_w=300)
    card.limit_mw = 250_000
    receive = client.GuardPipe.receive

    def interrupted(*_):
        monkeypatch.setattr(client.GuardPipe, "receive", receive)
        raise KeyboardInterrupt

    monkeypatch.setattr(client.GuardPipe, "receive", interrupted)
    with pytest.raises(KeyboardInterrupt):
        client.restore()
    assert capfd.readouterr().err.count("changed by someone else") == 1
