"""A job and a machine in virtual time, under the real machine class, observer, runner and tuning."""

import math
import os
import random
from types import SimpleNamespace

import numpy as np

from autotune.hardware.guard.leases import Undone
from autotune.hardware.inventory import GpuGauge, Inventory
from autotune.hardware.knobs import KnobRefusedError, Range
from autotune.hardware.meters import CounterMeter
from autotune.hardware.positions import joined
from autotune.job.child import Ending
from autotune.job.listener import Event
from autotune.measure.observer import Observer
from autotune.measure.reading import Reading
from autotune.runners.live import Limits
from autotune.runners.machine import Machine
from autotune.runners.system import System
from autotune.search.goal import Goal
from autotune.space.space import Space
from autotune.tuner.available import available_space
from autotune.tuner.request import Request
from autotune.tuner.session import attach
from autotune.tuner.tuning import tune_session

RANGES = {"gpu_clock_mhz": Range(tuple(range(510, 1411, 60)), 1410)}


SPACE = Space.grid(RANGES, {name: known.values for name, known in RANGES.items()})


class NoisyRunner:
    def __init__(self, respond, seed, noise=0.02, drift_a_window=0.0):
        self.respond, self.rng, self.noise, self.drift, self.windows = (
            respond,
            np.random.default_rng(seed),
            noise,
            drift_a_window,
            0,
        )

    def measure(self, setting, hopeless_s=math.inf):
        self.windows += 1
        time, watts = self.respond(setting) * self.rng.lognormal(self.drift * self.windows, self.noise, 2)
        return Reading(time, {"gpu-0": watts}, self.noise, self.noise)

    def windows_left(self):
        return math.inf


def typical(setting):
    """(slowdown, watts). Its EDP is lowest near 870 MHz, at 0.67."""
    speed = setting.get("gpu_clock_mhz", 1410) / 1410
    return 0.5 + 0.5 / speed, 60 + 240 * speed**3


def edp(respond, setting):
    (time, watts), (start_time, start_watts) = respond(setting), respond({})
    return (time / start_time) ** 2 * watts / start_watts


class World:
    """The clock, the job and the energy counter."""

    last_words = "It wrote nothing."

    def __init__(self, respond=typical, step_s=0.05, jitter=0.02, steps=math.inf, seed=0):
        self.respond, self.step_s, self.jitter, self.steps = respond, step_s, jitter, steps
        self.fate = lambda setting, step: None  # or "crash", "hang", or the seconds of a pause
        self.marked, self.counters = True, dict
        self.size = lambda step: 1
        self.events_of = lambda at_s, size: [Event(1, "step", at_s, 1)]
        self.waiting_w = None  # with a number, the GPU idles in a pause, and shows how busy and how warm it is
        self.host_w = None  # with a function of the setting, there is a CPU with a meter
        self.lag_s = self.leak_w_per_c = self.host_joules = self._ready_s = self._busy = self._busy_s = 0.0
        self.celsius, self.node_meter, self.ticks_j = 30.0, None, []
        self._asked, self.tried = [(-math.inf, {})], []
        self.time_s, self.joules, self.ticked_j = 100.0, 1000.0, 1000.0
        self.launches = self.done = 0
        self.reason_lost, self.locked_knobs = None, set()
        self._random, self._events, self._due_s, self._ending = random.Random(seed), [], math.inf, None

    def now(self):
        return self.time_s

    def sleep(self, seconds):
        until_s = self.time_s + seconds
        while self.time_s < until_s:
            tick_s = (math.floor(self.time_s * 10 + 1e-6) + 1) / 10
            next_s = min(until_s, tick_s, self._due_s, self._ready_s if self._ready_s > self.time_s else math.inf)
            self._spend(next_s - self.time_s)
            self.time_s = next_s
            if next_s == tick_s:
                self._tick()
            if next_s == self._due_s:
                self.done += 1
                self._events += self.events_of(next_s, self._size) * self.marked
                self._next_step()

    @property
    def in_force(self):
        """The setting that acts now."""
        return next((setting for at_s, setting in reversed(self._asked) if at_s + self.lag_s <= self.time_s), {})

    @property
    def setting(self):
        return self._asked[-1][1]

    @setting.setter
    def setting(self, setting):
        self._asked.append((self.time_s, setting))

    def _spend(self, seconds):
        waits = self.waiting_w is not None and self.time_s < self._ready_s
        watts = self.waiting_w if waits else self.respond(self.in_force)[1]
        settled_c = 30 + watts / 8
        self.celsius += (settled_c - self.celsius) * seconds / 25
        self.joules += seconds * (watts + self.leak_w_per_c * (self.celsius - settled_c))
        self.host_joules += seconds * (self.host_w(self.in_force) if self.host_w else 0)
        self._busy_s += 0 if waits else seconds

    def _tick(self):
        self.ticked_j, self._busy, self._busy_s = self.joules, min(1, self._busy_s / 0.1), 0
        self.ticks_j.append(self.joules + self.host_joules)

    def _next_step(self):
        fate, self._due_s = self.fate(self.in_force, self.done), math.inf
        if fate == "crash" or self.done >= self.steps:
            self._ending = Ending(-6 if fate == "crash" else 0, self._began_s, self.time_s)
        elif fate != "hang":
            self._size = self.size(self.done)
            took_s = self.step_s * self.respond(self.in_force)[0] * self._random.lognormvariate(0, self.jitter)
            self._ready_s = self.time_s + (fate or 0)
            self._due_s = self._ready_s + took_s * self._size

    def start(self):
        self.launches, self.done, self._ending, self._began_s = self.launches + 1, 0, None, self.time_s
        self._next_step()

    def stop(self, grace_s=0):
        self._due_s = math.inf

    def poll(self):
        events, self._events = self._events, []
        return events, self._ending

    def meters(self, domain="gpu-0"):
        meters = [CounterMeter(domain, "virtual", lambda: self.ticked_j, 0.1)]
        return meters + ([CounterMeter("package-0", "virtual", lambda: self.host_joules, 0.001)] if self.host_w else [])

    def observer(self, domain="gpu-0"):
        return Observer(self, self.meters(domain), [self.gauge], self)

    def gauge(self):
        shown = {"gpu_busy": 0.97 * self._busy, "gpu_temperature_c": round(self.celsius)}
        return self.counters() | ({} if self.waiting_w is None else shown)


class VirtualGuard:
    """Stands where the guard's process would, and writes to the world."""

    def __init__(self, world):
        self._world, self.bounds, self.sets_each_gpu = world, {}, True

    def open(self, scope):
        return Undone()

    def claim(self, knobs):
        return {}

    def set(self, setting, by_gpu):
        setting = joined(setting, {int(uuid.rpartition("-")[2]): own for uuid, own in by_gpu.items()})
        for name in setting.keys() & self._world.locked_knobs:
            raise KnobRefusedError("the firmware has locked it.", name)
        self._world.setting = setting
        self._world.tried.append(setting)

    def beat(self):
        reason, self._world.reason_lost = self._world.reason_lost, None
        return reason

    def close(self):
        self._world.setting = {}
        return Undone()


class VirtualSystem(System):
    """The world, as the operating system under a real `Machine`."""

    def __init__(self, world, ranges=RANGES):
        self.clock, self._ranges = world, ranges

    def discover(self, scope):
        knobs = [
            SimpleNamespace(name=name, device=name, range=known, settle_s=0.1) for name, known in self._ranges.items()
        ]
        gauges = [GpuGauge("GPU-virtual", lambda: self.clock.gauge())]
        return Inventory(knobs, self.clock.meters(), gauges=gauges, gpus={"GPU-virtual": "virtual"})

    def start_guard(self):
        return VirtualGuard(self.clock)

    def node_meter(self):
        return self.clock.node_meter

    def neighbours(self, own_gpus):
        return None

    def process_gauges(self, *_):
        return []


def machine_in(world, ranges=RANGES):
    return Machine(lambda _: None, system=VirtualSystem(world, ranges))


def session_in(world, goal=None, limits=None, name="job", said=None, machine=None, **request):
    say, goal, limits = (said if said is not None else []).append, goal or Goal(), limits or Limits()
    machine = machine or machine_in(world)
    available = available_space(machine, goal, None, say, cautious=limits.must_survive)
    return attach(machine, world, os.getpid(), {}, available, Request(name, name, goal=goal, **request), limits, say)


def tune_in(world, store, *arguments, **options):
    return tune_session(session_in(world, *arguments, **options), store)
