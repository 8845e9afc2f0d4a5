"""What every knob and every meter must do, whatever its driver."""

import pytest

from autotune.hardware import machine
from autotune.hardware.guard.client import Guard
from autotune.hardware.inventory import Scope
from autotune.hardware.knobs import Refused

KNOBS = ["gpu_cap_w", "gpu_clock_mhz", "gpu_mem_clock_mhz", "cpu_freq_mhz", "cpu_governor", "cpu_cap_w", "dram_cap_w"]


@pytest.fixture
def everything(host, sysfs):
    card = host.add("RTX 3090")
    sysfs.policy()
    sysfs.zone()
    sysfs.zone("0:0", "dram")
    return machine.discover(Scope()), lambda: (card.state, sysfs.snapshot()), card


def test_the_list_holds_every_knob_that_is_found(everything):
    assert {knob.name for knob in everything[0].knobs} == set(KNOBS)


@pytest.mark.parametrize("name", KNOBS)
def test_a_knob_changes_the_machine_and_puts_it_back(everything, name):
    found, state, _ = everything
    before = state()
    for knob in (knob for knob in found.knobs if knob.name == name):
        old = knob.read()
        knob.probe()
        assert state() == before
        assert knob.range.start in knob.range
        assert knob.accepts(old) and not knob.accepts([*old, "../x"])
        for value in [value for value in knob.range.values if value != knob.range.start][::3]:
            knob.write(value)
            assert state() != before
            assert knob.read() != old or not knob.readable
        knob.restore(old)
        assert state() == before


def test_read_only_blocks_every_setter(everything, monkeypatch):
    found, state, card = everything
    monkeypatch.setenv("AUTOTUNE_READ_ONLY", "1")
    before = state()
    for knob in found.knobs:
        for setter, arguments in (
            (knob.probe, []),
            (knob.write, [knob.range.values[0]]),
            (knob.restore, [knob.read()]),
        ):
            with pytest.raises(Refused, match="READ_ONLY"):
                setter(*arguments)
    with pytest.raises(Refused):
        Guard()
    assert (state(), card.writes) == (before, 0)


def test_meters_are_distinct_and_never_run_backwards(everything):
    meters = everything[0].meters
    assert len({meter.domain for meter in meters}) == len(meters) >= 3
    for meter in meters:
        readings = [meter.read() for _ in range(5)]
        assert readings == sorted(readings)
