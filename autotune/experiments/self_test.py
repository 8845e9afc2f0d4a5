"""Tests a machine: each knob is set, seen to act under load and restored, and the meters are checked."""

import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Literal

from autotune.errors import MachineError
from autotune.hardware.drivers import pyrapl
from autotune.hardware.effects import Cap
from autotune.hardware.guard.ceilings import is_above
from autotune.hardware.knobs import SPECS, Range, Setting, Value, knobs_with
from autotune.hardware.meters import Meter
from autotune.job.target import Target
from autotune.measure.reading import Reading
from autotune.runners.live import Limits, LiveRunner
from autotune.runners.machine import Machine, Say
from autotune.search.goal import Goal
from autotune.search.loop import Phase, Search, SearchCallback
from autotune.search.strategy import ListStrategy, SearchStrategy
from autotune.space.space import Space

CPU_LOAD = Target(
    (sys.executable, "-c", "import autotune, numpy\na = numpy.ones((1500, 1500))\nwhile True: autotune.step(a @ a)")
)
_SECOND = "second "
_EFFECT, _AGREEMENT = 0.05, 0.1


@dataclass(frozen=True)
class Finding:
    """The result for one knob or meter."""

    name: str
    result: Literal["passed", "failed", "no effect seen", "not checked"]
    detail: str


def _second_opinions(machine: Machine) -> list[Meter]:
    meters = list(machine.found.second_meters)
    with suppress(MachineError):  # pyRAPL is optional
        meters += pyrapl.meters() if any(meter.method == "powercap" for meter in machine.found.meters) else []
    for meter in meters:
        meter.domain = _SECOND + meter.domain
    return meters


def _of_meters(machine: Machine, reading: Reading) -> Iterator[Finding]:
    for domain, watts in reading.watts.items():
        if (second_w := reading.watts.get(_SECOND + domain)) is not None:
            agree = abs(watts - second_w) <= _AGREEMENT * second_w
            yield Finding(
                domain, "passed" if agree else "failed", f"{watts:.1f} W, and {second_w:.1f} W by a second method"
            )
        elif not domain.startswith(_SECOND):
            yield Finding(domain, "not checked", f"{watts:.1f} W ({machine.source}); no second method to compare with")


def _telling_value(name: str, known: Range, baseline: Reading) -> Value:
    """Pick a value that is far enough from the start to show, but not the extreme."""
    if isinstance(known.start, str):
        return next(
            (word for word in ("powersave", "power") if word in known.values and word != known.start), None
        ) or next(word for word in known.values if word != known.start)
    cap = knobs_with(Cap).get(name)
    draws_w = [watts for domain, watts in baseline.watts.items() if cap and domain.startswith(cap.domain)]
    wanted = round(0.6 * min([known.start, *draws_w]))
    return known.nearest(wanted) if known.nearest(wanted) != known.start else known.values[0]


def _conflicts(setting: Setting, start: Setting) -> bool:
    return any((conflicts := SPECS[name].conflicts) and conflicts(setting, start) for name in setting)


class _KnobJudge(SearchCallback):
    """Turns the trial of each knob into a finding: did it act, and was it restored?"""

    def __init__(self, machine: Machine, runner: LiveRunner) -> None:
        self._runner, baseline = runner, runner.start
        self.findings: dict[str, Finding] = {}
        self._machine, self._baseline, self._before = machine, baseline, [k.read() for k in machine.found.knobs]
        self._setting: Setting = {}

    def choose(self, strategy: SearchStrategy) -> Setting | None:
        self._setting = strategy.ask() or {}
        return self._setting or None

    def measured(self, phase: Phase, setting: Setting, reading: Reading) -> None:
        ((name, value),) = setting.items()
        self._runner.set({})
        knobs = zip(self._machine.found.knobs, self._before, strict=True)
        if any(knob.read() != before for knob, before in knobs if knob.name == name):
            self.findings[name] = Finding(name, "failed", f"it was not restored after {value}")
            return
        time, power = reading.time_s / self._baseline.time_s - 1, reading.power_w / self._baseline.power_w - 1
        seen = abs(time) > _EFFECT + 3 * reading.time_error or abs(power) > _EFFECT + 3 * reading.power_error
        detail = f"at {value}: time {time:+.0%}, power {power:+.0%}; restored"
        self.findings[name] = Finding(name, "passed" if seen else "no effect seen", detail)

    def failed(self, phase: Phase, setting: Setting, reason: str) -> None:
        ((name, value),) = setting.items()
        self.findings[name] = Finding(name, "failed", f"at {value}: {reason}")

    def refused(self, error: MachineError) -> None:
        """Note that the machine would not run the latest trial."""
        self.failed("search", self._setting, str(error))


def self_test(machine: Machine, load: Target, say: Say) -> list[Finding]:
    """Check every meter and knob of a machine, under a load."""
    refused = machine.claim(machine.ranges)
    machine.found.meters += _second_opinions(machine)
    names = [name for name, known in machine.ranges.items() if len(known.values) > 1]
    with machine.launch(load) as observer:
        runner = LiveRunner(observer, machine, Limits(), say)
        baseline = runner.baseline()
        settings = [{n: _telling_value(n, machine.ranges[n], baseline)} for n in names if n not in refused]
        space = Space.grid(machine.ranges, {})
        for setting in [each for each in settings if any(is_above(n, each[n], space.start[n]) for n in each)]:
            settings.remove(setting)
            refused |= dict.fromkeys(setting, "it would go above where it was found")
        for setting in [setting for setting in settings if _conflicts(setting, space.start)]:
            settings.remove(setting)
            refused |= dict.fromkeys(setting, "it cannot be changed alone, as the other knobs are set now")
        strategy = ListStrategy(space, Goal(), baseline, settings)
        judge = _KnobJudge(machine, runner)
        search = Search(runner, strategy, judge)
        while not (strategy.is_done() or search.unfinished):
            try:
                search.explore(reserve_confirmation=False)
            except MachineError as error:
                judge.refused(error)
    unchecked = {name: Finding(name, "not checked", refused.get(name) or str(search.unfinished)) for name in names}
    return [*_of_meters(machine, baseline), *(unchecked | judge.findings).values()]
