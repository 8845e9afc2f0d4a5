"""Measures what a power plan across modules needs: each module's variation, and a job's profile.

A module is one CPU socket with its DRAM.
"""

import socket
from dataclasses import dataclass

from autotune.errors import MachineError
from autotune.job.target import Target
from autotune.measure.reading import Reading
from autotune.runners.live import Limits, LiveRunner
from autotune.runners.machine import Machine, Say
from autotune.store.modules import Draw, Profile, Span, mean_draw


@dataclass(frozen=True)
class Calibration:
    """Readings of one job at the lowest and at the starting CPU frequency."""

    frequency_mhz: Span
    slow: Reading
    fast: Reading

    def profile(self) -> Profile:
        """Return what each region draws on this node's mean module. A job without regions is one, named "all"."""
        slow, fast = self.slow.regions, self.fast.regions
        pairs = {name: (slow[name], fast[name]) for name in slow if name in fast} or {"all": (self.slow, self.fast)}
        draws = {name: _rounded(mean_draw(list(_by_socket(*pair).values()))) for name, pair in pairs.items()}
        return Profile(self.frequency_mhz, draws)

    def modules(self) -> dict[str, Draw]:
        """Return what each module of this node draws, named HOST/SOCKET."""
        host = socket.gethostname()
        return {f"{host}/{number}": draw for number, draw in _by_socket(self.slow, self.fast).items()}


def calibrate(machine: Machine, target: Target, say: Say) -> Calibration:
    """Measure a job at the starting CPU frequency and at the lowest."""
    obstacle = (
        machine.missing.get("cpu_freq_mhz")
        or machine.missing.get("cpu_energy")
        or machine.claim(["cpu_freq_mhz"]).get("cpu_freq_mhz")
    )
    if obstacle:
        raise MachineError(f"Calibrating needs the CPU's frequency and its energy: {obstacle}")
    known = machine.ranges["cpu_freq_mhz"]
    with machine.launch(target) as observer:
        runner = LiveRunner(observer, machine, Limits(), say)
        fast = runner.baseline()
        slow = runner.measure({"cpu_freq_mhz": known.values[0]})
    return Calibration((float(known.values[0]), float(known.start)), slow, fast)


def _by_socket(slow: Reading, fast: Reading) -> dict[str, Draw]:
    def span(domain: str) -> Span:
        slow_w, fast_w = (round(reading.watts.get(domain, 0), 2) for reading in (slow, fast))
        return slow_w, max(slow_w, fast_w)

    sockets = [domain.removeprefix("package-") for domain in slow.watts if domain.startswith("package-")]
    return {number: Draw(span(f"package-{number}"), span(f"dram-{number}")) for number in sockets}


def _rounded(draw: Draw) -> Draw:
    return Draw.of([round(watts, 2) for watts in draw.figures])
