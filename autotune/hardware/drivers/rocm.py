"""Works out which AMD GPUs ROCm would give a job that has this process's environment.

ROCm numbers the nodes of the kernel's compute driver (KFD), and counts only those whose device file it can open.
"""

import os
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path

from autotune.hardware import slurm
from autotune.hardware.drivers import cuda, masks, sysfs

OWN_VARIABLES = ("ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES")
VARIABLES = (*OWN_VARIABLES, cuda.VARIABLE)


@dataclass(frozen=True)
class Node:
    """One GPU as ROCm counts them: a card, one die of a card, or one partition of a card."""

    address: str
    """The PCI address, which the partitions of a card share."""
    uuid: str = ""
    render_minor: int = 0
    gpu_id: int | None = None


def _kfd() -> Path:
    return sysfs.root() / "class/kfd/kfd"


def _under_kfd(pattern: str) -> list[Path]:
    with suppress(OSError):
        return list(_kfd().glob(pattern))
    return []


def _can_open(render_minor: int) -> bool:
    beside_sysfs = sysfs.root().parent / "dev/dri"
    folder = beside_sysfs if beside_sysfs.exists() else Path("/dev/dri")
    return os.access(folder / f"renderD{render_minor}", os.R_OK | os.W_OK)


def _node(folder: Path) -> Node | None:
    """Describe a node, unless it is a CPU. Reading one that the control group hides raises OSError."""
    facts = {name: int(value) for name, value in re.findall(r"(\w+) (\d+)", (folder / "properties").read_text())}
    location, render_minor = facts.get("location_id", 0), facts.get("drm_render_minor", 0)
    if not facts.get("simd_count") or not _can_open(render_minor):
        return None
    slot = f"{facts.get('domain', 0):04x}:{location >> 8:02x}:{location >> 3 & 31:02x}"
    address = f"{slot}.{location & 7}"
    if not (sysfs.root() / "bus/pci/devices" / address / "drm").exists():  # a partition has its number there
        address = f"{slot}.0"
    uuid = f"GPU-{facts['unique_id']:016x}" if facts.get("unique_id") else ""
    return Node(address, uuid, render_minor, sysfs.number(folder / "gpu_id"))


def nodes() -> list[Node] | None:
    """List the GPUs that this process can open, in ROCm's order. None if the kernel does not show that order."""
    folders = sorted(_under_kfd("topology/nodes/[0-9]*"), key=lambda folder: int(folder.name))
    found = []
    for folder in folders:
        with suppress(OSError):
            found.append(_node(folder))
    return [node for node in found if node] if folders else None


def _chosen(gpus: Sequence[Node]) -> list[Node]:
    """Apply the two masks. ROCR_VISIBLE_DEVICES comes first, and HIP's indexes what that leaves."""
    of_rocr, of_hip, of_cuda = (os.environ.get(name) for name in VARIABLES)
    if of_rocr is not None:
        listed = masks.positions(of_rocr, [gpu.uuid for gpu in gpus])
        before_repeat = takewhile(lambda item: item[1] not in listed[: item[0]], enumerate(listed))
        gpus = [gpus[position] for _, position in before_repeat]
        if slurm.in_prolog():  # Slurm puts the same numbers in each variable
            return gpus
    if second := of_hip or of_cuda:
        return [gpus[position] for position in masks.positions(second, [gpu.uuid for gpu in gpus])]
    is_switched_off = of_rocr is None and "" in (of_hip, of_cuda)
    return [] if is_switched_off else list(gpus)


def visible(addresses: Sequence[str]) -> list[str] | None:
    """Return the PCI addresses of the job's GPUs, given those of all. None where they cannot be known."""
    if (gpus := nodes()) is None:
        chosen = [gpu.address for gpu in _chosen([Node(address) for address in addresses])]
        return chosen if len(set(chosen)) in (0, len(addresses)) else None
    chosen = [gpu.address for gpu in _chosen(gpus)]
    if slurm.in_prolog():  # the indices are Slurm's, which may follow the device files
        by_file = sorted(gpus, key=lambda gpu: gpu.render_minor)
        if {gpu.address for gpu in _chosen(by_file)} != set(chosen):
            return None
    return chosen


def users() -> dict[str, set[int]]:
    """Return the processes that have a queue on each GPU, by its PCI address."""
    queues = _under_kfd("proc/[0-9]*/queues/*/gpuid")
    addresses = {gpu.gpu_id: gpu.address for gpu in nodes() or []} if queues else {}
    pids: dict[str, set[int]] = {}
    for file in queues:
        if address := addresses.get(sysfs.number(file)):
            pids.setdefault(address, set()).add(int(file.parents[2].name))
    return pids
