"""Passes our signals on to a job, each exactly once."""

import os
import select
import signal
import subprocess
import sys
import time
from contextlib import suppress

ENDINGS = {signal.SIGINT, signal.SIGTERM, signal.SIGHUP}
STOPS = {signal.SIGTSTP, signal.SIGTTIN, signal.SIGTTOU}
_CRASHES = (signal.SIGABRT, signal.SIGSEGV, signal.SIGBUS, signal.SIGILL, signal.SIGFPE)
_NEVER_PASSED_ON = {
    *(signal.SIGKILL, signal.SIGSTOP, signal.SIGCHLD),
    *(signal.SIGSEGV, signal.SIGBUS, signal.SIGFPE, signal.SIGILL),  # a handler would meet our own fault for ever
}
_INHERITABLE = (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2)
_SENDER_S = 0.05  # for a sender that goes through a job's processes one by one, as Slurm and systemd do
_BYSTANDER = """
import os, signal
while os.read(0, 1):
    os.write(1, bytes([0, *(signal.sigwait([number]) for number in signal.sigpending())]))
"""


def passed_on() -> list[int]:
    """List the signals that are the job's, leaving out those that we ignore."""
    numbers = signal.valid_signals() - _NEVER_PASSED_ON
    return sorted(number for number in numbers if signal.getsignal(number) not in (signal.SIG_IGN, None))


def ignored_by_inheritance() -> list[int]:
    """List the signals that whoever started us has set to be ignored, as nohup and a script's `&` do."""
    return [number for number in _INHERITABLE if signal.getsignal(number) == signal.SIG_IGN]


class Bystander:
    """An idle process beside the job, which tells a signal to us alone from one that reached the job as well.

    The kernel does not say whether a signal was sent to a process, to its group, or to all of a batch job.
    """

    def __init__(self, *, in_our_group: bool) -> None:
        self._process: subprocess.Popen[bytes] | None = None
        self._early: set[int] = set()
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())  # it inherits this
        try:
            with suppress(OSError):  # without it, a signal may come twice
                self._process = subprocess.Popen(
                    [sys.executable, "-ISc", _BYSTANDER],
                    bufsize=0,
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    stderr=subprocess.DEVNULL,
                    start_new_session=not in_our_group,
                )
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def wait_for_sender(self) -> None:
        """Give the sender of a signal the time to reach every process that it means."""
        time.sleep(_SENDER_S)

    def for_us_alone(self, received: set[int]) -> set[int]:
        """Return those of the signals just received that the bystander did not get."""
        shared = self._early | self._ask()
        self._early = shared - received - self._early  # ours of these is still on its way
        return received - shared

    def close(self) -> None:
        """End the process."""
        if self._process:
            with self._process:
                self._process.kill()

    def _ask(self) -> set[int]:
        if self._process and self._process.stdin and self._process.stdout:
            with suppress(OSError):
                self._process.stdin.write(b"?")
                if select.select([self._process.stdout], [], [], 1)[0]:
                    return set(os.read(self._process.stdout.fileno(), 256)) - {0}
        return set()


def has_crashed(status: int) -> bool:
    """Tell whether an exit status is that of a crash. A wrapper reports the signal as a shell does."""
    return (-status if status < 0 else status - 128) in _CRASHES
