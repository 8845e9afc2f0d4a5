"""Starts the tuning of a job that is already running. The first windows are measured while the search still loads."""

import importlib
import math
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import ExitStack, suppress
from typing import TYPE_CHECKING

from autotune.errors import AutotuneError, MachineError
from autotune.measure.observer import StaleBaselineError
from autotune.measure.window import Sizing
from autotune.runners.machine import Say
from autotune.search.runner import BudgetExhaustedError
from autotune.store.location import is_new, resolve
from autotune.store.recommendation import Recommendation, default_path
from autotune.tuner import reuse
from autotune.tuner.available import AvailableSpace
from autotune.tuner.early_trials import EarlyTrials, early_settings, try_early_settings
from autotune.tuner.saving import SavingEstimate
from autotune.tuner.session import Session

if TYPE_CHECKING:
    from autotune.store.store import Store

SHORT_WINDOWS = Sizing(shortest_s=0.6, longest_s=1.5, time_error=0.008)  # every window here is part of the real run
_SHORTEST_RUN_S = 20.0  # that repays trials which no model has chosen


def require_knobs(available: AvailableSpace) -> None:
    """Raise unless something can be set."""
    if available.refusal or not (available.space.knobs or available.is_under_budget):
        raise MachineError(available.refusal or "There is no knob to turn. `autotune doctor` shows why.")


class LoadingStore:
    """Imports the search and opens the store, in a thread. That takes seconds, or far longer over a network."""

    def __init__(self, storage: str | None, exits: ExitStack, say: Say) -> None:
        url = resolve(storage)
        self.is_new = is_new(url)
        self._store: Future[Store] = Future()
        threading.Thread(target=self._load, args=(url, exits, say), daemon=True).start()

    def is_done(self) -> bool:
        """Tell whether the store is open, or has failed to open."""
        return self._store.done()

    def result(self) -> "Store":
        """Wait for the store, or raise what kept it from opening."""
        return self._store.result()

    def _load(self, url: str, exits: ExitStack, say: Say) -> None:
        try:
            importlib.import_module("autotune.tuner.online")
            from autotune.tuner.storage import open_store

            self._store.set_result(exits.enter_context(open_store(url, say)))
        except Exception as error:
            self._store.set_exception(error)


def stored_answer(session: Session, store: LoadingStore) -> Recommendation | None:
    """Find an earlier result that answers for this job. Until the store is open, the result's own file stands in."""
    identity = session.identity()
    with suppress(AutotuneError):
        if store.is_done():
            study = store.result().study(identity.study)
            earlier, failed = study.recommendation, [failure.setting for failure in study.failures]
        else:
            earlier = Recommendation.load(default_path(identity.study))
            failed = list(earlier.failed_settings)
        if earlier and reuse.answers(earlier, identity, session.available, session.goal(), failed):
            return earlier
    return None


def _use_the_wait(session: Session, store: LoadingStore, total_steps: float | None) -> EarlyTrials | None:
    """Use the time until the search is loaded: hold a saved answer, or measure the baseline and try a few steps."""
    baseline = session.measure_baseline() if session.available.make_final else None
    require_knobs(session.available)
    if saved := stored_answer(session, store):
        session.runner.wait_under(saved.setting, store.is_done)
        return None
    baseline = baseline or session.measure_baseline()
    # Only the store knows which clocks have crashed this job before.
    steps_down = early_settings(session.available.space, baseline, clocks=store.is_new)
    if (total_steps or math.inf) * baseline.time_s < _SHORTEST_RUN_S or not session.request.is_plain:
        steps_down = []
    try:
        return try_early_settings(session.runner, steps_down, session.goal(), store.is_done)
    except StaleBaselineError:
        session.runner.wait_under({}, store.is_done)
        return None


def tune_online(
    session: Session,
    store: LoadingStore,
    total_steps: float | None,
    publish: Callable[[Recommendation], None],
    saving: SavingEstimate | None = None,
) -> None:
    """Tune until the job has ended. If that is before the store is open, the store is not waited for."""
    early = None
    try:
        early = _use_the_wait(session, store, total_steps)
    except BudgetExhaustedError:
        session.runner.hold({})
    if session.runner.observer.ending and not store.is_done():
        return
    opened = store.result()

    from autotune.tuner.online import OnlineTuner

    if not session.runner.observer.ending:
        OnlineTuner(session, opened, total_steps, publish, saving).run(early)
