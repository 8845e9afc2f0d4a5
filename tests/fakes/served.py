"""A server of tests/fakes/traffic.py as a machine, a clock and a source of metrics, under the real follower."""

import math
from collections import Counter

from autotune.hardware.meters import CounterMeter
from autotune.serving.follower import Follower
from autotune.serving.metrics import Metrics
from autotune.serving.options import Options
from autotune.serving.watch import Watch
from tests.fakes.traffic import CLOCKS, IDLE_W
from tests.fakes.virtual import machine_in

NAMES = {
    "e2e": "vllm_e2e_request_latency_seconds",
    "ttft": "vllm_time_to_first_token_seconds",
    "itl": "vllm_inter_token_latency_seconds",
}
MODEL = frozenset({("model_name", "llama")})


class ServedWorld:
    trouble = "No metrics come."

    def __init__(self, server):
        self.server, self.setting, self.tried, self.held = server, {}, [], []
        self.locked_knobs, self.reason_lost, self.said = set(), None, []
        self.is_down = self.is_frozen = self.is_empty = self.gpu_reads_idle = self.has_dead_meter = False
        self.refresh_s = 1
        self.totals, self.joules = Counter(), 1000.0
        self._polls, self._scrape, self._last, self._busy = 0, None, None, 0.0

    def now(self):
        return self._polls / 10

    def sleep(self, seconds):
        self._polls, self.joules = self._polls + 1, self.joules + IDLE_W / 10
        if not self._polls % 10:
            self._serve(self.server.second(self.setting))

    def _serve(self, tick):
        self.held.append(self.setting)
        self.joules, self._busy = self.joules + tick.joules - IDLE_W, tick.busy_s
        for kind, seen in {} if self.is_frozen else tick.latencies.items():
            self.totals[f"{NAMES[kind]}_sum", MODEL] += seen.sum_s
            for edge_s, above in zip((*seen.edges_s, math.inf), (*seen.above, 0), strict=True):
                self.totals[f"{NAMES[kind]}_bucket", MODEL | {("le", str(edge_s))}] += seen.count - above
        if len(self.held) % self.refresh_s and self._last:
            self._scrape = self._last
            return
        self._scrape = self._last = {}
        for (name, labels), value in self.totals.items():
            self._scrape.setdefault(name, {})[labels] = value

    def take(self):
        scrape, self._scrape = self._scrape, None
        return None if self.is_down else {} if self.is_empty and scrape else scrape

    def meters(self):
        return [CounterMeter("gpu-0", "virtual", lambda: None if self.has_dead_meter else self.joules, 0.1)]

    def gauge(self):
        return {"gpu_busy": 0 if self.gpu_reads_idle else self._busy}

    def follow(self, store, seconds, *limits, events=None, ranges=None, has_crashed=False, **options):
        """Run a follower for some time. `events` holds, by second, attributes of this world to set."""
        options = Options(metrics="localhost:1", max_latency=list(limits), **options)
        machine, events = machine_in(self, ranges or {"gpu_clock_mhz": CLOCKS}), dict(events or {})
        watch = Watch(self, Metrics(options.selector), options.limits, self)
        self.follower = Follower(machine, watch, options, self.said.append, self)
        self.shown = []
        self.follower.show = self.shown.append

        def is_over():
            vars(self).update(events.pop(self.now(), {}))
            return self.now() >= seconds

        with machine:
            self.follower.run(store, is_over)
        return self.follower.finish(has_crashed=has_crashed)
