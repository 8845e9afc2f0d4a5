"""Runs the user's job as a child process, behind the interface that the tuner uses for any job."""

import os
import select
import signal
import subprocess
import time
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from types import FrameType
from typing import Protocol

import psutil

from autotune.errors import MachineError
from autotune.job import signals
from autotune.job.listener import STEP_SOURCES, Event, ProbeListener, with_probe
from autotune.job.messages import StartRequest, StopRequest, encode, parse_report
from autotune.job.output import Output
from autotune.job.progress import ProgressReader
from autotune.job.stopping import freeze_between_writes
from autotune.job.target import Target
from autotune.paths import module_command
from autotune.secrets import secrets_in

GRACE_S = 15.0
_GRACE_AT_EXIT_S = 5.0
_IN_FLIGHT_S = 0.3  # steps that were dispatched before a file was opened may end this much later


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
        """Stop the job where it stands, giving it `grace_s` to finish a file that it is writing."""

    def poll(self) -> tuple[list[Event], Ending | None]:
        """Return the events since the last call, and the job's ending once all its events have been given."""


class ChildJob:
    """A job that we start, as often as needed, under a supervisor process."""

    def __init__(self, target: Target, log: Path, env: dict[str, str]) -> None:
        self._target, self.log = target, log
        self._listener, self._progress = ProbeListener(), ProgressReader(target.progress)
        wants_terminal = bool(target.progress) or not target.is_python
        self._output = Output(log, secrets_in(target.argv), self._on_lines, terminal=wants_terminal)
        self._env = with_probe({**env, **target.env, "PYTHONUNBUFFERED": "1"}, self._listener.listen())
        self._running = False
        self._ending: Ending | None = None
        self.half_written: set[str] = set()
        """The files that the job was still writing when it was stopped."""
        self._exits = ExitStack()
        descriptors = [self._output.writing]
        if target.is_real_run:
            descriptors.append(os.dup(0))
            self._exits.callback(os.close, descriptors[-1])
        self._supervisor = subprocess.Popen(
            module_command("autotune.job.supervisor", *map(str, descriptors)),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            pass_fds=descriptors,
            start_new_session=True,
        )
        self.pid = self._supervisor.pid
        """The root of the job's processes, the same after a restart."""
        if target.is_real_run:
            self._pass_signals_on()

    @property
    def last_words(self) -> str:
        """The end of the job's output, for an error message."""
        lines = "".join(f"\n  {line}" for line in self._output.tail)
        return f"Its output ends with:{lines}\nAll of it is in {self.log}" if lines else "It wrote nothing."

    def start(self) -> None:
        """Start the job, dropping the events and output of an earlier run."""
        self._listener.drain()
        self._output.tail.clear()
        self._progress.restart()
        self._running, self._ending = True, None
        argv, scratch = self._target.argv_to_run, self._target.scratch
        self._tell(StartRequest(argv, self._env | ({"PWD": str(scratch)} if scratch else {}), str(scratch or ".")))

    def stop(self, grace_s: float = GRACE_S) -> None:
        """Stop the job, and wait until nothing of it is left. A real run is waited for instead."""
        if self._running and not self._target.is_real_run:
            with suppress(psutil.Error):
                self.half_written |= freeze_between_writes(psutil.Process(self.pid), self._has_stepped, grace_s)
            self._tell(StopRequest(grace_s))
        if self._running:
            self._collect()

    def poll(self) -> tuple[list[Event], Ending | None]:
        """Return the new events, and the job's ending if it has ended."""
        assert self._supervisor.stdout
        if self._running and select.select([self._supervisor.stdout], [], [], 0)[0]:
            self._collect()
        return self._listener.drain(), self._ending

    def close(self) -> None:
        """Stop the job and its supervisor, and close the log."""
        with self._exits:
            try:
                with suppress(MachineError):
                    self.stop(_GRACE_AT_EXIT_S)
            finally:
                with suppress(OSError):
                    self._supervisor.communicate()
                self._listener.close()
                self._output.close()

    def _pass_signals_on(self) -> None:
        """Give a real run our signals. Those that end us still do, once the job has ended in its own way."""
        bystander = signals.Bystander(in_our_group=False)
        self._exits.callback(bystander.close)

        def pass_on(number: int, frame: FrameType | None) -> None:
            bystander.wait_for_sender()
            if self._running and bystander.for_us_alone({number}):
                with suppress(psutil.Error, OSError, ValueError):
                    job = min(psutil.Process(self.pid).children(), key=lambda child: child.create_time())
                    (os.killpg if number in signals.ENDINGS else os.kill)(job.pid, number)
            if callable(handler := handlers[number]):
                handler(number, frame)

        numbers = set(signals.passed_on()) - signals.STOPS - {signal.SIGCONT, signal.SIGWINCH}
        handlers = {number: signal.signal(number, pass_on) for number in numbers}
        for number, before in handlers.items():
            self._exits.callback(signal.signal, number, before)

    def _has_stepped(self, since_s: float) -> bool:
        return any(e.kind in STEP_SOURCES and e.at_s > since_s + _IN_FLIGHT_S for e in self._listener.events.copy())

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

    def _on_lines(self, lines: list[str]) -> None:
        now_s = time.monotonic()
        self._listener.events.extend([*self._progress.events(lines, now_s), *self._progress.remarks(lines, now_s)])
