"""Runs `autotune serving`: in this process for a server that is already running, or as the sidecar of one."""

import json
import os
import signal
import sys
import threading
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import TYPE_CHECKING

from autotune.clock import Clock
from autotune.errors import AutotuneError, MachineError
from autotune.hardware.sudo import drop_root
from autotune.job.signals import has_crashed
from autotune.library.messages import die_with, send
from autotune.progress import Update
from autotune.runners.machine import Machine, Say
from autotune.serving.options import Options

if TYPE_CHECKING:
    from autotune.store.serving import ServingResult


def follow(
    machine: Machine,
    options: Options,
    say: Say,
    is_over: Callable[[], bool],
    publish: "Callable[[ServingResult], None]",
    server_has_crashed: Callable[[], bool] = lambda: False,
    show: Callable[[Update], None] = lambda _: None,
) -> None:
    """Follow a server until `is_over`. However that ends, the settings go back, and then any result is published."""
    # These take seconds to load, for which a server that we start must not wait.
    from autotune.serving import devices
    from autotune.serving.exporter import exporting
    from autotune.serving.follower import Follower
    from autotune.serving.metrics import Metrics
    from autotune.serving.scraper import Scraper
    from autotune.serving.watch import Watch
    from autotune.tuner.storage import open_store

    machine.shared_cpu |= options.shared_cpu
    if options.gpus is not None:
        devices.keep_to_named_gpus(machine, options.gpus)
    elif not options.argv:
        devices.require_known_gpus(machine)
    metrics, clock = Metrics(options.selector, options.model), Clock()
    with ExitStack() as exits:
        watch = Watch(exits.enter_context(Scraper(options.url, metrics)), metrics, options.limits, clock)
        follower = Follower(machine, watch, options, say, clock)
        follower.show = show
        try:
            if options.address:
                exits.enter_context(exporting(follower, *options.address))
        except MachineError as error:
            if not options.argv:
                raise
            say(str(error))

        def finish() -> None:
            if result := follower.finish(has_crashed=server_has_crashed()):
                publish(result)

        store = exits.enter_context(open_store(options.storage, say))
        exits.callback(finish)
        exits.callback(machine.release)
        follower.run(store, is_over)


def main() -> None:
    """As a sidecar, follow the parent's child. Standard input brings the options, and then the server's end."""
    for number in (signal.SIGUSR1, signal.SIGUSR2):  # a batch system sends these to every process of a job
        signal.signal(number, signal.SIG_IGN)
    die_with(os.getppid())
    options, say = Options.model_validate(json.loads(sys.stdin.readline())), partial(send, "note")
    statuses: list[int] = []
    is_over = threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: is_over.set())  # systemd sends it to every process of a service

    def await_end() -> None:
        statuses.append(json.loads(sys.stdin.readline())["status"])
        is_over.set()

    def publish(result: "ServingResult") -> None:
        say(str(result))
        send("summary", result.summary())

    try:
        with Machine(say) as machine:
            drop_root()
            machine.pin_under(os.getppid())
            machine.note_busy_gpus()
            send("ready", None)
            threading.Thread(target=await_end, daemon=True).start()
            follow(machine, options, say, is_over.is_set, publish, lambda: any(map(has_crashed, statuses)))
    except AutotuneError as error:
        send("trouble", f"The server goes on untuned: {error}")
    os._exit(0)  # a thread may still be waiting for the server


if __name__ == "__main__":
    main()
