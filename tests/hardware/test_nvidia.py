import time

import pynvml
import pytest

from autotune.hardware import discovery
from autotune.hardware.drivers import nvml, powercap
from autotune.hardware.inventory import Scope
from autotune.hardware.knobs import KnobRefusedError
from autotune.hardware.meters import CounterJumpedError, CounterMeter, PowerMeter


def discover(gpus=None):
    return discovery.discover(Scope(gpus))


@pytest.mark.parametrize(
    ("variable", "chosen"),
    [(None, [0, 1, 2]), ("", []), ("2,0", [2, 0]), ("0,2,-1,1", [0, 2]), ("1,1", []), ("7", []), ("MIG-1a2b", [])],
)
def test_visible_devices_are_read_as_cuda_does(host, variable, chosen):
    uuids = [host.add().uuid.decode() for _ in range(3)]
    assert list(discover(variable).gpus) == [uuids[i] for i in chosen]


def test_a_uuid_prefix_names_a_gpu(host):
    second = [host.add().uuid.decode() for _ in range(2)][1]
    assert list(discover(second[:12]).gpus) == [second]


@pytest.mark.parametrize(
    ("model", "knobs"),
    [
        ("A100-SXM4-80GB", {"gpu_cap_w", "gpu_clock_mhz"}),
        ("H100 80GB HBM3", {"gpu_cap_w", "gpu_clock_mhz"}),
        ("RTX 3090", {"gpu_cap_w", "gpu_clock_mhz", "gpu_mem_clock_mhz"}),
        ("Tesla T4", {"gpu_cap_w", "gpu_clock_mhz"}),
        ("Quadro P2000", set()),
    ],
)
def test_each_card_offers_what_it_can_and_explains_the_rest(host, model, knobs):
    host.add(model)
    found = discover()
    assert found.ranges().keys() == knobs
    assert {gap.name for gap in found.gaps} >= {"gpu_cap_w", "gpu_clock_mhz", "gpu_mem_clock_mhz"} - knobs


def test_a_memory_clock_that_limits_the_core_is_not_offered(host):
    host.add("RTX 3090")
    assert discover().ranges()["gpu_mem_clock_mhz"].values == (810, 5001, 9501, 9751)


def test_discovery_writes_nothing(card):
    assert discover().knobs
    assert card.writes == 0


@pytest.mark.parametrize("code", [3, 13, 27])
def test_power_is_integrated_where_the_counter_fails(host, card, code):
    host.fail(GetTotalEnergyConsumption=code)
    assert [meter.method for meter in discover().meters] == ["NVML power, integrated"]


def test_power_is_integrated_where_the_counter_reads_zero(card, monkeypatch):
    monkeypatch.setattr(pynvml, "nvmlDeviceGetTotalEnergyConsumption", lambda _: 0)
    assert [meter.method for meter in discover().meters] == ["NVML power, integrated"]


def test_a_card_without_any_sensor_has_no_meter_rather_than_zero(host, card):
    host.fail(GetTotalEnergyConsumption=3, GetPowerUsage=3, GetFieldValues=13)
    found = discover()
    assert not found.meters
    assert "gpu_energy" in {gap.name for gap in found.gaps}


def test_a_missing_symbol_is_an_absent_answer(card):
    assert nvml.all_gpus()[0].get("FanSpeed") is None


def test_an_old_driver_lists_processes_by_the_older_call(host, card):
    card.foreign_pid = 77
    host.fail(GetComputeRunningProcesses_v3=13)
    assert nvml.all_gpus()[0].processes() == [77]
    host.fail(GetComputeRunningProcesses_v3=13, GetComputeRunningProcesses_v2=13)
    assert "gpu_processes" not in discover().gauges[0]()


def fail(*_):
    raise RuntimeError("unforeseen")


def test_whatever_one_getter_raises_the_rest_of_the_machine_is_found_and_read(host, sysfs, monkeypatch):
    host.add("H100 80GB HBM3")
    sysfs.zone()
    called, call = set(), nvml._call
    monkeypatch.setattr(nvml, "_call", lambda name, *args: called.add(name) or call(name, *args))

    def use_all():
        found = discovery.discover(Scope.of_this_process())
        assert "cpu_cap_w" in found.ranges() and "package-0" in [meter.domain for meter in found.meters]
        assert not [text for text in (*found.notes, *(gap.reason for gap in found.gaps)) if "failed" in text]
        return [read() for read in (*found.gauges, *found.tenants.values(), *(meter.read for meter in found.meters))]

    use_all()
    assert len(called) > 15
    for name in sorted(called):
        with monkeypatch.context() as broken:
            broken.setattr(pynvml, name, fail)
            use_all()


def test_a_driver_that_fails_costs_only_its_own_devices(card, sysfs, monkeypatch):
    sysfs.zone()
    monkeypatch.setattr(powercap, "zones", fail)
    found = discover()
    assert ([meter.domain for meter in found.meters], list(found.ranges())) == (
        ["gpu-0"],
        ["gpu_clock_mhz", "gpu_cap_w"],
    )
    assert "powercap driver failed" in found.notes[0]
    assert "unforeseen" in next(gap.reason for gap in found.gaps if gap.name == "cpu_cap_w")


def test_a_meter_that_raises_has_no_reading():
    assert [meter.read() for meter in (CounterMeter("gpu-0", "", fail, 0.1), PowerMeter("gpu-0", "", fail))] == [
        None
    ] * 2


def test_a_card_that_lists_no_clocks_and_has_no_cap_can_still_be_locked(host, card):
    card.top_mhz = 3003
    lacking = {"GetSupportedMemoryClocks": 3, "GetPowerManagementLimit": 3}
    host.fail(**lacking)
    (lock,) = discover().knobs
    lock.write(lock.range.nearest(2000))
    assert (lock.name, lock.range.start, card.lock_mhz) == ("gpu_clock_mhz", 3003, 2010)
    host.fail(**lacking, SetPersistenceMode=4)
    with pytest.raises(KnobRefusedError, match="sudo"):
        lock.probe()


def test_power_is_asked_for_at_a_limited_rate_and_zeros_are_passed_over():
    now, answers = [0.0], iter([100, 0, 100, 100])
    meter = PowerMeter("gpu-0", "test", lambda: next(answers), lambda: now[0])
    for now[0] in (i * 0.01 for i in range(24)):
        joules = meter.read()
    assert joules == pytest.approx(100 * 0.19, abs=2)


def test_a_counter_that_falls_without_a_range_invalidates_the_interval():
    answers = iter([4000, 0.01, 5.01])
    meter = CounterMeter("package-0", "test", lambda: next(answers), 0.01)
    meter.read()
    with pytest.raises(CounterJumpedError):
        meter.read()
    assert meter.read() == pytest.approx(5)


def test_counters_of_any_card(host, card):
    card.reasons = 0x4
    host.fail(GetCurrentClocksEventReasons=13)
    assert discover().gauges[0]() == {
        "gpu_busy": 0.97,
        "mem_busy": 0.35,
        "gpu_clock_seen_mhz": 1410,
        "gpu_mem_clock_seen_mhz": 1593,
        "gpu_processes": 0,
        "gpu_power_throttled": 1,
        "gpu_thermal_throttled": 0,
        "gpu_power_braked": 0,
        "gpu_hardware_slowed": 0,
    }


@pytest.mark.parametrize(
    ("bits", "shown"),
    [
        (0x20, {"gpu_thermal_throttled"}),
        (0x48, {"gpu_thermal_throttled", "gpu_hardware_slowed"}),
        (0x88, {"gpu_power_braked", "gpu_hardware_slowed"}),
        (0x08, {"gpu_hardware_slowed"}),
    ],
)
def test_only_heat_is_reported_as_heat(card, bits, shown):
    card.reasons = bits
    assert {name for name, value in discover().gauges[0]().items() if value == 1} == shown


def test_gpm_counters_need_two_samples_and_skip_unsupported_metrics(host):
    host.add("H100 80GB HBM3")
    gauge = discover().gauges[0]
    assert "sm_active" not in gauge()
    time.sleep(0.12)
    counters = gauge()
    assert (counters["sm_active"], counters["dram_active"]) == (0.1, 0.5)
    assert "fp64_active" not in counters
