"""A modelled machine, on which the whole flow runs anywhere; and the choice between it and the real one."""

import math
import random
from collections.abc import Iterable
from dataclasses import replace
from weakref import WeakKeyDictionary

from autotune.hardware import simulated
from autotune.hardware.inventory import Inventory, Scope
from autotune.hardware.knobs import Setting
from autotune.measure.observer import Observer
from autotune.measure.reading import GpuReading, Reading
from autotune.measure.window import Sizing
from autotune.runners.machine import Machine, Say
from autotune.runners.system import System

_JITTER = 0.004


class SimulatedMachine(Machine):
    """A machine whose job runs for real and untouched, while a model gives what each setting would do to it."""

    sizing = Sizing(shortest_s=0.3, longest_s=0.5, time_error=0.01)  # there is no energy counter to wait for

    def __init__(self, say: Say, name: str, system: System | None = None, *, tasks: int = 1) -> None:
        """As the first of several `tasks` of one job, it models the GPUs of them all."""
        self._model = simulated.model_named(name).times(tasks)
        self._paces_s: WeakKeyDictionary[Observer, dict[str | None, float]] = WeakKeyDictionary()
        self._random = random.Random()
        super().__init__(say, guarded=False, scope=Scope(gpus=""), system=system)
        say(f"This is a simulated {self._model.name}: the job runs for real, and a model gives time and power.")

    def _discover(self, meter: str) -> Inventory:
        return Inventory()

    def _describe(self, found: Inventory) -> None:
        super()._describe(found)
        self.hardware, self.source, self.ranges = self._model.hardware, "simulated", self._model.ranges()

    @property
    def domains(self) -> list[str]:
        return list(self._model.respond({}, simulated.Character()).watts)

    def claim(self, knobs: Iterable[str]) -> dict[str, str]:
        return {}

    def apply(self, setting: Setting) -> float:
        self._setting = {**self.underlay, **setting}
        return 0.0

    def translate(self, reading: Reading, observer: Observer) -> Reading:
        response = self._model.respond(self._setting, simulated.Character.of_intensity(observer.steps.intensity))
        # This host's jitter is no part of the modelled machine, so a job keeps the pace of its first window.
        pace_s = self._paces_s.setdefault(observer, {}).setdefault(observer.steps.label, reading.time_s)
        time_s = pace_s * response.time_ratio * self._random.lognormvariate(0, _JITTER)
        gpus = [
            GpuReading(f"simulated-{position}", response.watts[f"gpu-{position}"], counters)
            for position, counters in enumerate(response.counters_by_gpu)
        ]
        modelled = replace(reading, time_s=time_s, watts=response.watts, counters=response.counters, gpus=gpus)
        return replace(modelled, time_error=_JITTER, power_error=0.003, regions={})


def open_machine(
    say: Say,
    simulate: str | None = None,
    meter: str = "powercap",
    *,
    guarded: bool = True,
    deadline_s: float = math.inf,
) -> Machine:
    """Open this machine, or the simulated one that `simulate` names."""
    return (
        SimulatedMachine(say, simulate)
        if simulate
        else Machine(say, meter=meter, guarded=guarded, deadline_s=deadline_s)
    )
