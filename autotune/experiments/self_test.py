"""Proves a machine: each knob is set, seen to act under load and restored, and the meters are checked."""

import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Literal

from autotune.errors import MachineError
from autotune.hardware import pyrapl
from autotune.hardware.knobs import Range, Value
from autotune.hardware.meters import Meter
from autotune.job.target import Target
from autotune.measure.reading import Reading
from autotune.runners.live import Limits, LiveRunner
from autotune.runners.machine import Machine, Say
from autotune.search.runner import SettingFailedError

CPU_LOAD = Target(
    (sys.executable, "-c", "import autotune, numpy\na = numpy.ones((1500, 1500))\nwhile True: autotune.step(a @ a)")
)
_SECOND = "second "
_EFFECT, _AGREEMENT = 0.05, 0.1


@dataclass(frozen=True)
class Finding:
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
    """Far enough from the start to show, but not the extreme."""
    if isinstance(known.start, str):
        return next(
            (word for word in ("powersave", "power") if word in known.values and word != known.start), None
        ) or next(word for word in known.values if word != known.start)
    kind = name.removesuffix("_cap_w").replace("cpu", "package")
    draws_w = [watts for domain, watts in baseline.watts.items() if domain.startswith(kind)]
    wanted = round(0.6 * min([known.start, *draws_w]))
    return known.nearest(wanted) if known.nearest(wanted) != known.start else known.values[0]


def _of_knob(name: str, machine: Machine, runner: LiveRunner, baseline: Reading) -> Finding:
    knobs = [knob for knob in machine.found.knobs if knob.name == name]
    before, value = [knob.read() for knob in knobs], _telling_value(name, machine.ranges[name], baseline)
    try:
        reading = runner.measure({name: value})
        machine.apply({})
    except (MachineError, SettingFailedError) as error:
        return Finding(name, "failed", f"at {value}: {error}")
    if [knob.read() for knob in knobs] != before:
        return Finding(name, "failed", f"it was not restored after {value}")
    time, power = reading.time_s / baseline.time_s - 1, reading.power_w / baseline.power_w - 1
    seen = abs(time) > _EFFECT + 3 * reading.time_error or abs(power) > _EFFECT + 3 * reading.power_error
    return Finding(
        name, "passed" if seen else "no effect seen", f"at {value}: time {time:+.0%}, power {power:+.0%}; restored"
    )


def self_test(machine: Machine, load: Target, say: Say) -> list[Finding]:
    refused = machine.claim(machine.ranges)
    machine.found.meters += _second_opinions(machine)
    with machine.launch(load) as observer:
        baseline = (runner := LiveRunner(observer, machine, Limits(), say)).baseline()
        knobs = [
            Finding(name, "not checked", refused[name])
            if name in refused
            else _of_knob(name, machine, runner, baseline)
            for name, known in machine.ranges.items()
            if len(known.values) > 1
        ]
    return [*_of_meters(machine, baseline), *knobs]
