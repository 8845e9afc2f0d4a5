"""Watches a running job: polls its events and the meters, and cuts windows out of them."""

import math
from collections import defaultdict, deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from statistics import fmean, median_low

from autotune.clock import Clock
from autotune.errors import MachineError
from autotune.hardware import driver_calls
from autotune.hardware.knobs import part_of
from autotune.hardware.meters import Meter
from autotune.job.child import Ending, Job
from autotune.measure.counters import CounterMeans, Gauge
from autotune.measure.energy import EnergyLog
from autotune.measure.heat import TEMPERATURE, HeatLog
from autotune.measure.reading import Reading
from autotune.measure.regions import Regions
from autotune.measure.rhythm import Pace, Rhythm, steps_between
from autotune.measure.sizes import WorkBySize
from autotune.measure.steps import Steps
from autotune.measure.window import Sizing, Window

_LOOK_S = 0.05
_COUNTERS_S = 0.25
_CLOSE_COUNTERS_S = 0.08  # in the baseline, which the surrogate starts from, and for a job whose GPU waits in bursts
_BUSY_WITH_WAITS = 0.85
_STALLED_S = 2.0
_WARM_UP_STEPS = 2
_LONGEST_SETTLING_S = 8.0
_LONGEST_LAG_S, _SMALLEST_EFFECT = 5.0, 0.03
_BEFORE_PAUSE_S = 0.6
_LAGS_REMEMBERED = 5
_SMALLEST_MISSED_SHARE = 0.05
_WHOLE_RUN_ERROR = 0.02  # one run shows no spread of its own


class JobEndedError(Exception):
    """The job ended before the window was full."""

    def __init__(self, ending: Ending, partial: Reading | None = None) -> None:
        self.ending, self.partial = ending, partial


class JobHungError(Exception):
    """The job has shown no sign of life for longer than the caller would wait."""


class InvalidWindowError(MachineError):
    """The window does not show the setting that was asked for."""

    def __str__(self) -> str:
        return f"No clean measurement could be taken: {self.args[0]}. Remove the cause, and try again."


class StaleBaselineError(Exception):
    """The baseline no longer stands for the job. The message says why."""


class Observer:
    """Follows one job's steps, energy and counters, and measures windows of them on request."""

    def __init__(self, job: Job, meters: Sequence[Meter], gauges: Sequence[Gauge], clock: Clock) -> None:
        self.job, self.clock = job, clock
        self.steps, self.energy = Steps(), EnergyLog(meters)
        self.regions, self.rhythm, self.heat = Regions(), Rhythm(), HeatLog()
        self.ending: Ending | None = None
        self.started_s: float | None = None
        self.on_look: list[Callable[[], None]] = []
        """Called many times a second while the observer waits. They may raise, to end the wait."""
        self.counters = CounterMeans(gauges)
        self._counted_s = self._heard_s = -math.inf
        self._heard_of: str | None = None
        self._lags_s: deque[float] = deque(maxlen=_LAGS_REMEMBERED)
        self._last = self._baseline = Window([])
        self.waited_for_effect_s = 0.0
        """The time spent so far, beyond the windows, on settings that might yet have acted."""
        self._baseline_reading: Reading | None = None
        self._watches_closely = self._has_seen_change = False
        self.job_waits = False
        """Whether the baseline suggests that the job waits for its input."""
        self._work = WorkBySize()
        self.paces: dict[str, Pace] = defaultdict(Pace)
        """For each kind of step that the job has taken."""
        self.only_steps_are_life = False
        """Whether a job that is busy with something else, such as an evaluation, counts as standing still."""

    @property
    def running(self) -> bool:
        return self.started_s is not None and self.ending is None

    @property
    def cycle_steps(self) -> int:
        """How many steps the job's cycle has, as far as is known; 1 without a cycle."""
        return max(self.rhythm.cycle_steps, self._baseline.period if self.steps.settled else 1)

    def start(self) -> None:
        """Start the job, once every energy counter has shown that it advances."""
        self._await_tick(self.clock.now())
        self.steps.restart()
        self.regions = Regions()
        self.counters.reset()
        self.ending, self.started_s = None, self.clock.now()
        self._counted_s = self.started_s
        self.job.start()

    def stop(self, grace_s: float) -> None:
        """End the job, giving it `grace_s` to finish a file that it is writing."""
        self.job.stop(grace_s)
        self.started_s = None

    def look(self) -> None:
        """Let a moment pass, and take in what happened in it."""
        until_s = self.clock.now() + _LOOK_S
        while self.clock.now() < until_s:
            self._poll_energy()
        if self.running:
            events, self.ending = self.job.poll()
            self.steps.add(events, final=self.ending is not None)
            self.regions.add(events, self.energy)
            self._follow_rhythm()
        if self.clock.now() - self._counted_s >= (_CLOSE_COUNTERS_S if self._watches_closely else _COUNTERS_S):
            self._counted_s = self.clock.now()
            self._poll_counters()
        for callback in self.on_look:
            callback()

    def settle(self, reading: Reading) -> None:
        """Take the last window as the baseline: later ones count the same steps, and hold its cycle."""
        self.steps.settle()
        self._baseline, self._baseline_reading = self._last, reading
        self._watches_closely = self.counters.means().get("gpu_busy", 1) < _BUSY_WITH_WAITS
        self.job_waits = self._watches_closely or self._last.period > 1

    def window(
        self,
        settle_s: float,
        sizing: Sizing,
        patience_s: float,
        hopeless_s: float = math.inf,
        *,
        is_start: bool = False,
    ) -> Reading:
        """Measure the steps that follow a change of setting, once it has taken effect.

        That is after `settle_s`, or later if the readings show so. It gives up early on steps over `hopeless_s`.
        """
        asked_s = self.clock.now()
        self._watches_closely |= not self.steps.settled
        self.energy.thin(self.started_s or 0, asked_s - 1)
        self.steps.forget(asked_s - 1)
        lag_s = median_low(self._lags_s) if settle_s and len(self._lags_s) > 1 else 0.0
        start_s = asked_s + max(settle_s, lag_s)
        # Until some setting has shown an effect, a window without one may only have come too soon.
        is_first_change = bool(settle_s and self.steps.settled) and not (is_start or self._has_seen_change)
        while True:
            window = self._fill(start_s, sizing, patience_s, hopeless_s)
            self._check_energy(window.steps[0].start_s, window.steps[-1].end_s)
            settled_s = self._window_from(asked_s).settled_s(self.energy)
            if settled_s is None or settled_s <= window.steps[0].start_s:
                settled_s = window.settled_s(self.energy) or settled_s
            if settled_s and window.steps[0].start_s < settled_s < asked_s + _LONGEST_SETTLING_S:
                start_s = settled_s
            elif is_first_change and self._shows_no_effect(window) and self.clock.now() < asked_s + _LONGEST_LAG_S:
                start_s = window.steps[-1].end_s
                self.waited_for_effect_s += window.length_s
            else:
                break
        if settle_s and settled_s and self.steps.settled:
            # Only the first change is sure to show its own effect, and not that of the change before it.
            self._lags_s.extend([min(settled_s - asked_s, _LONGEST_SETTLING_S)] * (2 if is_first_change else 1))
        self._has_seen_change |= is_first_change and not self._shows_no_effect(window)
        return self._read(window)

    def _shows_no_effect(self, window: Window) -> bool:
        """Tell whether a window is like the baseline, as it would be if the setting had not acted yet."""
        now, before = window.reading(self.energy, {}), self._baseline_reading
        if not before or not before.power_w:
            return False
        return all(
            abs(ratio - 1) < _SMALLEST_EFFECT + 3 * error
            for ratio, error in (
                (now.time_s / before.time_s, now.time_error),
                (now.power_w / before.power_w, now.power_error),
            )
        )

    def _fill(self, after_s: float, sizing: Sizing, patience_s: float, hopeless_s: float) -> Window:
        """Wait until the steps that begin after a moment make a window."""
        began_s, start_s, counting_s = self.clock.now(), math.inf, math.inf
        while True:
            self.look()
            now_s = self.clock.now()
            if math.isinf(start_s) and now_s > after_s:
                self._await_tick(after_s)
                start_s = self.energy.all_ticked_s(after_s)
            if math.isinf(counting_s) and now_s >= start_s and self.steps.count >= _WARM_UP_STEPS:
                self.counters.reset()
                self._counted_s = counting_s = now_s
            self._check_steps()
            if not self.steps.label:
                self.forget()
            if not self.steps.settled:
                self._work = WorkBySize.fit(self.steps.since(start_s))
            window = self._window_from(start_s)
            is_counted = self._counted_s - counting_s > min(window.length_s, sizing.shortest_s) / 2
            if is_counted and self._is_full(window, sizing, hopeless_s):
                return window
            if self.ending:
                raise JobEndedError(
                    self.ending, self._read(window) if window.batches > 1 and not self.ending.status else None
                )
            alive_s = self.steps.last_step_s if self.only_steps_are_life else self.steps.last_event_s
            if now_s - max(alive_s, began_s) > patience_s:
                raise JobHungError

    def _window_from(self, start_s: float) -> Window:
        return Window(steps_between(self._work.weigh(self.steps.since(start_s))), self.rhythm.left_out)

    def _is_full(self, window: Window, sizing: Sizing, hopeless_s: float) -> bool:
        if window.batches < 2 or self.rhythm.is_in_doubt(window.steps[0].start_s):
            return False
        cycle_steps = self.cycle_steps
        is_hopeless = window.steps_seen >= cycle_steps and window.time_s * (1 - 2 * window.time_error) > hopeless_s
        return is_hopeless or sizing.suffices(window, cycle_steps)

    def _check_steps(self) -> None:
        steps, rhythm = self.steps, self.rhythm
        if not steps.settled:
            return
        if steps.label not in (None, steps.settled) and steps.count > 2:
            raise StaleBaselineError(f"The job has moved on to {steps.label}")
        if rhythm.cycle_steps > self._baseline.steps_seen > 0 and rhythm.long_share > _SMALLEST_MISSED_SHARE:
            raise StaleBaselineError(
                f"The job has a cycle of {rhythm.cycle_steps} steps, too long for the first windows"
            )

    def _follow_rhythm(self) -> None:
        if self.steps.label not in (None, self._heard_of):
            self.rhythm, self._heard_of, self._heard_s = Rhythm(), self.steps.label, -math.inf
        if marks := self.steps.since(self._heard_s):
            self._heard_s = marks[-1].at_s
            self.paces[self.steps.label or ""].add(steps_between(marks))
            for step in steps_between(self._work.weigh(marks)):
                self.rhythm.add(step)
        for pause in self.rhythm.left_out[-2:]:
            if not (pause.watts or self.energy.lagging(pause.end_s)):
                pause.watts = self._watts(pause.start_s, pause.end_s)
                before = self._watts(pause.start_s - _BEFORE_PAUSE_S, pause.start_s)
                pause.activity = {domain: pause.watts[domain] / w for domain, w in before.items() if w > 0}

    def _watts(self, start_s: float, end_s: float) -> dict[str, float]:
        return {domain: joules / (end_s - start_s) for domain, joules in self.energy.between(start_s, end_s).items()}

    def whole_run(self, patience_s: float = math.inf) -> Reading:
        """Wait for the job's end, and measure all of it."""
        assert self.started_s is not None
        while not self.ending:
            self.look()
            self.forget()
            if self.clock.now() - self.started_s > patience_s:
                raise JobHungError
        began_s, ended_s = self.ending.began_s, self.ending.ended_s
        self._check_energy(began_s, ended_s)
        time_s = ended_s - began_s
        watts = self._watts(began_s, ended_s)
        error = math.hypot(_WHOLE_RUN_ERROR, self.energy.tick_s / time_s / 3)
        return Reading(time_s, watts, _WHOLE_RUN_ERROR, error, counters=self.counters.means(), duration_s=time_s)

    def wait_for_end(self) -> None:
        """Wait for the job to end. This measures nothing, so it works whatever else has failed."""
        while self.running:
            self.clock.sleep(0.1)
            self.ending = self.job.poll()[1]

    def forget(self) -> None:
        """Drop old steps and ticks, which keeps memory flat while no window is open."""
        self.steps.forget(self.clock.now())
        self.energy.thin((self.started_s or 0) + 2, self.clock.now() - 15)

    def _read(self, window: Window) -> Reading:
        self._last, start_s, end_s = window, window.steps[0].start_s, window.steps[-1].end_s
        self._check_energy(start_s, end_s)
        regions = self.regions.between(start_s, end_s, window.time_s)
        return replace(window.reading(self.energy, self.counters.means()), regions=regions)

    def _poll_counters(self) -> None:
        polled: list[Mapping[str, float]] = []
        self.counters.poll(polled.append)
        for counters in polled:
            self.regions.count(counters)
        celsius = [counters[TEMPERATURE] for counters in polled if TEMPERATURE in counters]
        gpus = [trace for trace in self.energy.traces if part_of(trace.meter.domain) == "gpu"]
        if celsius and gpus and all(trace.joules for trace in gpus):
            self.heat.add(fmean(t.times_s[-1] for t in gpus), fmean(celsius), sum(t.joules[-1] for t in gpus))

    def _poll_energy(self) -> None:
        self.clock.sleep(self.energy.pause_s(self.clock.now()))
        self.energy.poll(self.clock.now())

    def _await_tick(self, at_s: float) -> None:
        deadline_s = self.clock.now() + _STALLED_S
        while lagging := self.energy.lagging(at_s):
            if self.clock.now() > deadline_s:
                if driver_calls.is_hung():
                    raise InvalidWindowError("a device's driver does not answer (`dmesg` may tell why)")
                raise InvalidWindowError(f"the energy counter of {lagging[0]} does not advance")
            self._poll_energy()

    def _check_energy(self, start_s: float, end_s: float) -> None:
        self._await_tick(end_s)
        self.regions.add([], self.energy)
        if broken := self.energy.broken(start_s):
            raise InvalidWindowError(f"the energy counter of {broken[0]} jumped")
