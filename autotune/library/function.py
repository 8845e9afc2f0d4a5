"""`autotune.tune`: the caller's thread takes steps, while another thread searches."""

import math
import os
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import optuna

from autotune.errors import AutotuneError, InputError
from autotune.job.attached import AttachedJob
from autotune.job.listener import Event, ProbeListener
from autotune.job.target import Target
from autotune.library.training import frameworks_loaded, goal_options
from autotune.library.trouble import Trouble, say
from autotune.probe.completion import wait_for
from autotune.runners.live import Limits, LiveRunner
from autotune.runners.machine import open_machine
from autotune.search.goal import Goal
from autotune.store.recommendation import Recommendation, default_path
from autotune.store.records import digest_of
from autotune.store.store import Store
from autotune.tuner.available import available_space
from autotune.tuner.request import Request
from autotune.tuner.tuning import Session
from autotune.units import quantity


def _drive(
    step_fn: Callable[[], object], session: Session, listener: ProbeListener, trouble: Trouble
) -> Recommendation | None:
    with ThreadPoolExecutor(1, "autotune-search") as pool:
        search = pool.submit(session.run)
        try:
            while not search.done():
                wait_for(step_fn())
                listener.events.append(Event(1, "step", time.monotonic(), 1))
        finally:
            listener.events.append(Event(1, "end", time.monotonic(), None))
    if error := search.exception():
        if isinstance(error, InputError):
            raise error
        trouble.report(error)
        return None
    return search.result()


def tune(
    step_fn: Callable[[], object],
    objective: str | Callable[[float, float], float] = "edp",
    *,
    max_slowdown: float | str | None = None,
    static_power: float | str | None = None,
    space: str | os.PathLike[str] | None = None,
    trials: int | None = None,
    max_time: float | str | None = None,
    name: str | None = None,
    storage: str | None = None,
    simulate: str | None = None,
    strict: bool = False,
) -> Recommendation:
    """Calls `step_fn` again and again, waiting for the arrays that it returns, until the best setting is known.

    `objective` is a name, or a positive function of one step's seconds and joules. The machine is left as it was
    found: use the result with `autotune.applied`. If tuning fails, the verdict is `keep`.
    """
    if not callable(step_fn):
        raise InputError(f"tune() needs a function that takes one step, not {step_fn!r}. Pass it without calling it.")
    goal, trouble = Goal(objective, **goal_options(max_slowdown, static_power)), Trouble(strict)
    deadline_s = math.inf if max_time is None else time.monotonic() + quantity(max_time, "s", "max_time")
    label, script = getattr(step_fn, "__name__", "step"), Target((sys.executable, *sys.orig_argv[1:]))
    request = Request(label, digest_of(script.fingerprint(), label), script.shown, name, goal, trials=trials)
    recommendation, stepping = None, False
    try:
        with ExitStack() as exits:
            exits.callback(optuna.logging.set_verbosity, optuna.logging.get_verbosity())
            machine = exits.enter_context(open_machine(say, simulate))
            available = available_space(machine, goal, os.fspath(space) if space else None, say, cautious=True)
            if available.refusal:
                trouble.report(available.refusal)
                trouble.raise_pending()
            observer = machine.watch(AttachedJob(listener := ProbeListener()), os.getpid())
            observer.steps.frameworks = frameworks_loaded()
            runner = LiveRunner(observer, machine, Limits(deadline_s, must_survive=True), say)
            session, stepping = Session(machine, runner, available, request, Store(storage), say), True
            recommendation, stepping = _drive(step_fn, session, listener, trouble), False
        if recommendation:
            recommendation.save(default_path(recommendation.study))
    except AutotuneError as error:
        if stepping or isinstance(error, InputError):
            raise
        trouble.report(error)
    trouble.raise_pending()
    return recommendation or Recommendation.untuned(name or label, goal.name)
