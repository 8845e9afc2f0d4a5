"""Measures a training over several tasks as one workload. Task 0 searches, and every task measures its own part."""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace

from autotune.distributed.link import Link, M
from autotune.distributed.messages import HoldOrder, MeasureAnswer, MeasureOrder, Message, NoReading, StopOrder
from autotune.errors import AutotuneError, JobError, MachineError
from autotune.hardware.knobs import Setting, Value
from autotune.measure.observer import Observer, StaleBaselineError
from autotune.measure.reading import Reading
from autotune.runners.live import Controls, Limits, LiveRunner
from autotune.search.runner import BudgetExhaustedError


def combined(readings: Sequence[Reading]) -> Reading:
    """Combine the tasks' readings: the slowest pace, and all watts, since each device is metered by one task."""
    watts = {f"{domain}@{rank}": w for rank, reading in enumerate(readings) for domain, w in reading.watts.items()}
    slowest = max(readings, key=lambda reading: reading.time_s)
    return replace(slowest, watts=watts, counters=readings[0].counters, power_error=readings[0].power_error, regions={})


def _await(link: Link, observer: Observer, *expected: type[M]) -> M:
    """Wait for a message while watching the job, which also keeps the lease alive and checks the links."""
    while (message := link.receive(*expected)) is None:
        observer.look()
        observer.forget()
    return message


def _reading_in(answer: MeasureAnswer, rank: int) -> Reading:
    """Return a follower's reading, or raise here what kept it from measuring."""
    outcome = answer.outcome
    if isinstance(outcome, Reading):
        return outcome
    if outcome.cause == "budget exhausted":
        raise BudgetExhaustedError(outcome.text)
    if outcome.cause == "stale baseline":
        raise StaleBaselineError(outcome.text)
    raise JobError(f"Task {rank}: {outcome.text}")


class LeadingRunner(LiveRunner):
    """The runner of task 0, which has every task measure each window and combines their readings."""

    def __init__(
        self, observer: Observer, controls: Controls, limits: Limits, say: Callable[[str], None], links: Sequence[Link]
    ) -> None:
        super().__init__(observer, controls, limits, say)
        self._links, self._order_numbers = links, itertools.count()
        observer.on_look.append(self._check_links)

    def baseline(self, under: Setting | None = None) -> Reading:
        """Measure the starting setting on all tasks."""
        assert not under, "only a tuner inside a training starts under a setting"
        return self._measure_together(None, super().baseline)

    def measure(self, setting: Setting, hopeless_s: float = math.inf) -> Reading:
        """Measure a setting on all tasks. No window is cut short, because the tasks must stay in step."""
        return self._measure_together(dict(setting), lambda: LiveRunner.measure(self, setting))

    def hold(self, setting: Setting) -> None:
        """Let the job finish under a setting on all tasks."""
        self._tell_all(HoldOrder(setting=dict(setting)))
        self.observer.on_look.remove(self._check_links)
        hold_while_linked(self, setting, self._links)

    def stop(self) -> None:
        """End the tuning on all tasks."""
        self._tell_all(StopOrder())
        super().stop()

    def _tell_all(self, order: Message) -> None:
        for link in self._links:
            link.send(order)

    def _check_links(self) -> None:
        for link in self._links:
            link.check()

    def _measure_together(self, setting: dict[str, Value] | None, measure_here: Callable[[], Reading]) -> Reading:
        number = next(self._order_numbers)
        self._tell_all(MeasureOrder(number=number, setting=setting))
        readings = [measure_here()]
        for link in self._links:
            answer = _await(link, self.observer, MeasureAnswer)
            while answer.number != number:  # a late answer, for a window that was given up here
                answer = _await(link, self.observer, MeasureAnswer)
            readings.append(_reading_in(answer, link.rank))
        return combined(readings)


def hold_while_linked(runner: LiveRunner, setting: Setting, links: Sequence[Link]) -> None:
    """Let the job finish under a setting. Once any task is lost, let it finish under the starting one."""

    def check() -> None:
        for link in links:
            link.check()

    runner.observer.on_look.append(check)
    try:
        LiveRunner.hold(runner, setting)
    except MachineError:
        for link in links:
            link.close()
        runner.observer.on_look.remove(check)
        LiveRunner.hold(runner, {})


def _carry_out(order: MeasureOrder, runner: LiveRunner, leader: Link) -> None:
    """Measure one window, and send the leader its reading or the reason that there is none."""

    def answer(outcome: Reading | NoReading) -> None:
        leader.send(MeasureAnswer(number=order.number, outcome=outcome))

    try:
        reading = runner.baseline() if order.setting is None else runner.measure(order.setting)
    except BudgetExhaustedError as reason:
        answer(NoReading(cause="budget exhausted", text=str(reason)))
    except StaleBaselineError as change:
        answer(NoReading(cause="stale baseline", text=str(change)))
    except AutotuneError as error:
        answer(NoReading(cause="error", text=str(error)))
        raise
    else:
        answer(replace(reading, regions={}))


def follow(runner: LiveRunner, leader: Link) -> None:
    """Carry out the orders of task 0. If that task is lost this raises, and the caller's clean-up restores."""
    runner.observer.on_look.append(leader.check)
    while True:
        order: Message = _await(leader, runner.observer, MeasureOrder, HoldOrder, StopOrder)
        if not isinstance(order, MeasureOrder):
            break
        _carry_out(order, runner, leader)
    runner.observer.on_look.remove(leader.check)
    if isinstance(order, HoldOrder):
        hold_while_linked(runner, order.setting, [leader])
