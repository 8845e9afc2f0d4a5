"""Measures settings on a live job, and decides whether a setting is to blame when the job fails."""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Protocol

from autotune.errors import JobError
from autotune.hardware.knobs import KnobRefusedError, Setting, describe
from autotune.job.child import GRACE_S
from autotune.job.folder import WorkingFolder
from autotune.measure.observer import InvalidWindowError, JobEndedError, JobHungError, Observer, StaleBaselineError
from autotune.measure.pauses import Pauses
from autotune.measure.reading import Reading
from autotune.measure.window import Sizing
from autotune.runners.lease import Lease, Settable, is_given_up
from autotune.runners.nans import NanJudge
from autotune.runners.timeline import SettingTimeline
from autotune.runners.validity import disturbance, ignored_knob
from autotune.search.runner import BudgetExhaustedError, SettingFailedError

_ATTEMPTS = 3
_SHORTEST_PARTIAL_S = 0.25
_QUIET_START_S, _LONGEST_START_S = 30.0, 300.0
_LONGEST_PREPARATION_S, _IDLE_GPU = 120.0, 0.03
WITHOUT_GPU = "If it uses no GPU, set CUDA_VISIBLE_DEVICES to nothing."
_MARK_STEPS = "call autotune.step() at the end of each step, or give --progress REGEX"
_LONGEST_BACKLOG_S = 15.0
_CLEAR_LEAD, _STALE_BASELINE = 0.015, 0.15


class Controls(Settable, Protocol):
    """What a runner needs of its machine."""

    def translate(self, reading: Reading, observer: Observer) -> Reading:
        """Return what a window shows of the present setting."""

    def finish_by(self, deadline_s: float) -> None:
        """Set the monotonic time after which a guard that hangs is waited for only briefly."""


@dataclass(frozen=True)
class Limits:
    """What a runner may do to its job, and for how long."""

    deadline_s: float = math.inf
    max_restarts: int = 30
    must_survive: bool = False
    """The job is the user's real run: it is never started again."""
    to_completion: bool = False
    """Nor is it stopped at the end, even if the tuning fails."""
    hang_s: float = 30.0
    grace_s: float = GRACE_S
    sizing: Sizing = Sizing()  # noqa: RUF009
    folder: WorkingFolder | None = None
    """Is asked before each launch."""


class _Failure(Exception):
    """The job crashed, hung or gave a NaN. It is not yet known whether the setting is to blame."""


class LiveRunner:
    """Measures settings on a running job, and starts the job again when it ends or fails."""

    def __init__(self, observer: Observer, controls: Controls, limits: Limits, say: Callable[[str], None]) -> None:
        self.observer, self.limits = observer, limits
        self.whole_runs = False
        """Whether the job has no steps, so that each window is a run from start to end."""
        self.has_idle_gpu = False
        """Whether the baseline's steps left every GPU idle, and so may have been only the job's preparation."""
        self.launches = self.windows = 0
        self.controls, self.say, self._clock = controls, say, observer.clock
        self._lease, self._timeline = Lease(controls), SettingTimeline()
        self._baseline: Reading | None = None
        self._start_up_s = self._measuring_s = 0.0
        self._standstills = 0
        self._lost: str | None = None
        self._holding = False
        self.on_window: Callable[[Setting, Reading], None] = lambda *_: None
        self._told: set[str] = set()
        self._nans = NanJudge(observer, lambda is_over: self.wait_under({}, is_over))
        observer.only_steps_are_life = limits.must_survive  # a real run must not spend an evaluation under a trial
        self._start_s, self._may_have_backlog, self._start_checked = math.nan, False, False
        observer.on_look.append(self._keep_up)
        controls.finish_by(math.inf if limits.to_completion else limits.deadline_s)

    @property
    def start(self) -> Reading:
        """The baseline, once it is measured."""
        assert self._baseline
        return self._baseline

    @property
    def nodes(self) -> float:
        """How many nodes like this one the readings cover."""
        own_domains = len(self.observer.energy.traces)
        return len(self.start.watts) / own_domains if self._baseline and own_domains else 1

    @property
    def in_force(self) -> Setting:
        """The setting that the job runs under now."""
        return self._lease.in_force

    @property
    def regions(self) -> Mapping[str, Setting]:
        """The settings that now take over while the job is in these regions."""
        return self._lease.regions

    @contextmanager
    def by_regions(self, settings: Mapping[str, Setting]) -> Iterator[None]:
        """Let these settings take over in their regions, for the block."""
        self._lease.regions = settings
        try:
            yield
        finally:
            self._lease.regions = {}

    def pauses(self, setting: Setting | None = None) -> Pauses:
        """Return the job's rare pauses so far: all, or those that fell under one setting."""
        rhythm = self.observer.rhythm
        domains = {trace.meter.domain for trace in self.observer.energy.traces}
        seen = [pause for pause in rhythm.pauses if pause.watts.keys() >= domains]
        return Pauses(seen, rhythm.work) if setting is None else self._timeline.pauses_under(setting, seen, rhythm.work)

    def set(self, setting: Setting) -> float:
        """Put a setting in force without measuring it. Returns the seconds that it needs to settle."""
        self._timeline.begin(self.observer.rhythm.work, setting)
        return self._lease.set(setting)

    def begin(self) -> None:
        """Start the job, or start to watch one that is running. The first measurement does so otherwise."""
        self.observer.start()
        self.launches += 1

    def baseline(self, under: Setting | None = None) -> Reading:
        """Measure the first window. It settles what counts as a step, or that there are none."""
        self._baseline, self.observer.steps.settled, self.whole_runs = None, None, False
        try:
            reading = self._reading_past_preparation(under or {})
        except _Failure as failure:
            raise self._own_fault(failure) from None
        self.observer.settle(reading)
        self._nans.accept_those_so_far()
        self._baseline, self.windows, self._measuring_s = reading, 0, 0.0
        self.observer.waited_for_effect_s = 0.0
        self._start_s = math.nan if under else reading.time_s
        self._start_up_s = self._clock.now() - (self.observer.started_s or 0)
        return reading

    def _reading_past_preparation(self, setting: Setting) -> Reading:
        """Measure windows until the GPU works in one. A job that never uses it is waited for once."""
        until_s = min(self._clock.now() + _LONGEST_PREPARATION_S, (self._clock.now() + self.limits.deadline_s) / 2)
        while True:
            reading = self._clean_reading(setting, math.inf)
            loads = [gpu.get("gpu_busy", 1) for gpu in self.observer.counters.by_gpu().values()]
            is_idle = self.observer.steps.may_be_preparation and max(loads, default=1) < _IDLE_GPU
            if not is_idle or self.has_idle_gpu or self._clock.now() > until_s or not self.observer.running:
                self.has_idle_gpu = is_idle and not self.whole_runs
                return reading
            self._say_once(f"The GPU is idle, so the job may still be preparing. Waiting up to 2 min. {WITHOUT_GPU}")

    def measure(self, setting: Setting, hopeless_s: float = math.inf) -> Reading:
        """Measure one valid window. It may be cut short if a step takes longer than `hopeless_s`."""
        began_s, self._standstills = self._clock.now(), 0
        try:
            reading = self._steady_reading(setting, hopeless_s)
            self.on_window(setting, reading)
            return reading
        except _Failure as failure:
            if self.limits.must_survive:
                cause = f"The job {failure} under {describe(setting)}, which may or may not be the cause."
                raise JobError(f"{cause} {self.observer.job.last_words}") from None
            self.say(f"The job {failure} under {describe(setting)}; trying that again.")
            return self._second_chance(setting, hopeless_s)
        finally:
            self._measuring_s += self._clock.now() - began_s if not self._standstills else self.window_s
            self.windows += 1

    @property
    def window_s(self) -> float:
        """What one measurement takes, with its share of the restarts."""
        first_guess_s = 0.4 + (self._baseline.duration_s if self._baseline else 1)
        return (first_guess_s + max(0, self._measuring_s - self.observer.waited_for_effect_s)) / (1 + self.windows)

    def windows_left(self) -> float:
        """Estimate how many more windows the deadline and the limit on restarts allow."""
        by_time = (self.limits.deadline_s - self._clock.now()) / self.window_s
        restarts_left = self.limits.max_restarts + 1 - self.launches
        if self.whole_runs or self.launches > 2:
            return min(by_time, restarts_left * max(1, self.windows / self.launches))
        return by_time

    def hold(self, setting: Setting) -> None:
        """Let the job finish under this setting, however long that takes."""
        self._holding = True
        self.controls.finish_by(math.inf)
        self.wait_under(setting, lambda: False)

    def wait_under(self, setting: Setting, is_over: Callable[[], bool]) -> None:
        """Keep a setting in force, measuring nothing, until a condition holds or the job ends."""
        self._lost = None
        self.set(setting)
        while self.observer.running and not is_over():
            self.observer.look()
            self.observer.forget()
            if is_given_up(self._lost):
                self.say(f"The setting is given up: {self._lost}.")
            self._lost = None

    def stop(self) -> None:
        """Put the start back, and end the job."""
        self.set({})
        self.observer.stop(min(self.limits.grace_s, max(0.5, self.limits.deadline_s - self._clock.now())))

    def _steady_reading(self, setting: Setting, hopeless_s: float) -> Reading:
        """Measure a window, after the job has worked off any input that queued up under a slow setting."""
        reading = self._clean_reading(setting, hopeless_s)
        if self._may_have_backlog and self._lead(reading) > 0:
            until_s = self._clock.now() + _LONGEST_BACKLOG_S
            while self._lead(at_start := self._clean_reading({}, math.inf)) > 0 and self._clock.now() < until_s:
                pass
            reading = self._clean_reading(setting, hopeless_s) if setting else at_start
            self._may_have_backlog = False
            self._start_s = at_start.time_s if self._lead(at_start) > 0 else self._start_s
        self._may_have_backlog |= self.observer.job_waits and reading.time_s > (1 + _CLEAR_LEAD) * self._start_s
        if not (setting or self._start_checked or self.whole_runs or self.regions):
            self._start_checked = True
            if reading.time_s * (1 - _STALE_BASELINE - 3 * reading.time_error) > self._start_s:
                raise StaleBaselineError("The job's first steps were quicker than it can keep up")
        return reading

    def _lead(self, reading: Reading) -> float:
        """Return how much quicker than at the start a window is, beyond doubt."""
        return 1 - _CLEAR_LEAD - 2 * self.start.time_error - reading.time_s / self._start_s

    def _second_chance(self, setting: Setting, hopeless_s: float) -> Reading:
        """Retry after a failure. The setting is to blame if that recurs, and the job gets further at the start."""
        try:
            return self._clean_reading(setting, hopeless_s)
        except _Failure as failure:
            reason, steps_reached = failure, self.observer.steps.count
        try:
            if not setting:
                raise reason
            launches = self.launches + 1
            self._clean_reading({}, math.inf)
            while self.observer.running and self.launches == launches and self.observer.steps.count <= steps_reached:
                self._clean_reading({}, math.inf)
        except _Failure as failure:
            raise self._own_fault(failure) from None
        raise SettingFailedError(f"the job {reason}")

    def _own_fault(self, failure: _Failure) -> JobError:
        remedy = "Fix the job so that it runs without autotune."
        if self.limits.folder and self.limits.folder.scratch:
            remedy += " If it does, try without --scratch."
        return JobError(f"The job {failure} at the starting setting. {remedy} {self.observer.job.last_words}")

    def _clean_reading(self, setting: Setting, hopeless_s: float) -> Reading:
        """Measure a window, and again if it proves invalid."""
        for attempt in range(1, _ATTEMPTS + 1):
            try:
                reading = self._reading(setting, hopeless_s if attempt == 1 else math.inf)
                if lost := self._lost or self.controls.beat():
                    raise InvalidWindowError(lost)
                reading = self.controls.translate(reading, self.observer)
                if self._baseline and not self.limits.must_survive and self._nans.is_failure(at_start=not setting):
                    self.stop()
                    raise _Failure("gave a NaN")
                self._check(setting, reading, last=attempt == _ATTEMPTS)
                return reading
            except InvalidWindowError as invalid:
                if attempt == _ATTEMPTS:
                    raise
                self.say(f"Measuring again: {invalid.args[0]}.")
        raise AssertionError("unreachable")

    def _check(self, setting: Setting, reading: Reading, *, last: bool) -> None:
        """Validate a window. On the last retry, give up a knob that is ignored, and accept a lasting disturbance."""
        if not self._baseline or self.regions:
            return
        if knob := ignored_knob(setting, reading, self._baseline):
            if last:
                raise KnobRefusedError("the hardware does not enforce it.", knob)
            raise InvalidWindowError(f"{knob} is not enforced")
        if reason := disturbance(reading, self._baseline):
            if not last:
                raise InvalidWindowError(reason)
            self.say(f"Going on, although {reason}. The confirmation compares under the same conditions.")
            self._baseline = replace(self._baseline, counters=reading.counters)

    def _reading(self, setting: Setting, hopeless_s: float) -> Reading:
        """Measure one window as it comes, starting the job if it is not running."""
        fresh = not self.observer.running
        if fresh and self.launches > (0 if self.limits.must_survive else self.limits.max_restarts):
            raise BudgetExhaustedError(
                "the job ended" + ("" if self.limits.must_survive else ", and --max-restarts was reached")
            )
        if fresh and self.limits.folder and not self.limits.to_completion:
            self.set({})
            if not self.limits.folder.prepare_launch():
                raise BudgetExhaustedError("you declined a restart (--scratch keeps the job off your files)")
        settle_s, self._lost = self.set(setting), None
        try:
            if fresh:
                self._clock.sleep(settle_s if self.whole_runs else 0)
                self.begin()
            if self.whole_runs:
                return self._whole_run()
            return self.observer.window(
                settle_s, self.limits.sizing, self._patience_s(fresh), hopeless_s, is_start=not setting
            )
        except JobHungError:
            if self.limits.must_survive:
                return self._after_pause(setting, hopeless_s)
            self.stop()
            raise _Failure("hung") from None
        except JobEndedError as ended:
            if ended.ending.status:
                raise _Failure(str(ended.ending)) from None
            if ended.partial and ended.partial.duration_s >= _SHORTEST_PARTIAL_S and fresh:
                return ended.partial
            if not self._baseline and ended.ending.ended_s > ended.ending.began_s:
                self.whole_runs = True
                self._say_once(f"The job ended before it had taken enough steps. To mark them, {_MARK_STEPS}.")
                return self._whole_run()
            if fresh and not self.limits.must_survive:
                raise InvalidWindowError("the job ended before it had taken enough steps") from None
        return self._reading(setting, hopeless_s)

    def _after_pause(self, setting: Setting, hopeless_s: float) -> Reading:
        """Wait at the start until the job steps again, then measure. A long evaluation looks like a hang."""
        count = self.observer.steps.count
        self._standstills += 1
        self.wait_under({}, lambda: self.observer.steps.count != count)
        if setting and self._standstills > 1:
            raise BudgetExhaustedError(f"the job stood still twice under {describe(setting)}")
        return self._reading(setting, hopeless_s)

    def _whole_run(self) -> Reading:
        reading = self.observer.whole_run(
            self.limits.hang_s + 10 * self._baseline.time_s if self._baseline else math.inf
        )
        if self.observer.ending and self.observer.ending.status:
            raise _Failure(str(self.observer.ending))
        return reading

    def _patience_s(self, fresh: bool) -> float:
        if not self._baseline:
            return math.inf
        return self.limits.hang_s + 10 * self._baseline.time_s + (2 * self._start_up_s if fresh else 0)

    def _keep_up(self) -> None:
        """Do what is due many times a second: keep the lease, and mind the deadline."""
        now_s = self._clock.now()
        self._lost = self._lease.keep(now_s, self.observer.regions.position.outermost) or self._lost
        if self._holding:
            return
        if now_s > self.limits.deadline_s:
            raise BudgetExhaustedError("--max-time was reached")
        steps = self.observer.steps
        if steps.failed_wait:
            self._say_once(
                f"Warning: the job's device could not be waited for ({steps.failed_wait}), so steps are timed as they "
                "are dispatched. That is right only if the job itself waits for each."
            )
        if not (self._baseline or steps.label):
            self._tell_of_wait(now_s - (self.observer.started_s or now_s))

    def _tell_of_wait(self, waited_s: float) -> None:
        """Explain a long wait for the first steps. Imports, data and compilation can take minutes."""
        if waited_s < _QUIET_START_S:
            return
        if calls := self.observer.steps.ambiguous:
            self._say_once(f"So far {', '.join(calls)} follow no fixed order, so no steps are counted.", "waiting")
        else:
            self._say_once("No steps so far. The job may still be starting up.", "waiting")
        if waited_s > _LONGEST_START_S:
            self._say_once(f"Still no steps. If the job is past its start-up, {_MARK_STEPS}.", "advice")

    def _say_once(self, text: str, topic: str = "") -> None:
        if (topic or text) not in self._told:
            self._told.add(topic or text)
            self.say(text)
