"""Inference servers in virtual time, which tell what they did second by second."""

import math
from bisect import bisect_left
from collections import deque

import numpy as np

from autotune.hardware.knobs import Range
from autotune.measure.traffic import Latencies, Traffic
from autotune.serving.controller import Controller
from autotune.serving.limits import limits_of
from autotune.space.space import Space, default_axis

CLOCKS = Range(tuple(range(210, 1411, 15)), 1410)
SPACE = Space.grid(
    {"gpu_clock_mhz": CLOCKS}, {"gpu_clock_mhz": default_axis("gpu_clock_mhz", CLOCKS)}
).away_from_extremes()
EDGES_S = (0.005, 0.01, 0.015, 0.02, 0.03, 0.05, 0.075, 0.1, 0.15, 0.2, 0.3, 0.5, 0.75, 1.0, 2.5, 5.0, 10.0)
IDLE_W = 55


def working_w(setting):
    speed = setting.get("gpu_clock_mhz", 1410) / 1410
    return 75 + 265 * speed * (0.72 + 0.28 * max(0, speed - 0.62) / 0.38) ** 2


def slowdown(setting, compute_share):
    return 1 - compute_share + compute_share * 1410 / setting.get("gpu_clock_mhz", 1410)


def histogram(samples_s, counts=None, edges_s=EDGES_S):
    samples_s = np.asarray(samples_s, dtype=float)
    counts = np.ones(len(samples_s)) if counts is None else np.asarray(counts, dtype=float)
    above = counts @ (samples_s[:, None] > np.array(edges_s))
    return Latencies(count=counts.sum(), sum_s=samples_s @ counts, edges_s=edges_s, above=tuple(above))


def a_day(peak):
    """Requests a second: a quiet night, a busy day with two humps, and ten minutes of double load now and then."""

    def rate(at_s):
        hours = at_s / 3600
        daily = 0.55 - 0.35 * math.cos(2 * math.pi * (hours - 3) / 24) + 0.1 * math.sin(2 * math.pi * hours / 7)
        return peak * min(1, daily * (2 if at_s % 15000 > 14400 else 1))

    return rate


class Queue:
    """Serves one request at a time. The same seed brings the same requests, whatever the setting."""

    shows_queue = False

    def __init__(
        self, rate, seed=0, service_s=0.04, respond=lambda setting: (slowdown(setting, 0.7), working_w(setting))
    ):
        self.rate, self.service_s, self.respond, self._random = rate, service_s, respond, np.random.default_rng(seed)
        self.now_s, self.waiting, self.idle_w = 0, deque(), IDLE_W

    def arrivals(self, spread):
        count = self._random.poisson(self.rate(self.now_s))
        sizes = self._random.lognormal(-(spread**2) / 2, spread, count)
        return zip((self.now_s + np.sort(self._random.random(count))).tolist(), sizes.tolist(), strict=True)

    def second(self, setting):
        (slower, watts), at_s, busy_s, done_s = self.respond(setting), self.now_s, 0.0, []
        self.waiting.extend([came_s, size * self.service_s] for came_s, size in self.arrivals(0.35))
        self.now_s += 1
        while self.waiting and at_s < self.now_s:
            request = self.waiting[0]
            at_s = max(at_s, request[0])
            took_s = min(request[1] * slower, self.now_s - at_s)
            at_s, busy_s, request[1] = at_s + took_s, busy_s + took_s, request[1] - took_s / slower
            if request[1] < 1e-9:
                done_s.append(at_s - self.waiting.popleft()[0])
        counts = {"seconds": 1, "requests": len(done_s), "work": len(done_s), "latencies": {"e2e": histogram(done_s)}}
        return Traffic(
            **counts, joules=self.idle_w + busy_s * (watts - self.idle_w), busy_s=busy_s, memory_busy_s=0.3 * busy_s
        )


class Batcher(Queue):
    """A language model with continuous batching. A prompt follows the clock, and decoding hardly does."""

    shows_queue = True

    def __init__(self, rate, seed=0):
        super().__init__(rate, seed)
        self._running, self._at_s, self._stalled_s, self.prompt_s = [], 0.0, 0.0, 0.035

    def second(self, setting):
        self.waiting.extend(self.arrivals(0.5))
        self.now_s += 1
        first_s, gaps_s, batches, joules, busy_s = [], [], [], 0.0, 0.0
        while self._at_s < self.now_s and (self.waiting or self._running):
            if not self._running:
                self._at_s = max(self._at_s, self.waiting[0][0])
            if self.waiting and self.waiting[0][0] <= self._at_s and len(self._running) < 64:
                came_s, size = self.waiting.popleft()
                took_s, load = self.prompt_s * size * slowdown(setting, 0.95), 1.0
                first_s.append(self._at_s + took_s - came_s)
                self._stalled_s += took_s * bool(self._running)
                self._running.append(round(120 * size))
            else:
                step_s = (0.012 + 0.0002 * len(self._running)) * slowdown(setting, 0.2)
                until_s = min(self.now_s, self.waiting[0][0] if self.waiting else math.inf)
                steps = max(1, min(*self._running, math.ceil((until_s - self._at_s) / step_s)))
                took_s, load = steps * step_s, 0.65 + 0.003 * len(self._running)
                gaps_s += [step_s + self._stalled_s, step_s]
                batches += [len(self._running), (steps - 1) * len(self._running)]
                self._running, self._stalled_s = [left - steps for left in self._running if left > steps], 0.0
            self._at_s, busy_s = self._at_s + took_s, busy_s + took_s
            joules += took_s * load * (working_w(setting) - IDLE_W)
        latencies = {"ttft": histogram(first_s), "itl": histogram(gaps_s, batches)}
        counts = {"seconds": 1, "requests": len(first_s), "work": sum(batches), "latencies": latencies}
        return Traffic(**counts, joules=IDLE_W + joules, busy_s=busy_s, memory_busy_s=0.6 * busy_s)


def controller_for(*limits, space=SPACE):
    return Controller(space, limits_of(limits, has_named_metric=False), lambda level, setting: None)


def serve(server, seconds, controller=None, setting=None):
    """Yield each second's setting and traffic, under a controller or a fixed setting."""
    for _ in range(seconds):
        held = controller.setting if controller else setting or {}
        tick = server.second(held)
        yield held, tick
        if controller:
            controller.step(tick, len(server.waiting) if server.shows_queue else None, server.now_s)


def in_spans(seconds, limits, span_s=300):
    """Return the joules of some seconds, and for each five minutes whether they kept every limit."""
    joules, kept, late, counts = 0.0, [], np.zeros(len(limits)), np.zeros(len(limits))
    for number, (_, tick) in enumerate(seconds, 1):
        joules += tick.joules
        for i, limit in enumerate(limits):
            seen = tick.latencies[limit.kind]
            late[i] += seen.above[seen.edges_s.index(limit.limit_s)]
            counts[i] += seen.count
        if not number % span_s:
            kept.append(all(late <= [1 - limit.level for limit in limits] * counts))
            late, counts = 0 * late, 0 * counts
    return joules, np.array(kept)


def best_fixed(server, seconds, limits, kept_at_start):
    """Return the lowest clock that keeps the limits in 99% of the spans in which the start does, and its joules.

    It bisects. Where a clock is so low that joules rise again, any server here has long missed its limit.
    """
    settings, found = sorted(SPACE.settings, key=lambda each: each.get("gpu_clock_mhz", math.inf)), {}

    def keeps(setting):
        joules, kept = in_spans(serve(server(), seconds, setting=setting), limits)
        if is_kept := kept[kept_at_start].mean() >= 0.99:
            found[joules] = setting
        return is_kept

    keeps(settings[min(bisect_left(settings, True, key=keeps), len(settings) - 1)])
    return found[min(found)], min(found)
