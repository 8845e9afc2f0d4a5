"""Machines whose sensors overlap, or cover more than one device: every joule counts once, or its GPU is named."""

import pytest

from autotune.hardware import discovery
from autotune.hardware.inventory import Scope
from autotune.runners.machine import Machine
from tests.fakes import rails
from tests.fakes.amd import MI300A, AmdGpus


@pytest.fixture
def amd(sysfs):
    return AmdGpus(sysfs)


def discover(gpus=None, cpus=None):
    return discovery.discover(Scope(gpus, cpus))


def domains(found):
    return [meter.domain for meter in found.meters]


def watts(found):
    """Return what each meter integrates at this moment."""
    return pytest.approx({meter.domain: getattr(meter, "_meter", meter)._read_w() for meter in found.meters})


def test_an_apus_socket_is_counted_once_with_or_without_rapl(amd, sysfs):
    amd.add_apu(45)
    assert watts(discover()) == {"package-0": 45}
    sysfs.zone(limits=False)
    found = discover()
    assert [(meter.domain, meter.method) for meter in found.meters] == [("package-0", "powercap")]
    assert not found.warnings() and "gpu_energy" not in [gap.name for gap in found.gaps]


def test_an_apus_meter_stays_when_the_job_keeps_to_another_card(amd):
    amd.add_apu()
    card = amd.add(0x03)
    assert sorted(domains(discover().with_gpus([card.name]))) == ["gpu-0", "package-0"]


def test_an_mi300a_holds_its_cpu(amd, sysfs):
    sysfs.zone(limits=False)
    amd.add(0x01, 400, MI300A)
    assert domains(discover()) == ["gpu-0"]


def test_an_mi250_is_metered_once_and_capped_only_when_the_job_has_both_dies(amd):
    first, second = amd.add_mi250()
    both = discover()
    assert (domains(both), both.warnings()) == (["gpu-0"], []) and "gpu_cap_w" in both.ranges()
    for found, other in (
        (discover("0"), second),
        (both.with_gpus([first.name]), second),
        (both.with_gpus([second.name]), first),
    ):
        assert (domains(found), list(found.ranges())) == (["gpu-0"], ["gpu_clock_mhz"])
        assert f"also counts the die {other.name}" in found.warnings()[0]


def test_the_second_die_of_an_mi250_alone_is_named_as_unmetered(amd):
    _, second = amd.add_mi250()
    found = discover("1")
    assert not found.meters and f"{second.name} (AMD GPU 0x7408) has no meter" in found.warnings()[0]
    assert "second die" in next(gap.reason for gap in found.gaps if gap.name == "gpu_energy")


def test_the_partitions_of_a_card_share_one_meter_and_are_not_tuned(amd):
    amd.add(0x10, partitions=4)
    found = discover("1,2")
    assert (domains(found), found.knobs) == (["gpu-0"], [])
    assert "partitions" in found.warnings()[0]


def test_a_task_without_cpus_has_only_its_gpus(card, sysfs):
    sysfs.intel_machine()
    found = discover(cpus=[])
    assert (domains(found), list(found.ranges())) == (["gpu-0"], ["gpu_clock_mhz", "gpu_cap_w"])


@pytest.mark.parametrize(
    ("monitors", "expected"),
    [
        ([{"VDD_IN": 12, "VDD_CPU_GPU_CV": 6, "VDD_SOC": 2}], {"package-0": 12}),
        (
            [{"VDD_GPU_SOC": 30, "VDD_CPU_CV": 0, "VIN_SYS_5V0": 8}, {"NC": 0, "VDDQ_VDD2_1V8AO": 3}],
            {"gpu-0": 30, "package-0": 0, "board": 8},
        ),
        (
            [{"GPU": 9, "CPU": 4, "SOC": 3}, {"CV": 0, "VDDRQ": 2, "SYS5V": 3}],
            {"gpu-0": 9, "package-0": 7, "dram-0": 2, "board": 3},
        ),
        ([{"12V": 50, "CPU": 20}], {}),
    ],
)
def test_a_jetsons_rails_are_summed_without_overlap(host, card, sysfs, monitors, expected):
    host.fail(GetTotalEnergyConsumption=3, GetPowerUsage=3, GetFieldValues=3)
    rails.jetson(sysfs, *monitors)
    found = discover()
    assert watts(found) == expected
    assert bool(found.warnings()) == (not expected)


def test_a_jetsons_gpu_that_nvml_meters_is_not_counted_again(card, sysfs):
    rails.jetson(sysfs, {"VDD_GPU": 30, "VDD_CPU_SOC_MSS": 10, "VIN_SYS_5V0": 8})
    found = discover()
    assert domains(found) == ["gpu-0", "package-0", "board"] and "NVML" in found.meters[0].method


def test_grace_is_counted_beside_its_gpu_and_not_through_the_module(card, sysfs):
    card.module_w = 150
    rails.grace(sysfs, Module=650, Grace=150, CPU=100, SysIO=5)
    assert watts(discover()) == {"gpu-0": 500, "package-0": 150}


def test_only_the_jobs_grace_sockets_count(sysfs):
    rails.grace(sysfs, 0, CPU=100, Grace=150)
    rails.grace(sysfs, 1, CPU=80)
    assert watts(discover(cpus=[1])) == {"package-1": 80}


def test_a_setting_settles_until_graces_mean_holds_nothing_older(sysfs):
    rails.grace(sysfs, Grace=150)
    with Machine(print, guarded=False) as machine:
        assert machine.apply({"cpu_cores": 1}) > 2
        assert machine.node_meter() is None
