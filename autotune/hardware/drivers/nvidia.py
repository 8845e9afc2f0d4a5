"""Finds NVIDIA GPUs, with their meters and counters."""

from functools import partial

import pynvml

from autotune.hardware.drivers import nvml
from autotune.hardware.drivers.nvidia_counters import GpuCounters
from autotune.hardware.drivers.nvml import Gpu
from autotune.hardware.inventory import UNSUPPORTED_BY_CARD, GpuGauge, Inventory, Scope
from autotune.hardware.meters import CounterMeter, Meter, PowerMeter, SlowMeter

_INSTANT_POWER_FIELD = 186
_VGPU = 2


def _power_w(gpu: Gpu) -> float | None:
    fields = gpu.get("FieldValues", [_INSTANT_POWER_FIELD])  # GetPowerUsage is a one-second mean on newer cards
    power_mw = fields[0].value.uiVal if fields and not fields[0].nvmlReturn else gpu.get("PowerUsage")
    return power_mw / 1e3 if power_mw else None


def _meter(domain: str, gpu: Gpu) -> Meter | None:
    if gpu.get("TotalEnergyConsumption") is not None:
        return CounterMeter(domain, "NVML energy counter", lambda: (gpu.get("TotalEnergyConsumption") or 0) / 1e3, 0.1)
    return PowerMeter(domain, "NVML power, integrated", lambda: _power_w(gpu)) if _power_w(gpu) else None


def _add_missing_gpu(found: Inventory, reason: str, remedy: str) -> None:
    found.gpu_obstacle = reason, remedy
    found.add_gap("gpu_energy", reason, remedy)


def discover(scope: Scope, found: Inventory) -> None:
    """Add the job's NVIDIA GPUs. One that is shared, by MIG or as a vGPU, is metered and not tuned."""
    try:
        gpus = nvml.visible(nvml.all_gpus(), scope.gpus)
    except pynvml.NVMLError as error:
        remedy = "With an NVIDIA GPU, install its driver until nvidia-smi works; give a container `--gpus all`."
        _add_missing_gpu(found, f"NVML does not start ({error})", remedy)
        return
    if not gpus:
        reason = f"no whole GPU is visible (CUDA_VISIBLE_DEVICES={scope.gpus!r})"
        _add_missing_gpu(found, reason, "Name the job's GPU in that variable. MIG instances share one board's power.")
        return
    found.driver = nvml.ask("nvmlSystemGetDriverVersion")
    for position, gpu in enumerate(gpus):
        found.gpus[gpu.uuid] = gpu.model
        domain = f"gpu-{position}"
        found.gpu_of |= dict.fromkeys((gpu.uuid, domain), gpu.uuid)
        found.gauges.append(GpuGauge(gpu.uuid, GpuCounters(gpu)))
        if meter := _meter(domain, gpu):
            found.meters.append(SlowMeter(meter))
        if isinstance(meter, CounterMeter) and _power_w(gpu):
            found.second_meters.append(SlowMeter(PowerMeter(domain, "NVML power, integrated", partial(_power_w, gpu))))
        found.tenants[gpu.uuid] = gpu.processes
        if gpu.get("VirtualizationMode") == _VGPU:
            found.notes.append(f"{gpu.uuid} is a vGPU: its host owns the settings, and it may have no energy reading.")
        elif (gpu.get("MigMode") or [0])[0]:
            found.notes.append(f"{gpu.uuid} is split by MIG: its power and its settings are those of every instance.")
            found.gpu_obstacle = "MIG instances share them", "Tune on a whole GPU."
        else:
            found.tunable_gpus.append(gpu)
    found.add_gap("gpu_energy", *UNSUPPORTED_BY_CARD)
