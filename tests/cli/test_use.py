import json
import os
import select
import signal
import sys

import pytest

from autotune.hardware import discovery
from autotune.hardware.inventory import Scope
from autotune.store.recommendation import Recommendation
from autotune.store.records import Identity
from tests.conftest import cli, cli_json, wait_until

UNTOUCHED, HELD = (500_000, 0, 0), (250_000, 1005, 0)


@pytest.fixture
def save(card):
    def save(**fields):
        document = Recommendation.untuned("job", "edp").as_json() | {
            "verdict": "change",
            "setting": {"gpu_cap_w": 250, "gpu_clock_mhz": 1005},
            "start": {"gpu_cap_w": 500, "gpu_clock_mhz": 1410},
            "hardware": discovery.hardware_of(discovery.discover(Scope())),
        }
        with open("best.json", "w") as file:
            json.dump(document | fields, file)
        return "best.json"

    return save


def test_exec_holds_the_setting_and_passes_signals_and_status(card, save, spawn):
    script = "trap 'exit 7' USR1; echo up; while :; do sleep 0.05; done"
    process = spawn("-m", "autotune", "exec", save(), "--", "sh", "-c", script)
    assert (process.stdout.readline(), card.state) == ("up\n", HELD)
    process.send_signal(signal.SIGUSR1)
    assert (process.wait(), card.state) == (7, UNTOUCHED)


def test_ctrl_c_after_the_command_ends_the_wait_for_a_hung_guard_and_keeps_the_status(host, card, save, spawn):
    impatient = (
        "import signal; signal.signal(signal.SIGINT, signal.default_int_handler); "
        "from autotune.hardware.guard import pipe; pipe._HURRIED_PATIENCE_S = pipe._WAKE_EVERY_S = 0.05; "
        "from autotune.cli import main; main()"
    )
    script = "echo $$; while [ ! -e go ]; do sleep 0.02; done; exit 7"
    process = spawn("-c", impatient, "exec", save(), "--", "sh", "-c", script)
    job = int(process.stdout.readline())
    host.call_us = 1_000_000
    open("go", "w").close()
    wait_until(lambda: not os.path.exists(f"/proc/{job}"))
    wait_until(lambda: process.send_signal(signal.SIGINT) or "may still be set" in _said(process))
    host.call_us = 0
    assert process.wait() == 7
    wait_until(lambda: card.state == UNTOUCHED)


def _said(process):
    is_ready = select.select([process.stderr], [], [], 0.05)[0]
    return os.read(process.stderr.fileno(), 4096).decode() if is_ready else ""


def test_exec_tells_of_the_setting_that_it_really_holds(card, save):
    card.busy_percent, card.lock_mhz = 0, 900
    assert cli_json("exec", save(), "--", "true")["setting"] == {"gpu_cap_w": 250}


def test_with_best_effort_the_command_runs_though_nothing_can_be_held(host, card, save):
    host.deny()
    assert "present setting" in cli("exec", "--best-effort", save(), "--", "sh", "-c", "exit 3", status=3).stderr


def test_exec_pins_the_command(save):
    command = [sys.executable, "-c", "import os; print(len(os.sched_getaffinity(0)))"]
    assert cli("exec", save(setting={"cpu_cores": 1}), "--", *command).stdout == "1\n"


def test_apply_lasts_until_restore_and_blocks_a_tuner(card, save):
    cli("apply", save())
    cli("doctor")
    assert card.state == HELD
    assert "autotune restore" in cli("run", "--", "true", status=1).stderr
    assert len(cli_json("restore")["restored"]) == 2
    assert card.state == UNTOUCHED


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"hardware": {"gpu": "1 x H100"}}, "its gpu is 1 x H100, and here it is 1 x A100"),
        ({"setting": {"gpu_cap_w": 9000}}, "takes 100 to 500"),
        ({"setting": {"cpu_governor": "x; touch y"}}, "one word"),
        ({"schema": 2}, "Upgrade"),
    ],
)
def test_a_foreign_or_tampered_recommendation_is_refused(card, save, fields, message):
    assert message in cli("exec", save(**fields), "--", "touch", "ran", status=2).stderr
    assert card.writes == 0 and not os.path.exists("ran")


def test_exec_yields_to_another_writer_and_the_command_goes_on(card, save, spawn):
    process = spawn("-m", "autotune", "exec", save(), "--", "sleep", "3")
    wait_until(lambda: card.state == HELD)
    card.limit_mw = 300_000
    assert "given up" in process.communicate()[1]
    assert (process.returncode, card.state) == (0, (300_000, 0, 0))


def test_commands_come_with_their_undo_and_names_stay_comments(save):
    lines = cli("recommend", save(workload="a\nrm x"), "--format", "shell").stdout.splitlines()
    assert [line for line in lines if not line.startswith("#")] == [
        "sudo nvidia-smi -lgc 1005,1005",
        "sudo nvidia-smi -pl 250",
    ]
    assert lines[-2:] == ["#   sudo nvidia-smi -rgc", "#   sudo nvidia-smi -pl 500"]


@pytest.mark.parametrize("ratio", [0.95, 1.1])
@pytest.mark.parametrize(
    "words",
    [("exec", "best.json", "--", "true"), ("apply", "best.json"), ("recommend", "best.json", "--format", "shell")],
)
def test_whoever_uses_a_setting_is_warned_if_a_typical_host_makes_it_a_loss(save, words, ratio):
    objective = {"ratio": ratio, "low": 0.9, "high": 1.2}
    save(typical_host={"static_power_w": 300, "objective": objective, "setting": {}, "predicted": 1})
    done = cli(*words)
    assert ("may lose" in done.stdout + done.stderr) == (ratio > 1)


def test_exec_takes_a_jobs_name_if_only_one_of_its_studies_is_for_this_hardware(save, store):
    def add_study(gpu=None, objective="edp"):
        found = Recommendation.load(save())
        hardware = {"gpu": gpu} if gpu else found.hardware
        about = {"fingerprint": "f", "hardware": hardware, "energy_source": "measured", "objective": objective}
        name = store.open(Identity(workload="train", **about)).name
        store.set_recommendation(found.model_copy(update={"study": name, "hardware": hardware}))

    add_study()
    add_study("1 x H100")
    assert "Holding" in cli("exec", "train", "--", "true").stderr
    add_study(objective="energy")
    error = cli("exec", "train", "--", "true", status=2).stderr
    assert "fits 3 studies" in error and "1 x H100" in error
