"""The knobs and meters of NVIDIA GPUs."""

from functools import partial

import pynvml

from autotune.errors import MachineError
from autotune.hardware import nvml
from autotune.hardware.inventory import GpuGauge, Inventory, Scope
from autotune.hardware.knobs import Knob, Range, State, Value
from autotune.hardware.meters import CounterMeter, Meter, PowerMeter, SlowMeter
from autotune.hardware.nvidia_counters import GpuCounters
from autotune.hardware.nvml import Gpu

_EVERYTHING = "gpu_energy gpu_cap_w gpu_clock_mhz gpu_mem_clock_mhz"
_INSTANT_POWER_FIELD = 186
_VGPU = 2
_VOLTA, _AMPERE, _HOPPER = 5, 7, 9


class PowerCap(Knob):
    name = "gpu_cap_w"
    settle_s = 0.2

    def __init__(self, gpu: Gpu, low_mw: int, high_mw: int, start_mw: int) -> None:
        self._gpu, self.device = gpu, gpu.uuid
        self.range = Range.spanning(low_mw / 1e3, high_mw / 1e3, start_mw / 1e3, step=5)

    def read(self) -> State:
        if (limit_mw := self._gpu.get("PowerManagementLimit")) is None:
            raise MachineError(f"The power limit of {self.device} cannot be read. Check the card with nvidia-smi.")
        return [limit_mw]

    def _write(self, value: Value) -> None:
        self._restore([round(float(value) * 1e3)])

    def _restore(self, state: State) -> None:
        self._gpu.set("SetPowerManagementLimit", int(state[0]))

    def _probe(self) -> None:
        self._restore(self.read())


class ClockLock(Knob):
    readable = False

    def __init__(self, gpu: Gpu, name: str, clock: str, clocks_mhz: list[int]) -> None:
        self._gpu, self.device, self.name, self._clock = gpu, gpu.uuid, name, clock
        self.range = Range(tuple(sorted(set(clocks_mhz))), start=max(clocks_mhz))

    def read(self) -> State:
        return []

    def _write(self, value: Value) -> None:
        self._gpu.set(f"Set{self._clock}LockedClocks", int(value), int(value))

    def _restore(self, state: State) -> None:
        self._gpu.set(f"Reset{self._clock}LockedClocks")

    def _probe(self) -> None:
        """Trying a lock would destroy one that exists, so the power limit stands in: it needs the same right."""
        if limit_mw := self._gpu.get("PowerManagementLimit"):
            try:
                self._gpu.set("SetPowerManagementLimit", limit_mw)
            except MachineError as error:
                if getattr(error.__cause__, "value", None) == pynvml.NVML_ERROR_NO_PERMISSION:
                    raise


def _power_w(gpu: Gpu) -> float | None:
    fields = gpu.get("FieldValues", [_INSTANT_POWER_FIELD])  # GetPowerUsage is a one-second mean on newer cards
    power_mw = fields[0].value.uiVal if fields and not fields[0].nvmlReturn else gpu.get("PowerUsage")
    return power_mw / 1e3 if power_mw else None


def _meter(domain: str, gpu: Gpu) -> Meter | None:
    if gpu.get("TotalEnergyConsumption") is not None:
        return CounterMeter(domain, "NVML energy counter", lambda: (gpu.get("TotalEnergyConsumption") or 0) / 1e3, 0.1)
    return PowerMeter(domain, "NVML power, integrated", lambda: _power_w(gpu)) if _power_w(gpu) else None


def _add_knobs(gpu: Gpu, found: Inventory) -> None:
    limits, start_mw = gpu.get("PowerManagementLimitConstraints"), gpu.get("PowerManagementLimit")
    if limits and start_mw:
        found.available(PowerCap(gpu, limits[0], limits[1], start_mw))
    architecture = gpu.get("Architecture") or _AMPERE
    memory_mhz = gpu.get("SupportedMemoryClocks")
    if not memory_mhz or architecture < _VOLTA:
        return
    cores_mhz = {mhz: gpu.get("SupportedGraphicsClocks", mhz) or [0] for mhz in memory_mhz}
    found.available(ClockLock(gpu, "gpu_clock_mhz", "Gpu", top_cores_mhz := cores_mhz[max(memory_mhz)]))
    if architecture >= _AMPERE and architecture != _HOPPER:
        # An idle-state memory clock allows few core clocks; leaving it out makes every combination possible.
        free = [mhz for mhz in memory_mhz if max(cores_mhz[mhz]) >= max(top_cores_mhz)]
        found.available(ClockLock(gpu, "gpu_mem_clock_mhz", "Memory", free))


def discover(scope: Scope, found: Inventory) -> None:
    try:
        gpus = nvml.visible(nvml.all_gpus(), scope.gpus)
    except pynvml.NVMLError as error:
        remedy = "With an NVIDIA GPU, install its driver until nvidia-smi works; give a container `--gpus all`."
        found.lack(_EVERYTHING, f"NVML does not start ({error})", remedy)
        return
    if not gpus:
        reason = f"no whole GPU is visible (CUDA_VISIBLE_DEVICES={scope.gpus!r})"
        found.lack(_EVERYTHING, reason, "Name the job's GPU in that variable. MIG instances share one board's power.")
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
            found.lack("gpu_cap_w gpu_clock_mhz", "MIG instances share them", "Tune on a whole GPU.")
        else:
            _add_knobs(gpu, found)
    found.lack(_EVERYTHING, "the card does not support it", "Nothing to do: it needs another card or a newer driver.")
