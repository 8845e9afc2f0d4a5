"""Limits belong to each device: nothing goes above where it was found, unless the user named the value."""

import os

import pytest

from autotune.errors import InputError
from autotune.hardware import discovery
from autotune.hardware.drivers import nvml
from autotune.hardware.drivers import sysfs as files
from autotune.hardware.guard import client, locks
from autotune.hardware.guard.journal import Entry
from autotune.hardware.guard.leases import Leases
from autotune.hardware.guard.locks import Busy
from autotune.hardware.guard.policy import Policy
from autotune.hardware.guard.record import Record, state_folder
from autotune.hardware.guard.restoring import Repair
from autotune.hardware.guard.server import Server
from autotune.hardware.inventory import Scope
from autotune.hardware.knobs import KnobRefusedError
from autotune.runners.machine import Machine
from autotune.store.recommendation import Recommendation
from autotune.tuner.hold import holding, lock_for, typed_recommendation
from tests.conftest import apply, cli
from tests.fakes.amd import AmdGpus


def discover():
    return discovery.discover(Scope())


@pytest.fixture
def leases_of():
    record = Record(state_folder(), os.geteuid())
    locks = record.locks("test")

    def claim(*knobs, policy=None):
        leases = Leases(discover, record, locks, policy=policy)
        leases.refused = leases.claim(knobs)
        return leases

    yield claim
    locks.release_all()


@pytest.fixture
def caps_w(host):
    cards = [host.add(), host.add()]
    cards[1].limit_mw = 200_000
    return lambda: [card.limit_mw // 1000 for card in cards]


@pytest.mark.parametrize("policy", [None, Policy()])
def test_the_lower_of_two_gpus_is_never_raised(caps_w, leases_of, policy):
    leases = leases_of("gpu_cap_w", policy=policy)
    for cap_w, expected in [(450, [450, 200]), (150, [150, 150]), (300, [300, 200])]:
        leases.set({"gpu_cap_w": cap_w})
        assert caps_w() == expected
    leases.release()
    assert caps_w() == [500, 200]


def test_nor_through_the_prolog(caps_w):
    assert "1 of 2 devices" in cli("apply", "--setting", "gpu_cap_w=450").stderr
    assert caps_w() == [450, 200]


def test_a_limit_that_is_lowered_during_a_search_holds(card, leases_of):
    leases = leases_of("gpu_cap_w")
    card.limit_mw = 200_000
    leases.set({"gpu_cap_w": 450})
    assert card.limit_mw == 200_000


def test_a_lowered_limit_holds_even_if_its_knob_can_then_no_longer_be_tuned(sysfs, leases_of):
    zone = sysfs.zone()
    leases = leases_of("cpu_cap_w")
    sysfs.put(zone, constraint_0_power_limit_uw=80_000_000, constraint_0_time_window_us=28_000_000)
    leases.set({"cpu_cap_w": 120})
    assert (zone / "constraint_0_power_limit_uw").read_text() == "80000000\n"


def test_a_lowered_knob_whose_range_cannot_be_read_is_refused_until_it_can(sysfs, leases_of):
    policy = sysfs.policy()
    leases, top_khz = leases_of("cpu_freq_mhz"), files.number(policy / "cpuinfo_max_freq")
    sysfs.put(policy, scaling_max_freq=1_500_000, cpuinfo_max_freq="")
    for _ in range(2):
        with pytest.raises(KnobRefusedError, match="can no longer be read"):
            leases.set({"cpu_freq_mhz": 2000})
    sysfs.put(policy, cpuinfo_max_freq=top_khz)
    leases.set({"cpu_freq_mhz": 2000})
    assert files.number(policy / "scaling_max_freq") == 1_500_000


def test_a_recommended_value_is_left_out_where_a_limit_has_shortened_the_range(sysfs, card):
    sysfs.policy(cpuinfo_max_freq=2_400_000, scaling_max_freq=2_400_000)
    with Machine((said := []).append) as machine:
        tuned = {"setting": {"cpu_freq_mhz": 2800, "gpu_cap_w": 300}, "start": {"cpu_freq_mhz": 3300, "gpu_cap_w": 500}}
        recommendation = Recommendation.untuned("", "").model_copy(update={**tuned, "hardware": machine.hardware})
        assert lock_for(machine, recommendation).setting == {"gpu_cap_w": 300}
    assert "cpu_freq_mhz=2800 is left out: it is limited to 2400 here." in said


@pytest.mark.parametrize("knob", ["gpu_cap_w", "gpu_clock_mhz"])
def test_a_refusal_names_the_knob_that_is_held_and_not_its_persistence_mode(card, guard_of, knob):
    card.persistence = 0
    apply(guard_of(), **{knob: 300 if knob == "gpu_cap_w" else 900})
    with pytest.raises(Busy, match=knob):
        guard_of()


def test_a_limit_below_the_lowest_value_on_offer_is_not_raised_to_that(sysfs, leases_of):
    zones = [sysfs.zone(str(n), f"package-{n}") for n in range(2)]
    sysfs.put(zones[1], constraint_0_power_limit_uw=40_000_000)
    leases_of("cpu_cap_w").set({"cpu_cap_w": 100})
    assert [int((zone / "constraint_0_power_limit_uw").read_text()) // 10**6 for zone in zones] == [100, 40]


def test_the_elevated_guard_turns_turbo_on_only_if_its_policy_says_so(sysfs, leases_of):
    sysfs.policy()
    switch = sysfs.put(sysfs.cpus / "intel_pstate", no_turbo=1) / "no_turbo"
    with pytest.raises(KnobRefusedError, match="keeps cpu_boost off"):
        leases_of("cpu_boost", policy=Policy()).set({"cpu_boost": "on"})
    assert switch.read_text() == "1\n"
    leases_of("cpu_boost", policy=Policy(ceilings={"cpu_boost": "on"})).set({"cpu_boost": "on"})
    assert switch.read_text() == "0\n"


@pytest.mark.parametrize(
    ("rules", "is_used_by_another", "state"),
    [
        ({}, False, (500_000, 0)),
        ({}, True, (250_000, 1)),
        ({"devices": ["GPU-another"]}, False, (250_000, 1)),
        ({"knobs": ["gpu_clock_mhz"]}, False, (250_000, 1)),
        ({"knobs": ["gpu_cap_w"]}, False, (500_000, 0)),
    ],
)
def test_the_elevated_guard_lifts_a_held_cap_only_within_its_policy(card, leases_of, rules, is_used_by_another, state):
    card.persistence = 0
    leases = leases_of("gpu_cap_w")
    leases.set({"gpu_cap_w": 250})
    leases.hold()
    leases._locks.release_all()
    card.foreign_pid = os.getpid() if is_used_by_another else 0
    Server(Record(state_folder(), os.geteuid()), Policy(hold=True, **rules)).answer({"op": "restore", "job": None})
    assert (card.limit_mw, card.persistence) == state


@pytest.mark.parametrize(("devices", "persistence"), [(None, 0), (["GPU-another"], 1)])
def test_persistence_mode_that_is_held_alone_is_lifted_only_within_the_policy(card, devices, persistence):
    card.persistence = 1
    record = Record(state_folder(), os.geteuid())
    record.journal.put(Entry(card.uuid.decode(), "gpu_persistence_mode", [0], [1], held=True))
    Server(record, Policy(hold=True, devices=devices)).answer({"op": "restore", "job": None})
    assert card.persistence == persistence


def test_a_user_who_may_not_lift_an_amd_cards_held_clock_cannot_lift_its_cap(sysfs, guard_of):
    levels = (amd := AmdGpus(sysfs)).add(3) / "pp_od_clk_voltage"
    table = levels.read_text()
    apply(guard_of(), gpu_cap_w=400, gpu_clock_mhz=900)
    levels.write_text(table)  # the kernel goes on listing them
    server = Server(Record(state_folder(), os.geteuid()), Policy(hold=True, knobs=["gpu_cap_w"]))
    (warning,) = server.answer({"op": "restore", "job": None})["warnings"]
    assert "gpu_clock_mhz" in warning and amd.caps_w() == [400]


@pytest.mark.parametrize("fault", ["no range", "no value", "damaged entry"])
def test_nor_its_clock_while_its_forbidden_cap_cannot_be_found(sysfs, guard_of, fault):
    device = AmdGpus(sysfs).add(3)
    table = (levels := device / "pp_od_clk_voltage").read_text()
    apply(guard_of(), gpu_cap_w=400, gpu_clock_mhz=900)
    levels.write_text(table)
    monitor, entry = next(device.glob("hwmon/*")), next(client.journal_folder().glob("*gpu_cap_w.json"))
    {"no range": monitor / "power1_cap_max", "no value": monitor / "power1_cap"}.get(fault, entry).write_text("")
    server = Server(Record(state_folder(), os.geteuid()), Policy(hold=True, knobs=["gpu_clock_mhz"]))
    (warning,) = server.answer({"op": "restore", "job": None})["warnings"]
    assert "is not restored" in warning and files.text(device / "power_dpm_force_performance_level") == "manual"


@pytest.mark.parametrize("die", [1, 2])
@pytest.mark.parametrize("sensor", [420_000_000, ""])
def test_the_elevated_guard_does_not_cap_a_board_with_another_user_on_either_die(sysfs, leases_of, die, sensor):
    first, _ = (amd := AmdGpus(sysfs)).add_mi250()
    sysfs.put(next(first.glob("hwmon/*")), power1_input=sensor)
    sysfs.put(amd.kfd / f"proc/{os.getpid()}/queues/0", gpuid=4127 + die)
    assert "another user" in leases_of("gpu_cap_w", policy=Policy(uid=os.geteuid() + 1)).refused["gpu_cap_w"]


@pytest.mark.parametrize(("name", "refused"), [("GPU-000000000000abc0", 0), ("0000:03:00.0", 0), ("0000:04:00.0", 2)])
def test_the_policy_names_an_amd_card_by_its_uuid_or_its_address(sysfs, leases_of, name, refused):
    AmdGpus(sysfs).add(3)
    assert len(leases_of("gpu_cap_w", "gpu_clock_mhz", policy=Policy(devices=[name])).refused) == refused


def test_the_elevated_guard_leaves_a_locked_clock_alone(host, leases_of):
    host.add(busy_percent=0).lock_mhz = 900
    assert list(leases_of("gpu_clock_mhz", "gpu_cap_w", policy=Policy()).refused) == ["gpu_clock_mhz"]


@pytest.mark.parametrize(
    ("comment", "lock_mhz", "busy_percent", "is_refused"),
    [
        ("cpu_boost=on", 0, 0, True),
        ("cpu_boost=off", 0, 0, False),
        ("gpu_clock_mhz=1200", 900, 0, True),
        ("gpu_clock_mhz=600", 900, 0, True),  # the reset would lose the lock
        ("gpu_clock_mhz=1200", 900, 97, True),
        ("gpu_clock_mhz=1200", 210, 0, False),  # as a GPU rests
        ("gpu_clock_mhz=1200", 0, 0, False),
    ],
)
def test_a_comment_only_lowers(host, sysfs, comment, lock_mhz, busy_percent, is_refused):
    host.add(busy_percent=busy_percent).lock_mhz = lock_mhz
    sysfs.policy(0, boost=1)
    sysfs.policy(1, boost=0)
    with Machine(print, guarded=False) as machine:
        if is_refused:
            with pytest.raises(InputError, match=r"above its present|lose that lock"):
                typed_recommendation(comment, machine)
        else:
            assert typed_recommendation(comment, machine).setting


def held(card, **fields):
    """The card's state under a recommendation, and what the user is told."""
    said = []
    with Machine(said.append) as machine:
        hardware = machine.hardware | fields.pop("hardware", {})
        recommendation = Recommendation.untuned("job", "edp").model_copy(update={"hardware": hardware, **fields})
        with holding(machine, recommendation, pytest.fail):
            return card.state, " ".join(said)


@pytest.mark.parametrize(("tuned_from_w", "limit_mw"), [(500, 300_000), (300, 450_000)])
def test_a_recommendation_raises_a_cap_only_if_its_search_was_told_to(card, tuned_from_w, limit_mw):
    card.limit_mw = 300_000
    state, said = held(card, setting={"gpu_cap_w": 450, "gpu_clock_mhz": 900}, start={"gpu_cap_w": tuned_from_w})
    assert state == (limit_mw, 900, 0)
    assert ("limited to 300" in said) == (tuned_from_w == 500)


def test_a_recommendation_keeps_an_administrators_clock_lock(host):
    (card := host.add(busy_percent=0)).lock_mhz = 900
    state, said = held(card, setting={"gpu_clock_mhz": 1200})
    assert (state, card.lock_mhz) == ((500_000, 900, 0), 900)
    assert "locked already" in said


def test_the_clock_of_a_driver_that_has_just_loaded_is_no_lock(host):
    card = host.add(busy_percent=0)
    card.persistence, card.seen_mhz = 0, 1095
    assert held(card, setting={"gpu_clock_mhz": 900}) == ((500_000, 900, 0), "")


def test_a_gpu_that_drives_a_screen_is_not_taken_for_locked(host, monkeypatch):
    card = host.add("RTX 4080", busy_percent=0)
    card.seen_mhz, get = 1200, nvml.Gpu.get
    monkeypatch.setattr(nvml.Gpu, "get", lambda gpu, what, *args: what == "DisplayActive" or get(gpu, what, *args))
    assert held(card, setting={"gpu_clock_mhz": 2100}) == ((400_000, 2100, 0), "")


def test_a_clock_that_apply_has_locked_is_not_taken_for_an_administrators(host, leases_of):
    host.add(busy_percent=0)
    leases = leases_of("gpu_clock_mhz")
    leases.set({"gpu_clock_mhz": 900})
    leases.hold()
    with pytest.raises(Busy, match="still set by `autotune apply`"):
        leases_of("gpu_clock_mhz", policy=Policy())
    with Machine(print) as machine, pytest.raises(Busy, match="still set by `autotune apply`"):
        typed_recommendation("gpu_clock_mhz=600", machine)


def test_a_locked_clock_is_left_out_of_what_is_held_whatever_the_guard(host, monkeypatch):
    host.add(busy_percent=0).lock_mhz = 900
    with Machine(print) as machine:
        fields = {"hardware": machine.hardware, "setting": {"gpu_clock_mhz": 1200, "gpu_cap_w": 450}}
        recommendation = Recommendation.untuned("job", "edp").model_copy(update=fields)
        with holding(machine, recommendation, pytest.fail) as held:
            assert held.setting == {"gpu_cap_w": 450}
        monkeypatch.setattr(machine, "claim", lambda knobs: {"gpu_clock_mhz": "the elevated guard refuses it."})
        assert lock_for(machine, recommendation).setting == {"gpu_cap_w": 450}


def test_only_a_gpu_setting_is_held_beside_another_cpu(card, sysfs):
    sysfs.policy()
    state, said = held(card, setting={"gpu_cap_w": 250}, hardware={"cpu": "Z80"})
    assert state == (250_000, 0, 0) and "another CPU" in said
    with pytest.raises(InputError, match="its cpu is Z80"):
        held(card, setting={"gpu_cap_w": 250}, regions={"load": {"cpu_freq_mhz": 1200}}, hardware={"cpu": "Z80"})


@pytest.mark.parametrize("may_be_set", [True, False])
def test_apply_turns_persistence_mode_on_until_restore_or_warns(host, card, guard_of, may_be_set):
    card.persistence = 0
    if not may_be_set:
        host.fail(SetPersistenceMode=3)
    guard = guard_of()
    guard.set({"gpu_cap_w": 250})
    assert not card.persistence
    assert ["forgets" in warning for warning in guard.hold()] == ([] if may_be_set else [True])
    guard.close()
    assert (card.persistence, card.limit_mw) == (may_be_set, 250_000)
    assert not client.restore().failures
    assert (card.persistence, card.limit_mw) == (0, 500_000)


def test_without_a_common_lock_a_second_account_still_never_saves_the_firsts_value(card, tmp_path, monkeypatch):
    one, other = Record(tmp_path / "one", 1001), Record(tmp_path / "other", 1002)
    one.of_others, other.of_others = lambda: [(1002, other.journal)], lambda: [(1001, one.journal)]
    monkeypatch.setattr(locks, "_shared_folder", lambda: tmp_path / "spoilt")
    first, second = (Leases(discover, record, record.locks("test")) for record in (one, other))
    assert first.claim(["gpu_cap_w"]) == second.claim(["gpu_cap_w"]) == {}
    first.set({"gpu_cap_w": 400})
    with pytest.raises(Busy):
        second.set({"gpu_cap_w": 300})
    first.release()
    assert card.limit_mw == 500_000


def test_the_policys_floor_holds_for_turbo():
    assert "keeps cpu_boost on" in Policy(floors={"cpu_boost": "on"}).objection("cpu_boost", "off", "on")


def test_a_held_write_that_showed_late_is_still_told_from_a_later_limit(sysfs, tmp_path, monkeypatch):
    ceiling, write = sysfs.policy() / "scaling_max_freq", files.write
    monkeypatch.setattr(files, "write", lambda path, text: write(path, None if str(text) == "2050000" else text))
    record = Record(tmp_path / "state", os.getuid())
    leases = Leases(discover, record, held := record.locks("test"))
    leases.claim(["cpu_freq_mhz"])
    leases.set({"cpu_freq_mhz": 2050})
    ceiling.write_text("2050000\n")
    leases.hold()
    held.release_all()
    ceiling.write_text("1500000\n")
    assert "someone else" in Repair(asked=True, held=True).run(record, discover, held).warnings[0]
    assert ceiling.read_text() == "1500000\n"


@pytest.mark.parametrize("own_preference", [{}, {"cpu_epp": "performance"}])
def test_restoring_a_governor_leaves_someone_elses_preference(sysfs, leases_of, own_preference):
    policy = sysfs.policy(energy_performance_preference="balance_power")
    leases = leases_of("cpu_governor", "cpu_epp")
    leases.set({"cpu_governor": "ondemand"} | own_preference)
    sysfs.put(policy, energy_performance_preference="power")
    leases.release()
    assert not leases.undone.failures
    assert files.text(policy / "scaling_governor") == "schedutil"
    assert files.text(policy / "energy_performance_preference") == "power"


@pytest.mark.parametrize("mode", ["low", "manual"])
def test_an_amd_clock_that_is_set_by_hand_during_a_search_is_refused(sysfs, leases_of, mode):
    device, leases = sysfs.amd_machine(), leases_of("gpu_clock_mhz")
    sysfs.put(device, power_dpm_force_performance_level=mode)
    levels = (device / "pp_dpm_sclk").read_text()
    with pytest.raises(KnobRefusedError, match="someone else"):
        leases.set({"gpu_clock_mhz": 1145})
    assert (device / "pp_dpm_sclk").read_text() == levels
    assert files.text(device / "power_dpm_force_performance_level") == mode


@pytest.mark.parametrize(("shown_last", "restored"), [("2050000", "2400000"), ("1500000", "1500000")])
def test_a_write_that_shows_after_a_heartbeat_is_told_from_a_later_limit(
    sysfs, leases_of, monkeypatch, shown_last, restored
):
    ceiling, write = sysfs.policy() / "scaling_max_freq", files.write
    monkeypatch.setattr(files, "write", lambda path, text: write(path, None if str(text) == "2050000" else text))
    leases = leases_of("cpu_freq_mhz")
    leases.set({"cpu_freq_mhz": 2050})
    assert not leases.changed_outside()
    ceiling.write_text("2050000\n")
    assert not leases.changed_outside()
    ceiling.write_text(f"{shown_last}\n")
    Repair().run(Record(state_folder(), os.geteuid()), discover, leases._locks)
    assert files.text(ceiling) == restored
