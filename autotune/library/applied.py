"""`autotune.applied`, which holds a recommended setting for a block of code."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from autotune.distributed.launcher import place_of
from autotune.errors import AutotuneError
from autotune.library.messages import is_tuned_from_outside
from autotune.library.trouble import Trouble, say
from autotune.runners.machine import Machine
from autotune.store.recommendation import Recommendation
from autotune.tuner.hold import holding


@contextmanager
def applied(recommendation: Recommendation | str | os.PathLike[str], *, strict: bool = False) -> Iterator[None]:
    """Hold a recommended setting for the block, and restore the old one after it.

    Args:
        recommendation: A result of `autotune.tune`, or the path of a saved one.
        strict: Raise `AutotuneError` if the setting cannot be held. By default there is one warning.

    Example:
        with autotune.applied("best.json"):
            train()
    """
    trouble, exits = Trouble(strict), ExitStack()
    try:
        if not isinstance(recommendation, Recommendation):
            recommendation = Recommendation.load(recommendation)
        if (recommendation.whole_setting or recommendation.regions) and not is_tuned_from_outside():
            with ExitStack() as entering:
                machine = entering.enter_context(Machine(say))
                entering.enter_context(holding(machine, recommendation, trouble.report, place_of()))
                exits = entering.pop_all()
    except AutotuneError as error:
        trouble.report(error)
    trouble.raise_pending()
    pid = os.getpid()
    try:
        yield
    finally:
        try:
            if os.getpid() == pid:  # a forked child leaves the block too
                exits.close()
        except AutotuneError as error:
            trouble.report(error)
    trouble.raise_pending()
