"""Measures a training over several tasks as one workload. Task 0 searches, and every task measures its own part.

No task starts its job before task 0's first order. From then on, with `--to-completion`, no error ends a job: the
task that meets it tells the others, and all of them let their jobs finish at the starting setting.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import get_args

from autotune.distributed.link import Link
from autotune.distributed.messages import HoldOrder, MeasureAnswer, MeasureOrder, Message, NoReading, StopOrder
from autotune.errors import JobError, MachineError
from autotune.hardware import positions
from autotune.hardware.knobs import Setting, Value, part_of
from autotune.measure.observer import Observer, StaleBaselineError
from autotune.measure.reading import Reading
from autotune.runners.live import Controls, Limits, LiveRunner
from autotune.runners.machine import Machine
from autotune.search.runner import BudgetExhaustedError

Order = MeasureOrder | HoldOrder | StopOrder


def combined(readings: Sequence[Reading]) -> Reading:
    """Combine the tasks' readings: the slowest pace, and all watts, since each device is metered by one task."""
    watts = {f"{domain}@{rank}": w for rank, reading in enumerate(readings) for domain, w in reading.watts.items()}
    slowest = max(readings, key=lambda reading: reading.time_s)
    gpus = [gpu for reading in readings for gpu in reading.gpus]
    if len(gpus) != sum(part_of(domain) == "gpu" for domain in watts):  # some task cannot tell its GPUs apart
        gpus = []
    first = readings[0]
    return replace(slowest, watts=watts, counters=first.counters, power_error=first.power_error, regions={}, gpus=gpus)


def _has_failed(observer: Observer) -> bool:
    return bool(observer.ending and observer.ending.status)


def _idle(observer: Observer) -> None:
    """Let a moment pass while watching the job, which also keeps the lease alive and listens to the other tasks."""
    observer.look()
    observer.forget()
    if _has_failed(observer):  # the other tasks' jobs may wait for this one for ever
        raise JobError(f"The job {observer.ending}. {observer.job.last_words}")


def _finish_at_start(runner: LiveRunner, error: Exception) -> None:
    """Put everything back for good, and let this task's job run to its end, whatever has failed."""
    observer, machine, say = runner.observer, runner.controls, runner.say
    assert isinstance(machine, Machine)
    goes_on = "" if observer.ending else " The job goes on to its end, at the starting setting."
    say(f"Tuning has failed: {error}{goes_on}")
    try:
        machine.release(quietly=True)
    except Exception as trouble:
        say(f"The settings could not be put back ({trouble}). Run `autotune restore` on this node.")
    if observer.started_s is None:  # the other tasks' jobs are waiting for this one
        observer.started_s = observer.clock.now()
        observer.job.start()
    observer.wait_for_end()


class LeadingRunner(LiveRunner):
    """The runner of task 0, which has every task measure each window and combines their readings."""

    def __init__(
        self, observer: Observer, controls: Controls, limits: Limits, say: Callable[[str], None], links: Sequence[Link]
    ) -> None:
        super().__init__(observer, controls, limits, say)
        self.orders = 0
        """How many windows have been ordered. The first one starts the job on all tasks."""
        self._links = links
        self._combined_start: Reading | None = None
        self._gpu_counts: list[int] = []
        """How many GPUs each task guards, by rank. Known from the first window on."""
        self._outcomes: dict[int, Reading | NoReading] = {}
        """The answers to the latest order, by rank."""
        observer.on_look.append(self._listen)

    def baseline(self, under: Setting | None = None) -> Reading:
        """Measure the first window on all tasks."""
        self._combined_start = self._measure_together(lambda: LiveRunner.baseline(self, under), None, under)
        return self._combined_start

    @property
    def start(self) -> Reading:
        """The baseline of all tasks together, with which the other readings compare."""
        return self._combined_start or super().start

    def measure(self, setting: Setting, hopeless_s: float = math.inf) -> Reading:
        """Measure a setting on all tasks. No window is cut short, because the tasks must stay in step."""
        return self._measure_together(lambda: LiveRunner.measure(self, setting), setting)

    def hold(self, setting: Setting) -> None:
        """Let the job finish under a setting on all tasks; after an error on any, under the starting one."""
        for link in self._links:
            link.send(HoldOrder(setting=self._seen_from(link.rank, setting)))
        try:
            super().hold(setting)
        except Exception as error:
            self.give_up(error)

    def stop(self) -> None:
        """End the tuning on all tasks."""
        self._tell_all(StopOrder())
        super().stop()

    def dismiss(self) -> None:
        """End the tuning on all tasks, whose jobs go on at the starting setting, and listen to them no more."""
        self._tell_all(HoldOrder(setting={}))
        self._tell_all(StopOrder())
        self.observer.on_look.remove(self._listen)
        self._links = []

    def give_up(self, error: Exception) -> None:
        """Let the job finish at the starting setting on all tasks, and wait for those that can still be heard."""
        self._tell_all(HoldOrder(setting={}))
        _finish_at_start(self, error)
        self._tell_all(StopOrder())
        if _has_failed(self.observer):
            return
        # A launcher ends all tasks as soon as one exits with an error, as this one may be about to.
        for link in self._links:
            with suppress(MachineError):
                while True:
                    link.wait(MeasureAnswer)

    def _seen_from(self, rank: int, setting: Setting) -> dict[str, Value]:
        """Renumber a setting's GPUs so that a task's own come first. It must also wait for the others to settle."""
        common, own = positions.split(setting)
        first, count = sum(self._gpu_counts[:rank]), sum(self._gpu_counts)
        return positions.joined(common, {(position - first) % count: own[position] for position in own})

    def _tell_all(self, order: Message) -> None:
        for link in self._links:
            link.send(order)

    def _listen(self) -> None:
        """Take in the followers' answers. Raises if one has failed, or is lost."""
        for link in self._links:
            while answer := link.receive(MeasureAnswer):
                if isinstance(answer.outcome, NoReading) and answer.outcome.cause == "error":
                    raise JobError(f"Task {link.rank}: {answer.outcome.text}")
                if answer.number == self.orders:  # or else it is late, for a window that was given up here
                    self._outcomes[link.rank] = answer.outcome
            link.check()

    def _measure_together(
        self, measure_here: Callable[[], Reading], setting: Setting | None, under: Setting | None = None
    ) -> Reading:
        self._listen()
        self.orders += 1
        self._outcomes = {}
        for link in self._links:
            theirs = None if setting is None else self._seen_from(link.rank, setting)
            link.send(MeasureOrder(number=self.orders, setting=theirs, under=dict(under or {})))
        readings = [measure_here(), *(self._reading_of(link.rank) for link in self._links)]
        self._gpu_counts = [len(reading.gpus) for reading in readings]
        return combined(readings)

    def _reading_of(self, rank: int) -> Reading:
        """Wait for a follower's reading, or raise here what kept it from measuring."""
        while rank not in self._outcomes:
            _idle(self.observer)
        outcome = self._outcomes[rank]
        if isinstance(outcome, Reading):
            return outcome
        raise (StaleBaselineError if outcome.cause == "stale baseline" else BudgetExhaustedError)(outcome.text)


@contextmanager
def outlasting_errors(runner: LiveRunner) -> Iterator[None]:
    """As task 0 of a job that must finish, let it finish on all tasks before an error of the block is raised."""
    try:
        yield
    except Exception as error:
        if isinstance(runner, LeadingRunner) and runner.limits.to_completion and runner.orders:
            runner.give_up(error)
        raise


class _NewOrder(Exception):
    """Interrupts whatever a follower is doing, as task 0 has moved on."""

    def __init__(self, order: Order) -> None:
        self.order = order


def follow(runner: LiveRunner, leader: Link) -> None:
    """Carry out the orders of task 0. An error is raised, and so ends the job, only without `--to-completion`."""
    runner.limits = replace(runner.limits, deadline_s=math.inf)  # task 0 minds the time
    first = None if runner.observer.running else leader.wait(MeasureOrder)
    try:
        _obey(first, runner, leader)
    except Exception as error:
        leader.send(MeasureAnswer(number=0, outcome=NoReading(cause="error", text=str(error))))
        if not runner.limits.to_completion:
            raise
        _finish_at_start(runner, error)


def _obey(order: Order | None, runner: LiveRunner, leader: Link) -> None:
    """Carry out each order until the next one arrives."""
    observer = runner.observer
    held: Setting = {}

    def listen() -> None:
        if new := leader.receive(*get_args(Order)):
            raise _NewOrder(new)
        leader.check()

    observer.on_look.append(listen)
    while not isinstance(order, StopOrder):
        try:
            if isinstance(order, MeasureOrder):
                leader.send(MeasureAnswer(number=order.number, outcome=_measure(order, runner)))
            elif order:
                held = order.setting
                runner.hold(held)
            while True:
                _idle(observer)
        except _NewOrder as new:
            order = new.order
    observer.on_look.remove(listen)
    if runner.limits.to_completion:
        runner.hold(held)


def _measure(order: MeasureOrder, runner: LiveRunner) -> Reading | NoReading:
    """Measure one window of a setting, or the baseline. Returns the reason if the search can go on without it."""
    try:
        reading = runner.baseline(order.under) if order.setting is None else runner.measure(order.setting)
    except BudgetExhaustedError as reason:
        if runner.observer.started_s is None:  # task 0 would wait for ever, as its job takes no step without this one
            raise MachineError("Its meters failed as the job was to start. Run `autotune doctor` there.") from None
        return NoReading(cause="budget exhausted", text=str(reason))
    except StaleBaselineError as change:
        return NoReading(cause="stale baseline", text=str(change))
    return replace(reading, regions={})
