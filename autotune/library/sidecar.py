"""The process that tunes beside a training, for `autotune.tuning`."""

import math
import os
import socket
import sys
import time
from contextlib import ExitStack
from typing import Annotated, Any

from pydantic import Field

from autotune.errors import AutotuneError
from autotune.hardware.knobs import Setting
from autotune.job.attached import AttachedJob
from autotune.job.listener import ProbeListener
from autotune.job.target import Target
from autotune.library.messages import die_with, send
from autotune.library.online import SHORT_WINDOWS, LoadingStore, require_knobs, tune_online
from autotune.library.trackers import named
from autotune.measure.reading import Reading
from autotune.record import Record
from autotune.runners.live import Limits
from autotune.runners.machine import Machine
from autotune.runners.simulated import open_machine
from autotune.search.goal import Goal
from autotune.store.recommendation import Recommendation
from autotune.tuner.available import available_space
from autotune.tuner.request import Request
from autotune.tuner.session import Session, attach

_BETWEEN_FIGURES_S = 10.0


class _Options(Record):
    """The training's first message: the arguments of `autotune.tuning`, and what the training is."""

    goal: dict[str, Any]
    total_steps: Annotated[float, Field(allow_inf_nan=True)] | None
    space: str | None
    name: str | None
    shapes: list[str]
    storage: str | None
    simulate: str | None
    pid: int
    argv: list[str]
    frameworks: dict[str, str]


def _say(text: str) -> None:
    send("note", text)


def _publish(recommendation: Recommendation) -> None:
    send("result", recommendation.as_json())
    _say(str(recommendation))
    recommendation.save_as_latest()


class _Windows:
    """Sends a window's watts and setting now and then, for the training's trackers."""

    def __init__(self, session: Session) -> None:
        self._session, self._due_s = session, 0.0

    def send(self, setting: Setting, reading: Reading) -> None:
        if time.monotonic() >= self._due_s:
            self._due_s = time.monotonic() + _BETWEEN_FIGURES_S
            space = self._session.available.space
            held = {name: space.start[name] for name in space.knobs} | dict(setting)
            send("window", named({"power_w": reading.power_w, **held}, self._session.machine.source))


def _tune(machine: Machine, job: AttachedJob, options: _Options) -> None:
    goal = Goal(**options.goal)
    available = available_space(machine, goal, options.space, _say, cautious=True)
    require_knobs(available)
    if "cpu_cores" in available.space.knobs:
        send("pinning", None)
    request = Request.of(Target(tuple(options.argv)), name=options.name, goal=goal, shapes=options.shapes)
    limits = Limits(math.inf, must_survive=True, sizing=SHORT_WINDOWS)
    session = attach(machine, job, options.pid, options.frameworks, available, request, limits, _say)
    session.runner.on_window = _Windows(session).send
    with ExitStack() as exits:
        store = LoadingStore(options.storage, exits, _say)
        session.runner.begin()
        tune_online(session, store, options.total_steps, _publish)


def main(descriptor: int) -> None:
    """Tune the parent process, whose probe writes to this socket."""
    listener = ProbeListener()
    listener.follow(socket.socket(fileno=descriptor))
    parent = os.getppid()
    die_with(parent)
    while not listener.events:
        time.sleep(0.005)
    options = _Options.model_validate(listener.events.popleft().detail)
    if options.pid != parent:
        return
    try:
        with open_machine(_say, options.simulate) as machine:
            _tune(machine, AttachedJob(listener), options)
    except AutotuneError as error:
        send("trouble", str(error))


if __name__ == "__main__":
    main(int(sys.argv[1]))
