"""The command in real time: real processes and drivers over the stand-in NVML."""

import json
import os
import shutil
import signal
import subprocess
import sys
import sysconfig
import tempfile
import zipfile
from pathlib import Path

import pytest

from autotune import paths
from autotune.store.recommendation import Recommendation
from tests.conftest import JOB, cli, cli_json, descendant, gone, wait_until

UNTOUCHED = (500_000, 0, 0)
QUICK = ("--trials", 3, "--no-robustness")


@pytest.mark.parametrize("target", [[JOB, "--", "marked"], ["--progress", r"step \d+", JOB, "--", "plain"]])
def test_a_job_is_tuned_and_the_machine_left_as_found(host, card, target, monkeypatch):
    other = host.add()
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    result = cli_json("run", *QUICK, "--output", "best.json", *target)
    assert (result["schema"], result["verdict"], result["energy_source"]) == (1, "change", "measured")
    assert result["change"]["edp"]["high"] < 1 < result["change"]["time"]["ratio"]
    assert Recommendation.load("best.json").setting == result["setting"]
    assert (card.state, other.writes) == (UNTOUCHED, 0)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGKILL])
def test_however_the_tuner_ends_the_settings_come_back_and_the_job_stops(card, spawn, tmp_path, number):
    tuner = spawn("-m", "autotune", "run", JOB, "--", "marked", "--fork", "--pid-file", "pid", start_new_session=True)
    wait_until(lambda: card.state != UNTOUCHED)
    family = [
        descendant(tuner.pid, "supervisor").pid,
        *(p.pid for p in descendant(tuner.pid, "supervisor").children(True)),
    ]
    os.killpg(tuner.pid, number)
    wait_until(lambda: card.state == UNTOUCHED and all(map(gone, family)))
    assert int((tmp_path / "pid").read_text()) in family
    assert tuner.wait() in (128 + number, -signal.SIGKILL)
    assert "Traceback" not in tuner.stderr.read()


def test_a_tuner_whose_guard_is_killed_repairs_and_says_so(card, spawn):
    tuner = spawn("-m", "autotune", "run", JOB, "--", "marked")
    wait_until(lambda: card.state != UNTOUCHED)
    descendant(tuner.pid, "guard").kill()
    assert tuner.wait() == 1
    assert "guard" in tuner.stderr.read()
    assert card.state == UNTOUCHED


def test_a_job_that_is_to_complete_does_so_even_if_the_tuning_fails(card, spawn):
    tuner = spawn("-m", "autotune", "run", "--to-completion", JOB, "--", "marked", "--steps", 400)
    wait_until(lambda: card.state != UNTOUCHED)
    descendant(tuner.pid, "guard").kill()
    assert (tuner.wait(), card.state) == (1, UNTOUCHED)
    assert "finished" in next((paths.home() / "logs").iterdir()).read_text()


def test_a_job_that_ignores_signals_is_killed(tmp_path):
    stubborn = "trap '' INT TERM; setsid sleep 300 & echo $! > pid; while :; do echo step; sleep 0.05; done"
    assert cli_json("measure", "--max-time", "5s", "--", "sh", "-c", stubborn)["stopped"]
    assert gone(int((tmp_path / "pid").read_text()))


@pytest.mark.parametrize("how", ["denied", "read-only"])
def test_without_permission_the_verdict_is_advice(host, card, monkeypatch, how):
    host.deny() if how == "denied" else monkeypatch.setenv("AUTOTUNE_READ_ONLY", "1")
    result = cli_json("run", JOB, "--", "marked")
    assert result["verdict"] == "advice"
    assert result["change"]["edp"]["low"] < result["change"]["edp"]["ratio"] < 1
    assert all(f"nvidia-smi -i {card.uuid.decode()}" in command for command in result["commands"])
    assert result["commands"][-1].endswith("# undo")
    assert card.state == UNTOUCHED and (how == "denied" or card.writes == 0)


def test_an_existing_clock_lock_is_not_undone(card):
    card.lock_mhz = 1200
    done = cli("run", "--trials", 1, "--max-time", 12, "--no-robustness", JOB, "--", "marked")
    assert "looks locked" in done.stderr
    assert card.state == (500_000, 1200, 0)


def test_a_simulation_says_so_everywhere_and_touches_nothing(card):
    done = cli("run", "-v", "--json", "--simulate", "H100", *QUICK, JOB, "--", "marked")
    assert json.loads(done.stdout)["energy_source"] == "simulated"
    windows = [line for line in done.stderr.splitlines() if line.startswith(("trial", "check", "base"))]
    assert windows and all("simulated" in line for line in windows)
    assert card.writes == 0


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs two CPUs")
def test_without_knobs_and_sensors_the_cores_are_tuned(tmp_path):
    (tmp_path / "my job.py").write_text(
        "import os, time, autotune\nassert os.environ['AUTOTUNE_TUNING'] == '1'\n"
        "while True:\n    time.sleep(0.02 * len(os.sched_getaffinity(0)) ** 0.9); autotune.step()"
    )
    result = cli_json("run", "--sampler", "grid", *QUICK, "my job.py")
    assert (result["energy_source"], list(result["baseline"]["watts"])) == ("estimated", ["cpu-estimate"])
    assert result["trials"] > 1 and set(result["setting"]) <= {"cpu_cores"}
    assert result["verdict"] == "change" or len(os.sched_getaffinity(0)) > 8


def test_measure_gives_the_joules_and_changes_nothing(card):
    measured = cli_json("measure", JOB, "--", "marked", "--steps", 100)
    assert measured["energy_j"] / measured["time_s"] == pytest.approx(500, rel=0.03)
    assert measured["domains"] == {"gpu-0": measured["energy_j"]}
    assert (measured["steps"], measured["counters"]["mem_busy"], card.writes) == (100, pytest.approx(0.35), 0)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["missing.py"], "does not exist"),
        ([], "Nothing to run"),
        (["--", "no-such-command"], "no executable"),
        ([JOB, "--objective", "edq"], "Did you mean edp"),
        ([JOB, "--space", "bad.toml"], "takes 100 to 500"),
        ([JOB, "--progress", "("], "no regular expression"),
        ([JOB, "--simulate", "b200"], "Choose from"),
        ([JOB, "--max-time", "soon"], "Write it as"),
    ],
)
def test_bad_input_changes_nothing(card, tmp_path, arguments, message):
    (tmp_path / "bad.toml").write_text("gpu_cap_w = [9000]")
    assert message in cli("run", *arguments, status=2).stderr
    assert card.writes == 0


def test_a_failing_script_shows_its_last_words_without_its_secrets(card, tmp_path):
    (tmp_path / "broken.py").write_text("import sys; sys.exit(f'no data for {sys.argv[2]}')")
    stderr = cli("run", "broken.py", "--", "--password", "hunter22", status=1).stderr
    assert "no data for ***" in stderr and "Traceback" not in stderr
    assert "hunter22" not in stderr + next((paths.home() / "logs").iterdir()).read_text()
    assert card.state == UNTOUCHED


def test_doctor_gives_ranges_and_remedies(host, card):
    host.deny()
    report = cli_json("doctor")
    cap = next(knob for knob in report["knobs"] if knob["name"] == "gpu_cap_w")
    assert cap["range"] == "100 to 500" and "sudo" in cap["refused"]
    assert "modprobe" in next(gap["remedy"] for gap in report["missing"] if gap["name"] == "cpu_energy")


def test_help_imports_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "autotune", "--help"]
    imports = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    assert not [name for name in ("numpy", "optuna", "pydantic", "pynvml") if name in imports]


def test_the_wheel_works_from_any_folder(tmp_path):
    build = [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path]
    subprocess.run(build, cwd=paths.PACKAGE.parent, check=True, capture_output=True)
    zipfile.ZipFile(next(tmp_path.glob("*.whl"))).extractall(tmp_path / "installed")
    env = os.environ | {"PYTHONPATH": str(tmp_path / "installed")}
    assert "gemm_jax" in cli("run", "unknown", status=2, env=env).stderr
    assert "frequency names no knob" in cli("run", "mlp_jax", "--space", "frequency", status=2, env=env).stderr
    assert (tmp_path / "installed/autotune/bundled/workloads/mlp_jax.py").exists()
    assert (tmp_path / "installed/autotune/surrogate/prior.json").exists()


def system_python():
    """One that other users may run, and that can load our environment's packages."""
    found = shutil.which(f"python3.{sys.version_info.minor}", path="/usr/bin")
    readable = all(folder.stat().st_mode & 1 for folder in paths.PACKAGE.parents)
    return found if found and readable and os.geteuid() == 0 else None


@pytest.mark.skipif(not system_python(), reason="needs root, and a system Python of this version")
def test_under_sudo_the_job_runs_as_the_caller():
    with tempfile.TemporaryDirectory() as folder:
        os.chmod(folder, 0o777)
        env = os.environ | {"SUDO_UID": "65534", "SUDO_GID": "65534", "AUTOTUNE_HOME": folder}
        env["PYTHONPATH"] = os.pathsep.join([str(paths.PACKAGE.parent), sysconfig.get_path("purelib")])
        job = "echo $(id -u) $(id -G) > who; while :; do echo step; sleep 0.05; done"
        command = [
            "-m",
            "autotune",
            "run",
            "--trials",
            "1",
            "--no-robustness",
            "--progress",
            "step",
            "--",
            "sh",
            "-c",
            job,
        ]
        subprocess.run([system_python(), *command], env=env, cwd=folder, check=True)
        assert Path(folder, "who").read_text() == "65534 65534\n"
        assert Path(folder, "studies.db").stat().st_uid == 65534
