"""Connects the tasks of one distributed job.

Task 0 makes a secret for the job, and leaves it with its address in a file that only the user can read, in the home
folder that the nodes share. Both ends of a connection prove that they know it. Messages are JSON, never pickles.
"""

import json
import math
import os
import queue
import secrets
import socket
import struct
import threading
import time
from collections import deque
from contextlib import suppress
from multiprocessing import AuthenticationError
from multiprocessing.connection import Connection, answer_challenge, deliver_challenge
from pathlib import Path
from typing import TypeVar

from pydantic import ValidationError

from autotune import paths
from autotune.distributed.launcher import Task
from autotune.distributed.messages import Heartbeat, Message, parse_message
from autotune.errors import MachineError
from autotune.store.records import digest_of

MEETING_S = 120.0
"""The longest wait for another task to connect, or to take one step of setting up."""
_SILENCE_S = 15.0
_STALL_S = 5.0
_LONGEST_MESSAGE = 1 << 20
M = TypeVar("M", bound=Message)


def _socket_of(connection: Connection) -> socket.socket:
    return socket.socket(fileno=os.dup(connection.fileno()))


def _limit_waits(connection: Connection, *, receiving_s: float) -> None:
    """Make a write that stalls raise OSError, and a read too unless its limit is 0. Connection has no such option."""
    with _socket_of(connection) as duplicate:
        for option, limit_s in ((socket.SO_SNDTIMEO, _STALL_S), (socket.SO_RCVTIMEO, receiving_s)):
            duplicate.setsockopt(socket.SOL_SOCKET, option, struct.pack("ll", *divmod(round(limit_s * 1e6), 10**6)))


class Link:
    """A connection to another task, which carries typed messages and notices when that task is lost."""

    def __init__(self, connection: Connection, rank: int) -> None:
        self.rank = rank
        """The rank of the task at the other end."""
        self._connection, self._sending = connection, threading.Lock()
        _limit_waits(connection, receiving_s=0)  # `check` minds the silence
        self._inbox: deque[Message] = deque()
        self._heard_s = time.monotonic()
        self._lost = self._unreadable = False
        self._closed = threading.Event()
        for work in (self._read, self._send_heartbeats):
            threading.Thread(target=work, daemon=True).start()

    def send(self, message: Message) -> None:
        """Send a message. A lost task raises nothing here, but in `check`."""
        with self._sending:
            try:
                self._connection.send_bytes(message.model_dump_json().encode())
            except OSError:
                self.close()  # a part of the message may have gone, so nothing can follow it

    def receive(self, *expected: type[M]) -> M | None:
        """Return the next message, which must be of an expected type, or None if none has arrived."""
        if not self._inbox:
            return None
        message = self._inbox.popleft()
        if not isinstance(message, expected):
            raise self._misunderstood()
        return message

    def wait(self, expected: type[M], deadline_s: float = math.inf) -> M:
        """Wait for the next message, which must be of the expected type, while the other task is alive."""
        while (message := self.receive(expected)) is None:
            self.check()
            if time.monotonic() > deadline_s:
                raise MachineError(f"Task {self.rank} did not get ready in time. Its output says what holds it up.")
            time.sleep(0.01)
        return message

    def check(self) -> None:
        """Raise if the other task is lost, once all of its messages have been taken."""
        if self._inbox:
            return
        if self._unreadable:
            raise self._misunderstood()
        if self._lost or time.monotonic() - self._heard_s > _SILENCE_S:
            raise MachineError(f"Task {self.rank} was lost, so every task restores its settings. Its output says why.")

    def close(self) -> None:
        """End the connection, which the other task sees as our loss."""
        self._closed.set()
        with suppress(OSError), _socket_of(self._connection) as duplicate:
            duplicate.shutdown(socket.SHUT_RDWR)

    def _misunderstood(self) -> MachineError:
        return MachineError(f"Task {self.rank} sent an unexpected message. Run one version of autotune on all nodes.")

    def _read(self) -> None:
        try:
            while True:
                message = parse_message(self._connection.recv_bytes(_LONGEST_MESSAGE))
                self._heard_s = time.monotonic()
                if not isinstance(message, Heartbeat):
                    self._inbox.append(message)
        except ValidationError:
            self._unreadable = True
        except (OSError, EOFError, ValueError):
            self._lost = True

    def _send_heartbeats(self) -> None:
        while not self._closed.wait(1):
            self.send(Heartbeat())


def _meeting_file(task: Task) -> Path:
    return paths.home() / "meetings" / f"{digest_of(task.job)[:16]}.json"


def _admit(peer: socket.socket, secret: bytes, admitted: "queue.SimpleQueue[Link]") -> None:
    connection = Connection(peer.detach())
    try:
        _limit_waits(connection, receiving_s=_STALL_S)
        deliver_challenge(connection, secret)
        answer_challenge(connection, secret)
        admitted.put(Link(connection, int(connection.recv_bytes(16))))
    except (AuthenticationError, AssertionError, OSError, EOFError, ValueError):
        connection.close()


def gather(task: Task, deadline_s: float = math.inf) -> list[Link]:
    """As task 0, wait until all other tasks have connected. Return their links, by rank."""
    address = os.environ.get("AUTOTUNE_ADDRESS") or socket.gethostname()
    secret, file = secrets.token_hex(32), _meeting_file(task)
    admitted: queue.SimpleQueue[Link] = queue.SimpleQueue()
    deadline_s = min(deadline_s, time.monotonic() + MEETING_S)
    try:
        with socket.create_server((address, 0)) as listener:
            listener.settimeout(0.05)
            file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            paths.write_atomically(file, json.dumps([address, listener.getsockname()[1], secret]), private=True)
            while admitted.qsize() < task.count - 1 and time.monotonic() < deadline_s:
                with suppress(TimeoutError):
                    peer, _ = listener.accept()
                    threading.Thread(target=_admit, args=(peer, secret.encode(), admitted), daemon=True).start()
    except OSError as error:
        raise MachineError(
            f"Task 0 cannot listen on {address} ({error}). Name its address in AUTOTUNE_ADDRESS."
        ) from None
    finally:
        file.unlink(missing_ok=True)
    links = sorted((admitted.get() for _ in range(admitted.qsize())), key=lambda link: link.rank)
    if len(links) < task.count - 1:
        for link in links:
            link.close()
        raise MachineError(f"Only {len(links) + 1} of {task.count} tasks met in time. They must share AUTOTUNE_HOME.")
    return links


def join(task: Task, deadline_s: float = math.inf) -> Link:
    """Connect to task 0, waiting until it listens."""
    deadline_s = min(deadline_s, time.monotonic() + MEETING_S)
    while time.monotonic() < deadline_s:
        with suppress(OSError, EOFError, ValueError, AuthenticationError, AssertionError):  # not there yet, or stale
            address, port, secret = json.loads(_meeting_file(task).read_bytes())
            peer = socket.create_connection((address, port), timeout=_STALL_S)
            peer.settimeout(None)
            connection = Connection(peer.detach())
            _limit_waits(connection, receiving_s=_STALL_S)
            answer_challenge(connection, secret.encode())
            deliver_challenge(connection, secret.encode())
            connection.send_bytes(str(task.rank).encode())
            return Link(connection, 0)
        time.sleep(0.1)
    raise MachineError("Task 0 could not be reached. The tasks must share AUTOTUNE_HOME, and reach AUTOTUNE_ADDRESS.")
