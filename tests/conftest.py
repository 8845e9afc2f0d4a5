"""Every test sees an empty fake machine, so that none can change the host's settings, even as root."""

import ctypes
import gc
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # tests run side by side

import psutil
import pytest
from hypothesis import settings

from autotune.hardware.guard.client import Guard
from autotune.hardware.guard.record import state_folder
from autotune.hardware.inventory import Scope
from autotune.store.store import Store
from tests.fakes.gpus import Host
from tests.fakes.sysfs import Sysfs
from tests.forked import run_forked

pytest.register_assert_rewrite("tests.hardware.state_machine")

READ_AT_START = ("PYTHONPATH", "PYTHONIOENCODING", "LD_PRELOAD", "SUDO_UID")
FAKES = Path(__file__).parent / "fakes"
JOB = str(FAKES / "job.py")
QUOTED_JOB_OUTPUT = re.compile(r"Its output ends with:\n(  .*\n)+All of it is in ")
settings.register_profile("seeded", derandomize=True, max_examples=60, deadline=None, database=None)
settings.load_profile("seeded")
gc.set_threshold(50_000)
# Under nohup or in a shell's background these are ignored, and the processes that tests signal would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)
signal.signal(signal.SIGHUP, signal.SIG_DFL)
signal.signal(signal.SIGQUIT, signal.SIG_DFL)


@pytest.fixture(scope="session")
def nvml_folder(tmp_path_factory):
    library = tmp_path_factory.mktemp("nvml") / "libnvidia-ml.so.1"
    command = ["cc", "-shared", "-fPIC", f"-Wl,-soname,{library.name}", "-o", library, FAKES / "nvml.c", "-lm"]
    subprocess.run(command, check=True)
    ctypes.CDLL(str(library))  # pynvml asks for this name, and gets the copy that is already loaded
    return library.parent


@pytest.fixture(autouse=True)
def _fake_machine(nvml_folder, tmp_path, monkeypatch):
    for name in list(os.environ):
        if name.startswith(("AUTOTUNE_", "SUDO_", "SLURM_", "CUDA_", "ROCR_", "HIP_")) or name == "VIRTUAL_ENV":
            monkeypatch.delenv(name)
    (tmp_path / "sys").mkdir()
    monkeypatch.setenv("AUTOTUNE_SYSFS", str(tmp_path / "sys"))
    monkeypatch.setenv("AUTOTUNE_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("FAKE_NVML", str(tmp_path / "nvml"))
    monkeypatch.setenv("LD_LIBRARY_PATH", str(nvml_folder), prepend=os.pathsep)
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    monkeypatch.chdir(tmp_path)
    state = state_folder()  # that of this stand-in
    yield
    shutil.rmtree(state, ignore_errors=True)


@pytest.fixture
def host(tmp_path):
    return Host.at(tmp_path / "nvml")


@pytest.fixture
def card(host):
    return host.add()


@pytest.fixture
def sysfs(tmp_path):
    return Sysfs(tmp_path / "sys")


@pytest.fixture
def store():
    return Store()


@pytest.fixture
def guard_of():
    """Starts guards that have claimed some knobs, and ends them."""
    guards = []

    def start(knobs=("gpu_cap_w", "gpu_clock_mhz"), scope=None, **options):
        guards.append(guard := Guard())
        guard.open(scope or Scope(), **options)
        guard.claim(knobs)
        return guard

    yield start
    for guard in guards:
        guard.close()


@pytest.fixture
def spawn():
    """Starts processes, and ends those that a failed test leaves."""
    started = []

    def start(*command, **options):
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True} | options
        started.append(subprocess.Popen([sys.executable, *map(str, command)], **options))
        return started[-1]

    yield start
    for process in started:
        process.kill()
        process.wait()


def has_own_traceback(stderr):
    """Return whether autotune crashed. A job's traceback that an error message quotes does not count."""
    return "Traceback" in QUOTED_JOB_OUTPUT.sub("", stderr)


def cli(*arguments, status=0, **options):
    """Run the command line, and require this exit status and no crash, which would also exit with 1."""
    words = list(map(str, arguments))
    # What a command passes through, and what acts when Python starts, needs a process of its own.
    if options or words[0] in ("exec", "serving") or any(name in os.environ for name in READ_AT_START):
        command = [sys.executable, "-m", "autotune", *words]
        done = subprocess.run(command, capture_output=True, text=True, timeout=400, **options)
    else:
        done = run_forked(words, timeout=400)
    assert done.returncode == status, done.stderr
    assert not has_own_traceback(done.stderr), done.stderr
    return done


def cli_json(command, *arguments, **options):
    return json.loads(cli(*command.split(), "--json", *arguments, **options).stdout)


def apply(guard, **setting):
    """Make a setting outlast its guard, as `autotune apply` does."""
    guard.set(setting)
    guard.hold()
    guard.close()


def wait_until(condition, timeout_s=60):
    deadline = time.monotonic() + timeout_s
    while not (value := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.01)
    return value


def gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def kill(process):
    os.kill(process.pid, signal.SIGKILL)
    wait_until(lambda: gone(process.pid))


def descendant(pid, word):
    """The process under `pid` whose command line has this word."""
    return next(p for p in psutil.Process(pid).children(recursive=True) if any(word in part for part in p.cmdline()))
