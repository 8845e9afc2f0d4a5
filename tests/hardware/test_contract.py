"""What every knob and every meter must do, whatever its driver."""

import pytest

from autotune.hardware import discovery
from autotune.hardware.guard.client import Guard
from autotune.hardware.inventory import Scope
from autotune.hardware.knobs import SPECS, KnobRefusedError

KNOBS = [name for name, spec in SPECS.items() if spec.discover]


def equip(vendor, host, sysfs):
    if vendor == "amd":
        sysfs.amd_machine()
    else:
        host.add("RTX 3090")
        sysfs.intel_machine()
    return discovery.discover(Scope()), lambda: (host.cards[0].state, sysfs.snapshot()), host.cards[0]


@pytest.fixture(params=["intel and nvidia", "amd"])
def everything(request, host, sysfs):
    return equip(request.param, host, sysfs)


@pytest.mark.parametrize(
    ("vendor", "lacks"), [("intel", ()), ("amd", ("gpu_mem_clock_mhz", "dram_cap_w", "cpu_uncore_mhz"))]
)
def test_every_knob_is_found(vendor, lacks, host, sysfs):
    assert {knob.name for knob in equip(vendor, host, sysfs)[0].knobs} == set(KNOBS) - set(lacks)


def test_a_knob_changes_the_machine_and_puts_it_back(everything):
    found, state, _ = everything
    before = state()
    for knob in found.knobs:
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
            with pytest.raises(KnobRefusedError, match="READ_ONLY"):
                setter(*arguments)
    with pytest.raises(KnobRefusedError):
        Guard()
    assert (state(), card.writes) == (before, 0)


def test_meters_are_distinct_and_never_run_backwards(everything):
    meters = everything[0].meters
    assert len({meter.domain for meter in meters}) == len(meters) >= 2
    for meter in meters:
        readings = [meter.read() for _ in range(5)]
        assert readings == sorted(readings)
