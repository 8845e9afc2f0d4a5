"""Runs the user's job as a child process, behind the interface that the tuner uses for any job."""

import os
import re
import select
import signal
import subprocess
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from autotune import probe
from autotune.errors import MachineError
from autotune.job.listener import Event, ProbeListener
from autotune.job.messages import StartRequest, StopRequest, encode, parse_report
from autotune.job.output import Output
from autotune.job.target import Target
from autotune.paths import module_command
from autotune.secrets import secrets_in

GRACE_S = 5.0
_BOOT = Path(probe.__file__).parent / "boot"
_NAN = re.compile(r"loss\w*\W{1,4}nan\b|^NaN in the result", re.IGNORECASE)
_STATED_INTENSITY = re.compile(r"arithmetic intensity: (\d+\.?\d*)")


@dataclass(frozen=True)
class Ending:
    """How and when a job ended. A negative status is the signal that killed it."""

    status: int
    began_s: float
    ended_s: float
    last_line: str = ""

    def __str__(self) -> str:
        if self.status < 0:
            return f"was killed by signal {-self.status} ({signal.strsignal(-self.status)})"
        return f"ended with status {self.status}" + (f" ({self.last_line})" if self.last_line else "")


class Job(Protocol):
    """Something that starts, reports events, and ends."""

    @property
    def last_words(self) -> str:
        """The end of its output, for an error message."""

    def start(self) -> None:
        """Start the job, or start it again."""

    def stop(self, grace_s: float = GRACE_S) -> None:
        """Stop the job, giving it `grace_s` to end by itself."""

    def poll(self) -> tuple[list[Event], Ending | None]:
        """Return the events since the last call, and the job's ending once all its events have been given."""


class ChildJob:
    """A job that we start, as often as needed, under a supervisor process."""

    def __init__(self, target: Target, log: Path, env: dict[str, str]) -> None:
        self._target, self.log = target, log
        self._listener = ProbeListener()
        self._output = Output(log, secrets_in(target.argv), self._on_line, terminal=bool(target.progress))
        self._env = {
            **env,
            **target.env,
            probe.ADDRESS_VARIABLE: self._listener.listen(),
            "PYTHONPATH": os.pathsep.join(filter(None, [str(_BOOT), env.get("PYTHONPATH")])),
            "PYTHONUNBUFFERED": "1",
        }
        self._supervisor = subprocess.Popen(
            module_command("autotune.job.supervisor", str(self._output.writing)),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            pass_fds=[self._output.writing],
            start_new_session=True,
        )
        self.pid = self._supervisor.pid
        """The root of the job's processes, the same after a restart."""
        self._running = False
        self._ending: Ending | None = None

    @property
    def last_words(self) -> str:
        """The end of the job's output, for an error message."""
        lines = "".join(f"\n  {line}" for line in self._output.tail)
        return f"Its output ends with:{lines}\nAll of it is in {self.log}" if lines else "It wrote nothing."

    def start(self) -> None:
        """Start the job, dropping the events and output of an earlier run."""
        self._listener.drain()
        self._output.tail.clear()
        self._running, self._ending = True, None
        self._tell(StartRequest(list(self._target.argv), self._env))

    def stop(self, grace_s: float = GRACE_S) -> None:
        """Stop the job, and wait until nothing of it is left."""
        if self._running:
            self._tell(StopRequest(grace_s))
            self._collect()

    def poll(self) -> tuple[list[Event], Ending | None]:
        """Return the new events, and the job's ending if it has ended."""
        assert self._supervisor.stdout
        if self._running and select.select([self._supervisor.stdout], [], [], 0)[0]:
            self._collect()
        return self._listener.drain(), self._ending

    def close(self) -> None:
        """Stop the job and its supervisor, and close the log."""
        with suppress(MachineError):
            self.stop()
        with suppress(OSError):
            self._supervisor.communicate()
        self._listener.close()
        self._output.close()

    def _tell(self, request: StartRequest | StopRequest) -> None:
        assert self._supervisor.stdin
        with suppress(OSError):  # a dead supervisor shows when its answer is read
            self._supervisor.stdin.write(encode(request))
            self._supervisor.stdin.flush()

    def _collect(self) -> None:
        assert self._supervisor.stdout
        line = self._supervisor.stdout.readline()
        self._running = False
        try:
            report = parse_report(line)
        except ValueError:  # the line is empty, or cut short
            raise MachineError(
                "The job's parent process was killed, and the job with it. Run the command again."
            ) from None
        self._output.flush()
        last_line = self._output.tail[-1] if self._output.tail else ""
        self._ending = Ending(report.status, report.began_s, report.ended_s, last_line[:100].strip())
        self._listener.wait_for_readers()

    def _on_line(self, line: str) -> None:
        if self._target.progress and self._target.progress.search(line):
            self._listener.events.append(Event(0, "line", time.monotonic(), 1))
        if _NAN.search(line):
            self._listener.events.append(Event(0, "nan", time.monotonic(), None))
        elif stated := _STATED_INTENSITY.match(line):
            self._listener.events.append(Event(0, "intensity", time.monotonic(), float(stated[1])))
