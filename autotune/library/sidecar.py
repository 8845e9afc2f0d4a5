"""`autotune.tuning`: the process beside the job. It answers with one JSON line `[kind, detail]` for each message."""

import importlib
import json
import math
import os
import socket
import sys
import threading
import time
from contextlib import suppress
from typing import Any

from autotune.errors import AutotuneError, MachineError
from autotune.job.attached import AttachedJob
from autotune.job.listener import ProbeListener
from autotune.job.target import Target
from autotune.measure.observer import StaleBaselineError
from autotune.measure.window import Sizing
from autotune.runners.live import Limits, LiveRunner
from autotune.runners.machine import Machine, open_machine
from autotune.search.goal import Goal
from autotune.search.runner import BudgetExhaustedError
from autotune.store.location import is_new, resolve
from autotune.store.recommendation import Recommendation, default_path
from autotune.store.records import Identity
from autotune.tuner.available import AvailableSpace, available_space, first_window, suspected_locks
from autotune.tuner.opening import descend, ladder
from autotune.tuner.request import Request
from autotune.tuner.static_power import StaticPower

_SHORT_WINDOWS = Sizing(shortest_s=0.6, longest_s=1.5, time_error=0.008)  # every window here is part of the real run


def _send(kind: str, detail: object) -> None:
    with suppress(OSError):
        sys.stdout.write(json.dumps([kind, detail]) + "\n")
        sys.stdout.flush()


def _say(text: str) -> None:
    _send("note", text)


def _die_with(parent: int) -> None:
    """Whatever this process is busy with. Its end closes the guard's pipe."""
    while os.getppid() == parent:
        time.sleep(0.1)
    os._exit(1)


def _require_knobs(available: AvailableSpace) -> None:
    if available.refusal or not available.space.knobs:
        raise MachineError(available.refusal or "There is no knob to turn. `autotune doctor` shows why.")


def _load_search() -> None:
    """Optuna and the store take seconds to import, and far longer from a network file system."""
    with suppress(Exception):  # the main thread imports it again, and reports
        importlib.import_module("autotune.tuner.online")


def _saved_answer(request: Request, identity: Identity, available: AvailableSpace) -> Recommendation | None:
    """The last result's file answers at once. The store has the last word, once it is open."""
    with suppress(AutotuneError):
        saved = Recommendation.load(default_path(identity.study))
        if request.is_answered_by(saved, identity, available.space):
            return saved
    return None


def _tune(machine: Machine, job: AttachedJob, options: dict[str, Any]) -> None:
    loading = threading.Thread(target=_load_search, daemon=True)
    goal = Goal(**options["goal"])
    _require_knobs(available := available_space(machine, goal, options["space"], _say, cautious=True))
    if "cpu_cores" in available.space.knobs:
        _send("pinning", None)
    observer = machine.watch(job, options["pid"])
    observer.steps.frameworks = options["frameworks"]
    runner = LiveRunner(observer, machine, Limits(math.inf, must_survive=True, sizing=_SHORT_WINDOWS), _say)
    request = Request.of(Target(tuple(options["argv"])), name=options["name"], goal=goal, shapes=options["shapes"])
    static, opening = StaticPower(goal, machine, observer), None
    loading.start()
    try:
        if is_measured := bool(available.final):
            _require_knobs(available := first_window(machine, runner, available)[1])
        if saved := _saved_answer(request, request.identity(machine, observer.steps), available):
            machine.apply(saved.setting)
        else:
            baseline = runner.start if is_measured else runner.baseline()
            static.await_estimate()
            # Only the store knows which clocks have crashed this job before.
            space = available.space.without([] if available.named else suspected_locks(machine, baseline))
            steps_down = ladder(space, baseline, clocks=is_new(resolve(options["storage"])))
            opening = descend(runner, steps_down, static.goal(baseline), lambda: not loading.is_alive())
    except StaleBaselineError:
        runner.wait_under({}, lambda: not loading.is_alive())
    except BudgetExhaustedError:
        runner.hold({})
    if observer.ending:
        return

    from autotune.store.store import Store
    from autotune.tuner.online import OnlineTuner
    from autotune.tuner.tuning import Session

    def publish(recommendation: Recommendation) -> None:
        _send("result", recommendation.as_json())
        _say(str(recommendation))
        recommendation.save(default_path(recommendation.study))

    session = Session(machine, runner, available, request, Store(options["storage"]), _say, static)
    OnlineTuner(session, options["total_steps"], publish, _say).run(opening)


def main(descriptor: int) -> None:
    listener = ProbeListener()
    listener.follow(socket.socket(fileno=descriptor))
    parent = os.getppid()
    threading.Thread(target=_die_with, args=(parent,), daemon=True).start()
    while not listener.events:
        time.sleep(0.005)
    options = listener.events.popleft().detail
    if options["pid"] != parent:
        return
    try:
        with open_machine(_say, options["simulate"]) as machine:
            _tune(machine, AttachedJob(listener), options)
    except AutotuneError as error:
        _send("trouble", str(error))


if __name__ == "__main__":
    main(int(sys.argv[1]))
