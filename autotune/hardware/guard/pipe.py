"""The tuner's end of the pipes to a guard. No wait on them is unbounded."""

import json
import math
import os
import select
import signal
import subprocess
import sys
import threading
import time
import weakref
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import IO, Any

_WAKE_EVERY_S = 0.5
_EXIT_S = 2.0
_HURRIED_PATIENCE_S = 5.0  # after Ctrl-C, and at the deadline
_is_hurried = False
_pipe_ends: "weakref.WeakSet[IO[bytes]]" = weakref.WeakSet()


def _close_inherited_ends() -> None:
    """Let no forked child keep a guard from seeing its tuner's death. Under sudo, the pipe is the only sign of that."""
    for end in _pipe_ends:
        end.close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_close_inherited_ends)


def hurry() -> None:
    """Shorten every wait for a guard from now on, as Ctrl-C does. For a signal handler that must not raise."""
    global _is_hurried
    _is_hurried = True


def is_hurried() -> bool:
    """Tell whether `hurry` was called."""
    return _is_hurried


def _is_interrupted() -> bool:
    """Tell whether the main thread is cleaning up after Ctrl-C, or after a signal that ends the command."""
    handled: Any = sys._current_exceptions().get(threading.main_thread().ident or 0)
    error = handled[1] if isinstance(handled, tuple) else handled  # a tuple before Python 3.12
    while error and not isinstance(error, KeyboardInterrupt | SystemExit):
        error = error.__context__
    return _is_hurried or error is not None


class GuardPipe:
    """A guard's process, in a session of its own so that the terminal's signals do not reach it."""

    def __init__(self, command: Sequence[str], *, may_kill: bool) -> None:
        """Killing sudo would leave its guard alive, so that one is never killed."""
        # The guard inherits the mask, which protects it until it has got far enough to ignore these.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGUSR1, signal.SIGUSR2})
        try:
            self._process = subprocess.Popen(
                command, bufsize=0, stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True
            )
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        _pipe_ends.update(end for end in (self._process.stdin, self._process.stdout) if end)
        self.pid, self._may_kill = self._process.pid, may_kill
        self._received = b""
        self._hurried_s = 0.0
        """How long all answers together have been waited for since Ctrl-C or the deadline."""
        self.is_silent = False
        """Whether it once failed to answer in time. It is not waited for again."""

    def send(self, request: Mapping[str, object] | None) -> None:
        """Send a request, or with None the empty line that ends the guard: a forked child may hold the pipe open."""
        assert self._process.stdin
        line = "" if request is None else json.dumps(request)
        with suppress(OSError, ValueError):  # it has ended, as `receive` will find
            self._process.stdin.write(line.encode() + b"\n")

    def receive(self, patience_s: float, deadline_s: float = math.inf) -> dict[str, Any] | None:
        """Return the next answer, or None if the guard has ended or stays silent. One that is stopped is woken.

        The time is counted in short waits, so that none passes while this process is suspended too. Ctrl-C and the
        monotonic deadline cut the wait short.
        """
        assert self._process.stdout
        if self._process.stdout.closed:
            return None
        poll, waited_s = select.poll(), 0.0
        poll.register(self._process.stdout, select.POLLIN)
        while b"\n" not in self._received:
            if self.is_silent:
                return None
            if not poll.poll(1e3 * _WAKE_EVERY_S):
                waited_s += _WAKE_EVERY_S
                is_in_a_hurry = time.monotonic() >= deadline_s or _is_interrupted()
                self._hurried_s += _WAKE_EVERY_S * is_in_a_hurry
                if waited_s >= patience_s:
                    self.is_silent = True
                elif is_in_a_hurry and max(waited_s, self._hurried_s) >= _HURRIED_PATIENCE_S:
                    self.is_silent = True
                    self._may_kill = False  # it may only be slow, and restores by itself once the pipe is closed
                with suppress(OSError):
                    self._process.send_signal(signal.SIGCONT)
            elif data := os.read(self._process.stdout.fileno(), 1 << 16):
                self._received += data
            else:
                return None
        line, _, self._received = self._received.partition(b"\n")
        try:
            return dict(json.loads(line))
        except (ValueError, TypeError):
            return None

    def close(self) -> bool:
        """Close the pipes, kill a guard that is silent, and tell whether it has ended."""
        assert self._process.stdin and self._process.stdout
        self._process.stdin.close()
        self._process.stdout.close()
        if self.is_silent:
            if not self._may_kill:
                return self._process.poll() is not None
            with suppress(OSError):
                self._process.kill()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(_EXIT_S)
        return self._process.returncode is not None
