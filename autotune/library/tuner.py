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
from autotune.measure.attached import AttachedJob
from autotune.measure.feed import Feed
from autotune.measure.observer import StepsChanged
from autotune.measure.target import Target
from autotune.measure.window import Sizing
from autotune.search.goal import Goal
from autotune.search.live import Limits, LiveRig
from autotune.search.offer import Offer, first_window, make_offer, suspected_locks
from autotune.search.opening import descend, ladder
from autotune.search.request import Request
from autotune.search.rig import Exhausted
from autotune.search.site import Site, open_site
from autotune.search.static_power import StaticPower
from autotune.store.location import is_new, resolve
from autotune.store.recommendation import Recommendation, default_path
from autotune.store.records import Identity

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


def _require_knobs(offer: Offer) -> None:
    if offer.refusal or not offer.space.knobs:
        raise MachineError(offer.refusal or "There is no knob to turn. `autotune doctor` shows why.")


def _load_search() -> None:
    """Optuna and the store take seconds to import, and far longer from a network file system."""
    with suppress(Exception):  # the main thread imports it again, and reports
        importlib.import_module("autotune.search.inside")


def _saved_answer(request: Request, identity: Identity, offer: Offer) -> Recommendation | None:
    """The last result's file answers at once. The store has the last word, once it is open."""
    with suppress(AutotuneError):
        saved = Recommendation.load(default_path(identity.study))
        if request.is_answered_by(saved, identity, offer.space):
            return saved
    return None


def _tune(site: Site, job: AttachedJob, options: dict[str, Any]) -> None:
    loading = threading.Thread(target=_load_search, daemon=True)
    goal = Goal(**options["goal"])
    _require_knobs(offer := make_offer(site, goal, options["space"], _say, cautious=True))
    if "cpu_cores" in offer.space.knobs:
        _send("pinning", None)
    observer = site.watch(job, options["pid"])
    observer.steps.frameworks = options["frameworks"]
    rig = LiveRig(observer, site, Limits(math.inf, must_survive=True, sizing=_SHORT_WINDOWS), _say)
    request = Request.of(Target(tuple(options["argv"])), name=options["name"], goal=goal, shapes=options["shapes"])
    static, opening = StaticPower(goal, site, observer), None
    loading.start()
    try:
        if is_measured := bool(offer.final):
            _require_knobs(offer := first_window(site, rig, offer)[1])
        if saved := _saved_answer(request, request.identity(site, observer.steps), offer):
            site.apply(saved.setting)
        else:
            baseline = rig.start if is_measured else rig.baseline()
            static.await_estimate()
            # Only the store knows which clocks have crashed this job before.
            space = offer.space.without([] if offer.named else suspected_locks(site, baseline))
            steps_down = ladder(space, baseline, clocks=is_new(resolve(options["storage"])))
            opening = descend(rig, steps_down, static.goal(baseline), lambda: not loading.is_alive())
    except StepsChanged:
        rig.wait_under({}, lambda: not loading.is_alive())
    except Exhausted:
        rig.hold({})
    if observer.ending:
        return

    from autotune.search.inside import InsideTuner
    from autotune.search.session import Session
    from autotune.store.store import Store

    def publish(recommendation: Recommendation) -> None:
        _send("result", recommendation.as_json())
        _say(str(recommendation))
        recommendation.save(default_path(recommendation.study))

    session = Session(site, rig, offer, request, Store(options["storage"]), _say, static)
    InsideTuner(session, options["total_steps"], publish, _say).run(opening)


def main(descriptor: int) -> None:
    feed = Feed()
    feed.follow(socket.socket(fileno=descriptor))
    parent = os.getppid()
    threading.Thread(target=_die_with, args=(parent,), daemon=True).start()
    while not feed.events:
        time.sleep(0.005)
    options = feed.events.popleft().detail
    if options["pid"] != parent:
        return
    try:
        with open_site(_say, options["simulate"]) as site:
            _tune(site, AttachedJob(feed), options)
    except AutotuneError as error:
        _send("trouble", str(error))


if __name__ == "__main__":
    main(int(sys.argv[1]))
