"""Measures what a plan across modules needs: each module's variation, and a job's profile."""

import socket
from collections.abc import Sequence

from autotune.analysis.fleet import Draw, Span, as_ratios
from autotune.errors import InputError, MachineError
from autotune.job.target import Target
from autotune.measure.reading import Reading
from autotune.record import Record
from autotune.runners.live import Limits, LiveRunner
from autotune.runners.machine import Machine, Say
from autotune.store.records import Identity
from autotune.store.store import Store
from autotune.store.study import valid

_MODULE = "autotune:module:"


class _Module(Record):
    cpu_w: Span
    dram_w: Span


def at_both_ends(machine: Machine, target: Target, say: Say) -> tuple[Span, list[Reading]]:
    """The lowest and the starting CPU frequency, and a reading at each."""
    obstacle = (
        machine.missing.get("cpu_freq_mhz")
        or machine.missing.get("cpu_energy")
        or machine.claim(["cpu_freq_mhz"]).get("cpu_freq_mhz")
    )
    if obstacle:
        raise MachineError(f"Calibrating needs the CPU's frequency and its energy: {obstacle}")
    known = machine.ranges["cpu_freq_mhz"]
    with machine.launch(target) as observer:
        fastest = (runner := LiveRunner(observer, machine, Limits(), say)).baseline()
        return (float(known.values[0]), float(known.start)), [
            runner.measure({"cpu_freq_mhz": known.values[0]}),
            fastest,
        ]


def _by_module(readings: Sequence[Reading]) -> dict[str, Draw]:
    def span(domain: str) -> Span:
        slow_w, fast_w = (round(reading.watts.get(domain, 0), 2) for reading in readings)
        return slow_w, max(slow_w, fast_w)

    sockets = [domain.removeprefix("package-") for domain in readings[0].watts if domain.startswith("package-")]
    return {number: Draw(span(f"package-{number}"), span(f"dram-{number}")) for number in sockets}


def draws_by_region(readings: Sequence[Reading]) -> dict[str, Draw]:
    """Of this node's mean module. A job without regions is one, named "all"."""
    slow, fast = readings
    pairs = {name: (own, fast.regions[name]) for name, own in slow.regions.items() if name in fast.regions}
    draws = {}
    for name, pair in (pairs or {"all": (slow, fast)}).items():
        rows = [(*draw.cpu, *draw.dram) for draw in _by_module(pair).values()]
        a, b, c, d = (round(sum(column) / len(rows), 2) for column in zip(*rows, strict=True))
        draws[name] = Draw((a, b), (c, d))
    return draws


def _identity(hardware: dict[str, str]) -> Identity:
    return Identity(
        workload="calibration", fingerprint="calibration", hardware={"cpu": hardware["cpu"]}, energy_source="measured"
    )


def store_modules(store: Store, hardware: dict[str, str], readings: Sequence[Reading]) -> dict[str, Draw]:
    study = store.open(_identity(hardware)).name
    modules = {f"{socket.gethostname()}/{number}": draw for number, draw in _by_module(readings).items()}
    for name, draw in modules.items():
        store.set_attribute(study, _MODULE + name, _Module(cpu_w=draw.cpu, dram_w=draw.dram))
    return modules


def stored_modules(store: Store, hardware: dict[str, str]) -> dict[str, Draw]:
    """Those of this kind of processor, as ratios to their mean."""
    attributes = next((s.attributes for s in store.studies() if s.name == _identity(hardware).study), {})
    found = ((name, valid(_Module, value)) for name, value in attributes.items() if name.startswith(_MODULE))
    if not (watts := {name.removeprefix(_MODULE): Draw(m.cpu_w, m.dram_w) for name, m in found if m}):
        raise InputError(
            "No module of this kind is calibrated. Run `autotune calibrate` on each node, or give --modules."
        )
    return as_ratios(watts)
