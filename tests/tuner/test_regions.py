import json
import sys

import pytest

from autotune.job.listener import Event
from tests.cli.test_use import save  # noqa: F401
from tests.conftest import FAKES, cli, cli_json
from tests.fakes.virtual import World, tune_in

PHASES = {"compute": 1.0, "memory": 0.05}


class TwoPhases(World):
    """A step is a phase that follows the clock and one that hardly does. A switch acts at once, within a phase."""

    def __init__(self, phase_s):
        super().__init__(self.power_and_pace, step_s=1e9)
        self.phase_s, self.phase, self.left_s = phase_s, "compute", phase_s

    def power_and_pace(self, setting):
        speed, share = setting.get("gpu_clock_mhz", 1410) / 1410, PHASES[self.phase]
        return 1 - share + share / speed, 100 + 200 * speed**2

    def start(self):
        super().start()
        self._events.append(Event(1, "enter", self.time_s, self.phase))

    def sleep(self, seconds):
        while (slowdown := self.respond(self.setting)[0]) * self.left_s <= seconds:
            super().sleep(took_s := slowdown * self.left_s)
            left, self.phase = self.phase, "memory" if self.phase == "compute" else "compute"
            seconds, self.left_s = seconds - took_s, self.phase_s * self._random.lognormvariate(0, 0.005)
            kinds = [("leave", left), *[("step", 1)] * (left == "memory"), ("enter", self.phase)]
            self._events += [Event(1, kind, self.time_s, detail) for kind, detail in kinds]
        super().sleep(seconds)
        self.left_s -= seconds / slowdown


def test_long_regions_get_settings_that_beat_the_best_single_one(store):
    result = tune_in(TwoPhases(2.0), store)
    clocks = {name: setting.get("gpu_clock_mhz", 1410) for name, setting in result.regions.items()}
    assert clocks["memory"] < 800 < 1100 < clocks["compute"]
    assert result.regions_change.edp.high < 0.9


def test_millisecond_regions_are_not_switched(store):
    result = tune_in(TwoPhases(0.005), store)
    assert result.regions == {} and "repay a switch" in " ".join(result.notes)


SCRIPT = f"""
import os, sys, time, autotune
sys.path.append({str(FAKES)!r})
from gpus import Host

@autotune.region("inner")
def inner(): time.sleep(0.2)

for name in ("a", "b", "a"):
    with autotune.region(name):
        inner(); time.sleep(0.4)
        print(Host.at(os.environ["FAKE_NVML"]).cards[0].limit_mw // 1000)
"""


def test_nested_regions_are_measured(card, tmp_path):
    (tmp_path / "job.py").write_text(SCRIPT)
    regions = cli_json("measure", "job.py")["regions"]
    assert {name: own["visits"] for name, own in regions.items()} == {"a": 2, "a/inner": 2, "b": 1, "b/inner": 1}
    assert regions["a"]["time_s"] >= 1.2 > regions["a/inner"]["time_s"] >= 0.4
    assert regions["a"]["energy_j"] / regions["a"]["time_s"] == pytest.approx(500, rel=0.08)
    assert regions["a"]["counters"]["gpu_busy"] == pytest.approx(0.97)


def test_exec_follows_the_regions(save, tmp_path):  # noqa: F811
    (tmp_path / "job.py").write_text(SCRIPT)
    plan = save(regions={"b": {"gpu_cap_w": 150}})
    assert list(map(json.loads, cli("exec", plan, "--", sys.executable, "job.py").stdout.split())) == [250, 150, 250]
