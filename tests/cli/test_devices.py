"""A result with a setting for each GPU, through the commands that use it and the real guard."""

import json
import os
import subprocess
import sys

import pytest

import autotune
from autotune.errors import InputError
from autotune.hardware.guard.client import Guard
from autotune.runners.machine import Machine
from autotune.store.recommendation import Recommendation
from autotune.store.records import Identity
from autotune.tuner.hold import holding
from tests.conftest import FAKES, JOB, cli, cli_json

SHOW = f"""import os, sys; sys.path.insert(0, {str(FAKES)!r}); from gpus import Host
print(*(card.limit_mw // 1000 for card in Host.at(os.environ["FAKE_NVML"]).cards[:3]))"""
CAPS_W = [250, 400, 200]


@pytest.fixture
def cards(host):
    return [host.add() for _ in range(3)]


def caps_w(cards):
    return [card.limit_mw // 1000 for card in cards]


def saved(cards, plan_w=CAPS_W, uuids=None, **others):
    with Machine(print, guarded=False) as machine:
        hardware = machine.hardware
    gpus = [{"uuid": uuid, "slack": 0, "power_w": 1} for uuid in uuids or (card.uuid.decode() for card in cards)]
    document = Recommendation.untuned("job", "edp").as_json() | {
        "verdict": "change",
        "hardware": hardware,
        "start": {"gpu_cap_w": 500},
        "setting": {"gpu_cap_w": 300},
        "devices": {str(position): {"gpu_cap_w": cap_w} if cap_w else {} for position, cap_w in enumerate(plan_w)},
        "balance": {"basis": "trials", "gpus": gpus},
    }
    Recommendation.parse(document | others, "test").save("best.json")
    return "best.json"


def under_exec(*options, **env):
    done = cli("exec", *options, "--", sys.executable, "-c", SHOW, env=os.environ | env)
    return [int(word) for word in done.stdout.split()], done.stderr


def test_exec_goes_by_position_in_the_job_and_restores(cards):
    seen, said = under_exec(saved(cards, [250, None, 200]))
    assert seen == [250, 500, 200] and "other cards" not in said
    seen, said = under_exec(saved(cards), CUDA_VISIBLE_DEVICES="2,0,1")
    assert seen == [400, 200, 250] and "other cards" in said
    assert under_exec("best.json", AUTOTUNE_PER_GPU="0")[0] == [300] * 3
    assert caps_w(cards) == [500] * 3


def test_each_task_takes_its_own_part_and_another_count_gets_the_single_setting(cards):
    file = saved(cards, [*CAPS_W, 210, 220, 230])
    assert under_exec(file, WORLD_SIZE="2", RANK="1")[0] == [210, 220, 230]
    seen, said = under_exec(file)
    assert seen == [300] * 3 and "on 6 GPUs" in said
    assert under_exec(file, WORLD_SIZE="6", LOCAL_WORLD_SIZE="3", RANK="4")[0] == [210, 220, 230]
    assert under_exec(saved(cards), WORLD_SIZE="3", LOCAL_WORLD_SIZE="3", RANK="1")[0] == CAPS_W
    assert under_exec("best.json", WORLD_SIZE="6", LOCAL_WORLD_SIZE="3", RANK="4")[0] == [300] * 3


def test_another_jobs_result_gives_only_its_single_setting(cards, store):
    result = Recommendation.load(saved(cards))
    study = store.open(Identity(workload="other", fingerprint="", hardware=result.hardware, energy_source="measured"))
    store.set_recommendation(result.model_copy(update={"study": study.name, "energy_source": "measured"}))
    seen, said = under_exec()
    assert seen == [300] * 3 and "no result of its own" in said


def test_apply_and_applied(cards):
    with autotune.applied(saved(cards), strict=True):
        assert caps_w(cards) == CAPS_W
    assert cli_json("apply", "best.json")["devices"]["2"] == {"gpu_cap_w": 200} and caps_w(cards) == CAPS_W
    cli("restore")
    assert caps_w(cards) == [500] * 3


def test_no_gpu_is_raised_above_where_it_was_found(cards):
    cards[1].limit_mw = 350_000
    seen, said = under_exec(saved(cards))
    assert seen == [250, 350, 200] and "on GPU 1, and stays at 350" in said


def test_a_share_of_a_budget_raises_no_cap_and_its_undo_is_what_was_found(cards):
    file = saved(cards, start={"gpu_cap_w": 300}, found_caps={"gpu_cap_w": 500}, power_budget_w=900)
    assert all(line.endswith("500") for line in cli_json("recommend", file, "--format", "shell")["undo"])
    for card in cards:
        card.limit_mw = 320_000
    seen, said = under_exec(file)
    assert seen == [250, 320, 200] and "gpu_cap_w=400 is left out" in said
    assert "gpu_cap_w is at 320 here" in cli("recommend", file, "--format", "shell").stdout


def test_an_older_guard_holds_the_single_setting_and_says_so(cards, monkeypatch):
    ask, said = Guard._ask, []
    monkeypatch.setattr(Guard, "_ask", lambda *a, **k: {n: v for n, v in ask(*a, **k).items() if n != "sets_each_gpu"})
    with Machine(said.append) as machine, holding(machine, Recommendation.load(saved(cards)), pytest.fail):
        assert caps_w(cards) == [300] * 3 and "too old" in " ".join(said)


def test_the_guard_takes_only_a_gpus_knobs_for_a_gpu_of_the_job(cards, sysfs, guard_of):
    sysfs.policy()
    guard, uuid = guard_of(["gpu_cap_w", "cpu_freq_mhz"]), cards[0].uuid.decode()
    for by_gpu in ({"GPU-other": {"gpu_cap_w": 200}}, {uuid: {"cpu_freq_mhz": 2000}}, {uuid: {"gpu_cap_w": 5}}):
        with pytest.raises(InputError):
            guard.set({}, by_gpu)
    guard.set({"gpu_cap_w": 300}, {uuid: {"gpu_cap_w": 200}})
    assert caps_w(cards) == [200, 300, 300]
    guard.set({}, {cards[2].uuid.decode(): {"gpu_cap_w": 250}})
    assert caps_w(cards) == [500, 500, 250]


@pytest.mark.parametrize("found_w", [500, 450])
def test_the_printed_commands_set_each_gpu_and_undo_it(cards, tmp_path, found_w):
    cards[0].limit_mw = found_w * 1000
    printed = cli_json("recommend", saved(cards), "--format", "shell")
    tools = f'sudo() {{ "$@"; }}; nvidia-smi() {{ {sys.executable} {FAKES}/nvidia_smi.py "$@"; }}'
    for lines, expected in ((printed["commands"], CAPS_W), (printed["undo"], [found_w, 500, 500])):
        subprocess.run(["bash", "-ec", "\n".join([tools, *lines])], check=True)
        assert caps_w(cards) == expected
    assert "best single setting" in cli("recommend", "best.json", "--format", "slurm").stdout


@pytest.mark.parametrize("devices", [{"1": {}}, {"0": {"cpu_freq_mhz": 2000}}, {"first": {}}])
def test_a_file_with_wrong_devices_is_refused(devices):
    with pytest.raises(InputError, match="devices"):
        Recommendation.parse(Recommendation.untuned("job", "edp").as_json() | {"devices": devices}, "best.json")


def test_a_simulated_job_over_two_tasks_shows_it_and_its_report_names_the_straggler(spawn, tmp_path):
    (tmp_path / "space.toml").write_text("gpu_clock_mhz = [855, 1005, 1200]\n")
    launcher = {"WORLD_SIZE": "2", "MASTER_PORT": "1", "AUTOTUNE_ADDRESS": "127.0.0.1"}
    command = "run", "--json", "--distributed", "--simulate", "4xa100", "--space", "space.toml", JOB, "--", "marked"
    tasks = [spawn("-m", "autotune", *command, env=os.environ | launcher | {"RANK": rank}) for rank in "01"]
    stdout, stderr = tasks[0].communicate(timeout=200)
    assert [each.wait() for each in tasks] == [0, 0], stderr
    result = json.loads(stdout)
    assert (len(result["devices"]), result["energy_source"]) == (8, "simulated"), stderr
    cli("report", "--output", "page.html")
    assert "Straggler: GPU 7;" in (tmp_path / "page.html").read_text()
