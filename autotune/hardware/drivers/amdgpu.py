"""Finds AMD GPUs, with their meters and counters."""

import re
import shlex
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from pathlib import Path

from autotune.hardware import driver_calls
from autotune.hardware.drivers import hwmon, rocm, sysfs
from autotune.hardware.inventory import UNSUPPORTED_BY_CARD, GpuGauge, Inventory, Scope
from autotune.hardware.meters import SlowMeter

EVERY_CARD = "*"
"""Stands for all AMD GPUs in a printed command."""
_VENDOR = "0x1002"
_ADDRESS = re.compile(r"[0-9a-f]{4,}:[0-9a-f]{2}:[0-9a-f]{2}\.[0-7]")
_MODELS = re.compile(r"\b(AMD|Radeon|Instinct|MI\d{2,3}[A-Z]?)\b", re.IGNORECASE)
# PCI device ids
_INSTINCT = re.compile(r"0x(740.|7410|7[45][ab].)")  # from the MI200 on
_TWO_DIES = ("0x7408", "0x740c")  # MI250X and MI250
_MI300A = ("0x74a0", "0x74b4")
_APU_METRICS_FORMATS = (b"\2", b"\3")


@dataclass(frozen=True)
class Card:
    """One AMD GPU, by the sysfs folder of its PCI device."""

    device: Path

    @property
    def address(self) -> str:
        """The PCI address."""
        return self.device.name

    @property
    def chip(self) -> str:
        """The PCI device id."""
        return sysfs.text(self.device / "device") or ""

    @property
    def monitor(self) -> Path:
        """The hwmon folder, which a virtual function may lack."""
        return next(self.device.glob("hwmon/hwmon*"), self.device / "hwmon")

    @property
    def is_instinct(self) -> bool:
        """Whether it is an Instinct accelerator, from the MI200 on."""
        return bool(_INSTINCT.fullmatch(self.chip))

    @property
    def is_apu(self) -> bool:
        """Whether it is part of a Ryzen, whose whole socket its power sensor covers."""
        with suppress(OSError):
            if (self.device / "gpu_metrics").read_bytes()[2:3] in _APU_METRICS_FORMATS:
                return True
        return sysfs.text(self.monitor / "in1_label") == "vddnb"

    def processes(self) -> list[int]:
        """List the processes that compute on it."""
        return sorted(rocm.users().get(self.address, ()))

    def counters(self) -> dict[str, float]:
        """Read how busy it is."""
        shares = ((name, sysfs.number(self.device / f"{name}_percent")) for name in ("gpu_busy", "mem_busy"))
        return {name: percent / 100 for name, percent in shares if percent is not None}


def cards() -> dict[str, Card]:
    """Return all of the host's AMD GPUs by PCI address, in that order. sysfs shows those of other jobs too."""
    links = (card / "device" for card in sysfs.root().glob("class/drm/card*") if re.fullmatch(r"card\d+", card.name))
    devices = sorted((link.resolve() for link in links if sysfs.text(link / "vendor") == _VENDOR), key=lambda d: d.name)
    return {device.name: Card(device) for device in devices}


def _uuids() -> dict[str, str]:
    """Return the UUID of each card that has one of its own, by PCI address."""
    serials = {address: sysfs.text(card.device / "unique_id") for address, card in cards().items()}
    every = list(serials.values())
    return {address: f"GPU-{serial}" for address, serial in serials.items() if serial and every.count(serial) == 1}


def names(addresses: Iterable[str]) -> list[str]:
    """Name cards for a `Scope`, once each: by UUID, which every release of the guard knows, or else by address."""
    uuids = _uuids()
    return [uuids.get(address, address) for address in dict.fromkeys(addresses)]


def _in_scope(scope: Scope) -> list[Card]:
    every = cards()
    if scope.gpus is None:
        return list(every.values())
    nodes = rocm.nodes()
    in_order = every if nodes is None else [node.address for node in nodes]
    aliases = {str(index): address for index, address in enumerate(in_order)}
    aliases |= {uuid: address for address, uuid in _uuids().items()}
    addresses = dict.fromkeys(aliases.get(entry, entry) for entry in map(str.strip, scope.gpus.split(",")))
    return [every[address] for address in addresses if address in every]


def _second_dies() -> dict[str, str]:
    """Pair the dies of each MI250. The first has the sensor and the cap of the whole board; the second follows it."""
    dies = [card for card in cards().values() if card.chip in _TWO_DIES]
    return {
        first.address: second.address
        for first, second in pairwise(dies)
        if (hwmon.sensor_of(first.monitor) or sysfs.number(first.monitor / "power1_cap"))
        and not hwmon.sensor_of(second.monitor)
    }


def _is_partitioned(card: Card, nodes: Sequence[rocm.Node]) -> bool:
    mode = sysfs.text(card.device / "current_compute_partition") or ""
    return mode in ("DPX", "TPX", "QPX", "CPX") or sum(node.address == card.address for node in nodes) > 1


def _add_meter(card: Card, domain: str, scope: Scope, found: Inventory) -> None:
    """Add a card's meter. Where a sensor covers a whole socket, only one meter of that socket stays."""
    packages = [meter for meter in found.meters if meter.domain.startswith("package")]
    if card.is_apu:
        if not packages and scope.has_cpus and (meter := hwmon.meter_of("package-0", card.monitor)):
            found.meters.append(SlowMeter(meter))
        found.shared_by[packages[0].domain if packages else "package-0"] = {card.address}
    elif meter := hwmon.meter_of(domain, card.monitor):
        if card.chip in _MI300A:
            found.meters = [other for other in found.meters if other not in packages]
            found.add_gap("cpu_energy", "an MI300A's CPU is counted with its GPU", "Nothing to do.", overrule=True)
        found.meters.append(SlowMeter(meter))


def discover(scope: Scope, found: Inventory) -> None:
    """Add the job's AMD GPUs. It runs after the drivers of the CPU's meters, which an APU's sensor would repeat."""
    if found.gpus and scope.gpus is not None:  # the scope's indices were NVIDIA's
        return
    chosen, second_dies, nodes = _in_scope(scope), _second_dies(), rocm.nodes() or []
    if chosen and not found.gpus:
        found.gpu_obstacle = UNSUPPORTED_BY_CARD
    for card in chosen:
        address, domain = card.address, f"gpu-{len(found.gpus)}"
        found.gpus[address] = sysfs.text(card.device / "product_name") or f"AMD GPU {card.chip}"
        devices = [sysfs.identity(folder) for folder in (card.device, card.monitor) if folder.exists()]
        found.gpu_of |= dict.fromkeys((*devices, domain), address)
        found.tenants |= dict.fromkeys(devices, partial(driver_calls.reading, card.processes))
        found.gauges.append(GpuGauge(address, partial(driver_calls.reading, card.counters)))
        _add_meter(card, domain, scope, found)
        if address in second_dies:
            found.shared_by[domain] = found.shared_by[sysfs.identity(card.monitor)] = {address, second_dies[address]}
        elif address in second_dies.values():
            reason = "the second die of an MI250 has no power sensor, as the first reports the whole board"
            found.add_gap("gpu_energy", reason, "Give the job both dies of a board.")
        if _is_partitioned(card, nodes):
            found.add_shared_gpu(address, "is split into partitions", "Tune on a whole GPU, in SPX mode.")
        else:
            found.tunable_gpus.append(card)
    if chosen:
        found.add_gap("gpu_energy", "amdgpu shows no power for the card", "Wake the card, or use a newer kernel.")


def is_model(description: str) -> bool:
    """Tell whether a description of GPUs, such as a study stores, is of AMD's."""
    return bool(_MODELS.search(description))


def are_named(gpus: Sequence[str]) -> bool:
    """Tell whether the GPUs of a printed command are AMD's, which go by PCI address."""
    return bool(gpus) and all(gpu == EVERY_CARD or _ADDRESS.fullmatch(gpu) for gpu in gpus)


def for_each(gpus: Sequence[str], command: str) -> str:
    """Return a shell loop that runs a command for each of these cards, with its sysfs folder in $d."""
    if EVERY_CARD in gpus:
        return f"for d in /sys/class/drm/renderD*/device; do if grep -q {_VENDOR} $d/vendor; then {command}; fi; done"
    return f"for d in {shlex.join(f'/sys/bus/pci/devices/{address}' for address in gpus)}; do {command}; done"
