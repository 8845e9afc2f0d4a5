"""Calls NVML, turns its errors into ours, and chooses the job's GPUs.

pynvml is imported on first use, because the knob files import this module wherever a setting is parsed.
"""

import shlex
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from autotune.errors import MachineError
from autotune.hardware import driver_calls
from autotune.hardware.device_knob import Knob, KnobRefusedError, State, require_writable
from autotune.hardware.drivers import masks
from autotune.hardware.values import Range, Value

VOLTA, AMPERE, HOPPER = 5, 7, 9
_NOT_SUPPORTED, _NO_PERMISSION, _FUNCTION_NOT_FOUND, _BLOCKED, _NOT_READY = 3, 4, 13, 17, 27  # NVML's error codes
_REFUSALS = {
    _NO_PERMISSION: "Run `sudo autotune ...`. In a container, root also needs CAP_SYS_ADMIN.",
    _NOT_SUPPORTED: "This card or its driver does not allow it.",
    _FUNCTION_NOT_FOUND: "Update the NVIDIA driver.",
}


def _call(function: str, *args: object) -> tuple[Any, Exception | None]:
    """Call a pynvml function, and return its answer or its failure. pynvml raises more than its own NVMLError."""
    import pynvml

    try:
        return driver_calls.reading(lambda: getattr(pynvml, function)(*args)), None
    except Exception as error:
        return None, error


def _code(failure: BaseException | None) -> int | None:
    return getattr(failure, "value", None)


def ask(function: str, *args: object) -> Any:
    """Call a pynvml getter. Returns None if it fails: any call may be missing or unsupported on any card."""
    for _ in range(3):
        answer, failure = _call(function, *args)
        if _code(failure) != _NOT_READY:
            break
        time.sleep(0.02)
    return answer


@dataclass(frozen=True)
class Gpu:
    """One NVIDIA GPU."""

    handle: Any
    uuid: str
    model: str

    def get(self, what: str, *args: object) -> Any:
        """Call `nvmlDeviceGet<what>`. Returns None if that fails."""
        return ask(f"nvmlDeviceGet{what}", self.handle, *args)

    @property
    def architecture(self) -> int:
        """NVML's number for the card's generation. A card that does not tell is taken for an Ampere."""
        return int(self.get("Architecture") or AMPERE)

    @property
    def is_split(self) -> bool:
        """Whether MIG splits it into instances."""
        return bool((self.get("MigMode") or [0])[0])

    def memory_clocks_mhz(self) -> list[int]:
        """List the memory clocks that the card supports."""
        return self.get("SupportedMemoryClocks") or []

    def core_clocks_mhz(self, memory_mhz: int) -> list[int]:
        """List the core clocks that go with a memory clock. A card that does not tell gives [0]."""
        return self.get("SupportedGraphicsClocks", memory_mhz) or [0]

    def running(self) -> list[Any] | None:
        """List NVML's records of the processes that compute on the GPU. None if the driver does not tell."""
        records = self.get("ComputeRunningProcesses")
        return self.get("ComputeRunningProcesses_v2") if records is None else list(records)  # before driver 510

    def processes(self) -> list[int]:
        """List the processes that compute on the GPU.

        Some drivers give 0 or 2^32 - 1, when their structure differs from the binding's. Those are left out.
        """
        return [process.pid for process in self.running() or [] if 0 < process.pid < 1 << 22]

    def set(self, setter: str, *args: int) -> None:
        """Call `nvmlDevice<setter>`. Raises KnobRefusedError if it is not allowed, and MachineError if it fails."""
        require_writable()
        _, failure = _call(f"nvmlDevice{setter}", self.handle, *args)
        if failure is None:
            return
        cause = f"{setter} failed on {self.uuid} ({failure})."
        if remedy := _REFUSALS.get(_code(failure) or 0):
            raise KnobRefusedError(f"{cause} {remedy}") from failure
        raise MachineError(f"{cause} Check the card with nvidia-smi.") from failure


class ClockLock(Knob):
    """Locks the "Gpu" or the "Memory" clock of one GPU. A lock cannot be read back, only reset."""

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
        """Trying a lock would destroy one that exists, so a setting that needs the same right stands in."""
        for stand_in in ("PowerManagementLimit", "PersistenceMode"):
            if present := self._gpu.get(stand_in):
                try:
                    self._gpu.set(f"Set{stand_in}", present)
                except MachineError as error:
                    if _code(error.__cause__) == _NO_PERMISSION:
                        raise
                return


def smi_command(gpus: Sequence[str]) -> str:
    """Return the start of an nvidia-smi command for these GPUs. Without any, it acts on all."""
    return f"sudo nvidia-smi -i {shlex.quote(','.join(gpus))}" if gpus else "sudo nvidia-smi"


def start() -> str | None:
    """Start NVML, and return the reason if it fails. It stays open, which keeps the driver loaded."""
    _, failure = _call("nvmlInit")
    return None if failure is None else str(failure)


def all_gpus() -> list[Gpu | None]:
    """List the GPUs in PCI order, with None for one that does not answer."""
    return driver_calls.opening(_list_gpus)


def _list_gpus() -> list[Gpu | None]:
    if start() is not None:
        return []
    gpus: list[Gpu | None] = []
    for index in range(ask("nvmlDeviceGetCount") or 0):
        handle = ask("nvmlDeviceGetHandleByIndex", index)
        uuid = handle and ask("nvmlDeviceGetUUID", handle)
        gpus.append(Gpu(handle, uuid, ask("nvmlDeviceGetName", handle) or "NVIDIA GPU") if uuid else None)
    return gpus


def is_hidden(index: int) -> bool:
    """Tell whether a GPU is kept from this process, as by a control group. CUDA does not count such a one."""
    return _code(_call("nvmlDeviceGetHandleByIndex", index)[1]) in (_NO_PERMISSION, _BLOCKED)


def visible(gpus: Sequence[Gpu | None], mask: str | None) -> list[Gpu]:
    """List the GPUs that a CUDA_VISIBLE_DEVICES names, if its indices are in this order. A repeat hides them all."""
    usable = [gpu for gpu in gpus if gpu]
    if mask is None:
        return usable
    chosen = masks.positions(mask, [gpu.uuid for gpu in usable])
    return [usable[position] for position in chosen] if len(set(chosen)) == len(chosen) else []
