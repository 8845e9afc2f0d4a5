"""Finds NVIDIA GPUs, with their meters and counters."""

import re
from functools import partial

from autotune.hardware import driver_calls
from autotune.hardware.drivers import amdgpu, grace, nvml
from autotune.hardware.drivers.nvidia_counters import GpuCounters
from autotune.hardware.drivers.nvml import Gpu
from autotune.hardware.inventory import UNSUPPORTED_BY_CARD, GpuGauge, Inventory, Scope
from autotune.hardware.meters import CounterMeter, Meter, PowerMeter, SlowMeter

_INSTANT_POWER_FIELD = 186
_VGPU = 2
_SUPERCHIP = re.compile(r"\bG[HB]\d00\b")


def _power_w(gpu: Gpu) -> float | None:
    fields = gpu.get("FieldValues", [_INSTANT_POWER_FIELD])  # GetPowerUsage is a one-second mean on newer cards
    power_mw = fields[0].value.uiVal if fields and not fields[0].nvmlReturn else gpu.get("PowerUsage")
    return power_mw / 1e3 if power_mw else None


def _meter(domain: str, gpu: Gpu) -> Meter | None:
    beside_grace = _SUPERCHIP.search(gpu.model) or grace.sockets()  # there the counter may hold the CPU's joules too
    if not beside_grace and gpu.get("TotalEnergyConsumption"):
        return CounterMeter(domain, "NVML energy counter", lambda: (gpu.get("TotalEnergyConsumption") or 0) / 1e3, 0.1)
    return PowerMeter(domain, "NVML power, integrated", lambda: _power_w(gpu)) if _power_w(gpu) else None


def _why_none() -> tuple[str, str]:
    failure = nvml.start()
    if failure is None or amdgpu.cards():
        remedy = "Name one in CUDA_VISIBLE_DEVICES or ROCR_VISIBLE_DEVICES; give a container or a Slurm job a GPU."
        return "no GPU is visible to the job", remedy
    remedy = "With an NVIDIA GPU, install its driver until nvidia-smi works; give a container `--gpus all`."
    return f"NVML does not start ({failure})", remedy


def discover(scope: Scope, found: Inventory) -> None:
    """Add the job's NVIDIA GPUs. One that is shared, by MIG or as a vGPU, is metered and not tuned."""
    gpus = nvml.visible(nvml.all_gpus(), scope.gpus)
    if not gpus:
        found.gpu_obstacle = _why_none()
        return
    found.driver = nvml.ask("nvmlSystemGetDriverVersion")
    for position, gpu in enumerate(gpus):
        found.gpus[gpu.uuid] = gpu.model
        domain = f"gpu-{position}"
        found.gpu_of |= dict.fromkeys((gpu.uuid, domain), gpu.uuid)
        found.gauges.append(GpuGauge(gpu.uuid, partial(driver_calls.reading, GpuCounters(gpu))))
        if meter := _meter(domain, gpu):
            found.meters.append(SlowMeter(meter))
        if isinstance(meter, CounterMeter) and _power_w(gpu):
            found.second_meters.append(SlowMeter(PowerMeter(domain, "NVML power, integrated", partial(_power_w, gpu))))
        found.tenants[gpu.uuid] = gpu.processes
        if gpu.get("VirtualizationMode") == _VGPU:
            found.add_shared_gpu(gpu.uuid, "is a vGPU", "Tune on its host.")
        elif gpu.is_split:
            found.add_shared_gpu(gpu.uuid, "is split by MIG", "Tune on a whole GPU.")
        else:
            found.tunable_gpus.append(gpu)
    found.add_gap("gpu_energy", *UNSUPPORTED_BY_CARD)
