"""`autotune.tuning`: the process beside the job. It answers with one JSON line `[kind, detail]` for each message."""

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
from autotune.measure.target import Target
from autotune.measure.window import Sizing
from autotune.search.goal import Goal
from autotune.search.live import Limits, LiveRig
from autotune.search.offer import make_offer
from autotune.search.request import Request
from autotune.search.site import Site, open_site
from autotune.store.recommendation import Recommendation, default_path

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


def _tune(site: Site, job: AttachedJob, options: dict[str, Any]) -> None:
    goal = Goal(**options["goal"])
    offer = make_offer(site, goal, options["space"], _say, cautious=True)
    if offer.refusal or not offer.space.knobs:
        raise MachineError(offer.refusal or "There is no knob to turn. `autotune doctor` shows why.")
    if "cpu_cores" in offer.space.knobs:
        _send("pinning", None)
    observer = site.watch(job, options["pid"])
    observer.steps.frameworks = options["frameworks"]
    rig = LiveRig(observer, site, Limits(math.inf, must_survive=True, sizing=_SHORT_WINDOWS), _say)
    request = Request.of(Target(tuple(options["argv"])), name=options["name"], goal=goal, shapes=options["shapes"])

    # The last result's file answers at once; the store, which has the last word, takes seconds to import.
    identity = request.identity(site, observer.steps)
    with suppress(AutotuneError):
        saved = Recommendation.load(default_path(identity.study))
        if request.is_answered_by(saved, identity, offer.space):
            site.apply(saved.setting)

    from autotune.search.inside import InsideTuner
    from autotune.search.session import Session
    from autotune.store.store import Store

    def publish(recommendation: Recommendation) -> None:
        _send("result", recommendation.as_json())
        _say(str(recommendation))
        recommendation.save(default_path(recommendation.study))

    session = Session(site, rig, offer, request, Store(options["storage"]), _say)
    InsideTuner(session, options["total_steps"], publish, _say).run()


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
