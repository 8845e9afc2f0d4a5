"""Printed commands are run against the fakes. Those for Slurm meet the real one in tests/cluster."""

import os
import subprocess
import sys

import pytest

from autotune.errors import InputError
from autotune.hardware import cores, discovery, slurm
from autotune.hardware.commands import sbatch_lines, shell_commands
from autotune.hardware.inventory import Scope
from autotune.store.recommendation import Recommendation
from autotune.tuner.printed import shell_script
from tests.conftest import FAKES
from tests.fakes.amd import MODE, AmdGpus


@pytest.fixture
def run(sysfs, tmp_path):
    """Runs commands in a shell in which /sys, sudo and nvidia-smi are stand-ins, and returns their output."""
    stand_ins = f'sudo() {{ "$@"; }}; nvidia-smi() {{ {sys.executable} -S {FAKES / "nvidia_smi.py"} "$@"; }}'

    def run(lines):
        script = "\n".join([stand_ins, *(line.replace("/sys/", f"{sysfs.root}/") for line in lines)])
        return subprocess.run(["bash", "-ec", script], check=True, stdout=subprocess.PIPE, text=True).stdout

    return run


def recommendation_here(setting, **fields):
    found = discovery.discover(Scope.of_this_process())
    start = {name: known.start for name, known in found.ranges().items()} | {"cpu_cores": len(cores.given_cpus())}
    fields = {"setting": setting, "start": start, "hardware": discovery.hardware_of(found)} | fields
    return Recommendation.untuned("job", "edp").model_copy(update=fields)


@pytest.mark.parametrize("elsewhere", [False, True], ids=["printed here", "printed on another machine"])
@pytest.mark.parametrize(
    ("vendor", "setting"),
    [
        ("intel", {"gpu_mem_clock_mhz": 5001, "gpu_clock_mhz": 1200, "gpu_cap_w": 250}),
        ("intel", {"cpu_uncore_mhz": 1600, "cpu_cap_w": 100, "dram_cap_w": 90}),
        ("amd", {"gpu_clock_mhz": 900, "gpu_cap_w": 200, "cpu_cap_w": 150}),
    ],
)
def test_commands_do_what_the_knobs_do_and_are_undone(host, sysfs, run, vendor, setting, elsewhere):
    if vendor == "amd":
        device = sysfs.amd_machine()
        (sysfs.root / "class/drm/renderD128").symlink_to(device / "drm/card1")
        levels = (device / "pp_dpm_sclk").read_text()
    else:
        host.add("RTX 3090")
        sysfs.intel_machine()

    def state():
        return host.cards[0].state, sysfs.snapshot()

    found, recommendation = discovery.discover(Scope()), recommendation_here(setting)
    if elsewhere:
        recommendation.hardware["cpu"] = "another"
    make, undo, _ = shell_script(recommendation)
    before = state()
    run(make)
    by_commands = state()
    run(undo)
    assert state() == before
    if vendor == "amd":
        assert (device / "pp_dpm_sclk").read_text() == "2\n" and "nvidia-smi" not in str(make)
        assert elsewhere or "intel-rapl" not in str(make)
        (device / "pp_dpm_sclk").write_text(levels)
    for knob in found.knobs:
        if knob.name in setting:
            knob.write(setting[knob.name])
    assert state() == by_commands != before


def test_a_cap_that_was_off_and_a_pinned_uncore_come_back_as_they_were(sysfs, run):
    sysfs.intel_machine()
    zone = sysfs.zone(enabled=0, constraint_0_power_limit_uw=4_090_000_000)
    die = sysfs.put(sysfs.cpus / "intel_uncore_frequency/package_00_die_00", min_freq_khz=2400000)
    before = sysfs.snapshot()
    make, undo, _ = shell_script(recommendation_here({"cpu_cap_w": 100, "cpu_uncore_mhz": 1600}))
    run(make)
    assert [file.read_text() for file in (zone / "enabled", die / "min_freq_khz")] == ["1\n", "1600000\n"]
    run(undo)
    assert sysfs.snapshot() == before


def test_only_the_jobs_amd_cards_are_set(sysfs, run, monkeypatch):
    amd = AmdGpus(sysfs)
    other, *dies = amd.add(0xE0), *amd.add_mi250()
    monkeypatch.setenv("ROCR_VISIBLE_DEVICES", "1,2")
    make, undo, remarks = shell_script(recommendation_here({"gpu_clock_mhz": 1500, "gpu_cap_w": 400}))
    assert run(make).splitlines() == ["manual", "s 1 1500", "c"] * 2 + ["400000000"]
    assert (amd.caps_w(), (other / MODE).read_text(), remarks) == ([750, 400, 0], "auto\n", [])
    run(undo)
    assert (amd.caps_w(), [(die / MODE).read_text() for die in dies]) == ([750, 560, 0], ["auto\n"] * 2)


def test_no_card_is_raised_by_a_command_or_by_its_undo(host, run, monkeypatch):
    cards = [host.add() for _ in range(3)]
    cards[2].limit_mw = 200_000
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1,2")
    make, undo, remarks = shell_script(recommendation_here({"gpu_cap_w": 450}))
    run(make)
    assert [card.limit_mw for card in cards] == [500_000, 450_000, 200_000]
    run(undo)
    assert [card.limit_mw for card in cards] == [500_000, 500_000, 200_000]
    assert "persistence mode" in remarks[0]


def test_each_epyc_socket_gets_its_own_cap_and_its_own_undo(sysfs, run):
    sysfs.amd_machine()
    first = sysfs.root / "class/hwmon/hwmon3"
    watts = {"power1_cap": 200 * 10**6, "power1_cap_max": 280 * 10**6}
    second = sysfs.put(sysfs.root / "class/hwmon/hwmon10", name="amd_hsmp_hwmon", **watts)

    def caps_w():
        return [int((folder / "power1_cap").read_text()) / 1e6 for folder in (first, second)]

    make, undo, _ = shell_script(recommendation_here({"cpu_cap_w": 250}))
    run(make)
    assert caps_w() == [250, 200]
    run(undo)
    assert caps_w() == [280, 200]


def test_variables_that_name_no_gpu_never_give_a_command_for_all(card, monkeypatch):
    recommendation = recommendation_here({"gpu_cap_w": 450})
    assert "every GPU" in shell_script(recommendation)[2][0]
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    with pytest.raises(InputError, match="name no GPU"):
        shell_script(recommendation)


@pytest.mark.parametrize(("models", "word"), [("8 x AMD Instinct MI250X", "power1_cap"), ("8 x H100", "nvidia-smi")])
def test_on_a_login_node_the_model_tells_the_vendor(models, word):
    (command,), _, _ = shell_script(recommendation_here({"gpu_cap_w": 450}, hardware={"gpu": models}))
    assert word in command


def test_cores_are_chosen_among_those_that_were_given(monkeypatch, run):
    given = sorted(os.sched_getaffinity(0), reverse=True)
    monkeypatch.setattr(cores, "given_cpus", lambda: given)
    make, undo = shell_commands({"cpu_cores": 1}, {"cpu_cores": len(given)}, [], discovery.discover(Scope()))
    show = "grep Cpus_allowed_list /proc/$$/status"
    before, pinned, after = (line for line in run([show, *make, show, *undo, show]).splitlines() if "Cpus_" in line)
    assert (pinned.split()[1], after) == (str(given[0]), before)


@pytest.mark.parametrize(
    ("configuration", "setting", "option"),
    [
        (None, {"cpu_freq_mhz": 2000}, "--cpu-freq=100000-2000000:SchedUtil"),
        ("CpuFreqGovernors=SchedUtil", {"cpu_freq_mhz": 2000}, "--cpu-freq=100000-2000000:SchedUtil"),
        ("", {"cpu_freq_mhz": 2000}, "--cpu-freq=100000-2000000:Performance"),
        ("", {"cpu_freq_mhz": 2000, "cpu_governor": "ondemand"}, "--cpu-freq=100000-2000000:OnDemand"),
        ("", {"cpu_governor": "performance"}, "--cpu-freq=Performance"),
        ("", {"cpu_governor": "powersave"}, "--comment=autotune:cpu_governor=powersave"),
        ("", {"gpu_clock_mhz": 1005, "gpu_mem_clock_mhz": 877}, "--gpu-freq=1005,memory=877"),
    ],
)
def test_slurms_options_follow_its_configuration(tmp_path, monkeypatch, configuration, setting, option):
    monkeypatch.setattr(slurm, "_CONFIGURATIONS", [tmp_path / "slurm.conf"])
    if configuration is not None:
        (tmp_path / "slurm.conf").write_text(f"ClusterName=test\n{configuration}\n")
    lines = sbatch_lines(setting, {"cpu_governor": "schedutil"})
    assert [line for line in lines if line.startswith("#SBATCH")] == [f"#SBATCH {option}"]
    assert ("not measured" in str(lines)) == option.endswith(":Performance")
