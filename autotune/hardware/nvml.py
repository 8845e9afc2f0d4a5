"""NVML calls with their errors tamed, and the choice of the job's GPUs."""

import re
import time
from dataclasses import dataclass
from typing import Any

import pynvml

from autotune.errors import MachineError
from autotune.hardware.knobs import KnobRefusedError, require_writable

_REFUSALS = {
    pynvml.NVML_ERROR_NO_PERMISSION: "Run `sudo autotune ...`. In a container, root also needs CAP_SYS_ADMIN.",
    pynvml.NVML_ERROR_NOT_SUPPORTED: "This card or its driver does not allow it.",
    pynvml.NVML_ERROR_FUNCTION_NOT_FOUND: "Update the NVIDIA driver.",
}
_NOT_READY = 27


def ask(function: str, *args: object) -> Any:
    """The answer of a pynvml getter, or None: any call may be missing or unsupported on any card."""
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
    handle: Any
    uuid: str
    model: str

    def get(self, what: str, *args: object) -> Any:
        return ask(f"nvmlDeviceGet{what}", self.handle, *args)

    def processes(self) -> list[int]:
        """Some drivers give 0 or 2^32 - 1 for a process, when their structure differs from the binding's."""
        return [process.pid for process in self.get("ComputeRunningProcesses") or [] if 0 < process.pid < 1 << 22]

    def set(self, setter: str, *args: int) -> None:
        require_writable()
        try:
            getattr(pynvml, f"nvmlDevice{setter}")(self.handle, *args)
        except pynvml.NVMLError as error:
            cause = f"{setter} failed on {self.uuid} ({error})."
            if error.value in _REFUSALS:
                raise KnobRefusedError(f"{cause} {_REFUSALS[error.value]}") from error
            raise MachineError(f"{cause} Check the card with nvidia-smi.") from error


def all_gpus() -> list[Gpu | None]:
    """In PCI order; None for a GPU that is hidden from us. NVML stays open, which keeps the driver loaded."""
    pynvml.nvmlInit()
    gpus: list[Gpu | None] = []
    for index in range(ask("nvmlDeviceGetCount") or 0):
        handle = ask("nvmlDeviceGetHandleByIndex", index)
        uuid = handle and ask("nvmlDeviceGetUUID", handle)
        gpus.append(Gpu(handle, uuid, ask("nvmlDeviceGetName", handle) or "NVIDIA GPU") if uuid else None)
    return gpus


def visible(gpus: list[Gpu | None], variable: str | None) -> list[Gpu]:
    """The GPUs that CUDA shows for this CUDA_VISIBLE_DEVICES. A MIG instance is not a whole GPU, and ends the list."""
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
