"""Energy and counters of GPUs whose driver is slow to answer."""

import time
from statistics import pstdev
from types import SimpleNamespace

import pytest

from autotune.clock import Clock
from autotune.hardware import discovery
from autotune.hardware.inventory import Scope
from autotune.hardware.meters import CounterMeter
from autotune.measure.counters import CounterMeans
from autotune.measure.energy import EnergyLog
from autotune.measure.observer import Observer

CAPS_W = range(150, 501, 50)
SILENT_JOB = SimpleNamespace(start=lambda: None, poll=lambda: ([], None))


def eight_slow_gpus(host, one_at_a_time=False):
    for cap_w in CAPS_W:
        host.add().limit_mw = cap_w * 1000
    found = discovery.discover(Scope())
    host.call_us, host.one_at_a_time = 7000, one_at_a_time
    return found


@pytest.mark.parametrize("one_at_a_time", [False, True], ids=["parallel driver", "serial driver"])
def test_eight_gpus_with_slow_calls_give_the_right_watts(host, one_at_a_time):
    found = eight_slow_gpus(host, one_at_a_time)
    observer = Observer(SILENT_JOB, found.meters, found.gauges, Clock())
    observer.start()
    start_s = time.monotonic()
    while observer.energy.lagging(start_s + 3):
        assert time.monotonic() < start_s + 6
        observer.look()
    watts = [joules / 3 for joules in observer.energy.between(start_s, start_s + 3).values()]
    assert watts == pytest.approx(list(CAPS_W), rel=0.04)
    assert sum(watts) == pytest.approx(sum(CAPS_W), rel=0.025)
    assert min(len(trace.times_s) for trace in observer.energy.traces) >= 15  # the gauges left the polls their turn
    assert (0.012 if one_at_a_time else 0.003) < observer.energy.timing_error_s < 0.03
    assert [own["gpu_busy"] for own in observer.counters.by_gpu().values()] == pytest.approx([0.97] * 8)


def test_slow_gpus_are_read_side_by_side(host):
    found = eight_slow_gpus(host)
    energy, counters = EnergyLog(found.meters), CounterMeans(found.gauges)
    host.call_us = 50_000
    began_s = time.monotonic()
    energy.poll(began_s)
    polled_s = time.monotonic()
    counters.poll()
    assert polled_s - began_s < 0.3  # in turn, 0.4 s
    assert time.monotonic() - polled_s < 1  # in turn, 2 s


def log_of(polls_s):
    """Polls a counter of 200 W, which advances every 0.1 s, at these moments."""
    now = SimpleNamespace(s=0.0)
    log = EnergyLog([CounterMeter("gpu-0", "virtual", lambda: 1000 + 20 * int(now.s * 10), 0.1)])
    for now.s in polls_s:
        log.poll(now.s)
    return log


@pytest.mark.parametrize("gap_s", [0.013, 0.073, 0.237])
def test_the_stated_timing_error_is_the_real_one(gap_s):
    log = log_of(n * gap_s for n in range(1, 400))
    (trace,) = log.traces
    misses_s = [at_s - joules / 200 for at_s, joules in zip(trace.times_s, trace.joules, strict=True)]
    assert log.timing_error_s == pytest.approx(pstdev(misses_s), rel=0.15)
    assert log.between(1, 5)["gpu-0"] == pytest.approx(800, rel=0.03)


def test_one_late_poll_among_prompt_ones_places_no_tick():
    prompt_s = [0.005 + n / 100 for n in range(100)]
    log = log_of(at_s for at_s in prompt_s if not 0.36 < at_s < 0.59)
    assert log.traces[0].times_s == pytest.approx([0.1, 0.2, 0.3, 0.6, 0.7, 0.8, 0.9])
