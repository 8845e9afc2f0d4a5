"""The process that starts the job, and makes sure that it never outlives the tuner.

However the tuner ends, the supervisor's standard input closes, and it stops the job with all its children.
Requests arrive on standard input and reports leave on standard output; see messages.py.
"""

import ctypes
import os
import select
import signal
import sys
import time
from contextlib import suppress

import psutil

from autotune.job.messages import EndReport, StartRequest, encode, parse_request

_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36
_ORPHAN_GRACE_S = 1.0
_prctl = ctypes.CDLL(None).prctl


def _become_job(argv: list[str], env: dict[str, str], output: int) -> None:
    """Replace this forked process with the job. Never returns."""
    try:
        os.setsid()
        _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGPIPE):
            signal.signal(number, signal.SIG_DFL)
        for source, target in ((os.open(os.devnull, os.O_RDONLY), 0), (output, 1), (output, 2)):
            os.dup2(source, target)
        os.execvpe(argv[0], argv, env)
    except (OSError, ValueError) as error:
        os.write(output, f"{argv[0]} cannot be started: {error}\n".encode())
    finally:
        os._exit(127)


class JobSupervisor:
    """Starts and stops one job at a time, with all the processes that it leaves."""

    def __init__(self, output: int) -> None:
        self._output = output
        self._job: int | None = None
        self._began_s = 0.0
        self._report: EndReport | None = None

    def start(self, argv: list[str], env: dict[str, str]) -> None:
        """Start the job as a child process."""
        self._began_s, self._report = time.monotonic(), None
        self._job = os.fork()
        if not self._job:
            _become_job(argv, env, self._output)

    def reap(self) -> bool:
        """Collect the children that have ended. Return whether any is left."""
        try:
            while True:
                pid, wait_status = os.waitpid(-1, os.WNOHANG)
                if not pid:
                    return True
                if pid == self._job:
                    self._report = EndReport(os.waitstatus_to_exitcode(wait_status), self._began_s, time.monotonic())
        except ChildProcessError:
            return False

    def job_ended(self) -> bool:
        """Return whether the job's main process has ended."""
        self.reap()
        return self._report is not None

    def stop(self, grace_s: float) -> None:
        """Stop all that is left of the job, with ever harsher signals, and report its end."""
        if self._job is None:
            return
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGKILL, signal.SIGKILL):
            for process in psutil.Process().children(recursive=True) if self.reap() else []:
                with suppress(psutil.Error):
                    process.send_signal(number)
            deadline = time.monotonic() + (5 if number == signal.SIGKILL else grace_s)
            while self.reap() and time.monotonic() < deadline:
                time.sleep(0.01)
        report = self._report or EndReport(-signal.SIGKILL, self._began_s, time.monotonic())
        self._job, self._report = None, None
        with suppress(OSError):
            os.write(1, encode(report))


def main(output: int) -> None:
    """Serve requests until the tuner ends. The job's output goes to the descriptor `output`."""
    os.set_inheritable(output, False)
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)  # children that detach themselves stay ours
    signalled, wake = os.pipe()
    os.set_blocking(wake, False)
    signal.set_wakeup_fd(wake)
    for number in (signal.SIGCHLD, signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda *_: None)
    supervisor, pending = JobSupervisor(output), b""
    try:
        while True:
            if signalled in select.select([0, signalled], [], [])[0]:
                if set(os.read(signalled, 256)) != {signal.SIGCHLD}:
                    return
                if supervisor.job_ended():
                    supervisor.stop(_ORPHAN_GRACE_S)
                continue
            if not (data := os.read(0, 1 << 16)):
                return
            *lines, pending = (pending + data).split(b"\n")
            for request in map(parse_request, lines):
                if isinstance(request, StartRequest):
                    supervisor.start(request.argv, request.env)
                else:
                    supervisor.stop(request.grace_s)
    finally:
        supervisor.stop(_ORPHAN_GRACE_S)


if __name__ == "__main__":
    main(int(sys.argv[1]))
