"""Starts the guard, and sends it the tuner's requests."""

import getpass
import json
import os
import subprocess
import threading
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from autotune import paths
from autotune.errors import InputError, MachineError
from autotune.hardware.guard import install
from autotune.hardware.guard.journal import ROOT_STATE
from autotune.hardware.guard.leases import Undone
from autotune.hardware.guard.locks import Busy
from autotune.hardware.inventory import Scope, slurm_job
from autotune.hardware.knobs import KnobRefusedError, Setting, read_only, require_writable
from autotune.hardware.sudo import caller

LEASE_S = 10.0
_GOODBYE = b"\n"  # closing the pipe is not enough when a forked child still holds it
_ERRORS = {error.__name__: error for error in (InputError, KnobRefusedError, Busy)}
LAPSED = "the lease lapsed while the tuner stood still"


class OutdatedGuardError(MachineError):
    """The elevated guard was installed by an earlier version, and lacks a request."""


def journal_folder() -> Path:
    """Return the folder of the journal. Root has its own, so as never to replay what a user could write."""
    return ROOT_STATE / "journal" if caller() or install.chosen() else paths.home() / "journal"


class Guard:
    """Starts a guard, in a session of its own so that the terminal's signals do not reach it."""

    def __init__(self) -> None:
        require_writable()
        command = paths.module_command("autotune.hardware.guard.server", str(journal_folder()))
        if folder := install.chosen():
            command = ["sudo", "--non-interactive", str(folder / "guard")]
        try:
            self._process = subprocess.Popen(
                command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True
            )
        except OSError as error:
            raise MachineError(
                f"The guard cannot be started ({error}). Install sudo, or unset AUTOTUNE_ELEVATE."
            ) from None
        self._pipe_lock = threading.Lock()
        self._final_report: Undone | None = None
        self.bounds: dict[str, list[float]] = {}
        """The lowest and highest value that the policy allows for each knob, known after `claim`."""
        self.pid = self._process.pid

    def open(self, scope: Scope, lease_s: float = LEASE_S) -> Undone:
        """Name the devices that the guard may change. Returns what it repaired after guards that were killed."""
        try:
            user = os.environ.get("SUDO_USER") or getpass.getuser()
        except (KeyError, OSError):
            user = f"uid {os.getuid()}"
        holder = f"autotune (pid {os.getpid()}, user {user})"
        job = slurm_job()
        return Undone(**self._ask(op="open", scope=asdict(scope), holder=holder, lease_s=lease_s, job=job))

    def restore(self, job: str | None = None) -> Undone:
        """Undo what the journal holds, or only the entries of one Slurm job. Used in place of `open`."""
        return Undone(**self._ask(op="restore", job=job))

    def narrow(self, gpus: Iterable[str]) -> None:
        """Take every GPU but these out of the guard's scope, for good."""
        try:
            self._ask(op="narrow", gpus=list(gpus))
        except InputError:
            raise OutdatedGuardError(
                "The installed guard is too old to leave idle GPUs alone. Name the job's GPUs in CUDA_VISIBLE_DEVICES, "
                "or ask an administrator to run `autotune install-guard` again."
            ) from None

    def claim(self, knobs: Iterable[str]) -> dict[str, str]:
        """Lock the devices of these knobs. Returns the reason for each knob that cannot be set."""
        answer = self._ask(op="claim", knobs=list(knobs))
        self.bounds = answer["bounds"]
        return dict(answer["refused"])

    def set(self, setting: Setting) -> None:
        """Apply a setting. Knobs that it leaves out go back to how they were found."""
        self._ask(op="set", setting=dict(setting))

    def beat(self) -> str | None:
        """Renew the lease. Returns the reason, if the last setting is no longer in force."""
        answer = self._ask(op="beat")
        if answer["changed"]:
            return f"{', '.join(answer['changed'])} was changed by someone else"
        return LAPSED if answer["lapsed"] else None

    def hold(self) -> None:
        """Leave the present setting in force after the guard ends."""
        self._ask(op="hold")

    def close(self) -> Undone:
        """End the guard, and wait until everything is back. If it was killed, a new one repairs from the journal."""
        if not self._final_report:
            with suppress(OSError, ValueError):
                for line in self._process.communicate(_GOODBYE)[0].splitlines():
                    self._parse_answer(line)
        self._process.wait()
        if not self._final_report:
            self._final_report = repair_leftovers()
            self._final_report.warnings.append("The guard was killed. If a setting is left, run `autotune restore`.")
        return self._final_report

    def _parse_answer(self, line: bytes) -> dict[str, Any]:
        answer: dict[str, Any] = json.loads(line)
        if "closed" in answer:
            self._final_report = Undone(**answer["closed"])
        return answer

    def _ask(self, **request: object) -> dict[str, Any]:
        assert self._process.stdin and self._process.stdout
        with self._pipe_lock:
            try:
                self._process.stdin.write(json.dumps(request).encode() + b"\n")
                self._process.stdin.flush()
                answer = self._parse_answer(self._process.stdout.readline())
            except (OSError, ValueError):
                answer = {"closed": None}
        if "closed" in answer:
            remedy = (
                "Check the sudoers line that `autotune doctor` shows" if install.chosen() else "Run `autotune restore`"
            )
            raise MachineError(f"The guard has ended unexpectedly. {remedy}, then try again.")
        if "error" in answer:
            raise _ERRORS.get(answer["error"], MachineError)(*answer["args"])
        return answer


def repair_leftovers() -> Undone:
    """Undo what killed guards left behind.

    Every command that touches the machine starts here. It costs nothing while the journal is empty.
    """
    if read_only() or not any(journal_folder().glob("*.json")):
        return Undone()
    guard = Guard()
    try:
        return guard.open(Scope(gpus="", cpus=[]))
    finally:
        guard._process.communicate(_GOODBYE)
