from contextlib import contextmanager
from dataclasses import replace

import pytest

from autotune.experiments.techniques import TECHNIQUES, Comparison
from autotune.hardware.simulated import MODELS, Character
from autotune.job.target import Target
from autotune.runners.live import Limits
from autotune.runners.machine import Machine
from autotune.search.goal import Goal
from autotune.tuner.available import available_space
from tests.fakes.virtual import VirtualSystem, World

TARGET = Target(("true",))


def respond(setting):
    response = MODELS["xeon"].respond(setting, Character(compute_share=0.2))
    return response.time_ratio, response.watts["package-0"]


class CpuOnly(VirtualSystem):
    def discover(self, scope):
        return replace(super().discover(scope), meters=self.clock.meters("package-0"), gauges=[], gpus={})


class Xeon(Machine):
    """Its job is the world, in place of a process."""

    def __init__(self, world):
        self.world = world
        super().__init__(print, system=CpuOnly(world, MODELS["xeon"].ranges()))

    @contextmanager
    def launch(self, target):
        yield self.watch(self.world, 1)


def comparison_in(world, store):
    machine = Xeon(world)
    return Comparison(machine, available_space(machine, Goal(), None, print), Goal(), store, Limits(), print)


def test_each_technique_uses_its_own_knobs_and_an_interrupted_comparison_goes_on(store):
    def interrupt(setting, _):
        if "cpu_cap_w" in setting:
            raise KeyboardInterrupt

    world = World(respond)
    world.fate = interrupt
    with pytest.raises(KeyboardInterrupt):
        comparison_in(world, store).run(TARGET, {})
    comparison = comparison_in(World(respond), store)
    done = comparison.stored(TARGET)
    assert list(done) == ["frequency"]
    results = comparison.run(TARGET, done)
    assert tuple(results) == TECHNIQUES and results["frequency"] == done["frequency"]
    assert (list(results["frequency"].setting), list(results["cap"].setting)) == (["cpu_freq_mhz"], ["cpu_cap_w"])
    assert results["all"].change.edp.ratio < 0.85
    assert store.studies()[0].curve.points


def test_a_knob_that_the_firmware_locks_stops_no_later_technique_and_is_not_stored_as_no_gain(store):
    world = World(respond)
    world.locked_knobs = {"cpu_freq_mhz"}
    comparison = comparison_in(world, store)
    results = comparison.run(TARGET, {})
    assert [results[name].verdict for name in ("frequency", "cap", "all")] == ["advice", "change", "change"]
    assert "frequency" not in comparison.stored(TARGET)
