"""Listens to the probes in a job's processes, from a thread, so that a busy tuner never holds the job up."""

import itertools
import json
import shutil
import socket
import tempfile
import threading
from collections import deque
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple


class Event(NamedTuple):
    """One thing that a job's process reported, such as a step, with its time on the monotonic clock."""

    process: int
    kind: str
    at_s: float
    detail: Any


def private_socket() -> tuple[socket.socket, Path]:
    """Open a listening socket in a new folder that only this user can enter. Return it with its address."""
    short = len(tempfile.gettempdir()) < 70  # a socket's path holds 107 bytes
    address = Path(tempfile.mkdtemp(prefix="autotune-", dir=None if short else "/tmp")) / "probe"
    listener = socket.socket(socket.AF_UNIX)
    listener.bind(str(address))
    listener.listen(256)
    return listener, address


class ProbeListener:
    """Collects the events of all of a job's probes."""

    def __init__(self) -> None:
        self.events: deque[Event] = deque(maxlen=200_000)
        self._readers: list[threading.Thread] = []
        self._numbers = itertools.count(1)
        self._listener: socket.socket | None = None

    def listen(self) -> str:
        """Start accepting probes, and return the address for the job's environment."""
        self._listener, self._address = private_socket()
        threading.Thread(target=self._accept, args=(self._listener,), daemon=True).start()
        return str(self._address)

    def follow(self, connection: socket.socket) -> None:
        """Read one probe's events from a connection, in the background."""
        reader = threading.Thread(target=self._read, args=(connection, next(self._numbers)), daemon=True)
        reader.start()
        self._readers = [*(other for other in self._readers if other.is_alive()), reader]

    def drain(self) -> list[Event]:
        """Return the events since the last call."""
        return [self.events.popleft() for _ in range(len(self.events))]

    def wait_for_readers(self) -> None:
        """After the job's end, wait briefly until its last events have been read."""
        for reader in self._readers:
            reader.join(1)

    def close(self) -> None:
        """Stop accepting probes, and remove the socket."""
        if self._listener:
            with self._listener, suppress(OSError):
                self._listener.shutdown(socket.SHUT_RDWR)
            shutil.rmtree(self._address.parent, ignore_errors=True)

    def _accept(self, listener: socket.socket) -> None:
        with suppress(OSError):
            while True:
                self.follow(listener.accept()[0])

    def _read(self, connection: socket.socket, process: int) -> None:
        with connection, connection.makefile("rb") as lines, suppress(OSError, ValueError, TypeError):
            for line in lines:
                self.events.extend(Event(process, *event) for event in json.loads(line))
