"""One training over several tasks as one workload. Task 0 searches; every task measures its own part at its word."""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from typing import Any

from autotune.distributed.link import Link
from autotune.errors import AutotuneError, JobError, MachineError
from autotune.hardware.knobs import Setting, parse_setting
from autotune.measure.observer import Observer, StaleBaselineError
from autotune.measure.reading import Reading
from autotune.runners.live import Controls, Limits, LiveRunner
from autotune.search.runner import BudgetExhaustedError


def combined(readings: Sequence[Reading]) -> Reading:
    """The pace is the slowest task's. Each device is metered by one task only, so the watts add up."""
    watts = {f"{domain}@{rank}": w for rank, reading in enumerate(readings) for domain, w in reading.watts.items()}
    slowest = max(readings, key=lambda reading: reading.time_s)
    return replace(slowest, watts=watts, counters=readings[0].counters, power_error=readings[0].power_error, regions={})


def _await(link: Link, observer: Observer) -> dict[str, Any]:
    """Goes on watching the job meanwhile, which also keeps the lease and the links alive."""
    while (message := link.receive()) is None:
        observer.look()
        observer.forget()
    return message


class LeadingRunner(LiveRunner):
    def __init__(
        self, observer: Observer, controls: Controls, limits: Limits, say: Callable[[str], None], links: Sequence[Link]
    ) -> None:
        super().__init__(observer, controls, limits, say)
        self._links, self._orders = links, itertools.count()
        observer.on_look.append(self._check_links)

    def baseline(self, under: Setting | None = None) -> Reading:
        assert not under, "only a tuner inside a training starts under a setting"
        return self._together({"op": "baseline"}, super().baseline)

    def measure(self, setting: Setting, hopeless_s: float = math.inf) -> Reading:
        return self._together({"op": "measure", "setting": dict(setting)}, lambda: LiveRunner.measure(self, setting))

    def hold(self, setting: Setting) -> None:
        for link in self._links:
            link.send({"op": "hold", "setting": dict(setting)})
        self.observer.on_look.remove(self._check_links)
        hold_while_linked(self, setting, self._links)

    def stop(self) -> None:
        for link in self._links:
            link.send({"op": "stop"})
        super().stop()

    def _check_links(self) -> None:
        for link in self._links:
            link.check()

    def _together(self, order: dict[str, Any], own: Callable[[], Reading]) -> Reading:
        number = next(self._orders)
        for link in self._links:
            link.send(order | {"number": number})
        readings = [own()]
        for link in self._links:
            while (answer := _await(link, self.observer)).get("number") != number:
                pass  # the late answer to a window that was given up here
            if "exhausted" in answer:
                raise BudgetExhaustedError(answer["exhausted"])
            if "changed" in answer:
                raise StaleBaselineError(answer["changed"])
            if "error" in answer:
                raise JobError(f"Task {link.rank}: {answer['error']}")
            readings.append(Reading(**answer["reading"]))
        return combined(readings)


def hold_while_linked(runner: LiveRunner, setting: Setting, links: Sequence[Link]) -> None:
    """Lets the job finish. Once any task is lost, all go back to the start and let it finish there."""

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


def follow(runner: LiveRunner, leader: Link) -> None:
    """Does what task 0 says. If that is lost, this raises, and the caller's clean-up restores."""
    runner.observer.on_look.append(leader.check)
    while (order := _await(leader, runner.observer))["op"] in ("baseline", "measure"):
        answer: dict[str, Any]
        try:
            reading = (
                runner.baseline() if order["op"] == "baseline" else runner.measure(parse_setting(order["setting"]))
            )
            answer = {"reading": asdict(replace(reading, regions={}))}
        except BudgetExhaustedError as reason:
            answer = {"exhausted": str(reason)}
        except StaleBaselineError as change:
            answer = {"changed": str(change)}
        except AutotuneError as error:
            leader.send({"number": order["number"], "error": str(error)})
            raise
        leader.send({"number": order["number"], **answer})
    runner.observer.on_look.remove(leader.check)
    if order["op"] == "hold":
        hold_while_linked(runner, parse_setting(order["setting"]), [leader])
