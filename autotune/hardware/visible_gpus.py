"""Names the GPUs that a job started from this process would get from its runtime, CUDA or ROCm.

The job's environment is only read. The names hold in any process of the host, whatever that process can see.
"""

import os
from collections.abc import Iterable, Sequence

from autotune.hardware import slurm
from autotune.hardware.drivers import amdgpu, cuda, nvml, rocm
from autotune.hardware.inventory import UNKNOWN_GPUS


def _any_set(variables: Iterable[str]) -> bool:
    return any(name in os.environ for name in variables)


def are_chosen() -> bool:
    """Tell whether any variable chooses among the GPUs."""
    return _any_set(rocm.VARIABLES)


def reachable() -> list[str]:
    """Name every GPU that this process can open, whether or not it was given to the job."""
    nodes, cards = rocm.nodes(), amdgpu.cards()
    addresses = list(cards) if nodes is None else [node.address for node in nodes]
    return [gpu.uuid for gpu in nvml.all_gpus() if gpu] + amdgpu.names(addresses)


def variables_for(gpus: Sequence[str]) -> dict[str, str]:
    """Return the variables under which a job of ours sees only these GPUs, which an inventory names."""
    if not amdgpu.are_named(gpus):
        return {cuda.VARIABLE: ",".join(gpus)}
    positions = [str(place) for place, node in enumerate(rocm.nodes() or []) if node.address in gpus]
    all_of_them = ",".join(map(str, range(len(positions))))  # the other two variables index what the first leaves
    return dict(zip(rocm.VARIABLES, (",".join(positions), all_of_them, all_of_them), strict=True)) if positions else {}


def of_this_process() -> str:
    """Return the names of the job's GPUs, as `Scope.gpus` holds them."""
    try:
        names, variables = _of_runtime()
    except Exception:  # whatever a driver raises
        return UNKNOWN_GPUS
    if names is None:
        return UNKNOWN_GPUS
    # Slurm names every GPU that it gives. Where those names were unset, only its count shows that the rest are hidden.
    if "SLURM_JOB_ID" in os.environ and not _any_set(variables) and len(names) != slurm.gpus_given():
        return ""
    return ",".join(names)


def _of_runtime() -> tuple[list[str] | None, Iterable[str]]:
    """Choose the runtime, and return its GPUs with the variables that it obeys.

    Beside an NVIDIA GPU, an AMD one is taken to drive the screen, unless it is a card that ROCm's variables name.
    """
    of_nvidia, cards = nvml.all_gpus(), amdgpu.cards()
    addresses = rocm.visible(list(cards)) if cards else []
    of_rocm = None if addresses is None else amdgpu.names(addresses)
    if cards and not any(of_nvidia):
        return of_rocm, rocm.VARIABLES
    of_cuda = cuda.visible(of_nvidia)
    names_a_card = any(not card.is_apu for address, card in cards.items() if address in (addresses or ()))
    if names_a_card and _any_set(rocm.OWN_VARIABLES):
        are_both_named = cuda.VARIABLE in os.environ and of_cuda != []
        return None if are_both_named else of_rocm, rocm.VARIABLES
    return of_cuda, [cuda.VARIABLE]
