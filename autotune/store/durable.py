"""A store that loses nothing while its server is away.

Meanwhile it works on an outbox: a local store of this process's own. Outboxes are copied to the server when it
answers again, by their owner or, if that has ended, by whoever next uses the same server from this home folder.
"""

import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import TypeVar

from filelock import FileLock, Timeout
from optuna.storages import BaseStorage

from autotune import paths
from autotune.store.connect import turn
from autotune.store.records import Identity, digest_of
from autotune.store.store import StorageUnavailableError, Store, copy_study, create, explained
from autotune.store.study import Study

T = TypeVar("T")
_FIRST_WAIT_S, _LONGEST_WAIT_S = 2.0, 120.0


def _owner_lock(outbox: Path) -> FileLock:
    return FileLock(outbox.with_suffix(".owner"), timeout=0, thread_local=False)


class DurableStore(Store):
    def __init__(self, url: str | None, say: Callable[[str], None]) -> None:
        self._say = say
        self._server: Store | None = None
        self._outbox: tuple[Path, FileLock, Store] | None = None
        self._opened: dict[str, Identity] = {}
        self._retry_s, self._wait_s = 0.0, _FIRST_WAIT_S
        super().__init__(url)

    def _connect(self) -> None:
        self._folder = paths.home() / "outbox" / digest_of(self.shown)[:16]
        self._current()

    def open(self, identity: Identity, name: str | None = None) -> Study:
        self._opened[name or identity.study] = identity
        return super().open(identity, name)

    def send(self) -> bool:
        """Tries the server now. Returns whether it has everything."""
        self._retry_s = 0.0
        return self._current() is self._server

    def _do(self, action: Callable[[BaseStorage], T]) -> T:
        try:
            return self._current()._do(action)
        except StorageUnavailableError as away:
            return self._leave(away)._do(action)

    @contextmanager
    def _turn(self, study: str) -> Iterator[None]:
        with ExitStack() as held:
            with (
                suppress(StorageUnavailableError),
                explained(self.url),
            ):  # without the server, nobody else sees our claims anyway
                if self._server:
                    held.enter_context(turn(self.url, study))
            yield

    def _current(self) -> Store:
        if self._server:
            return self._server
        if self._outbox and time.monotonic() < self._retry_s:
            return self._outbox[2]
        try:
            self._send_to(server := Store(self.url))
        except StorageUnavailableError as away:
            return self._leave(away)
        self._server, self._wait_s = server, _FIRST_WAIT_S
        return server

    def _leave(self, away: StorageUnavailableError) -> Store:
        self._server, self._retry_s = None, time.monotonic() + self._wait_s
        self._wait_s = min(_LONGEST_WAIT_S, 2 * self._wait_s)
        if not self._outbox:
            self._say(f"{away} Until it is back, trials are kept in {self._folder}, and sent later.")
            self._folder.mkdir(parents=True, exist_ok=True)
            (lock := _owner_lock(file := self._folder / f"{uuid.uuid4().hex}.db")).acquire()
            self._outbox = file, lock, Store(str(file))
            for name, identity in self._opened.items():
                create(self._outbox[2]._storage, identity, name)
        return self._outbox[2]

    def _send_to(self, server: Store) -> None:
        for file in sorted(self._folder.glob("*.db"), key=lambda path: bool(self._outbox and path == self._outbox[0])):
            own = self._outbox if self._outbox and self._outbox[0] == file else None
            with suppress(Timeout), own[1] if own else _owner_lock(file):
                if file.exists():
                    outbox = Store(str(file))
                    sent = sum(copy_study(study, outbox, server) for study in outbox.studies())
                    self._say(f"Sent {sent} trials that were waiting for {self.shown}.")
                for path in (file, *self._folder.glob(f"{file.stem}.*")):
                    path.unlink(missing_ok=True)
        self._outbox = None
