import math
import os
import struct

import pytest

from autotune.measure.counters import PerfTotals, Rates
from autotune.measure.observer import InvalidWindowError
from autotune.measure.window import Sizing
from tests.fakes.virtual import World


def window_of(world):
    observer = world.observer()
    observer.start()
    return observer.window(0.1, Sizing(), math.inf)


@pytest.mark.parametrize("step_s", [0.001, 0.033, 0.4, 7])
def test_pace_and_power_are_right_for_any_step_length(step_s):
    for seed in range(5):
        reading = window_of(World(step_s=step_s, jitter=0.005, seed=seed))
        assert reading.time_s == pytest.approx(step_s, rel=0.01)
        assert reading.power_w == pytest.approx(300, rel=0.012)  # a whole tick too many or too few would be 10%


def test_noise_lengthens_the_window():
    calm, noisy = (window_of(World(jitter=jitter)) for jitter in (0.005, 0.1))
    assert calm.duration_s < 1.2 < 2.9 < noisy.duration_s
    assert noisy.spread == pytest.approx(0.1, rel=0.3)


def test_a_checkpoint_does_not_count_as_slowness():
    world = World()
    world.fate = lambda _, step: 2.0 if step == 12 else None
    assert window_of(world).time_s == pytest.approx(0.05, rel=0.02)


@pytest.mark.parametrize(("change_j", "word"), [(1e6, "jumped"), (-900, "jumped"), (None, "does not advance")])
def test_a_counter_that_jumps_or_stalls_spoils_the_window(change_j, word):
    world = World()

    def disturb(_, step):
        if step == 12 and change_j:
            world.joules += change_j
        elif step == 12:
            world.respond = lambda _: (1, 0)

    world.fate = disturb
    with pytest.raises(InvalidWindowError, match=word):
        window_of(world)


def test_perf_events_are_scaled_and_added_over_both_kinds_of_core(sysfs):
    sysfs.put(sysfs.root / "devices/cpu_core", type=4)
    sysfs.put(sysfs.root / "devices/cpu_atom", type=10)
    answers = {4 << 32 | 1: (600, 100, 30), 10 << 32 | 1: (200, 100, 20), 4 << 32: (0, 100, 0)}

    def open_event(config, pid):
        if config not in answers or pid != os.getpid():
            return -1
        reading, writing = os.pipe()
        os.write(writing, struct.pack("QQQ", *answers[config]))
        os.close(writing)
        return reading

    assert PerfTotals(os.getpid(), open_event)() == {"instructions_per_s": 1600}


def test_rates_need_two_readings():
    totals, times = iter([{"a": 10}, {"a": 40, "b": 1}]), iter([1, 3])
    rates = Rates(lambda: next(totals), lambda: next(times))
    assert (rates(), rates()) == ({}, {"a": 15})
