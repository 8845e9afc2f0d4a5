"""The process that tunes beside a training, for `autotune.tuning`."""

import importlib
import math
import os
import socket
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import ExitStack, suppress
from typing import TYPE_CHECKING, Annotated, Any

from pydantic import Field

from autotune.errors import AutotuneError, MachineError
from autotune.job.attached import AttachedJob
from autotune.job.listener import ProbeListener
from autotune.job.target import Target
from autotune.library.messages import Kind, Reply
from autotune.measure.observer import StaleBaselineError
from autotune.measure.window import Sizing
from autotune.record import Record
from autotune.runners.live import Limits
from autotune.runners.machine import Machine
from autotune.runners.simulated import open_machine
from autotune.search.goal import Goal
from autotune.search.runner import BudgetExhaustedError
from autotune.store.location import is_new, resolve
from autotune.store.recommendation import Recommendation, default_path
from autotune.tuner import reuse
from autotune.tuner.available import AvailableSpace, available_space
from autotune.tuner.early_trials import EarlyTrials, early_settings, try_early_settings
from autotune.tuner.request import Request
from autotune.tuner.session import Session, attach

if TYPE_CHECKING:
    from autotune.store.store import Store

_SHORT_WINDOWS = Sizing(shortest_s=0.6, longest_s=1.5, time_error=0.008)  # every window here is part of the real run
_SHORTEST_RUN_S = 20.0  # that repays trials which no model has chosen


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


def _send(kind: Kind, detail: object) -> None:
    with suppress(OSError):
        sys.stdout.write(Reply(kind, detail).line())
        sys.stdout.flush()


def _say(text: str) -> None:
    _send("note", text)


def _die_with(parent: int) -> None:
    """End this process when the training has ended, whatever it is busy with. That closes the guard's pipe."""
    while os.getppid() == parent:
        time.sleep(0.1)
    os._exit(1)


def _require_knobs(available: AvailableSpace) -> None:
    if available.refusal or not available.space.knobs:
        raise MachineError(available.refusal or "There is no knob to turn. `autotune doctor` shows why.")


def _load(url: str, exits: ExitStack, store: "Future[Store]") -> None:
    """Import the search and open the store. That takes seconds, and far longer from a network file system."""
    try:
        importlib.import_module("autotune.tuner.online")
        from autotune.tuner.storage import open_store

        store.set_result(exits.enter_context(open_store(url, _say)))
    except Exception as error:
        store.set_exception(error)


def _saved_answer(session: Session) -> Recommendation | None:
    """Read the last result's file, which answers at once. The store has the last word, once it is open."""
    identity = session.identity()
    with suppress(AutotuneError):
        saved = Recommendation.load(default_path(identity.study))
        if reuse.answers(saved, identity, session.available.space, session.goal(), saved.failed_settings):
            return saved
    return None


def _use_the_wait(
    session: Session, options: _Options, is_loaded: Callable[[], bool], *, clocks: bool
) -> EarlyTrials | None:
    """Use the time until the search is loaded: hold a saved answer, or measure the baseline and try a few steps."""
    baseline = session.measure_baseline() if session.available.make_final else None
    _require_knobs(session.available)
    if saved := _saved_answer(session):
        session.runner.wait_under(saved.setting, is_loaded)
        return None
    baseline = baseline or session.measure_baseline()
    steps_down = early_settings(session.available.space, baseline, clocks=clocks)
    if (options.total_steps or math.inf) * baseline.time_s < _SHORTEST_RUN_S:
        steps_down = []
    try:
        return try_early_settings(session.runner, steps_down, session.goal(), is_loaded)
    except StaleBaselineError:
        session.runner.wait_under({}, is_loaded)
        return None


def _publish(recommendation: Recommendation) -> None:
    _send("result", recommendation.as_json())
    _say(str(recommendation))
    recommendation.save_as_latest()


def _tune(machine: Machine, job: AttachedJob, options: _Options) -> None:
    goal = Goal(**options.goal)
    available = available_space(machine, goal, options.space, _say, cautious=True)
    _require_knobs(available)
    if "cpu_cores" in available.space.knobs:
        _send("pinning", None)
    request = Request.of(Target(tuple(options.argv)), name=options.name, goal=goal, shapes=options.shapes)
    limits = Limits(math.inf, must_survive=True, sizing=_SHORT_WINDOWS)
    session = attach(machine, job, options.pid, options.frameworks, available, request, limits, _say)
    url, exits = resolve(options.storage), ExitStack()
    clocks_are_safe = is_new(url)  # only the store knows which clocks have crashed this job before
    store: Future[Store] = Future()
    threading.Thread(target=_load, args=(url, exits, store), daemon=True).start()
    early = None
    try:
        early = _use_the_wait(session, options, store.done, clocks=clocks_are_safe)
    except BudgetExhaustedError:
        session.runner.hold({})
    if session.runner.observer.ending and not store.done():
        return
    opened = store.result()

    from autotune.tuner.online import OnlineTuner

    with exits:
        if not session.runner.observer.ending:
            OnlineTuner(session, opened, options.total_steps, _publish).run(early)


def main(descriptor: int) -> None:
    """Tune the parent process, whose probe writes to this socket."""
    listener = ProbeListener()
    listener.follow(socket.socket(fileno=descriptor))
    parent = os.getppid()
    threading.Thread(target=_die_with, args=(parent,), daemon=True).start()
    while not listener.events:
        time.sleep(0.005)
    options = _Options.model_validate(listener.events.popleft().detail)
    if options.pid != parent:
        return
    try:
        with open_machine(_say, options.simulate) as machine:
            _tune(machine, AttachedJob(listener), options)
    except AutotuneError as error:
        _send("trouble", str(error))


if __name__ == "__main__":
    main(int(sys.argv[1]))
