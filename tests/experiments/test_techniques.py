from contextlib import contextmanager

import pytest

from autotune.experiments.techniques import TECHNIQUES, Comparison
from autotune.hardware.simulated import MODELS, Character
from autotune.job.target import Target
from autotune.runners.live import Limits
from autotune.search.goal import Goal
from autotune.tuner.available import available_space
from tests.fakes.virtual import VirtualMachine, World


class Xeon(VirtualMachine):
    def __init__(self):
        def respond(setting):
            response = MODELS["xeon"].respond(setting, Character(compute_share=0.2))
            return response.time_ratio, response.watts["package-0"]

        super().__init__(World(respond), MODELS["xeon"].ranges())

    @contextmanager
    def launch(self, target):
        yield self.world.observer(domain="package-0")


def test_each_technique_uses_its_own_knobs_and_an_interrupted_comparison_goes_on(store):
    machine, target = Xeon(), Target(("true",))
    comparison = Comparison(machine, available_space(machine, Goal(), None, print), Goal(), store, Limits(), print)

    def interrupt(setting, _):
        if "cpu_cap_w" in setting:
            raise KeyboardInterrupt

    machine.world.fate = interrupt
    with pytest.raises(KeyboardInterrupt):
        comparison.run(target, {})
    done = comparison.stored(target)
    assert list(done) == ["frequency"]
    machine.world = Xeon().world
    results = comparison.run(target, done)
    assert tuple(results) == TECHNIQUES and results["frequency"] == done["frequency"]
    assert (list(results["frequency"].setting), list(results["cap"].setting)) == (["cpu_freq_mhz"], ["cpu_cap_w"])
    assert results["all"].change.edp.ratio < 0.85
    assert store.studies()[0].curve.points
