"""Uses a recommendation on this machine."""

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from autotune.errors import AutotuneError, InputError, MachineError
from autotune.hardware.guard.client import LAPSED
from autotune.search.site import Site
from autotune.store.recommendation import Recommendation

_BEAT_S = 1.0


def claim_for(site: Site, recommendation: Recommendation) -> None:
    """Raises unless the whole setting is meant for this hardware and can be set."""
    theirs, ours = recommendation.hardware, site.hardware
    for part in sorted(theirs.keys() | ours.keys(), reverse=True):
        if theirs.get(part) != ours.get(part):
            difference = f"its {part} is {theirs.get(part, 'absent')}, and here it is {ours.get(part, 'absent')}"
            raise InputError(f"The recommendation is for other hardware: {difference}. Tune on this machine.")
    for name, value in recommendation.setting.items():
        if name not in site.ranges:
            raise MachineError(f"{name} is not available: {site.missing.get(name, 'see `autotune doctor`.')}")
        site.ranges[name].check(name, value)
    for name, reason in site.claim(recommendation.setting).items():
        raise MachineError(f"{name} cannot be set: {reason}")


@contextmanager
def holding(site: Site, recommendation: Recommendation, on_loss: Callable[[object], None]) -> Iterator[None]:
    """Keeps the lease alive from a thread. `cpu_cores` applies to this process and its children."""
    claim_for(site, recommendation)
    site.pin_under(os.getpid())
    site.apply(recommendation.setting)
    leaving = threading.Event()

    def keep() -> None:
        try:
            while not leaving.wait(_BEAT_S):
                if (lost := site.beat()) == LAPSED:  # the process was suspended
                    site.apply(recommendation.setting)
                elif lost:
                    site.apply({})
                    raise MachineError(f"The setting is given up: {lost}.")
        except AutotuneError as error:
            on_loss(error)
            site.release(quietly=True)

    keeper = threading.Thread(target=keep, name="autotune-lease", daemon=True)
    keeper.start()
    try:
        yield
    finally:
        leaving.set()
        keeper.join()
