"""A store that loses nothing while its server is unavailable.

Meanwhile it works on an outbox: a local store of this process's own. Outboxes are copied to the server when it
answers again, by their owner or, if that has ended, by whoever next uses the same server from this home folder.
"""

import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from filelock import FileLock, Timeout
from optuna.storages import BaseStorage

from autotune import paths
from autotune.store.connect import exclusive
from autotune.store.records import Identity, digest_of
from autotune.store.store import StorageUnavailableError, Store, copy_study, create, explained
from autotune.store.study import Study

T = TypeVar("T")
_FIRST_WAIT_S, _LONGEST_WAIT_S = 2.0, 120.0


def _owner_lock(outbox: Path) -> FileLock:
    return FileLock(outbox.with_suffix(".owner"), timeout=0, thread_local=False)


@dataclass(frozen=True)
class _Outbox:
    """A local store that stands in for the server. Its lock keeps other processes from sending it meanwhile."""

    file: Path
    lock: FileLock
    store: Store


class DurableStore(Store):
    """A store that writes to a local outbox while its server is unavailable, and sends that later."""

    def __init__(self, url: str | None, say: Callable[[str], None]) -> None:
        self._say = say
        self._server: Store | None = None
        self._outbox: _Outbox | None = None
        self._opened: dict[str, Identity] = {}
        self._retry_s, self._wait_s = 0.0, _FIRST_WAIT_S
        super().__init__(url)

    def _connect(self) -> None:
        self._folder = paths.home() / "outbox" / digest_of(self.shown)[:16]
        self._current()

    def open(self, identity: Identity, name: str | None = None) -> Study:
        """Open a study, and remember it so that an outbox can hold it too."""
        self._opened[name or identity.study] = identity
        return super().open(identity, name)

    def send(self) -> bool:
        """Try to send the outboxes now. Return whether the server has everything."""
        self._retry_s = 0.0
        return self._current() is self._server

    def _do(self, action: Callable[[BaseStorage], T]) -> T:
        try:
            return self._current()._do(action)
        except StorageUnavailableError as outage:
            return self._use_outbox(outage)._do(action)

    @contextmanager
    def _exclusive(self, study: str) -> Iterator[None]:
        with ExitStack() as held:
            # Without the server no lock is needed, because nobody else sees our reservations.
            with suppress(StorageUnavailableError), explained(self.url):
                if self._server:
                    held.enter_context(exclusive(self.url, study))
            yield

    def _current(self) -> Store:
        """Return the store to use now: the server if it answers, and otherwise the outbox."""
        if self._server:
            return self._server
        if self._outbox and time.monotonic() < self._retry_s:
            return self._outbox.store
        try:
            server = Store(self.url)
            self._send_to(server)
        except StorageUnavailableError as outage:
            return self._use_outbox(outage)
        self._server, self._wait_s = server, _FIRST_WAIT_S
        return server

    def _use_outbox(self, outage: StorageUnavailableError) -> Store:
        self._server, self._retry_s = None, time.monotonic() + self._wait_s
        self._wait_s = min(_LONGEST_WAIT_S, 2 * self._wait_s)
        if not self._outbox:
            self._say(f"{outage} Until it is back, trials are kept in {self._folder}, and sent later.")
            self._folder.mkdir(parents=True, exist_ok=True)
            file = self._folder / f"{uuid.uuid4().hex}.db"
            lock = _owner_lock(file)
            lock.acquire()
            self._outbox = _Outbox(file, lock, Store(str(file)))
            for name, identity in self._opened.items():
                create(self._outbox.store._storage, identity, name)
        return self._outbox.store

    def _send_to(self, server: Store) -> None:
        """Copy our outbox, and those whose owners have ended, to the server, and delete them."""
        own, files = self._outbox, list(self._folder.glob("*.db"))
        if own and own.file in files:  # it goes last, so that it is still there if the server fails midway
            files.remove(own.file)
            files.append(own.file)
        for file in files:
            lock = own.lock if own and own.file == file else _owner_lock(file)
            with suppress(Timeout), lock:
                if file.exists():
                    outbox = Store(str(file))
                    sent = sum(copy_study(study, outbox, server) for study in outbox.studies())
                    self._say(f"Sent {sent} trials that were waiting for {self.shown}.")
                for path in (file, *self._folder.glob(f"{file.stem}.*")):
                    path.unlink(missing_ok=True)
        self._outbox = None
