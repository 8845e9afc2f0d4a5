"""A clock lock cannot be read, so the clocks that are seen must tell of one."""

import pytest

from autotune.measure.counters import CounterMeans
from autotune.measure.reading import Reading
from autotune.runners.machine import Machine
from autotune.tuner.available import suspected_locks

IDLE, BUSY = {"busy_percent": 0}, {"busy_percent": 97}


@pytest.mark.parametrize(
    ("model", "first", "loaded", "locked"),
    [
        pytest.param("RTX 4080", BUSY | {"seen_mhz": 2805}, {}, False, id="unlocked, first seen under load"),
        pytest.param("RTX 4080", IDLE | {"seen_mhz": 2805, "foreign_pid": 9}, BUSY, False, id="between two steps"),
        pytest.param("RTX 4080", IDLE | {"seen_mhz": 210}, BUSY | {"seen_mhz": 2805}, False, id="unlocked"),
        pytest.param("RTX 4080", IDLE | {"seen_mhz": 2805}, BUSY, True, id="pinned"),
        pytest.param("RTX 4080", IDLE | {"seen_mhz": 210}, BUSY | {"seen_mhz": 1500}, True, id="210 to 1500"),
        pytest.param("RTX 4080", BUSY | {"seen_mhz": 1500}, {}, True, id="a ceiling, first seen under load"),
        pytest.param("RTX 4080", IDLE, {"busy_percent": 20, "seen_mhz": 1500}, False, id="a light load"),
        pytest.param("A100-SXM4-80GB", IDLE | {"seen_mhz": 1350}, BUSY, True, id="pinned just below the top"),
        pytest.param("RTX 3090", IDLE | {"memory_lock_mhz": 9501}, BUSY, False, id="memory, just after a job"),
        pytest.param("A100-SXM4-80GB", IDLE, BUSY | {"seen_mhz": 1200}, True, id="a server card's ceiling"),
        pytest.param("A100-SXM4-80GB", IDLE, BUSY | {"seen_mhz": 1275}, False, id="its default application clock"),
        pytest.param("A100-SXM4-80GB", IDLE, BUSY | {"seen_mhz": 900, "reasons": 0x4}, False, id="under a cap"),
        pytest.param("A100-SXM4-80GB", IDLE, BUSY | {"seen_mhz": 700, "reasons": 0x88}, False, id="the power brake"),
    ],
)
def test_each_gpu_is_judged_by_its_own_clocks(host, model, first, loaded, locked):
    def show(fields):
        for name, value in fields.items():
            setattr(card, name, value)

    host.add("H100 80GB HBM3")
    card = host.add(model)
    show(first)
    with Machine(print, guarded=False) as machine:
        show(loaded)
        counters = CounterMeans(machine.found.gauges)
        counters.poll()
        assert suspected_locks(machine, Reading(1, {}, counters=counters.means())) == ["gpu_clock_mhz"] * locked
