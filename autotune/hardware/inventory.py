"""The devices that a job was given, and what discovery finds on them."""

import os
from collections.abc import Callable, Container, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import TypeVar

from autotune.hardware import driver_calls
from autotune.hardware.device_knob import Knob
from autotune.hardware.meters import Meter, reading_of
from autotune.hardware.slurm import slurm_job as slurm_job
from autotune.hardware.values import Range, part_of

Device = TypeVar("Device")
UNSUPPORTED_BY_CARD = ("the card does not support it", "Nothing to do: it needs another card or a newer driver.")
UNKNOWN_GPUS = "unknown"
"""In a scope, stands for GPUs that cannot be told from the others. It names none, so that none is set."""


@dataclass(frozen=True)
class Scope:
    """The devices that a job was given. None stands for all of them.

    It is sent to the guard, which an earlier release may have installed, so it cannot gain a field.
    """

    gpus: str | None = None
    """With commas between: UUIDs, an AMD card's PCI address, or indices among the GPUs that the reader can open."""
    cpus: list[int] | None = None

    @classmethod
    def of_this_process(cls) -> "Scope":
        """Work out the scope from this process's affinity and environment. It names each GPU, and holds no index."""
        from autotune.hardware import visible_gpus  # the drivers import this module

        cpus = sorted(os.sched_getaffinity(0))
        gpus = driver_calls.opening(visible_gpus.of_this_process)
        return cls(gpus, cpus if len(cpus) < (os.cpu_count() or 1) else None)

    @property
    def has_cpus(self) -> bool:
        """False for a task that meters and sets only GPUs."""
        return self.cpus != []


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
        return reading_of(self.read) or {}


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
    shared_by: dict[str, set[str]] = field(default_factory=dict)
    """The UUIDs of all the GPUs that a device's knob acts on, or that a domain holds, where `gpu_of` is not all."""
    meter_lag_s: float = 0.0
    """How long after a change the meters may still show the power from before it."""
    tenants: dict[str, Callable[[], list[int]]] = field(default_factory=dict)
    """By device: lists the processes that use it, as far as the driver tells."""
    driver: str | None = None
    notes: list[str] = field(default_factory=list)
    caveats: dict[str, str] = field(default_factory=dict)
    """Why a GPU of the job is not tuned, by its UUID or whatever else the job calls it."""
    tunable_gpus: list[object] = field(default_factory=list, compare=False)
    """The drivers' own objects for the GPUs whose knobs are to be discovered."""
    gpu_obstacle: tuple[str, str] = UNSUPPORTED_BY_CARD
    """The reason and the remedy to give for a GPU knob that is missing."""
    only_restorable: list[Knob] = field(default_factory=list)
    """Knobs that cannot be tuned now. An earlier guard may have changed them while they could."""

    def tunable(self, kind: type[Device]) -> list[Device]:
        """Return the tunable GPUs of one driver, given that driver's class for a GPU."""
        return [gpu for gpu in self.tunable_gpus if isinstance(gpu, kind)]

    def add_gap(self, name: str, reason: str, remedy: str, *, overrule: bool = False) -> None:
        """Record why a knob or meter may be missing. An earlier reason stands, unless this one is to `overrule` it."""
        if overrule:
            self.gaps = [gap for gap in self.gaps if gap.name != name]
        if all(gap.name != name for gap in self.gaps):
            self.gaps.append(Gap(name, reason, remedy))

    def add_shared_gpu(self, uuid: str, state: str, remedy: str) -> None:
        """Record that a GPU is not tuned because others may use it too. `state` completes "The GPU ..."."""
        self.gpu_obstacle = f"the GPU {state}, and others share its settings", remedy
        self.caveats[uuid] = f"{uuid} {state}: it is not tuned, and its power may include other jobs'. {remedy}"

    def add_knob(self, knob: Knob) -> None:
        """Add a knob, or a gap if it offers only one value."""
        if not self.shared_by.get(knob.device, set()) <= self.gpus.keys():
            reason = "it acts on a whole board, of which the job has only a part"
            self.add_gap(knob.name, reason, "Give the job both dies of a board.")
        elif len(knob.range.values) > 1:
            self.knobs.append(knob)
        else:
            self.only_restorable.append(knob)
            only = f"its only value is {knob.range.start}"
            self.add_gap(knob.name, only, "Nothing to do: the hardware offers no choice.")

    def restorable(self) -> list[Knob]:
        """Return every knob that can be put back, whether or not it can be tuned."""
        return [*self.only_restorable, *self.knobs]

    def devices(self) -> set[str]:
        """Return every device that has a knob or is part of a GPU, whose knobs may be unreadable for now."""
        of_gpus = {name for name in self.gpu_of if not name.startswith("gpu-")}  # a meter's domain is no device
        return {*self.gpus, *of_gpus, *(knob.device for knob in self.restorable())}

    def gpus_under(self, device: str) -> set[str]:
        """Return the UUIDs of the GPUs that a device's knobs act on."""
        return self.shared_by.get(device, {self.gpu_of[device]} if device in self.gpu_of else set())

    def devices_around(self, devices: set[str], among: Iterable[str]) -> set[str]:
        """Return these devices, and those `among` others that act on their GPUs. An AMD card's cap is such a device."""
        gpus = {gpu for device in devices for gpu in self.gpus_under(device)}
        return devices | {other for other in among if gpus & self.gpus_under(other)}

    def _is_metered(self, uuid: str) -> bool:
        domains = (meter.domain for meter in self.meters)
        return any(uuid in (self.gpu_of.get(domain), *self.shared_by.get(domain, ())) for domain in domains)

    def own_domains(self) -> dict[str, str]:
        """Return each GPU's energy domain by UUID, in the job's order; or nothing, unless each has one to itself."""
        own = (meter.domain for meter in self.meters if len(self.shared_by.get(meter.domain, ())) < 2)
        domains = {self.gpu_of[domain]: domain for domain in own if domain in self.gpu_of}
        return {uuid: domains[uuid] for uuid in self.gpus} if domains.keys() >= self.gpus.keys() else {}

    def metered_parts(self) -> set[str]:
        """Return the parts, of "gpu" and "cpu", whose energy some meter holds."""
        parts = {part_of(meter.domain) for meter in self.meters}
        return parts | {"gpu"} if any(meter.domain in self.shared_by for meter in self.meters) else parts

    def warnings(self) -> list[str]:
        """Name each GPU of the job that is not tuned, has no meter, or shares its meter with one of another job."""
        warnings = list(self.caveats.values())
        for uuid in dict.fromkeys(self.gpu_of.values()):
            if not self._is_metered(uuid):
                warnings.append(f"The GPU {uuid} ({self.gpus[uuid]}) has no meter, so its energy is not counted.")
        for meter in self.meters:
            others = self.shared_by.get(meter.domain, set()) - self.gpus.keys()
            if others and part_of(meter.domain) == "gpu":
                warnings.append(f"{meter.domain} is a whole board, so it also counts the die {', '.join(others)}.")
        return warnings

    def with_gpus(self, uuids: Container[str]) -> "Inventory":
        """Return a copy without anything of the other GPUs. Domains keep their names.

        Of what several GPUs share, a meter stays if any of them does, and a knob only if all do.
        """
        dropped = {part for part, uuid in self.gpu_of.items() if uuid not in uuids}
        kept = {part: [uuid in uuids for uuid in sharers] for part, sharers in self.shared_by.items()}
        unused = {part for part in dropped if not any(kept.get(part, ()))}
        return replace(
            self,
            knobs=[knob for knob in self.knobs if knob.device not in dropped and all(kept.get(knob.device, ()))],
            meters=[meter for meter in self.meters if meter.domain not in unused],
            second_meters=[meter for meter in self.second_meters if meter.domain not in unused],
            caveats={name: text for name, text in self.caveats.items() if name in uuids or name not in self.gpus},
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
