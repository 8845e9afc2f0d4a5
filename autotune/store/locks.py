"""Lets the processes that share a store take turns."""

import time
import zlib
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from pathlib import Path

import sqlalchemy
from filelock import FileLock

from autotune.store.location import file_of

_POLL_S = 0.02


def connection_options(url: str) -> dict[str, int]:
    """Return the driver's own timeouts, after which a call that nobody waits for any more fails and is repeated."""
    if file_of(url):
        return {"timeout": 30}
    if url.startswith("postgresql+psycopg"):
        return {"connect_timeout": 5, "keepalives_idle": 30, "keepalives_interval": 10}
    return {"connect_timeout": 5}


def exclusive(url: str, purpose: str, wait_s: float) -> AbstractContextManager[bool]:
    """Hold a lock on the store, so that one process at a time runs the block. A dead holder releases it.

    A stopped holder does not, so after `wait_s` the block runs without the lock. It is told whether it has it.
    """
    if file := file_of(url):
        return _file_lock(file, wait_s)
    return _advisory_lock(url, purpose, wait_s) if url.startswith("postgresql") else nullcontext(True)


@contextmanager
def _file_lock(file: Path, wait_s: float) -> Iterator[bool]:
    lock = FileLock(f"{file}.turn", timeout=wait_s, mode=0o666, thread_local=False)
    with ExitStack() as held:
        try:
            held.enter_context(lock.acquire(poll_interval=_POLL_S))
        except OSError:  # which a timeout is too
            yield False
        else:
            yield True


@contextmanager
def _advisory_lock(url: str, purpose: str, wait_s: float) -> Iterator[bool]:
    engine = sqlalchemy.create_engine(url, poolclass=sqlalchemy.NullPool, connect_args=connection_options(url))
    attempt = sqlalchemy.select(sqlalchemy.func.pg_try_advisory_lock(zlib.crc32(purpose.encode())))
    with engine.connect().execution_options(isolation_level="AUTOCOMMIT") as connection:
        until_s = time.monotonic() + wait_s
        while not (is_held := bool(connection.scalar(attempt))) and time.monotonic() < until_s:
            time.sleep(_POLL_S)
        yield is_held
