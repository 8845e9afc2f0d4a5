"""Chosen sequences of the guard's state machine, in which another writer or account meets its changes."""

import pytest

from autotune.hardware import discovery
from autotune.hardware.guard import record
from autotune.hardware.guard.journal import Entry
from autotune.hardware.guard.leftovers import leftovers
from autotune.hardware.inventory import Scope
from tests.fakes import kernel as k
from tests.hardware.state_machine import USER


@pytest.mark.parametrize("limits", ["at once", "later"])
@pytest.mark.parametrize(("no_turbo", "turbo", "later"), [(0, {"cpu_boost": "off"}, 0), (1, {}, 0), (0, {}, 1)])
def test_a_raised_ceiling_is_restored_after_someone_switches_turbo(new_host, no_turbo, turbo, later, limits):
    host = new_host()
    host.boot(start=k.Start((500, 500), 1, no_turbo, "powersave", 2000000, 800000, False, limits), elevates=False)
    host.apply(user="user", setting={**turbo, "cpu_freq_mhz": 3000})
    assert host.kernel.snapshot()["policy0", k.CEILING] >= k.BASE_KHZ
    host.write_outside(write=(k.SWITCH, k.NO_TURBO, later))
    host.restore(user="user")
    assert host.kernel.snapshot()["policy0", k.CEILING] == 2000000


def applied(new_host, found_khz, mhz, user="root", limits="at once"):
    host = new_host()
    host.boot(start=k.Start((500, 500), 1, 0, "powersave", found_khz, 800000, False, limits), elevates=False)
    host.apply(user=user, setting={"cpu_freq_mhz": mhz})
    return host


def raised(new_host, found_khz, user="root", limits="at once"):
    return applied(new_host, found_khz, 3000, user, limits)


def warning_of(host):
    (warning,) = (line for line in host.told if "of policy0 was changed by someone else" in line)
    return warning


def seen_by_root(host):
    on_record = leftovers(record.Record(host.top / "0", 0), lambda: discovery.discover(Scope()))
    return any("cpu_freq_mhz" in left.text for left in on_record)


@pytest.mark.parametrize("setting", [{"cpu_freq_mhz": 1200}, {"cpu_boost": "on"}])
def test_a_lowered_ceiling_that_turbo_hides_keeps_other_accounts_off(new_host, setting):
    host = applied(new_host, 3300000, 2600, user="user")
    host.write_outside(write=(k.SWITCH, k.NO_TURBO, 1))
    assert seen_by_root(host)
    before = dict(host.kernel.asked)
    host.apply(user="root", setting=setting)
    assert host.kernel.asked == before
    host.write_outside(write=(k.SWITCH, k.NO_TURBO, 0))
    host.restore(user="user")
    assert host.kernel.snapshot()["policy0", k.CEILING] == 3300000


def test_a_raised_ceiling_that_is_lowered_by_hand_is_left_and_stops_nobody(new_host):
    host = raised(new_host, 2000000, user="user")
    for policy in k.POLICIES:
        host.write_outside(write=(policy, k.CEILING, 2100000))
    assert not seen_by_root(host)
    host.apply(user="root", setting={"cpu_freq_mhz": 1200})
    assert host.kernel.snapshot()["policy0", k.CEILING] == 1200000
    host.restore(user="root")
    host.restore(user="user")
    assert host.kernel.snapshot()["policy0", k.CEILING] == 2100000
    assert "found at scaling_max_freq=2000000 and scaling_min_freq=800000" in warning_of(host)


@pytest.mark.parametrize("limits", ["at once", "later", "strictly"])
def test_a_raised_ceiling_comes_down_to_anothers_floor(new_host, limits):
    host = raised(new_host, 2000000, limits=limits)
    host.write_outside(write=("policy0", k.FLOOR, 2200000))
    host.restore(user="root")
    assert [host.kernel.snapshot()["policy0", name] for name in (k.FLOOR, k.CEILING)] == [2200000, 2200000]
    assert "whose floor keeps it up" in warning_of(host) and not any("COULD NOT" in line for line in host.told)


@pytest.mark.parametrize("limits", ["at once", "later"])
def test_anothers_floor_that_our_ceiling_hides_is_kept(new_host, limits):
    host = applied(new_host, 3300000, 1200, limits=limits)
    host.write_outside(write=("policy0", k.FLOOR, 2200000))
    host.restore(user="root")
    assert "It shows scaling_max_freq=3300000 and scaling_min_freq=2200000," in warning_of(host)
    assert not any("COULD NOT" in line for line in host.told)


def test_a_ceiling_that_does_not_come_down_to_anothers_floor_is_an_error(new_host):
    host = raised(new_host, 2000000)
    host.write_outside(write=("policy0", k.FLOOR, 2200000))
    host.kernel.jammed.add(("policy0", k.CEILING))
    host.restore(user="root")
    (line,) = host.told
    assert "of policy0 COULD NOT BE RESTORED" in line and seen_by_root(host)


@pytest.mark.parametrize("writes", range(8))
def test_a_killed_restore_keeps_anothers_floor_and_its_warning(new_host, writes):
    host = new_host()
    host.boot(start=k.Start((500, 500), 1, 0, "powersave", 3300000, 800000, False, "at once"), elevates=False)
    host.apply(user="root", setting={"cpu_freq_mhz": 1200, "cpu_boost": "off"})
    host.write_outside(write=("policy0", k.FLOOR, 2200000))
    host.kill_while_restoring(user="root", writes=writes)
    host.restore(user="root")
    assert [host.kernel.snapshot()["policy0", name] for name in (k.FLOOR, k.CEILING)] == [2200000, 3300000]
    assert "found at scaling_max_freq=3300000" in warning_of(host)


def test_a_restore_that_turbo_leaves_in_doubt_names_turbo_and_succeeds_once_it_is_on(new_host):
    host = applied(new_host, 3300000, 2400)
    host.write_outside(write=(k.SWITCH, k.NO_TURBO, 1))
    host.restore(user="root")
    assert any("COULD NOT BE RESTORED" in line and "Turbo is off" in line for line in host.told)
    host.write_outside(write=(k.SWITCH, k.NO_TURBO, 0))
    host.restore(user="root")
    assert host.kernel.snapshot()["policy0", k.CEILING] == 3300000 and not seen_by_root(host)


def test_a_floor_that_the_kernel_refuses_with_turbo_off_stays_on_record_until_it_is_back(new_host):
    host = new_host()
    host.boot(start=k.Start((500, 500), 1, 0, "powersave", 3300000, 2600000, False, "strictly"), elevates=False)
    found = host.kernel.snapshot()
    host.apply(user="root", setting={"cpu_freq_mhz": 1200})
    for no_turbo in (1, 1, 0):
        host.write_outside(write=(k.SWITCH, k.NO_TURBO, no_turbo))
        host.restore(user="root")
    assert host.kernel.snapshot() == found
    assert len(host.told) == 4 and all("Turbo is off" in line for line in host.told)


@pytest.mark.parametrize("order", [1, -1])
def test_a_damaged_entry_of_turbo_or_a_ceiling_keeps_guards_off_the_other(new_host, order):
    host = new_host()
    host.boot(start=k.Start((500, 500), 1, 0, "powersave", 3300000, 800000, False, "at once"), elevates=False)
    first, second = [{"cpu_boost": "off"}, {"cpu_freq_mhz": 1200}][::order]
    host.apply(user="root", setting=first)
    for path in (host.top / "0/journal").glob("*.json"):
        path.write_text("{")
    before = dict(host.kernel.asked)
    host.apply(user="root", setting=second)
    assert host.kernel.asked == before


def test_a_ceiling_that_turbo_keeps_from_reading_back_is_written_and_not_called_restored(new_host):
    host = applied(new_host, 3300000, 1200)
    host.write_outside(write=(k.SWITCH, k.NO_TURBO, 1))
    host.restore(user="root")
    assert "cannot be read back" in warning_of(host) and not any("COULD NOT" in line for line in host.told)
    host.write_outside(write=(k.SWITCH, k.NO_TURBO, 0))
    assert host.kernel.snapshot()["policy0", k.CEILING] == 3300000


def refuse_ceilings(patch, kernel):
    take = kernel._take

    def refusing(device, name, value):
        if name == k.CEILING:
            raise OSError("refused")
        take(device, name, value)

    patch.setattr(kernel, "_take", refusing)


def test_a_refused_restore_is_not_confirmed_by_the_clamp_of_our_own_turbo_switch(new_host, monkeypatch):
    host = new_host()
    host.boot(start=k.Start((500, 500), 1, 0, "powersave", k.BASE_KHZ, 800000, False, "at once"), elevates=False)
    host.apply(user="root", setting={"cpu_boost": "off", "cpu_freq_mhz": 3000})
    with monkeypatch.context() as patch:
        refuse_ceilings(patch, host.kernel)
        host.restore(user="root")
    assert any("of policy0 COULD NOT BE RESTORED" in line for line in host.told)
    host.restore(user="root")
    assert host.kernel.snapshot()["policy0", k.CEILING] == k.BASE_KHZ


@pytest.mark.parametrize("writes", range(8))
def test_a_restore_that_is_killed_with_turbo_off_still_brings_the_floor_back(new_host, writes):
    host = new_host()
    host.boot(start=k.Start((500, 500), 1, 0, "powersave", 3300000, 2000000, False, "at once"), elevates=False)
    found = host.kernel.snapshot()
    host.apply(user="root", setting={"cpu_freq_mhz": 1200})
    host.write_outside(write=(k.SWITCH, k.NO_TURBO, 1))
    host.kill_while_restoring(user="root", writes=writes)
    for no_turbo in (1, 0):
        host.write_outside(write=(k.SWITCH, k.NO_TURBO, no_turbo))
        host.restore(user="root")
    assert host.kernel.snapshot() == found and not seen_by_root(host)


def test_a_raise_that_was_never_seen_counts_as_set_while_turbo_is_off(new_host):
    host = new_host()
    host.boot(start=k.Start((500, 500), 1, 0, "powersave", k.BASE_KHZ, 800000, False, "at once"), elevates=False)
    host.kill_while_setting(user="user", setting={"cpu_freq_mhz": 3000}, writes=1)
    host.write_outside(write=(k.SWITCH, k.NO_TURBO, 1))
    assert seen_by_root(host)


def test_a_write_that_was_never_seen_stays_ours_after_a_failed_restore(new_host, monkeypatch):
    host = new_host()
    host.boot(start=k.Start((500, 500), 1, 0, "powersave", 3300000, 800000, False, "at once"), elevates=False)
    host.kill_while_setting(user="root", setting={"cpu_freq_mhz": 2600}, writes=1)
    assert host.kernel.snapshot()["policy0", k.CEILING] == 2600000
    host.write_outside(write=(k.SWITCH, k.NO_TURBO, 1))
    with monkeypatch.context() as patch:
        refuse_ceilings(patch, host.kernel)
        host.restore(user="root")
    host.write_outside(write=(k.SWITCH, k.NO_TURBO, 0))
    host.restore(user="root")
    assert host.kernel.snapshot()["policy0", k.CEILING] == 3300000


@pytest.mark.parametrize("file", [k.CEILING, k.FLOOR])
def test_turbo_does_not_excuse_a_limit_that_ignores_its_restore(new_host, file):
    host = new_host()
    host.boot(start=k.Start((500, 500), 1, 0, "powersave", 3300000, 2000000, False, "at once"), elevates=False)
    host.apply(user="root", setting={"cpu_freq_mhz": 1200})
    host.write_outside(write=(k.SWITCH, k.NO_TURBO, 1))
    host.kernel.jammed.add(("policy0", file))
    host.restore(user="root")
    assert any("of policy0 COULD NOT BE RESTORED" in line for line in host.told) and seen_by_root(host)


@pytest.mark.parametrize(("floor_khz", "ceiling_khz"), [(1500000, 2000000), (2200000, 2200000)])
def test_anothers_floor_stays_under_a_raised_ceiling_that_turbo_hides(new_host, floor_khz, ceiling_khz):
    host = raised(new_host, 2000000)
    host.write_outside(write=("policy0", k.FLOOR, floor_khz))
    host.write_outside(write=(k.SWITCH, k.NO_TURBO, 1))
    host.restore(user="root")
    assert [host.kernel.asked["policy0", name] for name in (k.FLOOR, k.CEILING)] == [floor_khz, ceiling_khz]
    assert f"It shows scaling_max_freq={ceiling_khz} and scaling_min_freq={floor_khz}," in warning_of(host)


@pytest.mark.parametrize("floor_khz", [2200000, 2600000])
def test_a_floor_that_our_raise_uncovered_does_not_keep_the_ceiling_up(new_host, floor_khz):
    host = new_host()
    host.boot(start=k.Start((500, 500), 1, 0, "powersave", 3300000, floor_khz, False, "later"), elevates=False)
    host.write_outside(write=("policy0", k.CEILING, 2000000))
    host.apply(user="root", setting={"cpu_freq_mhz": 3000})
    host.write_outside(write=(k.SWITCH, k.NO_TURBO, 1))
    host.restore(user="root")
    host.write_outside(write=(k.SWITCH, k.NO_TURBO, 0))
    assert host.kernel.snapshot()["policy0", k.CEILING] == 2000000


def test_a_raised_ceiling_that_is_left_to_others_does_not_return_with_turbo(new_host):
    host = raised(new_host, 2600000)
    host.write_outside(write=(k.SWITCH, k.NO_TURBO, 1))
    host.restore(user="root")
    host.write_outside(write=(k.SWITCH, k.NO_TURBO, 0))
    assert host.kernel.snapshot()["policy0", k.CEILING] == k.BASE_KHZ
    assert "2600000" in warning_of(host) and "as they set it" not in warning_of(host)


@pytest.mark.parametrize("found_khz", [2000000, 2600000])
def test_a_raised_ceiling_that_turbo_hides_keeps_other_accounts_off_turbo(new_host, found_khz):
    host = raised(new_host, found_khz, user="user")
    for policy in k.POLICIES:
        host.write_outside(write=(policy, k.FLOOR, 2200000))
    host.write_outside(write=(k.SWITCH, k.NO_TURBO, 1))
    assert seen_by_root(host)
    host.apply(user="root", setting={"cpu_boost": "on"})
    assert host.kernel.snapshot()[k.SWITCH, k.NO_TURBO]


def test_a_raised_ceiling_that_lands_late_is_restored_after_turbo_is_turned_on(new_host, monkeypatch):
    host = new_host()
    host.boot(start=k.Start((500, 500), 1, 1, "powersave", 2000000, 800000, False, "later"), elevates=False)
    land = host.kernel.sleep
    with monkeypatch.context() as slow:
        slow.setattr(host.kernel, "sleep", lambda s: setattr(host.kernel, "_now_s", host.kernel.monotonic() + s))
        host.set(user="root", setting={"cpu_freq_mhz": 3000})
    land(0)
    host._ask("root", op="beat")
    host.write_outside(write=(k.SWITCH, k.NO_TURBO, 0))
    host.end(how="close")
    assert host.kernel.snapshot()["policy0", k.CEILING] == 2000000


def test_another_accounts_lock_does_not_pass_for_the_guard_of_a_users_change(new_host):
    def are_guarded():
        on_record = leftovers(record.Record(host.top / "0", 0), lambda: discovery.discover(Scope()))
        return {left.is_guarded for left in on_record}

    host = new_host()
    host.boot(start=k.Start((500, 500), 1, 0, "powersave", 3300000, 800000, False, "at once"), elevates=False)
    host.set(user="user", setting={"gpu_cap_w": 250})
    assert are_guarded() == {True}
    host.end(how="kill")
    locks = record.Record(host.top / "0", 0).locks("root's guard")
    for gpu in k.GPUS:
        locks.take(gpu)
    assert are_guarded() == {False}
    locks.release_all()


def test_roots_entry_about_an_offline_cpu_keeps_a_user_off_turbo(new_host):
    host = new_host()
    host.boot(start=k.Start((500, 500), 1, 0, "powersave", 3300000, 800000, False, "at once"), elevates=False)
    record.Record(host.top / "0", 0).journal.put(Entry("policy7", "cpu_freq_mhz", [3300000, 800000], held=True))
    host.apply(user="user", setting={"cpu_boost": "off"})
    assert not host.kernel.snapshot()[k.SWITCH, k.NO_TURBO]


def test_roots_entry_keeps_a_user_off_even_after_the_value_is_changed_by_hand(new_host):
    host = applied(new_host, 3300000, 1200)
    for policy in k.POLICIES:
        host.write_outside(write=(policy, k.CEILING, 2100000))
    host.apply(user="user", setting={"cpu_freq_mhz": 1200})
    assert host.kernel.snapshot()["policy0", k.CEILING] == 2100000


@pytest.mark.parametrize("knob", ["cpu_freq_mhz", "cpu_governor", "cpu_epp"])
@pytest.mark.parametrize(("old", "written"), [(["x", {}], [9000000, 1]), ([1, 1], [None]), ([], ["powersave"])])
def test_a_users_malformed_entry_stops_nobody(new_host, knob, old, written):
    host = new_host()
    host.boot(start=k.Start((500, 500), 1, 0, "powersave", 2000000, 800000, False, "at once"), elevates=False)
    record.Record(host.top / str(USER), USER).journal.put(Entry("policy0", knob, old, written))
    assert not leftovers(record.Record(host.top / "0", 0), lambda: discovery.discover(Scope()))
    host.apply(user="root", setting={"cpu_freq_mhz": 1200})
    assert host.kernel.snapshot()["policy0", k.CEILING] == 1200000


@pytest.mark.parametrize("writes", range(8))
@pytest.mark.parametrize("outside", [("GPU-a", k.CAP, 333_000), ("policy0", k.CEILING, 2100000)])
def test_a_killed_restore_does_not_lose_the_warning_of_what_is_left_to_others(new_host, outside, writes):
    host = new_host()
    host.boot(start=k.Start((500, 500), 0, 0, "powersave", 3300000, 2600000, False, "at once"), elevates=False)
    host.apply(user="root", setting={"gpu_cap_w": 150, "cpu_freq_mhz": 1200})
    host.write_outside(write=outside)
    host.kill_while_restoring(user="root", writes=writes)
    host.restore(user="root")
    assert any(f"of {outside[0]} was changed by someone else" in line for line in host.told)


def test_turbo_that_was_on_only_under_another_guard_is_not_turned_on_for_a_user(new_host):
    host = new_host()
    host.boot(start=k.Start((500, 500), 1, 1, "powersave", 3300000, 800000, False, "at once"), elevates=True)
    host.set(user="root", setting={"cpu_boost": "on"})
    host.set(user="user", setting={})
    host.end(how="close")
    host.set(user="user", setting={"cpu_boost": "on"})
    assert host.kernel.snapshot()[k.SWITCH, k.NO_TURBO]
    host.teardown()
