"""Follows one server for as long as it runs: it measures, lets the controller decide, and sets the machine."""

import math
import time
from collections.abc import Callable
from urllib.parse import urlsplit

from autotune.clock import Clock
from autotune.errors import MachineError
from autotune.hardware.knobs import KnobRefusedError, Setting, describe
from autotune.job.target import Target
from autotune.measure.counters import CounterMeans
from autotune.progress import Update
from autotune.runners.lease import Lease, is_given_up
from autotune.runners.machine import Machine, Say
from autotune.serving import devices
from autotune.serving.controller import Controller, Reason
from autotune.serving.history import ServerHistory
from autotune.serving.metrics import Samples, counts_tokens, models_in
from autotune.serving.options import Options
from autotune.serving.tally import Tally, point_of
from autotune.serving.watch import Tick, Watch
from autotune.space.space import Space
from autotune.store.records import Identity, Origin, Software, digest_of
from autotune.store.serving import OBJECTIVE, Point, ServingResult, Unit
from autotune.store.store import Store

_TICKS_TO_SEE_CLOCKS, _TICKS_TO_SEE_GPUS = 2, 5
_FIRST_SAVE_S, _LONGEST_UNSAVED_S = 60.0, 7200.0
_LASTING_S, _SAY_AGAIN_S, _MOST_NOTES = 8.0, 3600.0, 8
_NOTABLE_LOSS = 0.05
_LOST_THROUGHPUT = (
    "Warning: the throughput seems to fall with the setting, as it does where clients wait for each answer. "
    "It falls as much as the latency rises, so tighten the limit if it matters."
)
_WORTH_SAYING = (Reason.SILENT, Reason.MISSED, Reason.NO_ROOM)


def _time_of(unix_s: float) -> str:
    return time.strftime("%b %d %H:%M", time.localtime(unix_s))


class Follower:
    """One run of `autotune serving`."""

    def __init__(self, machine: Machine, watch: Watch, options: Options, say: Say, clock: Clock) -> None:
        self._machine, self._watch, self._options, self._say, self._clock = machine, watch, options, say, clock
        self._limits = options.limits
        self._epoch_s = time.time() - clock.now()
        self.tally, self._lease = Tally(self._limits), Lease(machine)
        self.power_w: float | None = None
        self.energy_j = 0.0
        self.why_at_start: str | None = "measuring"
        """In one word. None while another setting is held."""
        self._controller: Controller | None = None
        self._history: ServerHistory | None = None
        self._unit: Unit = "request"
        self._notes: dict[str, float] = {}
        """What has been said, and when."""
        self._state: tuple[str | None, float] = None, 0.0
        self._told: Setting = {}
        self.show: Callable[[Update], None] = lambda _: None
        """Gets an update for a live view at every tick."""

    @property
    def _now_s(self) -> float:
        return self._epoch_s + self._clock.now()

    def knob_values(self) -> Setting:
        """Return the value in force of each knob that is tuned."""
        space = self._controller.space if self._controller else None
        return {name: self._lease.in_force.get(name, space.start[name]) for name in space.knobs} if space else {}

    def run(self, store: Store, is_over: Callable[[], bool]) -> None:
        """Hold the best setting until `is_over`. Raises if no knob can be set, or someone else changes it."""
        machine, space_name = self._machine, self._options.space
        spaces = [] if machine.may_have_idle_gpus else devices.claim_spaces(machine, space_name, self._say)
        counters = CounterMeans(machine.found.gauges)
        if not (samples := self._await_requests(counters, is_over)):
            return
        if not spaces:
            machine.keep_to_gpus_that_show(counters.by_gpu())
            self._watch.meter(machine.found)
            self.tally = Tally(self._limits)
            spaces = devices.claim_spaces(machine, space_name, self._say)
        start = spaces[0].start
        if not space_name:
            spaces = devices.without_locked_clocks(spaces, machine, counters.by_gpu(), self._say)
        self._unit = "token" if counts_tokens(samples) else "request"
        self._history = ServerHistory(store, self._identity(samples), start, self._say)
        for space in filter(lambda space: space.knobs, map(self._history.without_crashes, spaces)):
            try:
                return self._control(space, self._history, is_over)
            except KnobRefusedError as refusal:
                self._say(f"{', '.join(space.knobs)} is left out: {refusal}")
                self._lease.set({})
        raise MachineError("No knob is left to turn. `autotune doctor` shows what can be set.")

    def _await_requests(self, counters: CounterMeans, is_over: Callable[[], bool]) -> Samples | None:
        """Wait until the server has worked for a moment, and average its GPUs' counters over that."""

        def poll() -> bool:
            if has_requests:
                counters.poll()
            return is_over()

        self._watch.meter(self._machine.found)
        ticks_left = _TICKS_TO_SEE_GPUS if self._machine.may_have_idle_gpus else _TICKS_TO_SEE_CLOCKS
        has_requests = False
        while not is_over():
            tick = self._next_tick(poll)
            self.show(Update("", phase="Waiting for requests"))
            self._tell_of_state(tick.trouble, None if tick.traffic.requests else Reason.SILENT)
            if tick.traffic.requests and not tick.trouble:
                has_requests, ticks_left = True, ticks_left - 1
            if not ticks_left:
                return self._watch.samples
        return None

    def _control(self, space: Space, history: ServerHistory, is_over: Callable[[], bool]) -> None:
        controller = Controller(space, self._limits, lambda *cell: history.note_window(controller, *cell))
        self._controller = controller
        limits = ", ".join(map(str, self._limits))
        self._say(f"Lowering {', '.join(space.knobs)} for as long as {limits} holds.")
        self._tell_of_buckets()
        unsaved_s = _FIRST_SAVE_S
        save_at_s = self._now_s + unsaved_s
        while not is_over():
            tick = self._next_tick(is_over)
            if is_over():
                return
            if tick.trouble:
                controller.interrupt()
            else:
                controller.step(tick.traffic, tick.waiting, self._now_s)
            if is_given_up(lost := self._lease.keep(self._clock.now(), "")):
                raise MachineError(f"Tuning has stopped, because {lost}. That value stays.")
            if controller.setting != self._lease.in_force:
                self._lease.set(controller.setting)
            self._tell_of_state(tick.trouble, controller.reason)
            latest = self.tally.latest()
            status = tick.trouble or (latest.text(self._unit) if latest else None)
            self.show(Update("", phase=f"Serving, with a limit of {limits}", best=status))
            if controller.lost_throughput > _NOTABLE_LOSS:
                self._note(_LOST_THROUGHPUT)
            if self._now_s >= save_at_s and (result := self.result()):
                history.save(result)
                unsaved_s = min(_LONGEST_UNSAVED_S, 2 * unsaved_s)
                save_at_s = self._now_s + unsaved_s

    def _next_tick(self, is_over: Callable[[], bool]) -> Tick:
        tick = self._watch.next(is_over)
        self.power_w = tick.traffic.power_w if tick.traffic.seconds else None
        self.energy_j += tick.traffic.joules
        if not tick.is_counted:  # joules without their requests would spoil every ratio
            return tick
        setting = self._lease.in_force
        power_ratio = self._controller.power_ratio if self._controller and setting else 1.0
        missed = self.tally.spans_missed
        span = self.tally.add(tick.traffic, setting, power_ratio, self._now_s)
        if self.tally.spans_missed > missed:
            self._note("Warning: the latency limit was missed over the last five minutes.")
        if span and span.setting != self._told:
            self._told = span.setting
            self._say(f"The last five minutes: {span.text(self._unit)}.")
        return tick

    def _tell_of_state(self, trouble: str | None, reason: Reason | None) -> None:
        """Say why the start is held, once that has lasted."""
        self.why_at_start = "no_data" if trouble else reason and reason.name.lower()
        text = f"{trouble} The starting setting is held." if trouble else None
        if not trouble and reason in _WORTH_SAYING:
            text = f"The starting setting is held: {reason.value}."
        if text != self._state[0]:
            self._state = text, self._now_s
        if text and self._now_s >= self._state[1] + _LASTING_S:
            self._note(text)

    def _tell_of_buckets(self) -> None:
        for limit in self._limits:
            if (held_s := self._limits_s()[limit.statistic]) < limit.limit_s * (1 - 1e-9):
                self._note(f"The histogram cannot prove {limit}, so its next bucket is held: {1e3 * held_s:g}ms.")

    def _note(self, text: str) -> None:
        if self._now_s >= self._notes.get(text, -math.inf) + _SAY_AGAIN_S:
            self._notes = dict([*self._notes.items(), (text, self._now_s)][-_MOST_NOTES:])
            self._say(text)

    def _limits_s(self) -> dict[str, float]:
        """Return the limits as the buckets can prove them. Of two on one statistic, the tighter counts."""
        latencies = self.tally.total.latencies
        return {
            limit.statistic: (limit.kind in latencies and limit.provable_s(latencies[limit.kind])) or limit.limit_s
            for limit in sorted(self._limits, key=lambda limit: -limit.limit_s)
        }

    def _identity(self, samples: Samples) -> Identity:
        options, machine = self._options, self._machine
        target = Target(tuple(options.argv)) if options.argv else None
        name = options.name or "+".join(models_in(samples))
        return Identity(
            workload=name or (target.label if target else urlsplit(options.url).netloc),
            fingerprint=target.fingerprint() if target and not name else digest_of(name or options.url),
            shapes=[OBJECTIVE, self._unit, *([options.latency_metric] if options.latency_metric else [])],
            hardware=machine.hardware,
            energy_source=machine.source,
            objective=OBJECTIVE,
            command=target.shown if target else [],
            origin=Origin(software=Software(driver=machine.found.driver)),
        )

    def finish(self, *, has_crashed: bool = False) -> ServingResult | None:
        """Store and return the result. There is none if the server never worked."""
        self.tally.close_span()
        if self._history and (result := self.result()):
            if has_crashed and self._lease.in_force:
                self._history.add_crash(self._lease.in_force)
            self._history.save(result)
            return result
        return None

    def result(self) -> ServingResult | None:
        """Sum up the run so far."""
        controller, history, tally = self._controller, self._history, self.tally
        if not (controller and history):
            return None
        memory = controller.memory
        tried: dict[tuple[int, str], Point] = {}
        for cell in memory:
            pair = memory.compared(cell)
            ratio = 1.0 if not cell.setting else pair.power_ratio if pair and pair.is_at_like_load else None
            point = point_of(cell.setting, cell.traffic, self._limits, power_ratio=ratio)
            tried[cell.level, describe(cell.setting)] = point
        chosen = ((level, describe(setting)) for level, setting in sorted(controller.usual_settings().items()))
        return ServingResult(
            study=history.study,
            unit=self._unit,
            start=dict(controller.space.start),
            limits_s=self._limits_s(),
            levels=[tried[key] for key in chosen if key in tried],
            tried=list(tried.values()),
            timeline=tally.timeline(),
            time_s=tally.total.seconds,
            energy_j=tally.total.joules,
            work=tally.total.work,
            saved_j=tally.saved_j,
            spans=tally.spans,
            spans_missed=tally.spans_missed,
            notes=[*self._machine.warnings(), *(f"{_time_of(at_s)}: {text}" for text, at_s in self._notes.items())],
            cells=[*history.unchecked_cells(), *memory],
        )
