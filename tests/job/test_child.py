"""A job that is stopped does no more, and one that is the real run is never harmed."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from autotune import paths
from autotune.job.child import ChildJob
from autotune.job.target import Target
from autotune.runners.live import Limits
from autotune.runners.machine import Machine
from autotune.search.goal import Goal
from autotune.tuner.available import available_space
from autotune.tuner.request import Request
from autotune.tuner.session import launch
from tests.conftest import JOB, wait_until


@pytest.fixture
def start(tmp_path):
    jobs = []

    def start(*argv, **options):
        jobs.append(ChildJob(Target(argv, **options), tmp_path / "home/log", dict(os.environ)))
        jobs[-1].start()
        return jobs[-1]

    yield start
    for job in jobs:
        job.close()


def test_nothing_runs_after_the_stopped_step(start):
    Path("train.py").write_text(
        "import atexit, time, autotune\natexit.register(open, 'at exit', 'w')\nlog = open('log', 'w')\n"
        "try:\n    while True: time.sleep(0.01); autotune.step()\n"
        "finally:\n    open('stopped early', 'w')\n"
    )
    job = start("bash", "-c", f"trap 'touch trapped' EXIT; {sys.executable} train.py; touch published")
    wait_until(lambda: job.poll()[0])
    job.stop(60)
    assert sorted(set(os.listdir()) - {"home", "sys", "nvml"}) == ["log", "train.py"]
    assert not job.half_written


@pytest.mark.parametrize(("grace_s", "content"), [(60, "first half, second half"), (0, "first half")])
def test_a_checkpoint_is_finished_first_or_named(start, grace_s, content):
    source = """
import threading, time, autotune
def save():
    with open("model.pt", "w") as file:
        file.write("first half"); file.flush(); time.sleep(1.5); file.write(", second half")
threading.Thread(target=save).start()
while True: time.sleep(0.01); autotune.step()
"""
    job = start(sys.executable, "-c", source)
    wait_until(lambda: Path("model.pt").exists() and Path("model.pt").read_text())
    job.stop(grace_s)
    assert Path("model.pt").read_text() == content
    assert job.half_written == (set() if grace_s else {os.path.abspath("model.pt")})


def test_the_client_of_a_container_is_asked_to_stop_it(start):
    os.symlink("/bin/sh", "docker")
    job = start(
        "sh", "-c", "./docker -c \"trap 'touch stopped; exit' TERM; touch up; while :; do :; done\"; touch next"
    )
    wait_until(Path("up").exists)
    job.stop()
    assert Path("stopped").exists() and not Path("next").exists()


def test_a_solver_writes_to_a_terminal_of_some_size(start):
    job = start("sh", "-c", "stty size <&1")
    wait_until(lambda: job.poll()[1])
    assert "24 160" in job.last_words


def test_the_real_run_gets_its_input_and_signals_and_may_leave_an_upload(card, spawn):
    script = f"""
        trap 'touch warned' USR1; cat > input; {sys.executable} {JOB} marked &
        until [ -e warned ]; do sleep 0.05; done; kill $!
        (until [ -e go ]; do sleep 0.05; done; echo uploading; touch uploaded) &
    """
    command = ["-m", "autotune", "run", "--to-completion", "--no-robustness", "--", "sh", "-c", script]
    tuner = spawn(*command, stdin=subprocess.PIPE)
    tuner.stdin.write("data")
    tuner.stdin.close()
    wait_until(lambda: card.state != (500_000, 0, 0))
    tuner.send_signal(signal.SIGUSR1)
    assert (tuner.wait(), Path("input").read_text()) == (0, "data")
    Path("go").touch()
    wait_until(Path("uploaded").exists)


def test_the_real_run_has_its_time_to_save_when_we_are_told_to_end(spawn):
    script = "trap 'sleep 2; echo saved; exit' TERM; touch up; while :; do sleep 0.05; done"
    tuner = spawn("-m", "autotune", "run", "--to-completion", "--simulate", "a100", "--", "sh", "-c", script)
    wait_until(Path("up").exists)
    tuner.terminate()
    assert tuner.wait() == 128 + signal.SIGTERM
    assert "saved" in next((paths.home() / "logs").iterdir()).read_text()


def test_the_real_run_outlasts_any_error_of_the_tuning(card):
    target = Target(("sh", "-c", "sleep 0.5; touch finished"), is_real_run=True)
    limits, said = Limits(must_survive=True, to_completion=True), []
    with pytest.raises(OSError, match="disk"), Machine(said.append) as machine:
        available = available_space(machine, Goal(), None, said.append)
        with launch(machine, target, available, Request.of(target), limits, said.append) as session:
            session.runner.begin()
            raise OSError("the store's disk is full")
    assert Path("finished").exists() and "goes on to its end" in said[-1]
