"""Uneven jobs and awkward machines for the virtual world, each with the means to tell its true EDP."""

import math
import random
from collections import deque

from autotune.hardware.knobs import Range
from tests.fakes.virtual import RANGES, World, typical

IDLE_W = 50


def steady(world):
    pass


def loader(world, workers=6, batch_s=0.075, prefetch=3):
    """Workers deliver in turn, and each runs ahead by a few batches while the job is slower than they are."""
    rng, free_s, taken_s = random.Random(1), deque([0.0] * workers), deque([world.time_s] * workers * prefetch)

    def wait(setting, step):
        ready_s = max(free_s.popleft(), taken_s.popleft()) + workers * batch_s * rng.gauss(1, 0.01)
        free_s.append(ready_s)
        taken_s.append(max(ready_s, world.time_s))
        return max(0, ready_s - world.time_s)

    world.fate = wait


def long_twelfth_step(world):
    world.size = lambda step: 7 if step % 12 == 5 else 1


def ragged(world):
    world.jitter = 0.25


def wandering(world):
    rng, level = random.Random(world._random.random()), [0.0]

    def size(step):
        level[0] = 0.99 * level[0] + rng.gauss(0, 0.005)
        return math.exp(level[0])

    world.size = size


def checkpoints(world):
    world.fate = lambda setting, step: 3.0 if step % 200 == 199 else None


def cold_and_late(world):
    world.leak_w_per_c, world.lag_s = 0.7, 0.6


SHAPES = (steady, loader, long_twelfth_step, ragged, wandering, checkpoints, cold_and_late)


def world_of(shape, respond=typical, seed=0, **options):
    world = World(respond, seed=seed, **options)
    world.waiting_w = IDLE_W
    shape(world)
    return world


def true_ratios(shape, setting, respond=typical, steps=4000):
    """Time and EDP of a long run under the setting, against the start, on a warm machine."""

    def run(held):
        world = world_of(shape, respond, steps=steps)
        world.setting, world.lag_s, world.leak_w_per_c = held, 0, 0
        began_s, began_j = world.time_s, world.joules
        world.start()
        while world.done < steps:
            world.sleep(0.1)
        return world.time_s - began_s, world.joules - began_j

    (time_s, joules), (start_s, start_j) = run(setting), run({})
    return time_s / start_s, time_s * joules / (start_s * start_j)


def best_edp(shape):
    return min(true_ratios(shape, {"gpu_clock_mhz": mhz}, steps=1200)[1] for mhz in range(630, 1051, 60))


SERVER = RANGES | {
    "gpu_cap_w": Range(tuple(range(100, 401, 10)), 400, continuous=True),
    "cpu_freq_mhz": Range(tuple(range(1000, 3401, 100)), 3400),
    "cpu_uncore_mhz": Range(tuple(range(1200, 2401, 100)), 2400),
    "cpu_cap_w": Range(tuple(range(100, 281, 10)), 280, continuous=True),
    "dram_cap_w": Range(tuple(range(30, 61, 5)), 60, continuous=True),
    "cpu_boost": Range(("on", "off"), "on"),
    "cpu_governor": Range(("performance", "powersave"), "powersave"),
    "cpu_epp": Range(("default", "performance", "balance_performance", "power"), "balance_performance"),
}


class Server:
    """A GPU whose host needs half of a step to feed it. Only `epp_saves_w` gives a word any effect."""

    def __init__(self, epp_saves_w=0):
        self._epp_saves_w = epp_saves_w

    def _host(self, setting):
        core = min(setting.get("cpu_freq_mhz", 3400), 2400 if setting.get("cpu_boost") == "off" else 3400) / 3400
        uncore = setting.get("cpu_uncore_mhz", 2400) / 2400
        while (watts := 60 + 130 * core**2.2 + 30 * uncore**1.5) > setting.get("cpu_cap_w", 280):
            core -= 0.01
        return 0.5 * (0.8 / core + 0.2 / uncore), watts - self._epp_saves_w * (setting.get("cpu_epp") == "power")

    def host_w(self, setting):
        return self._host(setting)[1]

    def respond(self, setting):
        mhz = setting.get("gpu_clock_mhz", 1410)
        while typical({"gpu_clock_mhz": mhz})[1] > setting.get("gpu_cap_w", 400):
            mhz -= 15
        own, watts = typical({"gpu_clock_mhz": mhz})
        time = max(own, self._host(setting)[0])
        return time, IDLE_W + (watts - IDLE_W) * own / time

    def edp(self, setting):
        (time, watts), (_, start_w) = self.respond(setting), self.respond({})
        return time**2 * (watts + self.host_w(setting)) / (start_w + self.host_w({}))

    def best_edp(self):
        clocks, cores, uncores = (SERVER[name].values for name in ("gpu_clock_mhz", "cpu_freq_mhz", "cpu_uncore_mhz"))
        return min(
            self.edp({"gpu_clock_mhz": mhz, "cpu_freq_mhz": core, "cpu_uncore_mhz": uncore, "cpu_epp": "power"})
            for mhz in clocks
            for core in cores
            for uncore in uncores
        )


class WallMeter:
    """Whole watts, as the mean of the last full second."""

    name, interval_s, trouble = "wall meter", 1.0, None

    def __init__(self, world, rest_w):
        self._world, self._rest_w = world, rest_w

    def read(self):
        ticks_j = self._world.ticks_j
        last = len(ticks_j) // 10 * 10 - 1
        return round(ticks_j[last] - ticks_j[last - 10] + self._rest_w) if last > 10 else None
