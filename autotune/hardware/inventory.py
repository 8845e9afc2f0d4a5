"""The devices that a job was given, and what discovery finds on them."""

import os
import re
from collections.abc import Callable, Container, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TypeVar

from autotune.hardware.device_knob import Knob
from autotune.hardware.meters import Meter
from autotune.hardware.values import Range

Device = TypeVar("Device")
UNSUPPORTED_BY_CARD = ("the card does not support it", "Nothing to do: it needs another card or a newer driver.")
_GPU_VARIABLES = ("ROCR_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES")


def slurm_job() -> str | None:
    """Return the id of the Slurm job that we run in. sudo drops the variable, but the control group still tells."""
    if "SLURM_JOB_ID" in os.environ:
        return os.environ["SLURM_JOB_ID"]
    with suppress(OSError):
        if found := re.search(r"slurm.*/job_(\d+)", Path("/proc/self/cgroup").read_text()):
            return found[1]
    return None


@dataclass(frozen=True)
class Scope:
    """The devices that a job was given. None stands for all of them."""

    gpus: str | None = None
    """As in CUDA_VISIBLE_DEVICES."""
    cpus: list[int] | None = None

    @classmethod
    def of_this_process(cls) -> "Scope":
        """Read the scope from this process's affinity and environment."""
        cpus = sorted(os.sched_getaffinity(0))
        named = (os.environ[name] for name in _GPU_VARIABLES if name in os.environ)
        gpus = next(named, "" if "SLURM_JOB_ID" in os.environ else None)  # Slurm names every GPU that it gives
        return cls(gpus, cpus if len(cpus) < (os.cpu_count() or 1) else None)


@dataclass(frozen=True)
class Gap:
    """A knob or meter that is missing, with the reason and the remedy."""

    name: str
    reason: str
    remedy: str


@dataclass(frozen=True)
class GpuGauge:
    """Reads the counters of one GPU. A counter that is missing is left out."""

    uuid: str
    read: Callable[[], Mapping[str, float]]

    def __call__(self) -> Mapping[str, float]:
        return self.read()


@dataclass
class Inventory:
    """The knobs, meters and GPUs that discovery has found, and why others are missing."""

    knobs: list[Knob] = field(default_factory=list)
    meters: list[Meter] = field(default_factory=list)
    second_meters: list[Meter] = field(default_factory=list)
    """Other ways to read the same domains, for a cross-check. They are never added to the first."""
    gaps: list[Gap] = field(default_factory=list)
    gauges: list[GpuGauge] = field(default_factory=list)
    gpus: dict[str, str] = field(default_factory=dict)
    """Model by UUID."""
    gpu_of: dict[str, str] = field(default_factory=dict)
    """The UUID of the GPU that a knob's device, or a meter's domain, belongs to."""
    tenants: dict[str, Callable[[], list[int]]] = field(default_factory=dict)
    """By device: lists the processes that use it, as far as the driver tells."""
    driver: str | None = None
    notes: list[str] = field(default_factory=list)
    tunable_gpus: list[object] = field(default_factory=list, compare=False)
    """The drivers' own objects for the GPUs whose knobs are to be discovered."""
    gpu_obstacle: tuple[str, str] = UNSUPPORTED_BY_CARD
    """The reason and the remedy to give for a GPU knob that is missing."""

    def tunable(self, kind: type[Device]) -> list[Device]:
        """Return the tunable GPUs of one driver, given that driver's class for a GPU."""
        return [gpu for gpu in self.tunable_gpus if isinstance(gpu, kind)]

    def add_gap(self, name: str, reason: str, remedy: str) -> None:
        """Record why a knob or meter may be missing, unless an earlier reason stands."""
        if all(gap.name != name for gap in self.gaps):
            self.gaps.append(Gap(name, reason, remedy))

    def add_knob(self, knob: Knob) -> None:
        """Add a knob, or a gap if it offers only one value."""
        if len(knob.range.values) > 1:
            self.knobs.append(knob)
        else:
            only = f"its only value is {knob.range.start}"
            self.add_gap(knob.name, only, "Nothing to do: the hardware offers no choice.")

    def with_gpus(self, uuids: Container[str]) -> "Inventory":
        """Return a copy without anything of the other GPUs. Domains keep their names."""
        dropped = {part for part, uuid in self.gpu_of.items() if uuid not in uuids}
        return replace(
            self,
            knobs=[knob for knob in self.knobs if knob.device not in dropped],
            meters=[meter for meter in self.meters if meter.domain not in dropped],
            second_meters=[meter for meter in self.second_meters if meter.domain not in dropped],
            gauges=[gauge for gauge in self.gauges if gauge.uuid in uuids],
            gpus={uuid: model for uuid, model in self.gpus.items() if uuid in uuids},
            gpu_of={part: uuid for part, uuid in self.gpu_of.items() if uuid in uuids},
            tenants={device: listing for device, listing in self.tenants.items() if device not in dropped},
            tunable_gpus=[],  # only discovery needs them
        )

    def ranges(self) -> dict[str, Range]:
        """Return each knob's range over all its devices, in the order of discovery, which is that of writing."""
        names = dict.fromkeys(knob.name for knob in self.knobs)
        return {name: Range.joining(knob.range for knob in self.knobs if knob.name == name) for name in names}
