"""The tuner's end of the pipes to a guard. No wait on them is unbounded."""

import json
import os
import select
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

_WAKE_EVERY_S = 0.5
_EXIT_S = 2.0
_INTERRUPTED_PATIENCE_S = 5.0


def _is_interrupted() -> bool:
    """Tell whether this thread is cleaning up after Ctrl-C, or after a signal that ends the command."""
    error = sys.exception()
    while error and not isinstance(error, KeyboardInterrupt | SystemExit):
        error = error.__context__
    return error is not None


class GuardPipe:
    """A guard's process, in a session of its own so that the terminal's signals do not reach it."""

    def __init__(self, command: Sequence[str], *, may_kill: bool) -> None:
        """Killing sudo would leave its guard alive, so that one is never killed."""
        self._process = subprocess.Popen(
            command, bufsize=0, stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True
        )
        self.pid, self._may_kill = self._process.pid, may_kill
        self._received = b""
        self.is_silent = False
        """Whether it once failed to answer in time. It is not waited for again."""

    def send(self, request: Mapping[str, object] | None) -> None:
        """Send a request, or with None the empty line that ends the guard: a forked child may hold the pipe open."""
        assert self._process.stdin
        line = "" if request is None else json.dumps(request)
        with suppress(OSError, ValueError):  # it has ended, as `receive` will find
            self._process.stdin.write(line.encode() + b"\n")

    def receive(self, patience_s: float) -> dict[str, Any] | None:
        """Return the next answer, or None if the guard has ended or stays silent. One that is stopped is woken.

        The time is counted in short waits, so that none passes while this process is suspended too.
        """
        assert self._process.stdout
        if self._process.stdout.closed:
            return None
        if _is_interrupted() and not self.is_silent:
            patience_s = min(patience_s, _INTERRUPTED_PATIENCE_S)
            self._may_kill = False  # it may only be slow, and restores by itself once the pipe is closed
        poll = select.poll()
        poll.register(self._process.stdout, select.POLLIN)
        while b"\n" not in self._received:
            if self.is_silent:
                return None
            if not poll.poll(1e3 * _WAKE_EVERY_S):
                patience_s -= _WAKE_EVERY_S
                self.is_silent = patience_s <= 0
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
        if self.is_silent and self._may_kill:
            with suppress(OSError):
                self._process.kill()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(_EXIT_S)
        return self._process.returncode is not None
