"""A node in virtual time, with a meter that lags, averages, rounds and is refreshed only now and then."""

import random
from bisect import bisect_right

from autotune.hardware.meters import CounterMeter
from autotune.measure.energy import EnergyLog
from autotune.measure.node import NodeDraw

STEP_S = 0.0125


class AwkwardMeter:
    name = "fake"
    trouble = None

    def __init__(self, interval_s=1.0, window_s=None, lag_s=0.6, refresh_s=1.0, noise_w=1.5, distort=lambda w: w):
        self.interval_s, self.window_s = interval_s, window_s or interval_s
        self.lag_s, self.refresh_s, self.noise_w, self.distort = lag_s, refresh_s, noise_w, distort
        self.due_s, self.shown_w = 0.0, None

    def advance(self, node):
        if node.time_s >= self.due_s:
            self.due_s += self.refresh_s
            end_s = node.time_s - self.lag_s
            mean_w = (node.joules_at(end_s) - node.joules_at(end_s - self.window_s)) / self.window_s
            self.shown_w = round(self.distort(mean_w) + node.rng.gauss(0, self.noise_w))

    def read(self):
        return None if self.trouble else self.shown_w


class Node:
    """The clock and the machine. Until time 0 its GPUs were idle; `watts` holds what each part draws now."""

    def __init__(self, meter, rest_w=180.0, gpus=1, seed=0):
        self.meter, self.rest_w, self.rng = meter, rest_w, random.Random(seed)
        self.watts = {"package0": 70.0} | {f"gpu{n}": 55.0 for n in range(gpus)}
        self.neighbours = (0, 0.0)
        self.time_s = 0.0
        self.times_s, self.joules = [-1000.0, 0.0], [0.0, 1000 * (rest_w + sum(self.watts.values()))]
        self.used_j, self.counter_j = dict.fromkeys(self.watts, 1.0), dict.fromkeys(self.watts, 1.0)
        self.energy = EnergyLog([CounterMeter(d, "fake", lambda d=d: self.counter_j[d], 0.1) for d in self.watts])
        self.draw = NodeDraw(meter, self.energy, self, lambda: self.neighbours)
        meter.due_s = -self.rng.random() * meter.refresh_s
        self.watts["gpu0"] = 320.0

    def now(self):
        return self.time_s

    def joules_at(self, at_s):
        i = min(bisect_right(self.times_s, at_s), len(self.times_s) - 1)
        share = (at_s - self.times_s[i - 1]) / (self.times_s[i] - self.times_s[i - 1])
        return self.joules[i - 1] + share * (self.joules[i] - self.joules[i - 1])

    def run(self, seconds, polled=True):
        for _ in range(round(seconds / STEP_S)):
            self.time_s += STEP_S
            self.times_s.append(self.time_s)
            self.joules.append(self.joules[-1] + STEP_S * (self.rest_w + sum(self.watts.values()) + self.neighbours[1]))
            for domain, watts in self.watts.items():
                self.used_j[domain] += STEP_S * watts
            if len(self.times_s) % 8 == 0:
                self.counter_j = dict(self.used_j)
            self.meter.advance(self)
            self.energy.poll(self.time_s)
            if polled and len(self.times_s) % 4 == 0:
                self.draw.poll()

    def search(self, seconds):
        """Steps the GPU's power every second or two. Returns the share after each step."""
        shares_w, until_s = [], self.time_s + seconds
        while self.time_s < until_s:
            self.watts["gpu0"] = self.rng.choice([w for w in (120.0, 220.0, 320.0) if w != self.watts["gpu0"]])
            self.energy.thin(0, self.time_s - 1)
            self.run(self.rng.uniform(1, 2))
            shares_w.append(self.draw.share_w())
        return shares_w
