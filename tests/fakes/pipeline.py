"""A job on several GPUs in step, in virtual time. Those with less work wait for the slowest, and read as busy."""

import functools
import math
from types import SimpleNamespace

import numpy as np

from autotune.hardware.inventory import GpuGauge, Inventory
from autotune.hardware.knobs import Range
from autotune.hardware.meters import CounterMeter
from autotune.hardware.positions import devices_of
from autotune.runners.machine import Machine
from autotune.space.space import key_of
from tests.fakes.virtual import VirtualSystem, World

CLOCKS = {"gpu_clock_mhz": Range(tuple(range(600, 1411, 30)), 1410)}
CAPS = {"gpu_cap_w": Range(tuple(range(100, 301, 10)), 300, continuous=True)}


def working(setting):
    """One GPU's (slowdown, watts) while it works. Its EDP is lowest near 1100 MHz."""
    speed = setting.get("gpu_clock_mhz", 1410) / 1410
    speed = min(speed, ((setting.get("gpu_cap_w", 300) - 80) / 220) ** (1 / 3))
    return 0.2 + 0.8 / speed, 80 + 220 * speed**3


class Pipeline(World):
    """`waiting_share` is a waiting GPU's power over a working one's. `shows` is "work", "stuck" or "nothing"."""

    def __init__(self, loads, waiting_share=0.4, shows="work", chips=None, cards="GPU-a", **options):
        super().__init__(lambda setting: (self.step(setting)[0], self.step(setting)[1].sum()), **options)
        self.waiting_share, self.shows, self.cards = waiting_share, shows, cards
        self.chips = np.ones(len(loads)) if chips is None else np.array(chips)  # factors on each one's power
        self.each_j = self._ticked_each_j = np.full(len(loads), 1000.0)
        self.load(loads)

    def load(self, loads):
        self.loads, self._step = np.array(loads), functools.cache(self._work_out)

    def step(self, setting):
        """A step's length, and each GPU's watts."""
        return self._step(key_of(setting))

    def _work_out(self, key):
        slowdowns, watts = np.array([working(own) for own in devices_of(dict(key), len(self.loads)).values()]).T
        times = self.loads * slowdowns
        shares = times / times.max()
        return times.max(), self.chips * watts * (shares + (1 - shares) * self.waiting_share)

    def edp(self, setting):
        (time, watts), (start_time, start_watts) = self.respond(setting), self.respond({})
        return (time / start_time) ** 2 * watts / start_watts

    def best_edp(self, *, single=False):
        clocks = CLOCKS["gpu_clock_mhz"].values

        def keeping_up(mhz):
            pace = self.loads.max() * working({"gpu_clock_mhz": mhz})[0]
            slowest = (min(c for c in clocks if load * working({"gpu_clock_mhz": c})[0] <= pace) for load in self.loads)
            return {f"gpu_clock_mhz@{position}": own for position, own in enumerate(slowest)}

        return min(self.edp({"gpu_clock_mhz": mhz} if single else keeping_up(mhz)) for mhz in clocks)

    def _spend(self, seconds):
        super()._spend(seconds)
        self.each_j = self.each_j + seconds * self.step(self.in_force)[1]

    def _tick(self):
        super()._tick()
        self._ticked_each_j = self.each_j

    def counters_of(self, position):
        activity = {"work": round(0.5 * self.loads[position] / self.step(self.in_force)[0], 2), "stuck": 0.35}
        return {"gpu_busy": 1.0} | ({"mem_busy": activity[self.shows]} if self.shows in activity else {})

    def machine(self, ranges=CLOCKS):
        return Machine(lambda _: None, system=_System(self, ranges))

    def whole_edp(self, began_s, began_j):
        """Of all that the job has done since then, against doing it untuned."""
        plain_s = self.done * self.step_s * self.respond({})[0]
        return (self.time_s - began_s) * (self.joules - began_j) / math.prod([plain_s, plain_s, self.respond({})[1]])


class _System(VirtualSystem):
    def discover(self, scope):
        world, found = self.clock, Inventory()
        for position in range(len(world.loads)):
            uuid, domain = f"{world.cards}-{position}", f"gpu-{position}"
            found.gpus[uuid] = "virtual"
            found.gpu_of |= {uuid: uuid, domain: uuid}
            found.gauges.append(GpuGauge(uuid, functools.partial(world.counters_of, position)))
            found.meters.append(CounterMeter(domain, "virtual", lambda at=position: world._ticked_each_j[at], 0.1))
            found.knobs += [
                SimpleNamespace(name=n, device=uuid, range=r, settle_s=0.1) for n, r in self._ranges.items()
            ]
        return found
