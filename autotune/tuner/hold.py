"""Puts a stored recommendation in force on this machine."""

import math
import os
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from autotune import config, probe
from autotune.errors import AutotuneError, InputError, MachineError
from autotune.hardware import positions
from autotune.hardware.clock_locks import slow_clocks
from autotune.hardware.guard.ceilings import is_above
from autotune.hardware.knobs import Setting, Value, describe, parse_setting, part_of
from autotune.job.listener import ProbeListener
from autotune.measure.regions import Position
from autotune.runners.lease import RENEWAL_S, Lease, is_given_up
from autotune.runners.machine import Machine
from autotune.runners.validity import CLOCKS_SEEN
from autotune.space.space import default_axis
from autotune.store.recommendation import Recommendation

_FOLLOW_S = 0.05
_SLOWING_DOWN = "If a job has only just ended on it, try again in a minute."
_OTHER_CARDS = (
    "The settings for each GPU were proved on other cards, and chips differ. `autotune exec --tune` checks them anew."
)
Place = Sequence[tuple[int, int]]
"""Which of how many equal parts of its job a process may stand for: its task's, or its node's."""
ALONE: Place = ((0, 1),)


def typed_recommendation(written: str, machine: Machine) -> Recommendation:
    """Read KNOB=VALUE,... as a job's comment gives it to a prolog. That runs as root, so it may only lower."""
    setting = parse_setting({name: value for name, _, value in (part.partition("=") for part in written.split(","))})
    for name in setting.keys() & machine.ranges.keys():
        value, known = setting[name], machine.ranges[name]
        if isinstance(value, str):
            starts = (knob.range.start for knob in machine.found.knobs if knob.name == name)
            is_allowed = not any(is_above(name, value, start) for start in starts)
        else:
            is_allowed = float(min(default_axis(name, known), default=math.inf)) <= value <= float(known.start)
        if not is_allowed:
            machine.claim([name])  # if the present value is autotune's own, this raises and names who has set it
            raise InputError(f"{name}={value} is above its present value, or far below it. Choose one nearer.")
    for clock in slow_clocks(machine.found):
        name = clock.knob.name
        if name in setting and (clock.is_idle or float(setting[name]) > clock.seen_mhz):
            machine.claim([name])  # if the lock is autotune's own, this raises and names the remedy
            raise InputError(f"{name} is refused: {clock}, and setting it would lose that lock. Leave it out.")
    return Recommendation.untuned("", "").model_copy(update={"setting": setting, "hardware": machine.hardware})


def _values(recommendation: Recommendation) -> list[tuple[str, Value]]:
    settings = (recommendation.setting, *recommendation.regions.values(), *recommendation.devices.values())
    return [item for setting in settings for item in setting.items()]


def _check_hardware(machine: Machine, recommendation: Recommendation) -> list[str]:
    """Raise unless a recommendation is for this hardware. A setting for the GPU alone gets a note on another CPU."""
    theirs, ours, notes = recommendation.hardware, machine.hardware, []
    is_for_gpu = "gpu" in theirs and all(part_of(name) == "gpu" for name, _ in _values(recommendation))
    for part in sorted(theirs.keys() | ours.keys(), reverse=True):
        if theirs.get(part) == ours.get(part):
            continue
        difference = f"its {part} is {theirs.get(part, 'absent')}, and here it is {ours.get(part, 'absent')}"
        if part == "cpu" and is_for_gpu:
            notes.append(
                f"The recommendation is for another CPU: {difference}. It sets only the GPU; the gain may differ."
            )
            continue
        remedy = "Tune on this machine"
        if part == "gpu" and recommendation.gpus:
            remedy += ", or name the job's GPUs in CUDA_VISIBLE_DEVICES"
        raise InputError(f"The recommendation is for other hardware: {difference}. {remedy}.")
    return notes


def _raising_values(machine: Machine, recommendation: Recommendation) -> dict[tuple[str, Value], str]:
    """Find the values that would lift a limit which this machine has and the tuned one had not, with a note on each."""
    seen_then = recommendation.baseline.counters if recommendation.baseline else {}
    locked = {
        clock.knob.name: clock
        for clock in slow_clocks(machine.found)
        if clock.is_idle and seen_then.get(CLOCKS_SEEN[clock.knob.name]) != clock.seen_mhz
    }
    named_above = recommendation.start if recommendation.power_budget_w is None else {}  # a budget raises no cap
    notes = {}
    for name, value in _values(recommendation):
        starts = [knob.range.start for knob in machine.found.knobs if knob.name == name]
        was_named = name in named_above and is_above(name, value, named_above[name])
        if name in locked:
            notes[name, value] = f"{name}={value} is left out: {locked[name]}. {_SLOWING_DOWN}"
        elif starts and not was_named and all(is_above(name, value, start) for start in starts):
            notes[name, value] = f"{name}={value} is left out: it is limited to {machine.ranges[name].start} here."
    return notes


def _notes_on_lower_devices(machine: Machine, setting: Setting) -> Iterator[str]:
    for name, value in setting.items():
        are_lower = [is_above(name, value, knob.range.start) for knob in machine.found.knobs if knob.name == name]
        if any(are_lower) and not all(are_lower):
            yield f"{name} is below {value} already on {sum(are_lower)} of {len(are_lower)} devices, and stays so."


def _notes_on_lower_gpus(machine: Machine, devices: positions.Devices) -> Iterator[str]:
    own = dict(zip(machine.found.gpus, devices.items(), strict=False))
    for knob in machine.found.knobs:
        position, setting = own.get(machine.found.gpu_of.get(knob.device, ""), (0, {}))
        value = setting.get(knob.name, knob.range.start)
        if is_above(knob.name, value, knob.range.start) and not is_above(
            knob.name, value, machine.ranges[knob.name].start
        ):
            yield f"{knob.name} is below {value} already on GPU {position}, and stays at {knob.range.start}."


def own_positions(recommendation: Recommendation, gpus: int, task: Place) -> range | None:
    """Find which of a result's `devices` are for a task with this many GPUs. None if the counts do not add up."""
    fitting = (part for part, parts in task if parts * gpus == len(recommendation.devices))
    return next((range(part * gpus, (part + 1) * gpus) for part in fitting), None)


def _own_devices(machine: Machine, recommendation: Recommendation, task: Place) -> tuple[positions.Devices, list[str]]:
    """Return the settings of this machine's GPUs, or none if `setting` must serve for all, with any notes."""
    if not recommendation.devices:
        return {}, []
    uuids, instead = list(machine.found.gpus), f"All get {describe(recommendation.setting)}."
    if not (own := own_positions(recommendation, len(uuids), task)):
        return {}, [f"The settings for each GPU are for a job on {len(recommendation.devices)} GPUs. {instead}"]
    if not machine.sets_each_gpu:
        why = "the installed guard is too old" if machine.found.own_domains() else "they have no meter each"
        return {}, [f"The GPUs cannot be set one by one here: {why}. {instead}"]
    then = [gpu.uuid for gpu in recommendation.balance.gpus] if recommendation.balance else []
    devices = {here: recommendation.devices[position] for here, position in enumerate(own)}
    return devices, [] if then[own.start : own.stop] == uuids else [_OTHER_CARDS]


def lock_for(machine: Machine, recommendation: Recommendation, task: Place = ALONE) -> Recommendation:
    """Lock the knobs of a recommendation, on the GPUs that its job used if they are among the machine's.

    Raises unless the whole setting is meant for this hardware and can be set. Returns the recommendation to put in
    force, which is without any value that would raise a limit unasked, and has only this task's `devices`. The
    machine's user is told of each difference.
    """
    if not config.gpus_may_differ():
        recommendation = recommendation.model_copy(update={"devices": {}})
    if recommendation.gpus and set(recommendation.gpus) < machine.found.gpus.keys():
        machine.narrow(recommendation.gpus)
    notes, raising = _check_hardware(machine, recommendation), _raising_values(machine, recommendation)
    for name, value in _values(recommendation):
        if name not in machine.ranges:
            raise MachineError(f"{name} is not available: {machine.missing.get(name, 'see `autotune doctor`.')}")
        if (name, value) not in raising:  # a limit may also shorten the range, as turbo that is off does
            machine.ranges[name].check(name, value)
    refused = machine.claim(dict(_values(recommendation)))
    for name, value in _values(recommendation):
        if name in refused and (name, value) not in raising:
            raise MachineError(f"{name} cannot be set: {refused[name]}")

    def lowering(setting: Setting) -> dict[str, Value]:
        return {name: value for name, value in setting.items() if (name, value) not in raising}

    setting = lowering(recommendation.setting)
    regions = {region: lowering(own) for region, own in recommendation.regions.items()}
    devices, notes_on_devices = _own_devices(machine, recommendation, task)
    devices = {position: lowering(own) for position, own in devices.items()}
    held_by_all = {name: value for name, value in setting.items() if not devices or part_of(name) != "gpu"}
    on_lower = *_notes_on_lower_devices(machine, held_by_all), *_notes_on_lower_gpus(machine, devices)
    held = recommendation.model_copy(update={"setting": setting, "regions": regions, "devices": devices})
    for note in filter(None, (*notes, *notes_on_devices, *raising.values(), *on_lower, held.caution)):
        machine.say(note)
    return held


@contextmanager
def holding(
    machine: Machine, recommendation: Recommendation, on_loss: Callable[[object], None], task: Place = ALONE
) -> Iterator[Recommendation]:
    """Keep a recommendation in force for the block, from a thread. `cpu_cores` applies to this process's family.

    Yields what is held, as `lock_for` returns it.
    """
    recommendation = lock_for(machine, recommendation, task)
    machine.pin_under(os.getpid())
    lease, leaving, listener, position = Lease(machine), threading.Event(), ProbeListener(), Position()
    lease.set(recommendation.whole_setting)
    lease.regions = recommendation.regions
    if recommendation.regions:
        probe.report_to(listener.listen())

    def keep() -> None:
        try:
            while not leaving.wait(_FOLLOW_S if recommendation.regions else RENEWAL_S):
                position.follow(listener.drain())
                if is_given_up(lost := lease.keep(time.monotonic(), position.outermost)):
                    raise MachineError(f"The setting is given up: {lost}.")
        except AutotuneError as error:
            on_loss(error)
            machine.release(quietly=True)

    renewer = threading.Thread(target=keep, name="autotune-lease", daemon=True)
    renewer.start()
    try:
        yield recommendation
    finally:
        leaving.set()
        renewer.join()
        if recommendation.regions:
            probe.report_to(None)
            listener.close()
