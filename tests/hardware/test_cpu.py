import builtins
import errno
import logging
import os
import shlex
import subprocess

import pytest

from autotune.hardware import discovery
from autotune.hardware.commands import shell_commands
from autotune.hardware.drivers import pyrapl
from autotune.hardware.inventory import Scope
from autotune.hardware.knobs import KnobRefusedError
from tests.fakes.sysfs import AMD_RANGE_UJ, INTEL_RANGE_UJ


def discover(cpus=None):
    return discovery.discover(Scope(cpus=cpus))


def reason(found, name):
    return next(f"{gap.reason} {gap.remedy}" for gap in found.gaps if gap.name == name)


def test_no_zone_is_counted_twice(sysfs):
    for number, name in [("0", "package-0"), ("0:0", "core"), ("0:1", "uncore"), ("0:2", "dram"), ("1", "psys")]:
        sysfs.zone(number, name)
    sysfs.zone("a", "package-10")
    sysfs.zone("0", "package-0", kind="intel-rapl-mmio")
    assert [meter.domain for meter in discover().meters] == ["package-0", "dram-0", "package-10"]


@pytest.mark.parametrize(("intel", "count"), [(False, 1), (True, 2)])
def test_dies_count_apart_unless_they_mirror_one_counter(sysfs, intel, count):
    for die in "01":
        sysfs.zone(die, f"package-0-die-{die}", limits=intel)
    assert len(discover().meters) == count


@pytest.mark.parametrize("range_uj", [INTEL_RANGE_UJ, AMD_RANGE_UJ])
def test_energy_runs_on_across_wraps(sysfs, range_uj):
    zone = sysfs.zone(max_energy_range_uj=range_uj, energy_uj=5)
    meter = discover().meters[0]
    for thirds in range(8):
        sysfs.put(zone, energy_uj=(5 + thirds * (range_uj // 3)) % range_uj)
        joules = meter.read()
    assert joules == pytest.approx(7 / 3 * range_uj / 1e6)


def test_pyrapl_agrees_with_our_meter_across_a_wrap(sysfs, monkeypatch):
    sysfs.policy()
    sysfs.put(sysfs.cpus, present="0")
    package, dram = sysfs.zone(energy_uj=INTEL_RANGE_UJ - 10**6), sysfs.zone("0:0", "dram")
    real_open, real_exists = builtins.open, os.path.exists

    def moved(path):  # pyRAPL has its paths built in
        return f"{sysfs.root}{path[4:]}" if str(path).startswith("/sys/") else path

    monkeypatch.setattr(builtins, "open", lambda path, *a, **k: real_open(moved(path), *a, **k))
    monkeypatch.setattr(os.path, "exists", lambda path: real_exists(moved(path)))
    handlers = list(logging.root.handlers)
    both = pyrapl.meters(), discover().meters
    assert logging.root.handlers == handlers
    for meter in (*both[0], *both[1]):
        meter.read()
    sysfs.put(package, energy_uj=41 * 10**6)
    sysfs.put(dram, energy_uj=10**9 + 7 * 10**6)
    for meters in both:
        assert {meter.domain: meter.read() for meter in meters} == pytest.approx({"package-0": 42, "dram-0": 7})


def test_a_cap_with_a_long_window_is_left_out_with_the_reason(sysfs):
    sysfs.zone(constraint_0_time_window_us=27983872)
    found = discover()
    assert "cpu_cap_w" not in found.ranges()
    assert "28 s" in reason(found, "cpu_cap_w")


def test_a_cap_settles_for_its_own_window(sysfs):
    sysfs.zone()
    assert discover().knobs[0].settle_s == pytest.approx(1, abs=0.01)


def test_a_limit_far_above_the_rating_counts_as_none(sysfs):
    sysfs.zone(constraint_0_power_limit_uw=4090 * 10**6, constraint_0_max_power_uw=95 * 10**6)
    known = discover().ranges()["cpu_cap_w"]
    assert known.start == known.values[-1] == 95


def test_a_disabled_dram_cap_is_enabled_and_disabled_again(sysfs):
    sysfs.zone(limits=False)
    zone = sysfs.zone("0:0", "dram", enabled=0, constraint_0_power_limit_uw=0, constraint_0_max_power_uw=122 * 10**6)
    before, (knob,) = sysfs.snapshot(), discover().knobs
    old = knob.read()
    knob.write(60)
    assert (zone / "enabled").read_text() == "1\n"
    knob.restore(old)
    assert sysfs.snapshot() == before


@pytest.mark.parametrize(("code", "remedy"), [(errno.ENODATA, "BIOS"), (errno.EACCES, "sudo"), (errno.EROFS, "Mount")])
def test_each_refusal_has_its_remedy(sysfs, monkeypatch, code, remedy):
    sysfs.zone()
    (knob,) = discover().knobs

    def refuse(*_):
        raise OSError(code, os.strerror(code))

    with monkeypatch.context() as patch, pytest.raises(KnobRefusedError, match=remedy):
        patch.setattr(os, "open", refuse)
        knob.probe()


def test_frequencies_come_from_the_table_or_from_the_bounds(sysfs):
    policy = sysfs.policy()
    assert discover().ranges()["cpu_freq_mhz"].values == tuple(range(800, 2401, 100))
    sysfs.put(policy, scaling_available_frequencies="2400000 1900000 1500000 ")
    assert discover().ranges()["cpu_freq_mhz"].values == (1500, 1900, 2400)


def test_a_ceiling_below_the_floor_takes_the_floor_along_and_back(sysfs):
    policy = sysfs.policy(scaling_min_freq=2000000)
    before = sysfs.snapshot()
    knob = next(knob for knob in discover().knobs if knob.name == "cpu_freq_mhz")
    old = knob.read()
    knob.write(1200)
    assert (policy / "scaling_min_freq").read_text() == "1200000\n"
    knob.restore(old)
    assert sysfs.snapshot() == before


def test_only_the_jobs_online_cores_and_sockets_are_used(sysfs):
    for number in range(3):
        sysfs.policy(number, package=number // 2)
        sysfs.zone(str(number), f"package-{number}")
    (sysfs.cpus / "cpufreq/policy0/scaling_governor").unlink()  # reading an offline policy fails
    found = discover(cpus=[0, 1])
    assert {knob.device.partition("@")[0] for knob in found.knobs} == {"policy1", "intel-rapl:0"}


def test_the_preference_is_offered_while_the_performance_governor_hides_its_values(sysfs):
    hidden = dict.fromkeys(("scaling_governor", "energy_performance_preference"), "performance")
    sysfs.active_policy(energy_performance_available_preferences="performance", **hidden)
    assert len(discover().ranges()["cpu_epp"].values) == 4


@pytest.mark.parametrize("old", [["default"], [128]])
def test_a_preference_that_is_not_listed_can_be_restored_from_the_journal(sysfs, old):
    sysfs.active_policy()
    assert next(knob for knob in discover().knobs if knob.name == "cpu_epp").accepts(old)


@pytest.mark.parametrize("switch", ["intel_pstate/no_turbo", "cpufreq/boost", "cpufreq/policy*/boost"])
def test_printed_commands_do_what_the_guard_does_and_undo_it(sysfs, guard_of, switch):
    for number in range(2):
        sysfs.active_policy(number, **{"boost": 1} if "*" in switch else {})
    if "*" not in switch:
        folder, name = switch.split("/")
        sysfs.put(sysfs.cpus / folder, **{name: int(name == "boost")})
    setting = {"cpu_boost": "off", "cpu_governor": "performance", "cpu_epp": "performance", "cpu_freq_mhz": 1500}
    assert_commands_match_the_guard(sysfs, guard_of, setting, None)


@pytest.mark.parametrize("is_off", [False, True])
@pytest.mark.parametrize("switch", ["intel_pstate/no_turbo", "cpufreq/boost", "cpufreq/policy0/boost"])
def test_a_higher_ceiling_may_be_hidden_only_while_some_switch_has_turbo_off(sysfs, switch, is_off):
    sysfs.policy(0, scaling_max_freq=2400000)
    folder, _, name = switch.rpartition("/")
    sysfs.put(sysfs.cpus / folder, **{name: int(is_off == (name == "no_turbo"))})
    (ceiling,) = (knob for knob in discover().knobs if knob.name == "cpu_freq_mhz")
    assert [ceiling.may_hide([khz, 800000]) for khz in (2000000, 2400000, 3000000)] == [False, False, is_off]


@pytest.mark.parametrize("second_khz", [2400000, 1200000])
def test_printed_commands_keep_each_policys_own_ceiling(sysfs, guard_of, second_khz):
    for number, khz in enumerate((2400000, second_khz, 2400000)):
        sysfs.policy(number, scaling_max_freq=khz)
    assert_commands_match_the_guard(sysfs, guard_of, {"cpu_freq_mhz": 1500}, discover())


def test_the_printed_undo_of_a_governor_ends_with_the_preference_that_it_moved():
    start = {"cpu_governor": "powersave", "cpu_epp": "balance_power"}
    _, undo = shell_commands({"cpu_governor": "performance"}, start, [])
    assert len(undo) == 2 and "powersave" in undo[0] and "balance_power" in undo[1]


def assert_commands_match_the_guard(sysfs, guard_of, setting, found):
    before, start = sysfs.snapshot(), {name: known.start for name, known in discover().ranges().items()}
    guard = guard_of(setting)
    guard.set(setting)
    expected = sysfs.snapshot()
    guard.close()
    for commands, state in zip(shell_commands(setting, start, [], found), (expected, before), strict=True):
        script = "\n".join(['sudo() { "$@"; }', *commands]).replace(" /sys/", f" {shlex.quote(str(sysfs.root))}/")
        assert script.count(" /sys") == 0
        subprocess.run(["sh", "-ec", script], check=True, capture_output=True)
        assert sysfs.snapshot() == state


def test_a_raised_uncore_that_someone_lowers_is_left_to_them(sysfs, guard_of):
    sysfs.intel_machine()
    die = sysfs.put(sysfs.cpus / "intel_uncore_frequency/package_00_die_00", max_freq_khz=1600000)
    guard = guard_of(["cpu_uncore_mhz"])
    guard.set({"cpu_uncore_mhz": 2400})
    sysfs.put(die, max_freq_khz=2000000)
    assert "changed by someone else" in guard.close().warnings[0]
    assert int((die / "max_freq_khz").read_text()) == 2000000
