"""Listens to the probes in a job's processes, from a thread, so that a busy tuner never holds the job up."""

import itertools
import json
import os
import shutil
import socket
import tempfile
import threading
import time
from collections import deque
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from autotune import probe

_BOOT = Path(probe.__file__).parent / "boot"

NAMED_SOURCES = ("progress", "line", "step")
"""The sources that the user names: a number or the lines that --progress finds, and markers."""
CALL_SOURCES = ("call", "backward", "forward")
"""A framework's compiled functions and optimizer steps; PyTorch's backward passes; its forward passes."""
OUTPUT_SOURCES = ("output", "unnamed output")
"""A bar or a number after a word such as "step"; any other number that rises."""
STEP_SOURCES = (*NAMED_SOURCES, *CALL_SOURCES, *OUTPUT_SOURCES)
"""The kinds of event that tell of a step, in order of preference."""


class Event(NamedTuple):
    """One thing that a job's process reported, such as a step, with its time on the monotonic clock."""

    process: int
    kind: str
    at_s: float
    detail: Any


def with_probe(env: Mapping[str, str], address: str) -> dict[str, str]:
    """Return an environment in which every Python starts the probe, and reports to this address."""
    path = os.pathsep.join(filter(None, [str(_BOOT), env.get("PYTHONPATH")]))
    return {**env, probe.ADDRESS_VARIABLE: address, "PYTHONPATH": path}


def listen_privately(listener: socket.socket) -> Path:
    """Have a socket listen in a new folder that only this user can enter, and return its address."""
    short = len(tempfile.gettempdir()) < 70  # a socket's path holds 107 bytes
    address = Path(tempfile.mkdtemp(prefix="autotune-", dir=None if short else "/tmp")) / "probe"
    listener.bind(str(address))
    listener.listen(256)
    return address


class ProbeListener:
    """Collects the events of all of a job's probes."""

    def __init__(self) -> None:
        self.events: deque[Event] = deque(maxlen=200_000)
        self._readers: list[threading.Thread] = []
        self._numbers = itertools.count(1)
        self._listener: socket.socket | None = None

    def listen(self) -> str:
        """Start accepting probes, and return the address for the job's environment."""
        self._listener = socket.socket(socket.AF_UNIX)
        self._address = listen_privately(self._listener)
        self.accept_on(self._listener)
        return str(self._address)

    def accept_on(self, listener: socket.socket) -> None:
        """Follow each probe that connects to a listening socket."""
        threading.Thread(target=self._accept, args=(listener,), daemon=True).start()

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
        deadline_s = time.monotonic() + 1
        for reader in self._readers:
            reader.join(max(0, deadline_s - time.monotonic()))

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
