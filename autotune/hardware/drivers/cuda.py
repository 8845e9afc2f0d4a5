"""Works out which NVIDIA GPUs CUDA would give a job that has this process's environment."""

import os
import subprocess
import sys

from autotune.hardware import slurm
from autotune.hardware.drivers import nvml

VARIABLE = "CUDA_VISIBLE_DEVICES"
_LONGEST_START_S = 30
_LIST_DEVICES = """
import ctypes, uuid
cuda, count, device = ctypes.CDLL("libcuda.so.1"), ctypes.c_int(), ctypes.c_int()
identity = ctypes.create_string_buffer(16)
assert not cuda.cuInit(0) and not cuda.cuDeviceGetCount(ctypes.byref(count))
for index in range(count.value):
    assert not cuda.cuDeviceGet(ctypes.byref(device), index) and not cuda.cuDeviceGetUuid(identity, device)
    print(f"GPU-{uuid.UUID(bytes=identity.raw)}")
"""


def visible(gpus: list[nvml.Gpu | None]) -> list[str] | None:
    """Return the UUIDs of the job's GPUs, given all that NVML lists. None where they cannot be known."""
    mask = os.environ.get(VARIABLE)
    if mask and mask.strip().startswith("MIG-"):
        return [mask.partition(",")[0].strip()]
    chosen = [gpu.uuid for gpu in nvml.visible(gpus, mask)]
    has_indices = any(entry.strip().isdecimal() for entry in (mask or "").split(","))
    if not has_indices:
        return chosen
    if all(gpu or nvml.is_hidden(index) for index, gpu in enumerate(gpus)):
        reachable = [gpu for gpu in gpus if gpu]
        if len(chosen) in (0, len(reachable)) or _is_pci_order(reachable, mask, chosen):
            return chosen
    return None if slurm.in_prolog() else _ask_cuda()


def _is_pci_order(gpus: list[nvml.Gpu], mask: str | None, chosen: list[str]) -> bool:
    """Tell whether indices mean what they do to NVML. Unless told otherwise, CUDA puts the fastest model first."""
    if len({gpu.is_split for gpu in gpus}) > 1:  # CUDA may pass over whole GPUs once any is split
        return False
    if os.environ.get("CUDA_DEVICE_ORDER") == "PCI_BUS_ID":
        return True
    if slurm.in_prolog():  # the indices are Slurm's, which may follow the device files
        by_file = sorted(gpus, key=lambda gpu: gpu.get("MinorNumber") or 0)
        if {gpu.uuid for gpu in nvml.visible(by_file, mask)} != set(chosen):
            return False
    return len({gpu.model for gpu in gpus}) == 1


def _ask_cuda() -> list[str] | None:
    """Have CUDA list its devices, in another process: one that has started CUDA cannot fork workers that use it."""
    command = [sys.executable, "-ISc", _LIST_DEVICES]
    try:
        listing = subprocess.check_output(
            command, stdin=subprocess.DEVNULL, stderr=subprocess.DEVNULL, text=True, timeout=_LONGEST_START_S
        )
    except (OSError, subprocess.SubprocessError):
        return None
    return list(dict.fromkeys(listing.split()))
