"""The tuner's end of the pipe to the guard."""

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
    """Root never replays what the user behind sudo could have written."""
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
        self._turn = threading.Lock()
        self._last_words: Undone | None = None
        self.bounds: dict[str, list[float]] = {}
        """Those of the site's policy, known after a claim."""
        self.pid = self._process.pid

    def open(self, scope: Scope, lease_s: float = LEASE_S) -> Undone:
        """Returns what it repaired after guards that were killed."""
        try:
            user = os.environ.get("SUDO_USER") or getpass.getuser()
        except (KeyError, OSError):
            user = f"uid {os.getuid()}"
        holder = f"autotune (pid {os.getpid()}, user {user})"
        job = slurm_job()
        return Undone(**self._ask(op="open", scope=asdict(scope), holder=holder, lease_s=lease_s, job=job))

    def restore(self, job: str | None = None) -> Undone:
        return Undone(**self._ask(op="restore", job=job))

    def narrow(self, gpus: Iterable[str]) -> None:
        """Takes every GPU but these out of the guard's scope, for good."""
        try:
            self._ask(op="narrow", gpus=list(gpus))
        except InputError:
            raise OutdatedGuardError(
                "The installed guard is too old to leave idle GPUs alone. Name the job's GPUs in CUDA_VISIBLE_DEVICES, "
                "or ask an administrator to run `autotune install-guard` again."
            ) from None

    def claim(self, knobs: Iterable[str]) -> dict[str, str]:
        """Locks their devices, and returns the reason for each knob that cannot be set."""
        answer = self._ask(op="claim", knobs=list(knobs))
        self.bounds = answer["bounds"]
        return dict(answer["refused"])

    def set(self, setting: Setting) -> None:
        self._ask(op="set", setting=dict(setting))

    def beat(self) -> str | None:
        """Renews the lease. Says why, if the last setting is no longer in force."""
        answer = self._ask(op="beat")
        if answer["changed"]:
            return f"{', '.join(answer['changed'])} was changed by someone else"
        return LAPSED if answer["lapsed"] else None

    def hold(self) -> None:
        self._ask(op="hold")

    def close(self) -> Undone:
        """Waits until everything is back. If the guard was killed, a new one repairs from the journal."""
        if not self._last_words:
            with suppress(OSError, ValueError):
                for line in self._process.communicate(_GOODBYE)[0].splitlines():
                    self._hear(line)
        self._process.wait()
        if not self._last_words:
            self._last_words = repair_leftovers()
            self._last_words.warnings.append("The guard was killed. If a setting is left, run `autotune restore`.")
        return self._last_words

    def _hear(self, line: bytes) -> dict[str, Any]:
        answer: dict[str, Any] = json.loads(line)
        if "closed" in answer:
            self._last_words = Undone(**answer["closed"])
        return answer

    def _ask(self, **request: object) -> dict[str, Any]:
        assert self._process.stdin and self._process.stdout
        with self._turn:
            try:
                self._process.stdin.write(json.dumps(request).encode() + b"\n")
                self._process.stdin.flush()
                answer = self._hear(self._process.stdout.readline())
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
    """Every command that touches the machine starts here. It costs nothing while the journal is empty."""
    if read_only() or not any(journal_folder().glob("*.json")):
        return Undone()
    guard = Guard()
    try:
        return guard.open(Scope(gpus="", cpus=[]))
    finally:
        guard._process.communicate(_GOODBYE)
