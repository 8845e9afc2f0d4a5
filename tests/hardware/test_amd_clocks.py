import os

from autotune.hardware import discovery
from autotune.hardware.inventory import Scope
from tests.fakes.amd import MODE, NAVI31, AmdGpus, ClockRangeKernel


def clocks():
    return [knob for knob in discovery.discover(Scope()).knobs if knob.name == "gpu_clock_mhz"]


def test_an_instinct_takes_a_ceiling_which_a_later_process_can_undo(sysfs, monkeypatch):
    device = AmdGpus(sysfs).add(0x10)
    kernel = ClockRangeKernel(device)
    monkeypatch.setattr(os, "write", kernel.write)
    (clock,) = clocks()
    old = clock.read()
    assert (clock.range.values[0], clock.range.start) == (510, 2100)
    for mhz in (1500, 510):
        clock.write(mhz)
        assert kernel.ceiling_mhz == mhz
    (later,) = clocks()
    assert later.accepts(old)
    later.restore(old)
    assert (kernel.ceiling_mhz, (device / MODE).read_text()) == (2100, "auto\n")


def test_a_radeons_overdrive_table_is_left_alone(sysfs):
    AmdGpus(sysfs).add(0x10, chip=NAVI31)
    assert not clocks()
