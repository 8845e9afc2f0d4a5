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
from autotune.library.trouble import Trouble, say
from autotune.library.tuning import frameworks_loaded, goal_options
from autotune.measure.attached import AttachedJob
from autotune.measure.feed import Event, Feed
from autotune.measure.target import Target
from autotune.probe.completion import wait_for
from autotune.search.goal import Goal
from autotune.search.live import Limits, LiveRig
from autotune.search.offer import make_offer
from autotune.search.request import Request
from autotune.search.session import Session
from autotune.search.site import open_site
from autotune.store.recommendation import Recommendation, default_path
from autotune.store.records import digest_of
from autotune.store.store import Store
from autotune.units import quantity


def _drive(step_fn: Callable[[], object], session: Session, feed: Feed, trouble: Trouble) -> Recommendation | None:
    with ThreadPoolExecutor(1, "autotune-search") as pool:
        search = pool.submit(session.run)
        try:
            while not search.done():
                wait_for(step_fn())
                feed.events.append(Event(1, "step", time.monotonic(), 1))
        finally:
            feed.events.append(Event(1, "end", time.monotonic(), None))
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
            site = exits.enter_context(open_site(say, simulate))
            offer = make_offer(site, goal, os.fspath(space) if space else None, say, cautious=True)
            if offer.refusal:
                trouble.report(offer.refusal)
                trouble.raise_pending()
            observer = site.watch(AttachedJob(feed := Feed()), os.getpid())
            observer.steps.frameworks = frameworks_loaded()
            rig = LiveRig(observer, site, Limits(deadline_s, must_survive=True), say)
            session, stepping = Session(site, rig, offer, request, Store(storage), say), True
            recommendation, stepping = _drive(step_fn, session, feed, trouble), False
        if recommendation:
            recommendation.save(default_path(recommendation.study))
    except AutotuneError as error:
        if stepping or isinstance(error, InputError):
            raise
        trouble.report(error)
    trouble.raise_pending()
    return recommendation or Recommendation.untuned(name or label, goal.name)
