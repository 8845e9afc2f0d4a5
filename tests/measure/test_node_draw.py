import math
import os

import pytest

from tests.fakes.node import AwkwardMeter, Node

METERS = {
    "ordinary": {},
    "noiseless": {"noise_w": 0},
    "prompt": {"lag_s": 0},
    "instantaneous": {"window_s": 0.05, "lag_s": 0.23},
    "sliding": {"refresh_s": 0.1},
}


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("kind", METERS)
def test_the_rest_is_known_in_four_seconds_and_stays_right_in_a_search(kind, seed):
    node = Node(AwkwardMeter(**METERS[kind]), seed=seed)
    node.run(1)
    assert node.draw.pending and node.draw.share_w() is None and math.isinf(node.draw.error_w())
    node.run(3)
    assert not node.draw.pending and node.draw.trouble is None
    shares_w = [node.draw.share_w(), *node.search(20)]
    assert shares_w == pytest.approx([180] * len(shares_w), abs=5)
    assert abs(shares_w[-1] - 180) < 3 * node.draw.error_w() < 9


@pytest.mark.parametrize("awkward", [{"lag_s": 2.6}, {"window_s": 3}, {"refresh_s": 5}, {"noise_w": 8}])
@pytest.mark.parametrize("seed", range(3))
def test_timing_that_the_meter_does_not_state_is_learnt(awkward, seed):
    node = Node(AwkwardMeter(**awkward), seed=seed)
    node.run(6.1)
    assert not node.draw.pending
    assert node.search(40)[-1] == pytest.approx(180, abs=5)


def test_a_meter_that_averages_over_minutes_is_not_waited_for():
    node = Node(AwkwardMeter(interval_s=120, refresh_s=10))
    node.run(1)
    assert not node.draw.pending
    assert not any(node.search(110)) and "122 s" in node.draw.trouble
    assert node.search(50)[-1] == pytest.approx(180, abs=5)


def test_the_rest_of_an_idle_start_up_is_not_taken_for_the_jobs():
    node = Node(AwkwardMeter(), rest_w=130)
    node.watts["gpu0"] = 55
    node.run(30)
    node.watts["gpu0"], node.rest_w = 320, 180
    node.run(5)
    assert node.draw.share_w() == pytest.approx(180, abs=5)


def test_a_wild_reading_is_ignored():
    node = Node(AwkwardMeter())
    node.search(6)
    node.meter.distort = lambda watts: 9000
    node.run(1)
    node.meter.distort = lambda watts: watts
    assert node.search(2)[0] == pytest.approx(180, abs=5)


@pytest.mark.parametrize(
    ("meter", "cause"),
    [
        ({"distort": lambda watts: watts - 250}, "less than the metered parts"),
        ({"distort": lambda watts: 600, "noise_w": 0}, "stuck at 600 W"),
        ({"distort": lambda watts: 600}, "does not rise and fall"),
    ],
)
def test_an_implausible_meter_gives_no_estimate(meter, cause):
    node = Node(AwkwardMeter(**meter))
    node.run(4)
    assert node.search(30)[-1] is None
    assert cause in node.draw.trouble and "--static-power" in node.draw.trouble and not node.draw.pending


def test_a_steady_job_does_not_make_a_meter_stuck():
    node = Node(AwkwardMeter(noise_w=0))
    node.run(40)
    assert node.draw.share_w() == pytest.approx(180, abs=1)


def test_a_silent_meter_is_waited_for_only_briefly_and_a_failed_one_not_at_all():
    silent, failed = Node(AwkwardMeter()), Node(AwkwardMeter())
    silent.meter.read = lambda: None
    failed.meter.trouble = "The login was refused."
    silent.run(5)
    failed.run(0.1)
    assert silent.draw.pending and not failed.draw.pending and failed.draw.trouble == "The login was refused."
    silent.run(1.2)
    assert not silent.draw.pending and "no reading" in silent.draw.trouble


def test_what_was_learnt_outlasts_a_failure_of_the_meter_and_a_gap_in_polling():
    node = Node(AwkwardMeter())
    node.search(10)
    node.meter.trouble = "It cannot be reached."
    assert node.search(15)[-1] == pytest.approx(180, abs=3)
    node.meter.trouble = None
    node.watts["gpu0"] = 55
    node.run(20, polled=False)
    assert node.search(5)[-1] == pytest.approx(180, abs=3)


def test_a_counter_that_jumps_is_not_counted():
    node = Node(AwkwardMeter())
    node.run(1)
    node.used_j["gpu0"] += 1e6
    node.run(5)
    assert node.draw.share_w() == pytest.approx(180, abs=3)


def test_idle_gpus_join_the_rest_when_they_are_dropped():
    node = Node(AwkwardMeter(), gpus=4)
    node.run(10)
    node.energy.traces = node.energy.traces[:2]
    node.run(0.1)
    assert node.draw.pending and node.draw.share_w() is None
    node.run(4)
    assert node.draw.share_w() == pytest.approx(180 + 3 * 55, abs=4)


@pytest.mark.parametrize(("slurm_cpus", "share"), [(None, 2 / 5), ("64", 2 / 5), ("16", 1 / 4)])
def test_the_rest_is_shared_by_busy_gpus_or_by_slurms_cpus(monkeypatch, slurm_cpus, share):
    monkeypatch.setattr(os, "cpu_count", lambda: 64)
    if slurm_cpus:
        monkeypatch.setenv("SLURM_JOB_ID", "7")
        monkeypatch.setenv("SLURM_CPUS_ON_NODE", slurm_cpus)
    node = Node(AwkwardMeter(), gpus=2)
    node.neighbours = (3, 900.0)
    node.run(8)
    node.neighbours = (3, 500.0)
    assert node.search(10)[-1] == pytest.approx(180 * share, abs=2)
