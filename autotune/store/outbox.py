"""Keeps writes on the local disk until their store has them.

An outbox is a file of JSON lines, which exists only while a write is waiting. Its owner holds a lock on it. Once that
has ended, the next process to open the same store from this home folder sends the file.
"""

import json
import os
import threading
import uuid
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from filelock import FileLock

from autotune import paths
from autotune.record import Record
from autotune.store.backend import Say
from autotune.store.records import Identity, Trial, digest_of

RELEASED_SUFFIX = ".db"
"""Version 0.1.0 kept each outbox as an SQLite store."""
_SUFFIX = ".jsonl"


class Write(Record):
    """A trial or an attribute for a study. It carries the study's identity, so that it depends on no other write."""

    study: str
    identity: Identity
    trial: Trial | None = None
    value: float | None = None
    """Of the trial's objective."""
    attribute: str | None = None
    document: Any = None
    """The attribute's content."""


def folder_of(shown_url: str) -> Path:
    """Return the folder of a store's outboxes."""
    return paths.home() / "outbox" / digest_of(shown_url)[:16]


def _lock(file: Path) -> FileLock:
    lock = FileLock(file.with_suffix(".owner"), timeout=0, thread_local=False)
    lock.acquire()
    return lock


def _unlock(lock: FileLock) -> None:
    with suppress(OSError):
        os.unlink(lock.lock_file)
    lock.release()


class Outbox:
    """The writes of this process that the store does not have yet, oldest first. Any thread may use it."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.trouble: OSError | None = None
        """Why some of the waiting writes are only in memory."""
        self._writes: list[Write] = []
        self._mutex = threading.Lock()
        self._held: tuple[Path, FileLock] | None = None

    @property
    def waiting(self) -> list[Write]:
        """The writes, oldest first."""
        with self._mutex:
            return list(self._writes)

    def add(self, write: Write) -> None:
        """Keep a write until `remove_oldest` reaches it."""
        with self._mutex:
            self._writes.append(write)
            try:
                with self._file().open("a", encoding="utf-8") as file:
                    file.write(f"\n{json.dumps(write.as_json())}\n")  # on a line of its own even after a torn one
                    file.flush()
                    os.fsync(file.fileno())
            except OSError as error:
                self.trouble = error

    def remove_oldest(self, count: int) -> None:
        """Forget the oldest writes, which the store now has. The file goes with the last one."""
        with self._mutex:
            del self._writes[:count]
            if not self._writes:
                self.trouble = None
                if self._held:
                    with suppress(OSError):
                        self._held[0].unlink()
                self._let_go()

    def abandon(self) -> None:
        """Leave what is still waiting to the next process that opens the store."""
        with self._mutex:
            self._writes.clear()
            self._let_go()

    def _file(self) -> Path:
        if not self._held:
            self.folder.mkdir(parents=True, exist_ok=True)
            file = self.folder / f"{uuid.uuid4().hex}{_SUFFIX}"
            self._held = file, _lock(file)
        return self._held[0]

    def _let_go(self) -> None:
        if self._held:
            _unlock(self._held[1])
        self._held = None


def abandoned(folder: Path) -> Iterator[Path]:
    """Yield the outboxes whose owners have ended, holding the lock of each meanwhile."""
    for file in [*folder.glob(f"*{RELEASED_SUFFIX}"), *folder.glob(f"*{_SUFFIX}")]:
        try:
            lock = _lock(file)
        except OSError:  # its owner lives, or the folder is read-only
            continue
        try:
            if file.exists():
                yield file
        finally:
            _unlock(lock)


def read_writes(file: Path) -> tuple[list[Write], int]:
    """Return the writes in an outbox, and the number of its lines that are damaged."""
    lines = [line for line in file.read_bytes().splitlines() if line]
    writes = []
    for line in lines:
        with suppress(ValueError, RecursionError):
            writes.append(Write.model_validate(json.loads(line)))
    return writes, len(lines) - len(writes)


def set_aside(file: Path, loss: str, say: Say) -> None:
    """Keep a damaged outbox under a name that no later process tries to send."""
    aside = file.rename(f"{file}.damaged")
    say(f"An outbox is damaged: {loss}. It is set aside as {aside}.")


def discard(file: Path) -> None:
    """Delete an outbox that has been sent."""
    file.unlink()
    Path(f"{file}.turn").unlink(missing_ok=True)
