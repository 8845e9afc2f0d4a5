"""What every trial runner must do: live, simulated and replayed."""

import math
import os

import pytest

from autotune.runners.live import Limits, LiveRunner
from autotune.runners.replay import ReplayRunner, recordings_of
from autotune.runners.simulated import SimulatedMachine
from autotune.search.goal import Goal
from autotune.search.loop import Search
from autotune.search.strategies import strategy_for
from autotune.space.space import Space
from autotune.store.sweep_file import read_sweep
from autotune.surrogate.knowledge import Knowledge
from tests.fakes.virtual import RANGES, VirtualSystem, World, machine_in, typical

CLOCKS = (630, 870, 1110, 1410)
SPACE = Space.grid(RANGES, {"gpu_clock_mhz": CLOCKS})


def started(machine, world):
    runner = LiveRunner(machine.watch(world, os.getpid()), machine, Limits(), print)
    runner.baseline()
    return runner


def live(tmp_path):
    return started(machine_in(world := World()), world)


def simulated(tmp_path):
    world = World(lambda _: (1, 300))
    return started(SimulatedMachine(print, "a100", VirtualSystem(world)), world)


def replayed(tmp_path):
    lines = ["workload,is_default,gpu_clock_mhz,time_s,energy_j"]
    for mhz in CLOCKS:
        time_s, watts = typical({"gpu_clock_mhz": mhz})
        lines.append(f"job,{int(mhz == 1410)},{mhz},{time_s},{time_s * watts}")
    (path := tmp_path / "sweep.csv").write_text("\n".join(lines))
    return ReplayRunner(recordings_of(read_sweep(path))[0], noise=0.002, seed=0)


@pytest.fixture(params=[live, simulated, replayed])
def runner(request, tmp_path):
    return request.param(tmp_path)


def test_a_reading_has_positive_figures_and_errors(runner):
    reading = runner.measure({})
    assert min(reading.time_s, reading.power_w, reading.duration_s) > 0
    assert 0 < reading.time_error < 0.05 and 0 < reading.power_error < 0.05
    assert runner.windows_left() == math.inf


def test_a_setting_acts_and_leaves_no_trace_in_the_next_window(runner):
    before, slow, after = (runner.measure(setting) for setting in ({}, {"gpu_clock_mhz": 630}, {}))
    assert slow.time_s > 1.1 * before.time_s and slow.power_w < 0.9 * before.power_w
    assert slow.watts.keys() == before.watts.keys()
    assert (after.time_s, after.power_w) == pytest.approx((before.time_s, before.power_w), rel=0.03)


def test_each_window_is_measured_afresh(runner):
    assert len({runner.measure({}).time_s for _ in range(3)}) == 3


def test_a_hopeless_trial_still_gives_its_pace(runner):
    start_s, whole_s = runner.measure({}).time_s, runner.measure({"gpu_clock_mhz": 630}).time_s
    runner.measure({})
    assert runner.measure({"gpu_clock_mhz": 630}, 1.05 * start_s).time_s == pytest.approx(whole_s, rel=0.06)


def test_the_loop_proves_a_gain_on_it(runner):
    search = Search(runner, strategy_for("grid", SPACE, Goal("energy"), runner.measure({}), Knowledge()))
    search.explore()
    setting, confirmation = search.conclude()
    assert setting and confirmation.proved and (search.trials, search.unfinished) == (len(CLOCKS), None)
