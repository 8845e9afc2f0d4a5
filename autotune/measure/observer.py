"""Watches a running job: polls its events and the meters, and cuts windows out of them."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

from autotune.clock import Clock
from autotune.errors import MachineError
from autotune.hardware.meters import Meter
from autotune.measure.counters import CounterMeans, Gauge
from autotune.measure.energy import EnergyLog
from autotune.measure.job import Ending, Job
from autotune.measure.reading import Reading
from autotune.measure.regions import Regions
from autotune.measure.steps import Steps
from autotune.measure.window import Sizing, Window

_LOOK_S = 0.05
_COUNTERS_S = 0.25
_STALLED_S = 2.0
_WARM_UP_STEPS = 2
_WHOLE_RUN_ERROR = 0.02  # one run shows no spread of its own


class Ended(Exception):
    """The job ended before the window was full."""

    def __init__(self, ending: Ending, partial: Reading | None = None) -> None:
        self.ending, self.partial = ending, partial


class Hung(Exception):
    pass


class Spoiled(MachineError):
    """The window does not show the setting that was asked for."""

    def __str__(self) -> str:
        return f"No clean measurement could be taken: {self.args[0]}. Remove the cause, and try again."


class StepsChanged(Exception):
    """The job has moved on to another kind of step than the baseline's."""


class Observer:
    def __init__(self, job: Job, meters: Sequence[Meter], gauges: Sequence[Gauge], clock: Clock) -> None:
        self.job, self.clock = job, clock
        self.steps, self.energy = Steps(), EnergyLog(meters)
        self.regions = Regions()
        self.ending: Ending | None = None
        self.started_s: float | None = None
        self.on_look: list[Callable[[], None]] = []
        """Called many times a second while the observer waits. They may raise, to end the wait."""
        self.counters = CounterMeans(gauges)
        self._counted_s = -math.inf

    @property
    def running(self) -> bool:
        return self.started_s is not None and self.ending is None

    def start(self) -> None:
        self._await_tick(self.clock.now())
        self.steps.restart()
        self.regions = Regions()
        self.counters.reset()
        self.ending, self.started_s = None, self.clock.now()
        self._counted_s = self.started_s
        self.job.start()

    def stop(self, grace_s: float) -> None:
        self.job.stop(grace_s)
        self.started_s = None

    def look(self) -> None:
        """Lets a moment pass, and takes in what happened in it."""
        until_s = self.clock.now() + _LOOK_S
        while self.clock.now() < until_s:
            self._poll_energy()
        if self.running:
            events, self.ending = self.job.poll()
            self.steps.add(events, final=self.ending is not None)
            self.regions.add(events, self.energy)
        if self.clock.now() - self._counted_s >= _COUNTERS_S:
            self._counted_s = self.clock.now()
            self.counters.poll(self.regions.count)
        for callback in self.on_look:
            callback()

    def window(self, settle_s: float, sizing: Sizing, patience_s: float, hopeless_s: float = math.inf) -> Reading:
        """Measures the steps that begin after `settle_s`. Gives up early on steps that take over `hopeless_s`."""
        asked_s = self.clock.now()
        start_s = math.inf
        self.energy.thin(self.started_s or 0, asked_s - 1)
        warm = False
        while True:
            self.look()
            now_s = self.clock.now()
            if math.isinf(start_s) and now_s > asked_s + settle_s:
                self._await_tick(asked_s + settle_s)
                start_s = self.energy.all_ticked_s(asked_s + settle_s)
            if not warm and (warm := now_s >= start_s and self.steps.count >= _WARM_UP_STEPS):
                self.counters.reset()
                self._counted_s = now_s
            if self.steps.settled and self.steps.label not in (None, self.steps.settled) and self.steps.count > 2:
                raise StepsChanged
            if not self.steps.label:
                self.forget()
            window = Window(self.steps.since(start_s) if start_s < math.inf else [])
            enough = len(window.spans) >= 2
            if enough and (sizing.suffices(window) or window.time_s > hopeless_s):
                return self._read(window)
            if self.ending:
                raise Ended(self.ending, self._read(window) if enough and not self.ending.status else None)
            if now_s - max(self.steps.last_event_s, asked_s) > patience_s:
                raise Hung

    def whole_run(self, patience_s: float = math.inf) -> Reading:
        """Waits for the job's end, and measures all of it."""
        assert self.started_s is not None
        while not self.ending:
            self.look()
            self.forget()
            if self.clock.now() - self.started_s > patience_s:
                raise Hung
        began_s, ended_s = self.ending.began_s, self.ending.ended_s
        self._check_energy(began_s, ended_s)
        time_s = ended_s - began_s
        watts = {domain: joules / time_s for domain, joules in self.energy.between(began_s, ended_s).items()}
        error = math.hypot(_WHOLE_RUN_ERROR, self.energy.tick_s / time_s / 3)
        return Reading(time_s, watts, _WHOLE_RUN_ERROR, error, counters=self.counters.means(), duration_s=time_s)

    def wait_for_end(self) -> None:
        """Measures nothing, so it works whatever else has failed."""
        while self.running:
            self.clock.sleep(0.1)
            self.ending = self.job.poll()[1]

    def forget(self) -> None:
        """Keeps memory flat while no window is open."""
        self.steps.since(self.clock.now())
        self.energy.thin((self.started_s or 0) + 2, self.clock.now() - 15)

    def _read(self, window: Window) -> Reading:
        self._check_energy(window.spans[0].start_s, window.spans[-1].end_s)
        regions = self.regions.between(window.spans[0].start_s, window.spans[-1].end_s, window.time_s)
        return replace(window.reading(self.energy, self.counters.means()), regions=regions)

    def _poll_energy(self) -> None:
        self.clock.sleep(self.energy.pause_s(self.clock.now()))
        self.energy.poll(self.clock.now())

    def _await_tick(self, at_s: float) -> None:
        deadline_s = self.clock.now() + _STALLED_S
        while lagging := self.energy.lagging(at_s):
            if self.clock.now() > deadline_s:
                raise Spoiled(f"the energy counter of {lagging[0]} does not advance")
            self._poll_energy()

    def _check_energy(self, start_s: float, end_s: float) -> None:
        self._await_tick(end_s)
        self.regions.add([], self.energy)
        if broken := self.energy.broken(start_s):
            raise Spoiled(f"the energy counter of {broken[0]} jumped")
