import errno
import fcntl
import json
import platform
import struct
import subprocess
import sys

import pytest

from autotune.hardware import discovery
from autotune.hardware.drivers import surroundings
from autotune.hardware.guard.client import Guard
from autotune.hardware.inventory import Scope
from autotune.space.space import Space, default_axis
from tests.conftest import JOB, cli, cli_json
from tests.fakes.virtual import World, tune_in


def discover(gpus=None):
    return discovery.discover(Scope(gpus))


@pytest.mark.parametrize("sensor", ["power1_input", "power1_average"])
def test_an_amd_gpu_has_a_meter_by_either_file_and_only_when_given(sysfs, sensor):
    monitor = (device := sysfs.amd_machine()) / "hwmon/hwmon2"
    (monitor / "power1_input").rename(monitor / sensor)
    found = discover("0")
    assert ("gpu-0" in [meter.domain for meter in found.meters], found.gauges[0]()) == (True, {"gpu_busy": 0.88})
    next(knob for knob in found.knobs if knob.name == "gpu_clock_mhz").write(900)
    assert [(device / name).read_text() for name in ("power_dpm_force_performance_level", "pp_dpm_sclk")] == [
        "manual\n",
        "2\n",
    ]
    assert not discover("1").gpus


def test_epyc_caps_through_the_device_on_older_kernels(tmp_path, monkeypatch):
    (tmp_path / "dev").mkdir()
    (tmp_path / "dev/hsmp").touch()
    caps_mw, silent = [240_000, 240_000], set()

    def firmware(file, request, message):
        kind, arguments, responses, first = struct.unpack_from("IHHI", message)
        assert (request, len(message), arguments, responses) == (0xC02CF800, 44, kind == 5, kind != 5)
        if (socket := struct.unpack_from("H", message, 40)[0]) > 1:
            raise OSError(errno.ENODEV, "no such socket")
        if socket in silent:
            raise OSError(errno.ETIMEDOUT, "no answer")
        caps_mw[socket] = first if kind == 5 else caps_mw[socket]
        return message[:8] + struct.pack("I", 280_000 if kind == 7 else caps_mw[socket]) + message[12:]

    monkeypatch.setattr(fcntl, "ioctl", firmware)
    _, second = discover().knobs
    old = second.read()
    second.write(150)
    assert (caps_mw, second.range.values[-1]) == ([240_000, 150_000], 280)
    assert second.commands(150) == tuple(f"sudo e_smi_tool --setpowerlimit 1 {mw}" for mw in (150_000, 240_000))
    second.restore(old)
    assert caps_mw == [240_000, 240_000]
    silent.add(0)
    assert [knob.device for knob in discover().knobs] == [second.device]


def test_the_preference_comes_back_after_a_governor_has_altered_it(sysfs):
    policy = sysfs.active_policy()
    before, guard = sysfs.snapshot(), Guard()
    guard.open(Scope())
    guard.claim(["cpu_governor", "cpu_epp"])
    guard.set({"cpu_epp": "power"})
    guard.set({"cpu_governor": "performance"})
    sysfs.put(policy, energy_performance_preference="performance")  # as the kernel does
    assert guard.beat() is None
    assert not guard.close().warnings
    assert sysfs.snapshot() == before


def test_pairs_that_the_kernel_refuses_are_not_in_the_space_and_hybrid_cores_keep_their_own_top(sysfs):
    sysfs.intel_machine()
    ranges = discover().ranges()
    settings = Space.grid(ranges, {name: default_axis(name, known) for name, known in ranges.items()}).settings
    assert not any(
        s.get("cpu_governor") == "performance" and s.get("cpu_epp", "performance") != "performance" for s in settings
    )
    assert not any("cpu_boost" in s and "cpu_freq_mhz" in s for s in settings)
    assert [knob.range.nearest(3000) for knob in discover().knobs if knob.name == "cpu_freq_mhz"] == [2400, 3000]


def test_unreadable_limits_and_a_lower_second_limit_are_survived_and_shown(sysfs):
    zone = sysfs.zone()
    for name in ("constraint_0_max_power_uw", "constraint_0_time_window_us", "max_energy_range_uj"):
        (zone / name).unlink()
        (zone / name).mkdir()  # reading it fails, as with ENODATA
    sysfs.zone(kind="intel-rapl-mmio", constraint_0_power_limit_uw=13_500_000)
    found = discover()
    assert (found.ranges()["cpu_cap_w"].start, len(found.meters)) == (165, 1)
    assert "13.5 W" in found.notes[0]


@pytest.mark.parametrize(("field", "value", "word"), [("mig", 1, "MIG"), ("virtualization", 2, "vGPU")])
def test_shared_gpus_are_explained_and_not_tuned(card, field, value, word):
    setattr(card, field, value)
    found = discover()
    assert word in found.notes[0] and found.meters and not found.knobs


def test_wsl_and_containers_are_explained(monkeypatch, tmp_path):
    monkeypatch.setattr(platform, "release", lambda: "5.15.167.4-microsoft-standard-WSL2")
    monkeypatch.setattr(surroundings, "_CONTAINER_MARKS", [tmp_path])
    assert ["WSL" in note or "CAP_SYS_ADMIN" in note for note in discover().notes] == [True, True]


@pytest.mark.parametrize(("pid", "listed"), [(77, [77]), (4294967295, [])])
def test_nonsense_process_numbers_are_dropped(card, pid, listed):
    card.foreign_pid = pid
    assert discover().tenants[card.uuid.decode()]() == listed


ELSEWHERE = """
import os, sys, optuna, psutil, filelock, sqlalchemy, sklearn.ensemble, scipy.stats, typer, platformdirs, jinja2
sys.platform = "darwin"
sys.modules.update(fcntl=None, pwd=None, pynvml=sys.modules.get("pynvml") or __import__("pynvml"))
del os.sched_getaffinity, os.geteuid, os.register_at_fork
import autotune, autotune.cli
assert autotune.tune and autotune.tuning and autotune.applied and autotune.Recommendation
autotune.cli.main()
"""


def test_without_linux_a_store_can_be_read_and_tuning_says_what_it_needs(store):
    tune_in(World(), store)
    for command, status, words in (
        ("recommend", 0, "Change to"),
        ("explain", 0, "hence"),
        ("run x.py", 1, "need Linux"),
    ):
        done = subprocess.run([sys.executable, "-c", ELSEWHERE, *command.split()], capture_output=True, text=True)
        assert done.returncode == status and words in done.stdout + done.stderr, done.stderr


def test_the_self_test_proves_knobs_and_meters(card, tmp_path):
    cli("doctor", "--self-test", JOB, "--", "marked")
    findings = {
        each["name"]: each["result"]
        for each in json.loads((tmp_path / "autotune-self-test.json").read_text())["self_test"]
    }
    assert [findings[name] for name in ("gpu-0", "gpu_clock_mhz", "gpu_cap_w")] == ["passed"] * 3
    assert card.state == (500_000, 0, 0)


def test_the_self_test_leaves_turbo_off(sysfs, card):
    card.mig = 1  # so that the GPU is only a meter
    sysfs.policy(0, boost=0, scaling_available_governors="performance", scaling_governor="performance")
    findings = {each["name"]: each for each in cli_json("doctor", "--self-test", JOB, "--", "marked")["self_test"]}
    assert "above where it was found" in findings["cpu_boost"]["detail"]


def test_read_only_the_self_test_checks_the_meters_alone(card, monkeypatch):
    monkeypatch.setenv("AUTOTUNE_READ_ONLY", "1")
    findings = cli_json("doctor", "--self-test", JOB, "--", "marked")["self_test"]
    assert [each["name"] for each in findings if each["result"] != "not checked"] == ["gpu-0"]
    assert card.writes == 0
