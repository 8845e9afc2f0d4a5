"""The job's parent. However the tuner ends, the keeper's pipe closes, and it stops the job with all its children.

It reads one JSON request a line: {"argv", "env"} starts the job, {"grace_s"} stops it.
It answers each start with one line {"status", "began_s", "ended_s"}, once nothing of the job is left.
"""

import ctypes
import json
import os
import select
import signal
import sys
import time
from contextlib import suppress
from typing import Any

import psutil

_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36
_ORPHAN_GRACE_S = 1.0
_prctl = ctypes.CDLL(None).prctl


def _become_job(argv: list[str], env: dict[str, str], output: int) -> None:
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
    def __init__(self, output: int) -> None:
        self._output = output
        self._job: int | None = None
        self._report: dict[str, Any] = {}

    def start(self, argv: list[str], env: dict[str, str]) -> None:
        self._report = {"began_s": time.monotonic()}
        self._job = os.fork()
        if not self._job:
            _become_job(argv, env, self._output)

    def reap(self) -> bool:
        """Whether any child is left."""
        try:
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                if ended[0] == self._job:
                    self._report |= {"status": os.waitstatus_to_exitcode(ended[1]), "ended_s": time.monotonic()}
        except ChildProcessError:
            return False
        return True

    def job_ended(self) -> bool:
        self.reap()
        return "status" in self._report

    def stop(self, grace_s: float) -> None:
        if self._job is None:
            return
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGKILL, signal.SIGKILL):
            for process in psutil.Process().children(recursive=True) if self.reap() else []:
                with suppress(psutil.Error):
                    process.send_signal(number)
            deadline = time.monotonic() + (5 if number == signal.SIGKILL else grace_s)
            while self.reap() and time.monotonic() < deadline:
                time.sleep(0.01)
        report = {"status": -signal.SIGKILL, "ended_s": time.monotonic()} | self._report
        self._job, self._report = None, {}
        with suppress(OSError):
            os.write(1, json.dumps(report).encode() + b"\n")


def main(output: int) -> None:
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
            for request in map(json.loads, lines):
                (supervisor.start if "argv" in request else supervisor.stop)(**request)
    finally:
        supervisor.stop(_ORPHAN_GRACE_S)


if __name__ == "__main__":
    main(int(sys.argv[1]))
