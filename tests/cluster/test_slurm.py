import json
import os
import signal
import subprocess
import sys

import pytest

from autotune import paths
from autotune.hardware.commands import sbatch_lines
from autotune.store.store import Store
from tests.conftest import FAKES, JOB, cli, cli_json, descendant, wait_until
from tests.fakes.gpus import Host
from tests.fakes.servers import free_port

UNTOUCHED = (500_000, 0, 0)
RUN = [sys.executable, "-m", "autotune", "run", "--json", "--no-robustness"]


@pytest.fixture
def cards(tmp_path, monkeypatch):
    """One for each of two nodes."""
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    monkeypatch.setenv("AUTOTUNE_ADDRESS", "127.0.0.1")
    return [Host.at(tmp_path / f"n{n}").add() for n in (1, 2)]


def srun(*command):
    on_its_node = (
        'FAKE_NVML=$PWD/$SLURMD_NODENAME AUTOTUNE_SYSFS=$PWD/sys/$SLURMD_NODENAME exec "$@" >out-$SLURM_PROCID'
    )
    return subprocess.run(
        ["srun", "-N", "2", "sh", "-c", on_its_node, "sh", *command], capture_output=True, text=True, timeout=200
    )


def test_replicas_share_a_study_and_try_different_settings(slurm, cards, tmp_path):
    assert "--replicas" in srun(*RUN, JOB).stderr
    assert "SQLite" in srun(*RUN, "--replicas", JOB).stderr
    job = f'[ -z "$SLURM_PROCID$SLURM_NTASKS" ] && exec {sys.executable} {JOB} marked'
    done = srun(
        *RUN, "--replicas", "--sampler", "grid", "--trials", "4", "--storage", "s.journal", "--", "sh", "-c", job
    )
    assert done.returncode == 0, done.stderr
    (study,) = (store := Store("s.journal")).studies()
    searched = [str(trial.setting) for trial in store.trials(study.name) if trial.phase == "search"]
    assert len(searched) == len(set(searched)) == 6
    assert all(json.loads((tmp_path / f"out-{n}").read_text())["study"] == study.name for n in (0, 1))
    assert all(card.writes and card.state == UNTOUCHED for card in cards)


def test_a_training_over_two_nodes_is_one_workload(slurm, cards, tmp_path):
    done = srun(*RUN, "--distributed", "--trials", "2", JOB, "--", "marked")
    assert done.returncode == 0, done.stderr
    result = json.loads((tmp_path / "out-0").read_text())
    assert result["verdict"] == "change"
    assert result["baseline"]["watts"] == pytest.approx({"gpu-0@0": 500, "gpu-0@1": 500}, rel=0.05)
    assert all(card.writes > 4 and card.state == UNTOUCHED for card in cards)


def test_two_nodes_with_unequal_work_get_two_settings(slurm, cards, tmp_path):
    (tmp_path / "space.toml").write_text("gpu_clock_mhz = [750, 900, 1050]\n")
    for rank in (0, 1):
        os.mkfifo(f"barrier-{rank}")
    done = srun(*RUN, "--distributed", "--space", "space.toml", FAKES / "stage.py", "--", "0.6", "1")
    assert done.returncode == 0, done.stderr
    result = json.loads((tmp_path / "out-0").read_text())
    assert result["devices"], done.stderr
    light, heavy = (result["devices"][rank].get("gpu_clock_mhz", 1410) for rank in "01")
    assert light == 750 < heavy
    assert [gpu["uuid"] for gpu in result["balance"]["gpus"]] == [card.uuid.decode() for card in cards]
    assert all(card.writes and card.state == UNTOUCHED for card in cards)


def test_a_real_run_over_two_nodes_is_tuned_on_both_and_keeps_its_output(slurm, cards, tmp_path):
    done = srun(*RUN[:3], "exec", "--tune", "--", sys.executable, JOB, "marked", "--steps", "300")
    assert done.returncode == 0 and "not tuned" not in done.stderr, done.stderr
    assert [(tmp_path / f"out-{n}").read_text() for n in (0, 1)] == ["finished \n"] * 2
    assert all(card.writes > 2 and card.state == UNTOUCHED for card in cards)


def test_the_prolog_sets_and_the_epilog_restores_a_jobs_own_entries(slurm, card, sysfs):
    ceiling = sysfs.policy() / "scaling_max_freq"
    fakes = " ".join(
        f"{name}={os.environ[name]}" for name in ("FAKE_NVML", "LD_LIBRARY_PATH", "AUTOTUNE_SYSFS", "AUTOTUNE_HOME")
    )
    for name in ("prolog", "epilog"):
        machine = f"#!/bin/bash\nexport {fakes} CUDA_VISIBLE_DEVICES=0 PYTHONPATH={paths.PACKAGE.parent}\n"
        slurm.set_script(name, machine + cli("slurm", name).stdout)
    job = subprocess.Popen(
        ["srun", "-N1", "--exclusive", "--comment=autotune:gpu_cap_w=250,cpu_freq_mhz=2000", "sleep", "100"],
        stderr=subprocess.DEVNULL,
    )
    try:
        wait_until(lambda: card.state == (250_000, 0, 0) and ceiling.read_text() == "2000000\n")
        assert cli_json("restore", "--job", "999")["restored"] == []
    finally:
        subprocess.run(["scancel", "--signal=KILL", "--user=root"], check=True)
        job.wait()
    wait_until(lambda: card.state == UNTOUCHED)


def test_slurm_takes_the_printed_options(slurm, tmp_path):
    def submit(setting, *options):
        lines = sbatch_lines(setting, {"cpu_governor": "powersave"})
        script = "\n".join(["#!/bin/sh", *lines, "srun printenv SLURM_CPU_FREQ_REQ SLURM_GPU_FREQ SLURM_CPUS_PER_TASK"])
        done = subprocess.run(["sbatch", "-o", "out", *options], input=script, capture_output=True, text=True)
        assert done.returncode == 0 and "error" not in done.stderr, done.stderr

    for governor in ("ondemand", "performance", "powersave", "schedutil"):
        submit({"cpu_governor": governor}, "--test-only")
        submit({"cpu_governor": governor, "cpu_freq_mhz": 1800.5}, "--test-only")
    submit({"gpu_mem_clock_mhz": 877, "gpu_clock_mhz": 1005, "gpu_cap_w": 250, "cpu_freq_mhz": 2000, "cpu_cores": 1})
    seen = wait_until(lambda: (tmp_path / "out").exists() and (tmp_path / "out").read_text())
    assert seen.split() == ["100000-2000000:Performance", "1005,memory=877", "1"]


def test_a_comment_cannot_raise_a_cap(card):
    card.limit_mw = 300_000
    assert "above its present value" in cli("apply", "--setting", "gpu_cap_w=400", status=2).stderr


@pytest.mark.parametrize(("cpus", "told", "refused"), [(1, "", True), (1, "1", False), (4096, "", False)])
def test_a_shared_cpu_and_ungiven_gpus_are_left_alone(card, sysfs, monkeypatch, cpus, told, refused):
    sysfs.policy()
    for name, value in {"SLURM_JOB_ID": "7", "SLURM_CPUS_ON_NODE": str(cpus), "AUTOTUNE_SHARED_CPU": told}.items():
        monkeypatch.setenv(name, value)
    knobs = {knob["name"]: knob["refused"] for knob in cli_json("doctor")["knobs"]}
    assert bool(knobs["cpu_freq_mhz"]) == refused
    assert "gpu_cap_w" not in knobs and card.writes == 0


def task(spawn, rank, *command, **env):
    launcher = {"WORLD_SIZE": "2", "RANK": str(rank), "MASTER_PORT": "1", "AUTOTUNE_ADDRESS": "127.0.0.1"}
    return spawn(*RUN[1:], "--distributed", *command, env=os.environ | launcher | env)


@pytest.mark.parametrize("lost", [0, 1])
def test_all_nodes_restore_when_one_is_lost(cards, spawn, tmp_path, lost):
    tasks = [task(spawn, n, JOB, "--", "marked", FAKE_NVML=f"n{n + 1}", AUTOTUNE_SYSFS=f"sys/{n}") for n in (0, 1)]
    wait_until(lambda: all(card.state != UNTOUCHED for card in cards))
    assert descendant(tasks[1 - lost].pid, "guard")
    tasks[lost].send_signal(signal.SIGKILL)
    assert f"Task {lost} was lost" in tasks[1 - lost].communicate(timeout=60)[1]
    wait_until(lambda: all(card.state == UNTOUCHED for card in cards))


def test_tasks_that_each_see_only_their_own_gpu_tune_and_meter_them_all(host, sysfs, spawn):
    cards, policy = [host.add(), host.add()], sysfs.policy()
    sysfs.put(sysfs.root / "class/hwmon/hwmon0", name="amd_hsmp_hwmon", power1_input=150 * 10**6)
    (space := sysfs.root.parent / "space.toml").write_text("gpu_cap_w = [300]\ncpu_freq_mhz = [2000]\n")
    options = "--space", space, "--trials", "2", JOB, "--", "marked"
    tasks = [task(spawn, n, *options, CUDA_VISIBLE_DEVICES="0", FAKE_NVML_CGROUP=str(n)) for n in (0, 1)]
    wait_until(lambda: all(card.limit_mw == 300_000 for card in cards))
    stdout, stderr = tasks[0].communicate(timeout=200)
    assert [each.wait() for each in tasks] == [0, 0], stderr
    watts = json.loads(stdout)["baseline"]["watts"]
    assert watts == pytest.approx({"gpu-0@0": 500, "gpu-0@1": 500, "package-0@0": 150}, rel=0.05)
    assert all(card.state == UNTOUCHED for card in cards) and (policy / "scaling_max_freq").read_text() == "2400000\n"


def test_a_real_two_process_jax_job_on_one_node_counts_its_gpu_once(card, spawn, tmp_path):
    (tmp_path / "train.py").write_text(f"""
import os, time, jax, numpy as np
address = "127.0.0.1:{free_port()}"
jax.distributed.initialize(address, 2, int(os.environ["RANK"]), coordinator_bind_address=address)
sharding = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), "data"), jax.P("data"))
x = jax.make_array_from_process_local_data(sharding, np.ones((8, 64), "float32"))
@jax.jit(out_shardings=sharding)
def train(x): return x - 0.1 * x.mean()
while True:
    x = train(x).block_until_ready()
    time.sleep(0.01 + 0.03 * jax.process_index())
""")
    tasks = [task(spawn, rank, "--trials", "2", "train.py") for rank in (0, 1)]
    stdout, stderr = tasks[0].communicate(timeout=200)
    assert [each.wait() for each in tasks] == [0, 0], stderr
    result = json.loads(stdout)
    assert (result["verdict"], result["steps"], list(result["baseline"]["watts"])) == (
        "change",
        "calls of train",
        ["gpu-0@0"],
    )
    assert result["baseline"]["time_s"] >= 0.04
    assert card.state == UNTOUCHED
