"""The job's GPUs are those that CUDA or ROCm would give it."""

import os
import shutil

import pytest

from autotune.hardware import discovery, visible_gpus
from autotune.hardware.guard.client import Guard
from autotune.hardware.inventory import UNKNOWN_GPUS, Scope
from tests.fakes.amd import AmdGpus

SHORT = {"ROCR": "ROCR_VISIBLE_DEVICES", "HIP": "HIP_VISIBLE_DEVICES", "CUDA": "CUDA_VISIBLE_DEVICES"}
PROLOG = {"SLURM_JOB_ID": "7", "SLURM_SCRIPT_CONTEXT": "prolog_slurmd"}


@pytest.fixture
def found_with(monkeypatch):
    def discover(**variables):
        with monkeypatch.context() as changed:
            for name, value in variables.items():
                changed.setenv(SHORT.get(name, name), value)
            return discovery.discover(Scope.of_this_process())

    return discover


@pytest.fixture
def amd(sysfs):
    return AmdGpus(sysfs)


@pytest.fixture
def libcuda(nvml_folder, tmp_path, monkeypatch):
    (tmp_path / "libcuda.so.1").symlink_to(nvml_folder / "libnvidia-ml.so.1")
    monkeypatch.setenv("LD_LIBRARY_PATH", str(tmp_path), prepend=os.pathsep)


def uuids(*cards):
    return [card.uuid.decode() for card in cards]


def is_unknown(found):
    return not found.gpus and not found.knobs and "cannot be known" in found.warnings()[0]


def test_among_unequal_cards_cuda_is_asked_for_its_order(host, libcuda, found_with):
    slow, fast = host.add("A100-SXM4-80GB"), host.add("H100 80GB HBM3")
    assert list(found_with(CUDA="0").gpus) == uuids(fast)
    assert list(found_with(CUDA="0", CUDA_DEVICE_ORDER="PCI_BUS_ID").gpus) == uuids(slow)


def test_where_cuda_does_not_tell_its_order_no_gpu_is_set(host, libcuda, found_with):
    cards = host.add("A100-SXM4-80GB"), host.add("H100 80GB HBM3")
    host.failing = b"cuInit=999;"
    assert is_unknown(found_with(CUDA="0"))
    assert list(found_with(CUDA="0,1").gpus) == uuids(*cards)
    assert list(found_with(CUDA=uuids(*cards)[1][:12]).gpus) == uuids(cards[1])


def test_a_hidden_card_is_not_counted_and_a_failing_one_leaves_the_indices_in_doubt(host, libcuda, found_with):
    cards = [host.add() for _ in range(3)]
    cards[0].handle_error = 4
    assert list(found_with(CUDA="0").gpus) == uuids(cards[1])
    cards[0].handle_error, host.failing = 15, b"cuInit=999;"
    assert is_unknown(found_with(CUDA="0"))


def test_rocms_variables_mean_nothing_to_cuda(host, amd, found_with):
    cards = [host.add(), host.add()]
    amd.add_apu()
    assert list(found_with(ROCR="0,1", CUDA="1").gpus) == uuids(cards[1])
    assert list(found_with(HIP="0").gpus) == uuids(*cards)


def test_a_mig_instance_is_explained(card, found_with):
    card.mig = 1
    found = found_with(CUDA="MIG-1a2b")
    assert not found.knobs and "MIG instance" in found.warnings()[0]
    assert "MIG" in next(gap.reason for gap in found.gaps if gap.name == "gpu_cap_w")


@pytest.mark.parametrize(
    ("variables", "buses"),
    [
        ({}, ["03", "c3", "e3", "4b"]),
        ({"HIP": "3"}, ["4b"]),
        ({"CUDA": "1,0,1,2"}, ["c3", "03", "e3"]),
        ({"ROCR": "1,0,1,2"}, ["c3", "03"]),
        ({"ROCR": "2,3", "HIP": "1"}, ["4b"]),
        ({"ROCR": "2,3", "CUDA": "0"}, ["e3"]),
        ({"ROCR": "2,3", "HIP": "1", "CUDA": "0"}, ["4b"]),
        ({"ROCR": "2,3", "CUDA": "2,3"}, []),
        ({"ROCR": "0,9,1"}, ["03"]),
        ({"ROCR": "gpu-000000000000ABC2,0"}, ["e3", "03"]),
        ({"ROCR": "GPU-0000"}, []),
        ({"ROCR": ""}, []),
        ({"CUDA": ""}, []),
        ({"ROCR": "2,3", "CUDA": "2,3", **PROLOG}, ["e3", "4b"]),
        ({"CUDA": "", **PROLOG}, []),
    ],
)
def test_rocm_numbers_kfds_nodes_and_applies_one_mask_after_the_other(amd, found_with, variables, buses):
    for bus in (0x03, 0xC3, 0xE3, 0x4B):
        amd.add(bus)
    assert list(found_with(**variables).gpus) == [f"0000:{bus}:00.0" for bus in buses]


def test_kfds_nodes_are_ordered_by_number(amd, found_with):
    amd.add(0x10, partitions=8)
    devices = [amd.add(bus) for bus in (0x20, 0x30)]
    assert list(found_with(ROCR="9").gpus) == [devices[1].name]


@pytest.mark.parametrize("hidden_by", ["cgroup", "container"])
@pytest.mark.parametrize(
    "variables", [{}, {"ROCR": "0", "CUDA": "0", "SLURM_JOB_ID": "7"}, {"SLURM_JOB_ID": "7", "SLURM_GPUS_ON_NODE": "1"}]
)
def test_cards_that_cannot_be_opened_are_not_the_jobs(amd, found_with, hidden_by, variables):
    devices = [amd.add(bus, hidden_by=None if bus == 0x30 else hidden_by) for bus in (0x10, 0x20, 0x30)]
    assert list(found_with(**variables).gpus) == [devices[2].name]
    assert visible_gpus.reachable() == ["GPU-000000000000abc2"]


def test_the_guard_sets_the_same_card_with_or_without_a_uuid(amd, monkeypatch):
    devices = [amd.add(bus) for bus in (0x30, 0x10, 0x20)]
    (devices[2] / "unique_id").unlink()
    monkeypatch.setenv("ROCR_VISIBLE_DEVICES", "0,2")
    scope, guard = Scope.of_this_process(), Guard()
    assert scope.gpus == "GPU-000000000000abc0,0000:20:00.0"
    try:
        guard.open(scope)
        guard.claim(["gpu_cap_w"])
        guard.set({"gpu_cap_w": 500})
        assert amd.caps_w() == [500, 750, 500]
    finally:
        guard.close()


def test_without_kfd_an_index_among_several_cards_is_unknown(amd, found_with):
    amd.add(0x10), amd.add(0x20)
    shutil.rmtree(amd.kfd)
    assert is_unknown(found_with(ROCR="1"))
    assert len(found_with().gpus) == 2


def test_with_cards_of_both_vendors_the_variable_chooses(card, amd, found_with):
    device = amd.add(0x10)
    assert list(found_with().gpus) == list(found_with(CUDA="0").gpus) == uuids(card)
    assert list(found_with(ROCR="0").gpus) == [device.name]
    assert is_unknown(found_with(ROCR="0", CUDA="0"))
    everything = discovery.discover(Scope())  # which a restore looks through
    assert [meter.domain for meter in everything.meters] == ["gpu-0", "gpu-1"]


def test_slurm_gives_no_gpu_that_it_neither_names_nor_fences_in(host, found_with):
    cards = [host.add(), host.add()]
    assert not found_with(SLURM_JOB_ID="7", SLURM_GPUS_ON_NODE="1").gpus
    cards[0].handle_error = 4
    assert list(found_with(SLURM_JOB_ID="7", SLURM_GPUS_ON_NODE="1").gpus) == uuids(cards[1])


def test_a_prolog_sets_nothing_where_slurms_numbers_may_follow_the_device_files(host, found_with):
    cards = [host.add(), host.add()]
    assert list(found_with(CUDA="1", **PROLOG).gpus) == uuids(cards[1])
    cards[0].minor, cards[1].minor = 1, 0
    assert is_unknown(found_with(CUDA="1", **PROLOG))
    assert list(found_with(CUDA="1", CUDA_DEVICE_ORDER="PCI_BUS_ID", **PROLOG).gpus) == uuids(cards[1])


def test_a_failure_while_choosing_names_no_gpu(card, monkeypatch):
    monkeypatch.setattr(visible_gpus.amdgpu, "cards", lambda: 1 / 0)
    assert Scope.of_this_process().gpus == UNKNOWN_GPUS


def test_a_job_of_ours_is_shown_the_chosen_cards_alone(amd, found_with):
    chosen = [amd.add(bus).name for bus in (0x03, 0xC3, 0x4B)][1:]
    assert list(found_with(**visible_gpus.variables_for(chosen)).gpus) == chosen
    assert visible_gpus.variables_for(["GPU-1a", "GPU-2b"]) == {"CUDA_VISIBLE_DEVICES": "GPU-1a,GPU-2b"}
