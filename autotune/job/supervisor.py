"""The process that starts the job, and makes sure that it never outlives the tuner.

However the tuner ends, the supervisor's standard input closes, and it stops the job with all its children. Only a real
run is asked to end first, and may leave processes behind when it ends by itself.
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

from autotune.job import signals
from autotune.job.messages import EndReport, StartRequest, encode, parse_request
from autotune.job.stopping import freeze, must_end_itself, send

_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36
_ORPHAN_GRACE_S, _REAL_RUN_GRACE_S, _KILLING_S = 1.0, 30.0, 5.0
_prctl = ctypes.CDLL(None).prctl


def _become_job(request: StartRequest, output: int, source: int | None) -> None:
    """Replace this forked process with the job. Never returns."""
    try:
        os.setsid()
        _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these
            signal.signal(number, signal.SIG_DFL)
        for target, descriptor in enumerate((source or os.open(os.devnull, os.O_RDONLY), output, output)):
            os.dup2(descriptor, target)
        os.chdir(request.folder)
        os.execvpe(request.argv[0], request.argv, request.env)
    except (OSError, ValueError) as error:
        os.write(output, f"{request.argv[0]} cannot be started: {error}\n".encode())
    finally:
        os._exit(127)


class JobSupervisor:
    """Starts and stops one job at a time, with all the processes that it leaves."""

    def __init__(self, output: int, source: int | None) -> None:
        """`source` is the input of a real run. Any other job has none."""
        self._output, self._source = output, source
        self._job: int | None = None
        self._began_s = 0.0
        self._report: EndReport | None = None

    def start(self, request: StartRequest) -> None:
        """Start the job as a child process."""
        self._began_s, self._report = time.monotonic(), None
        self._job = os.fork()
        if not self._job:
            _become_job(request, self._output, self._source)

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
        """Kill all that is left of the job at once, so that none of it sees the rest end, and report that."""
        if self._job is None:
            return
        processes = freeze(psutil.Process())
        spared = [process for process in processes if must_end_itself(process)]
        send([process for process in processes if process not in spared], signal.SIGKILL)
        send(spared, signal.SIGTERM)
        send(spared, signal.SIGCONT)
        self._wait(grace_s if spared else 0)
        send(freeze(psutil.Process()), signal.SIGKILL)
        self._wait(_KILLING_S)
        self.report()

    def ask_to_end(self) -> None:
        """Send the job SIGTERM, and give it time to save its work."""
        if self._job is not None:
            send(psutil.Process().children(recursive=True), signal.SIGTERM)
            self._wait(_REAL_RUN_GRACE_S)

    def report(self) -> None:
        """Tell the tuner how the job ended."""
        report = self._report or EndReport(-signal.SIGKILL, self._began_s, time.monotonic())
        self._job, self._report = None, None
        with suppress(OSError):
            os.write(1, encode(report))

    def _wait(self, longest_s: float) -> None:
        deadline = time.monotonic() + longest_s
        while self.reap() and time.monotonic() < deadline:
            time.sleep(0.01)


def main(output: int, source: int | None = None) -> None:
    """Serve requests until the tuner ends. The job writes to the descriptor `output`; a real run reads `source`."""
    is_real_run = source is not None
    for descriptor in filter(None, (output, source)):
        os.set_inheritable(descriptor, False)
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)  # children that detach themselves stay ours
    signalled, wake = os.pipe()
    os.set_blocking(wake, False)
    signal.set_wakeup_fd(wake)
    for number in (signal.SIGCHLD, *signals.ENDINGS, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, lambda *_: None)
    supervisor, pending = JobSupervisor(output, source), b""
    try:
        while True:
            if signalled in select.select([0, signalled], [], [])[0]:
                if signals.ENDINGS & set(os.read(signalled, 256)) and not is_real_run:
                    return
                if supervisor.job_ended() and is_real_run:
                    supervisor.report()
                elif supervisor.job_ended():
                    supervisor.stop(_ORPHAN_GRACE_S)
                continue
            if not (data := os.read(0, 1 << 16)):
                return
            *lines, pending = (pending + data).split(b"\n")
            for request in map(parse_request, lines):
                if isinstance(request, StartRequest):
                    supervisor.start(request)
                else:
                    supervisor.stop(request.grace_s)
    finally:
        if is_real_run:
            supervisor.ask_to_end()
        supervisor.stop(_ORPHAN_GRACE_S)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
