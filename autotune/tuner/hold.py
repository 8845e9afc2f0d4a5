"""Puts a stored recommendation in force on this machine."""

import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from autotune import probe
from autotune.errors import AutotuneError, InputError, MachineError
from autotune.hardware.knobs import parse_setting
from autotune.job.listener import ProbeListener
from autotune.measure.regions import Position
from autotune.runners.lease import RENEWAL_S, Lease, is_given_up
from autotune.runners.machine import Machine
from autotune.space.space import default_axis
from autotune.store.recommendation import Recommendation

_FOLLOW_S = 0.05


def typed_recommendation(written: str, machine: Machine) -> Recommendation:
    """Read KNOB=VALUE,... as a job's comment gives it to a prolog. That runs as root, so it may only lower."""
    setting = parse_setting({name: value for name, _, value in (part.partition("=") for part in written.split(","))})
    for name in setting.keys() & machine.ranges.keys():
        value, allowed = setting[name], default_axis(name, machine.ranges[name])
        if not isinstance(value, str) and not float(allowed[0]) <= value <= float(allowed[-1]):
            raise InputError(f"{name}={value} is above its present value, or far below it. Choose one nearer.")
    return Recommendation.untuned("", "").model_copy(update={"setting": setting, "hardware": machine.hardware})


def lock_for(machine: Machine, recommendation: Recommendation) -> None:
    """Lock the knobs of a recommendation, on the GPUs that its job used if they are among the machine's.

    Raises unless the whole setting is meant for this hardware and can be set.
    """
    if recommendation.gpus and set(recommendation.gpus) < machine.found.gpus.keys():
        machine.narrow(recommendation.gpus)
    theirs, ours = recommendation.hardware, machine.hardware
    for part in sorted(theirs.keys() | ours.keys(), reverse=True):
        if theirs.get(part) != ours.get(part):
            difference = f"its {part} is {theirs.get(part, 'absent')}, and here it is {ours.get(part, 'absent')}"
            remedy = "Tune on this machine"
            if part == "gpu" and recommendation.gpus:
                remedy += ", or name the job's GPUs in CUDA_VISIBLE_DEVICES"
            raise InputError(f"The recommendation is for other hardware: {difference}. {remedy}.")
    values = [
        item for setting in (recommendation.setting, *recommendation.regions.values()) for item in setting.items()
    ]
    for name, value in values:
        if name not in machine.ranges:
            raise MachineError(f"{name} is not available: {machine.missing.get(name, 'see `autotune doctor`.')}")
        machine.ranges[name].check(name, value)
    for name, reason in machine.claim(dict(values)).items():
        raise MachineError(f"{name} cannot be set: {reason}")


@contextmanager
def holding(machine: Machine, recommendation: Recommendation, on_loss: Callable[[object], None]) -> Iterator[None]:
    """Keep a recommendation in force for the block, from a thread. `cpu_cores` applies to this process's family."""
    lock_for(machine, recommendation)
    machine.pin_under(os.getpid())
    lease, leaving, listener, position = Lease(machine), threading.Event(), ProbeListener(), Position()
    lease.set(recommendation.setting)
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
        yield
    finally:
        leaving.set()
        renewer.join()
        if recommendation.regions:
            probe.report_to(None)
            listener.close()
