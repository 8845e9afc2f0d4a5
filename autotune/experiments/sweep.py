"""Measures every setting of a space."""

from collections import Counter

from autotune.errors import MachineError
from autotune.job.target import Target
from autotune.progress import Update, roughly
from autotune.runners.live import Limits
from autotune.runners.machine import Machine, Say
from autotune.search.goal import Goal
from autotune.search.loop import Search
from autotune.search.strategy import ListStrategy
from autotune.space.space import key_of
from autotune.store.store import Store
from autotune.tuner.available import AvailableSpace, available_space
from autotune.tuner.request import Request
from autotune.tuner.session import launch
from autotune.tuner.tuning import Tuning, with_baseline


def sweep(
    machine: Machine,
    target: Target,
    store: Store,
    limits: Limits,
    say: Say,
    *,
    space: str | None = None,
    repeats: int = 1,
    name: str | None = None,
) -> str:
    """Sweep a job into the store, and return the name of its study."""
    available = available_space(machine, Goal(), space, say)
    _require_settable(available)
    with launch(machine, target, available, Request.of(target, name=name), limits, say) as session:
        return with_baseline(session, store, lambda tuning: measure_all(tuning, repeats))


def measure_all(tuning: Tuning, repeats: int) -> str:
    """Measure what the store still lacks, from the highest settings down, one round at a time. Returns the study."""
    session, history, space = tuning.session, tuning.history, tuning.space
    _require_settable(session.available)
    done = Counter(key_of(trial.setting) for trial in history.trials if trial.measured and not trial.regions)
    todo = [each for repeat in range(repeats) for each in reversed(space.settings) if done[key_of(each)] <= repeat]
    left_s = len(todo) * session.runner.window_s
    session.say(Update(f"{len(todo)} measurements to make; {roughly(left_s)}.", phase="Sweeping", left_s=left_s))
    strategy = ListStrategy(space, tuning.goal, tuning.baseline, todo)
    for seen in history.reused:
        strategy.tell(seen.setting, seen)
    for setting in history.known_failures():
        strategy.tell(setting, None)
    search = Search(session.runner, strategy, tuning.recorder)
    try:
        search.explore(reserve_confirmation=False)
    finally:
        tuning.summarise()
    if search.unfinished:
        session.say(f"The sweep is incomplete: {search.unfinished}. The same command goes on from here.")
    return history.study


def _require_settable(available: AvailableSpace) -> None:
    if available.refusal:
        raise MachineError(f"A sweep must change settings. {available.refusal}")
