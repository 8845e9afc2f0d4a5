"""Calls to a driver that never return, in the tuner's own process and in the guard."""

import itertools
import os
import select
import signal
import threading
import time
from types import SimpleNamespace
from unittest.mock import Mock

import pynvml
import pytest

from autotune.clock import Clock
from autotune.errors import MachineError
from autotune.hardware import discovery, driver_calls
from autotune.hardware.drivers import sysfs as sysfs_driver
from autotune.hardware.gpu_use import Neighbours
from autotune.hardware.guard import client, pipe
from autotune.hardware.inventory import Scope
from autotune.measure.observer import InvalidWindowError, Observer
from autotune.runners.live import Limits, LiveRunner
from autotune.runners.machine import Machine
from tests.conftest import gone, wait_until

SILENT_JOB = SimpleNamespace(start=lambda: None, poll=lambda: ([], None))
FOR_EVER_US = 600_000_000


@pytest.fixture
def hang(monkeypatch):
    """Makes a function hang. Setting the event that it returns ends that."""
    ended = threading.Event()

    def start(module, name):
        function = getattr(module, name)
        monkeypatch.setattr(module, name, lambda *args: ended.wait() and function(*args))
        monkeypatch.setattr(driver_calls, "READING_S", 0.1)
        monkeypatch.setattr(driver_calls, "_WAKE_EVERY_S", 0.05)
        return ended

    yield start
    ended.set()
    wait_until(lambda: not driver_calls.is_hung())


@pytest.mark.parametrize("gpus", [1, 2])
def test_a_hung_reading_is_missing_until_the_driver_is_back(host, hang, monkeypatch, gpus):
    for _ in range(gpus):
        host.add()
    found, neighbours = discovery.discover(Scope()), Neighbours(())
    observer = Observer(SILENT_JOB, found.meters, found.gauges, Clock())
    with monkeypatch.context() as patch:
        patch.setattr("autotune.measure.observer._STALLED_S", 0.1)
        ended = hang(pynvml, "nvmlDeviceGetTotalEnergyConsumption")
        with pytest.raises(InvalidWindowError, match="driver does not answer"):
            observer.start()
    threads = set(threading.enumerate())
    observer.look()
    assert (observer.counters.means(), neighbours.read()) == ({}, (0, 0))
    assert set(threading.enumerate()) <= threads
    assert all(thread.daemon for thread in threads if thread.name == "autotune-read")
    ended.set()
    monkeypatch.setattr(driver_calls, "READING_S", 30)
    wait_until(lambda: not driver_calls.is_hung())
    observer.start()
    assert neighbours.read()[0] == gpus


def test_an_amd_cards_files_may_hang_too(sysfs, hang):
    sysfs.amd_machine()
    found = discovery.discover(Scope())
    observer = Observer(SILENT_JOB, [m for m in found.meters if m.domain == "gpu-0"], found.gauges, Clock())
    hang(sysfs_driver, "text")
    observer.look()
    assert driver_calls.is_hung() and found.gauges[0]() == {}


@pytest.mark.parametrize("call", ["nvmlInit", "nvmlDeviceGetPowerManagementLimit"])
def test_a_hung_discovery_is_an_error_by_the_deadline(card, hang, call):
    hang(pynvml, call)
    with pytest.raises(MachineError, match=r"does not answer.*dmesg"):
        Machine(print, guarded=False, deadline_s=time.monotonic())


def test_ctrl_c_ends_the_wait_for_a_driver(card, hang):
    hang(pynvml, "nvmlInit")
    ctrl_c = threading.Timer(0.1, signal.pthread_kill, (threading.get_ident(), signal.SIGINT))
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        ctrl_c.start()
        discovery.discover(Scope())
    signal.signal(signal.SIGINT, before)


@pytest.fixture
def machine(host, card, monkeypatch):
    """A machine with a cap in force, whose guard hangs in its next call."""
    machine = Machine(print)
    machine.claim(["gpu_cap_w"])
    machine.apply({"gpu_cap_w": 200})
    pid, host.call_us = machine.guard.pid, FOR_EVER_US
    monkeypatch.setattr(pipe, "_WAKE_EVERY_S", 0.05)
    monkeypatch.setattr(pipe, "_HURRIED_PATIENCE_S", 0.1)
    monkeypatch.setattr(client, "PATIENCE_S", 1e6)
    yield machine
    if not gone(pid):
        os.kill(pid, signal.SIGKILL)


def test_the_deadline_ends_the_wait_for_a_hung_guard(machine):
    runner = LiveRunner(Observer(SILENT_JOB, [], [], Clock()), machine, Limits(time.monotonic()), print)
    with pytest.raises(MachineError, match="stopped answering"):
        runner.measure({"gpu_cap_w": 300})
    with pytest.raises(MachineError, match="gpu_cap_w may still be set"):
        machine.release()


def test_a_real_run_keeps_its_patience_past_the_deadline(machine):
    LiveRunner(Observer(SILENT_JOB, [], [], Clock()), machine, Limits(0, to_completion=True), print)
    assert machine.guard.deadline_s > time.monotonic()


def test_ctrl_c_ends_another_threads_wait_for_a_hung_guard(machine):
    waiter = threading.Thread(target=machine.release, kwargs={"quietly": True}, daemon=True)
    waiter.start()
    try:
        raise KeyboardInterrupt
    except KeyboardInterrupt:
        waiter.join(10)
    assert not waiter.is_alive()


def test_a_repair_that_hangs_too_names_what_is_left(machine, host, card, monkeypatch):
    monkeypatch.setattr(client, "_REPAIR_S", 0)
    with monkeypatch.context() as patch, pytest.raises(MachineError, match="stopped answering"):
        patch.setattr(client, "PATIENCE_S", 0.05)
        machine.beat()
    host.call_us = 50_000  # too slow for the tuner, and yet the repair goes on
    with pytest.raises(MachineError, match=r"gpu_cap_w .* set"):
        machine.release()
    host.call_us = 0
    wait_until(lambda: card.state == (500_000, 0, 0))


def test_ctrl_c_during_a_hung_restore_says_what_may_be_left(monkeypatch, capfd):
    monkeypatch.setattr(pipe.GuardPipe, "receive", Mock(side_effect=[KeyboardInterrupt, None]))
    with pytest.raises(KeyboardInterrupt):
        client.restore()
    assert "may still be set" in capfd.readouterr().err


def test_ctrl_c_while_the_guard_closes_names_the_knobs(machine, monkeypatch, capsys):
    monkeypatch.setattr(machine.guard, "close", Mock(side_effect=KeyboardInterrupt))
    with pytest.raises(KeyboardInterrupt):
        machine.release()
    assert "gpu_cap_w may still be set" in capsys.readouterr().out


@pytest.mark.parametrize(("command", "said"), [("trap 'exit 0' INT; kill -INT 0; sleep 9", "hurried\n"), ("true", "")])
def test_ctrl_c_that_the_command_handles_still_shortens_the_wait_for_the_guard(spawn, command, said):
    script = (
        "import sys; from autotune.job.foreground import Foreground; job = Foreground(['sh', '-c', sys.argv[1]]); "
        "assert job.wait() == 0; job.on_request_to_end(lambda: print('hurried'))"
    )
    assert spawn("-c", script, command, start_new_session=True).communicate() == (said, "")


def test_slow_answers_share_one_short_wait_after_the_deadline(monkeypatch):
    slow = pipe.GuardPipe(["cat"], may_kill=True)
    monkeypatch.setattr(pipe, "_WAKE_EVERY_S", 1.0)
    waits = itertools.cycle([[], [], [], [True]])  # each answer takes three seconds
    with monkeypatch.context() as patch:
        patch.setattr(select, "poll", lambda: SimpleNamespace(register=lambda *_: None, poll=lambda _: next(waits)))
        answers = [slow.send({"op": "beat"}) or slow.receive(20, deadline_s=0) for _ in range(2)]
    slow.close()
    assert answers == [{"op": "beat"}, None]


def test_a_guard_survives_a_batch_systems_signals_at_its_start():
    guard = client.Guard()
    for number in (signal.SIGUSR1, signal.SIGUSR2):
        os.kill(guard.pid, number)
    guard.open(Scope())
    assert not guard.close().warnings
