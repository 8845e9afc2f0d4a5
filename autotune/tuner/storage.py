"""Opens the store for anything that measures, so that a store that is away costs it neither time nor trials."""

import math
from collections.abc import Iterator
from contextlib import contextmanager

from autotune.errors import InputError
from autotune.runners.machine import Say
from autotune.store.connect import is_sqlite_on_network
from autotune.store.durable import DurableStore
from autotune.store.location import resolve
from autotune.store.store import Store

_INSTEAD = "Use PostgreSQL, or a journal file: --storage studies.journal"


@contextmanager
def open_store(url: str | None, say: Say, *, many_nodes: bool = False, deadline_s: float = math.inf) -> Iterator[Store]:
    """Open the store with its outbox, and try once more at the end to send what is waiting there.

    Waits for it shrink towards `deadline_s`, on the monotonic clock, down to a second.
    """
    url = resolve(url)
    if many_nodes and url.startswith("sqlite"):
        raise InputError(f"Replicas cannot share an SQLite store, which they would corrupt. {_INSTEAD}")
    if is_sqlite_on_network(url):
        say(f"Warning: the store is SQLite on a network file system, where two hosts can corrupt it. {_INSTEAD}")
    store = DurableStore(url, say, deadline_s=deadline_s, takes_turns=many_nodes)
    try:
        yield store
    except BaseException:
        store.close(hurry=True)
        raise
    store.close()
