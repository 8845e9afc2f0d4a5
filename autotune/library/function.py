"""`autotune.tune`, which tunes a function: the caller's thread takes steps, while another thread searches."""

import math
import os
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import optuna

from autotune import config
from autotune.errors import AutotuneError, InputError
from autotune.job.attached import AttachedJob
from autotune.job.listener import Event, ProbeListener
from autotune.job.target import Target
from autotune.library.trackers import tracker_named
from autotune.library.training import frameworks_loaded
from autotune.library.trouble import Trouble, say
from autotune.probe.completion import wait_for
from autotune.runners.live import Limits
from autotune.runners.simulated import open_machine
from autotune.search.goal import Goal
from autotune.store.recommendation import Recommendation
from autotune.store.records import digest_of
from autotune.store.store import Store
from autotune.tuner.available import available_space
from autotune.tuner.request import Request
from autotune.tuner.session import Session, attach
from autotune.tuner.storage import open_store
from autotune.tuner.tuning import tune_session
from autotune.units import quantity


def _drive(
    step_fn: Callable[[], object], session: Session, store: Store, listener: ProbeListener, trouble: Trouble
) -> Recommendation | None:
    """Take steps in this thread until the search, in another, is over."""
    with ThreadPoolExecutor(1, "autotune-search") as pool:
        search = pool.submit(tune_session, session, store)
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
    price: float | None = None,
    gpu_hour_price: float | None = None,
    track: str | None = None,
) -> Recommendation:
    """Find the best setting for a function that takes one step, by calling it again and again.

    The machine is left as it was found: use the result with `autotune.applied`. If tuning fails, there is one
    `AutotuneWarning`, and the verdict is `keep`.

    Args:
        step_fn: Takes one step. The arrays that it returns are waited for, and its exceptions come through.
        objective: "edp", "ed2p", "energy", "time" or "cost"; or a positive function of one step's seconds and joules.
        max_slowdown: The most that a step may slow down, such as "5%".
        static_power: Watts that the node draws beyond GPU and CPU. By default, `[tool.autotune]` or a meter tells.
        space: The name of a preset, or a TOML file of knobs and their values.
        trials: The most measurements of the search, the start's included.
        max_time: Seconds, or text such as "2min", that bound the whole call.
        name: Identifies the job in the store, in place of the script and the function's name.
        storage: The store's path or URL.
        simulate: The name of a modelled machine, such as "a100", to use in place of this one.
        strict: Raise `AutotuneError` in place of the warning.
        price: Of one kWh, for the objective "cost".
        gpu_hour_price: Of one GPU for an hour, in the same currency.
        track: Also log to "mlflow", "wandb", "tensorboard" or "tensorboard:FOLDER".

    Example:
        best = autotune.tune(lambda: train_step(state, batch), max_slowdown="5%")
        with autotune.applied(best):
            train()
    """
    if not callable(step_fn):
        raise InputError(f"tune() needs a function that takes one step, not {step_fn!r}. Pass it without calling it.")
    goal = Goal(**config.goal_fields(objective, max_slowdown, static_power, price, gpu_hour_price))
    trouble, tracker = Trouble(strict), tracker_named(track) if track else None
    deadline_s = math.inf if max_time is None else time.monotonic() + quantity(max_time, "s", "max_time")
    label, script = getattr(step_fn, "__name__", "step"), Target((sys.executable, *sys.orig_argv[1:]))
    request = Request(label, digest_of(script.fingerprint(), label), script.shown, name, goal, trials=trials)
    recommendation, stepping = None, False
    try:
        with ExitStack() as exits:
            exits.callback(optuna.logging.set_verbosity, optuna.logging.get_verbosity())
            machine = exits.enter_context(open_machine(say, simulate, deadline_s=deadline_s))
            available = available_space(machine, goal, os.fspath(space) if space else None, say, cautious=True)
            if available.refusal:
                trouble.report(available.refusal)
                trouble.raise_pending()
            listener, limits = ProbeListener(), Limits(deadline_s, must_survive=True)
            job, frameworks = AttachedJob(listener), frameworks_loaded()
            session = attach(machine, job, os.getpid(), frameworks, available, request, limits, say)
            store = exits.enter_context(open_store(storage, say, deadline_s=deadline_s))
            stepping = True
            recommendation = _drive(step_fn, session, store, listener, trouble)
            stepping = False
        if recommendation:
            recommendation.save_as_latest()
            if tracker:
                tracker.finish(recommendation.as_json())
    except AutotuneError as error:
        if stepping or isinstance(error, InputError):
            raise
        trouble.report(error)
    trouble.raise_pending()
    return recommendation or Recommendation.untuned(name or label, goal.name)
