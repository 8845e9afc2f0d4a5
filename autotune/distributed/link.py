"""The channel between the tasks of one distributed job.

Task 0 makes a secret for the job, and leaves it with its address in a file that only the user can read, in the home
folder that the nodes share. Both ends of a connection prove that they know it. Messages are JSON, never pickles.
"""

import json
import os
import queue
import secrets
import socket
import threading
import time
from collections import deque
from contextlib import suppress
from multiprocessing import AuthenticationError
from multiprocessing.connection import Connection, answer_challenge, deliver_challenge
from pathlib import Path
from typing import Any

from autotune import paths
from autotune.distributed.launcher import Task
from autotune.errors import MachineError
from autotune.store.records import digest_of

_MEETING_S = 120.0
_SILENCE_S = 15.0
_LONGEST_MESSAGE = 1 << 20


class Link:
    def __init__(self, connection: Connection, rank: int) -> None:
        self.rank = rank
        """Of the task at the other end."""
        self._connection, self._turn = connection, threading.Lock()
        self._inbox: deque[dict[str, Any]] = deque()
        self._heard_s, self._lost = time.monotonic(), False
        self._closed = threading.Event()
        for work in (self._read, self._beat):
            threading.Thread(target=work, daemon=True).start()

    def send(self, message: dict[str, Any]) -> None:
        with self._turn, suppress(OSError):  # the loss shows in `check`
            self._connection.send_bytes(json.dumps(message).encode())

    def receive(self) -> dict[str, Any] | None:
        return self._inbox.popleft() if self._inbox else None

    def wait(self) -> dict[str, Any]:
        while (message := self.receive()) is None:
            self.check()
            time.sleep(0.01)
        return message

    def check(self) -> None:
        if not self._inbox and (self._lost or time.monotonic() - self._heard_s > _SILENCE_S):
            raise MachineError(f"Task {self.rank} was lost, so every task restores its settings. Its output says why.")

    def close(self) -> None:
        self._closed.set()
        with self._turn, suppress(OSError), socket.socket(fileno=os.dup(self._connection.fileno())) as twin:
            twin.shutdown(socket.SHUT_RDWR)

    def _read(self) -> None:
        with suppress(OSError, EOFError, ValueError):
            while True:
                message, self._heard_s = json.loads(self._connection.recv_bytes(_LONGEST_MESSAGE)), time.monotonic()
                self._inbox.extend([message] if message else [])
        self._lost = True

    def _beat(self) -> None:
        while not self._closed.wait(1):
            self.send({})


def _meeting_file(task: Task) -> Path:
    return paths.home() / "meetings" / f"{digest_of(task.job)[:16]}.json"


def _admit(peer: socket.socket, secret: bytes, admitted: "queue.SimpleQueue[Link]") -> None:
    connection = Connection(peer.detach())
    try:
        deliver_challenge(connection, secret)
        answer_challenge(connection, secret)
        admitted.put(Link(connection, int(connection.recv_bytes(16))))
    except (AuthenticationError, AssertionError, OSError, EOFError, ValueError):
        connection.close()


def gather(task: Task) -> list[Link]:
    """Task 0 waits for all the others, and then stops listening."""
    address, secret, file = (
        os.environ.get("AUTOTUNE_ADDRESS") or socket.gethostname(),
        secrets.token_hex(32),
        _meeting_file(task),
    )
    admitted: queue.SimpleQueue[Link] = queue.SimpleQueue()
    deadline_s = time.monotonic() + _MEETING_S
    try:
        with socket.create_server((address, 0)) as listener:
            listener.settimeout(0.05)
            file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            paths.write_atomically(file, json.dumps([address, listener.getsockname()[1], secret]), private=True)
            while admitted.qsize() < task.count - 1 and time.monotonic() < deadline_s:
                with suppress(TimeoutError):
                    threading.Thread(
                        target=_admit, args=(listener.accept()[0], secret.encode(), admitted), daemon=True
                    ).start()
    except OSError as error:
        raise MachineError(
            f"Task 0 cannot listen on {address} ({error}). Name its address in AUTOTUNE_ADDRESS."
        ) from None
    finally:
        file.unlink(missing_ok=True)
    if admitted.qsize() < task.count - 1:
        raise MachineError(f"Only {admitted.qsize() + 1} of {task.count} tasks met. They must share AUTOTUNE_HOME.")
    return sorted((admitted.get() for _ in range(task.count - 1)), key=lambda link: link.rank)


def join(task: Task) -> Link:
    deadline_s = time.monotonic() + _MEETING_S
    while time.monotonic() < deadline_s:
        with suppress(OSError, EOFError, ValueError, AuthenticationError, AssertionError):  # not there yet, or stale
            address, port, secret = json.loads(_meeting_file(task).read_bytes())
            peer = socket.create_connection((address, port), timeout=5)
            peer.settimeout(None)
            if (connection := Connection(peer.detach())).poll(5):
                answer_challenge(connection, secret.encode())
                deliver_challenge(connection, secret.encode())
                connection.send_bytes(str(task.rank).encode())
                return Link(connection, 0)
        time.sleep(0.1)
    raise MachineError("Task 0 could not be reached. The tasks must share AUTOTUNE_HOME, and reach AUTOTUNE_ADDRESS.")
