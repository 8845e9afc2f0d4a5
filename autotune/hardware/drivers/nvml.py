"""Calls NVML, turns its errors into ours, and chooses the job's GPUs.

pynvml is imported on first use, because the knob files import this module wherever a setting is parsed.
"""

import re
import shlex
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from autotune.errors import MachineError
from autotune.hardware.device_knob import Knob, KnobRefusedError, State, require_writable
from autotune.hardware.values import Range, Value

VOLTA, AMPERE, HOPPER = 5, 7, 9
_NOT_SUPPORTED, _NO_PERMISSION, _FUNCTION_NOT_FOUND, _NOT_READY = 3, 4, 13, 27  # NVML's error codes
_REFUSALS = {
    _NO_PERMISSION: "Run `sudo autotune ...`. In a container, root also needs CAP_SYS_ADMIN.",
    _NOT_SUPPORTED: "This card or its driver does not allow it.",
    _FUNCTION_NOT_FOUND: "Update the NVIDIA driver.",
}


def ask(function: str, *args: object) -> Any:
    """Call a pynvml getter. Returns None if it fails: any call may be missing or unsupported on any card."""
    import pynvml

    for _ in range(3):
        try:
            return getattr(pynvml, function)(*args)
        except AttributeError:
            break
        except pynvml.NVMLError as error:
            if error.value != _NOT_READY:
                break
            time.sleep(0.02)
    return None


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

    def memory_clocks_mhz(self) -> list[int]:
        """List the memory clocks that the card supports."""
        return self.get("SupportedMemoryClocks") or []

    def core_clocks_mhz(self, memory_mhz: int) -> list[int]:
        """List the core clocks that go with a memory clock. A card that does not tell gives [0]."""
        return self.get("SupportedGraphicsClocks", memory_mhz) or [0]

    def processes(self) -> list[int]:
        """List the processes that compute on the GPU.

        Some drivers give 0 or 2^32 - 1, when their structure differs from the binding's. Those are left out.
        """
        return [process.pid for process in self.get("ComputeRunningProcesses") or [] if 0 < process.pid < 1 << 22]

    def set(self, setter: str, *args: int) -> None:
        """Call `nvmlDevice<setter>`. Raises KnobRefusedError if it is not allowed, and MachineError if it fails."""
        import pynvml

        require_writable()
        try:
            getattr(pynvml, f"nvmlDevice{setter}")(self.handle, *args)
        except pynvml.NVMLError as error:
            cause = f"{setter} failed on {self.uuid} ({error})."
            if error.value in _REFUSALS:
                raise KnobRefusedError(f"{cause} {_REFUSALS[error.value]}") from error
            raise MachineError(f"{cause} Check the card with nvidia-smi.") from error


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
        """Trying a lock would destroy one that exists, so the power limit stands in: it needs the same right."""
        if limit_mw := self._gpu.get("PowerManagementLimit"):
            try:
                self._gpu.set("SetPowerManagementLimit", limit_mw)
            except MachineError as error:
                if getattr(error.__cause__, "value", None) == _NO_PERMISSION:
                    raise


def smi_command(gpus: Sequence[str]) -> str:
    """Return the start of an nvidia-smi command for these GPUs. Without any, it acts on all."""
    return f"sudo nvidia-smi -i {shlex.quote(','.join(gpus))}" if gpus else "sudo nvidia-smi"


def all_gpus() -> list[Gpu | None]:
    """List the GPUs in PCI order, with None for a hidden one. NVML stays open, which keeps the driver loaded."""
    import pynvml

    pynvml.nvmlInit()
    gpus: list[Gpu | None] = []
    for index in range(ask("nvmlDeviceGetCount") or 0):
        handle = ask("nvmlDeviceGetHandleByIndex", index)
        uuid = handle and ask("nvmlDeviceGetUUID", handle)
        gpus.append(Gpu(handle, uuid, ask("nvmlDeviceGetName", handle) or "NVIDIA GPU") if uuid else None)
    return gpus


def visible(gpus: list[Gpu | None], variable: str | None) -> list[Gpu]:
    """List the GPUs that CUDA shows for this CUDA_VISIBLE_DEVICES. A MIG instance ends the list."""
    usable = [gpu for gpu in gpus if gpu]
    if variable is None:
        return usable
    chosen: list[Gpu] = []
    for entry in map(str.strip, variable.split(",")):
        if re.fullmatch("[0-9]{1,4}", entry):
            matches = usable[int(entry) : int(entry) + 1]
        else:
            matches = [gpu for gpu in usable if entry.startswith("GPU-") and gpu.uuid.startswith(entry)]
        if len(matches) != 1:
            break
        if matches[0].uuid in (gpu.uuid for gpu in chosen):
            return []
        chosen.append(matches[0])
    return chosen
