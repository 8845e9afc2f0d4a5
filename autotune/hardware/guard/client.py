"""Starts the guard, and sends it the tuner's requests."""

import getpass
import math
import os
import shlex
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

from autotune import paths
from autotune.errors import InputError, MachineError
from autotune.hardware import discovery
from autotune.hardware.guard import install
from autotune.hardware.guard.journal import Journal
from autotune.hardware.guard.leftovers import Leftover, leftovers
from autotune.hardware.guard.locks import Busy
from autotune.hardware.guard.pipe import GuardPipe
from autotune.hardware.guard.record import Record, restore_command, state_folder
from autotune.hardware.guard.restoring import Undone, print_unheard
from autotune.hardware.inventory import Scope, slurm_job
from autotune.hardware.knobs import KnobRefusedError, Setting, read_only, require_writable
from autotune.hardware.sudo import caller

LEASE_S = 10.0
PATIENCE_S = 20.0
"""How long the guard may take over an answer."""
_FIRST_ANSWER = 3  # times as long: a driver that has unloaded takes seconds for each GPU
_REPAIR_S = 10.0  # after a guard has hung: the driver that held it will hold the next one too
_ERRORS = {error.__name__: error for error in (InputError, KnobRefusedError, Busy)}
_ERRORS["Refused"] = KnobRefusedError  # its name in an elevated guard of release 0.1.0
_REINSTALL = "ask an administrator to run `autotune install-guard` again."
_UNCONFIRMED = (
    "The guard was still restoring, so {knobs} may still be set. It goes on by itself. "
    "`autotune doctor` lists what is still changed."
)
LAPSED = "the lease lapsed while the tuner stood still"


class OutdatedGuardError(MachineError):
    """The elevated guard was installed by an earlier version, and lacks a request."""


def journal_folder() -> Path:
    """Return the folder in which this account's guards keep their journal."""
    return state_folder() / "journal"


def _journal_in_home() -> Path | None:
    """Return where release 0.1.0 kept the journal. A guard with more rights than the user never replays that."""
    return None if caller() or install.chosen() else paths.home() / "journal"


def _record() -> Record:
    return Record(state_folder(), os.geteuid(), _journal_in_home())


class Guard:
    """A running guard."""

    def __init__(self, *, may_elevate: bool = True, deadline_s: float = math.inf) -> None:
        require_writable()
        self.deadline_s = deadline_s
        """The monotonic time after which an answer is waited for only briefly."""
        in_home = _journal_in_home()
        command = paths.module_command("autotune.hardware.guard.server", *([str(in_home)] if in_home else []))
        folder = install.chosen() if may_elevate else None
        self._is_elevated = bool(folder)
        if folder:
            command = ["sudo", "--non-interactive", str(folder / "guard")]
        try:
            self._pipe = GuardPipe(command, may_kill=not folder)
        except OSError as error:
            raise MachineError(
                f"The guard cannot be started ({error}). Install sudo, or unset AUTOTUNE_ELEVATE."
            ) from None
        self._pipe_lock = threading.Lock()
        self._pid = os.getpid()
        self._uid = os.geteuid()  # under sudo, this process gives up root later
        self._unanswered = 0
        self._maybe_set: Setting = {}
        self._final_report: Undone | None = None
        self.bounds: dict[str, list[float]] = {}
        """The lowest and highest value that the policy allows for each knob, known after `claim`."""
        self.sets_each_gpu = False
        """Whether it can give GPUs different values, known after `claim`. An older elevated guard cannot."""
        self.may_be_held = False
        """Whether it was asked to hold the setting, which it then does not restore."""
        self.pid = self._pipe.pid

    def open(self, scope: Scope, lease_s: float = LEASE_S) -> Undone:
        """Name the devices that the guard may change. Returns what it repaired after guards that were killed."""
        try:
            user = os.environ.get("SUDO_USER") or getpass.getuser()
        except (KeyError, OSError):
            user = f"uid {os.getuid()}"
        holder = f"autotune (pid {os.getpid()}, user {user})"
        try:
            return self._repair(op="open", scope=asdict(scope), holder=holder, lease_s=lease_s, job=slurm_job())
        except InputError as error:
            if not self._is_elevated:
                raise
            raise OutdatedGuardError(f"{error} It is of another version: {_REINSTALL}") from None

    def restore(self, job: str | None = None) -> Undone:
        """Undo what the journal holds, or only the entries of one Slurm job. Used in place of `open`."""
        return self._repair(op="restore", job=job)

    def _repair(self, **request: object) -> Undone:
        """Make a request that restores from the journal. Ctrl-C ends the guard, and prints what it had to report."""
        try:
            return Undone(**self._ask(**request))
        except (KeyboardInterrupt, SystemExit):
            try:
                self._end()
            finally:
                if not self._final_report:
                    self._final_report = Undone()
                    print_unheard({"failures": [self.unconfirmed()]})
            raise

    def unconfirmed(self) -> str:
        """Say what may still be set if the guard is left before its last report."""
        return _UNCONFIRMED.format(knobs=self._maybe_set_names())

    def _maybe_set_names(self) -> str:
        return ", ".join(self._maybe_set) or "a knob"

    def narrow(self, gpus: Iterable[str]) -> None:
        """Take every GPU but these out of the guard's scope, for good."""
        try:
            self._ask(op="narrow", gpus=list(gpus))
        except InputError:
            raise OutdatedGuardError(
                "The installed guard is too old to leave idle GPUs alone. Name the job's GPUs in CUDA_VISIBLE_DEVICES, "
                f"or {_REINSTALL}"
            ) from None

    def claim(self, knobs: Iterable[str]) -> dict[str, str]:
        """Lock the devices of these knobs. Returns the reason for each knob that cannot be set."""
        answer = self._ask(op="claim", knobs=list(knobs))
        self.bounds, self.sets_each_gpu = answer["bounds"], answer.get("sets_each_gpu", False)
        return dict(answer["refused"])

    def set(self, setting: Setting, by_gpu: Mapping[str, Setting] | None = None) -> None:
        """Apply a setting, and on top of it what single GPUs get, by UUID. Other knobs go back as they were found."""
        named = {name: value for each in (setting, *(by_gpu or {}).values()) for name, value in each.items()}
        self._maybe_set = {**self._maybe_set, **named}
        if by_gpu:  # a request of its own, as an older guard would pass over a further field
            self._ask(op="set_each_gpu", setting=dict(setting), by_gpu=by_gpu)
        else:
            self._ask(op="set", setting=dict(setting))
        self._maybe_set = named

    def beat(self) -> str | None:
        """Renew the lease. Returns the reason, if the last setting is no longer in force."""
        answer = self._ask(op="beat")
        if answer["changed"]:
            return f"{', '.join(answer['changed'])} was changed by someone else"
        return LAPSED if answer["lapsed"] else None

    def hold(self) -> list[str]:
        """Leave the present setting in force after the guard ends. Returns warnings of where it may not last."""
        warnings = []
        with suppress(InputError):  # an older guard lacks this request
            warnings = self._ask(op="prepare_hold").get("warnings", [])  # the slow part, which Ctrl-C still undoes
        self.may_be_held = True
        return [*warnings, *self._ask(op="hold").get("warnings", [])]

    def close(self) -> Undone:
        """End the guard, and wait until everything is back. If it was killed, a new one repairs from the journal."""
        if os.getpid() != self._pid:  # a forked child that unwinds its parent's `with` block
            return Undone()
        has_ended = self._end()
        if self._final_report:
            return self._final_report
        if has_ended:
            repaired_by_s = time.monotonic() + _REPAIR_S if self._pipe.is_silent else math.inf
            self._final_report = recover(min(self.deadline_s, repaired_by_s))
            self._final_report.warnings.append("The guard was killed.")
        else:
            knobs = self._maybe_set_names()
            remedy = (
                "Once it has ended, `autotune doctor` names the command that restores."
                if self.may_be_held
                else "It restores once its driver answers and it runs: "
                f"`sudo kill -CONT -- -{self.pid}`. Or kill it, and run `sudo autotune restore`."
            )
            self._final_report = Undone(failures=[f"The guard does not answer, so {knobs} may still be set. {remedy}"])
        return self._final_report

    def _end(self) -> bool:
        """Ask the guard to end, take its report if it makes one, and tell whether it has ended."""
        with self._pipe_lock:
            self._pipe.send(None)
            try:
                while not self._final_report and (answer := self._receive(PATIENCE_S)) is not None:
                    print_unheard(answer)  # to a request that was interrupted
            finally:
                has_ended = self._pipe.close()  # a guard that goes on then prints its report itself
            return has_ended

    def _receive(self, patience_s: float) -> dict[str, Any] | None:
        answer = self._pipe.receive(patience_s, self.deadline_s)
        if answer and "closed" in answer:
            self._final_report = Undone(**answer["closed"])
            return None
        return answer

    def _ask(self, **request: object) -> dict[str, Any]:
        patience_s = PATIENCE_S * (_FIRST_ANSWER if request["op"] in ("open", "restore") else 1)
        with self._pipe_lock:
            self._pipe.send(request)
            self._unanswered += 1  # after Ctrl-C, the answer to an earlier request may come first
            while self._unanswered:
                if (answer := self._receive(patience_s)) is None:
                    raise MachineError(self._loss())
                self._unanswered -= 1
        assert answer is not None
        if "error" in answer:
            raise _ERRORS.get(answer["error"], MachineError)(*answer["args"])
        return answer

    def _loss(self) -> str:
        if self._pipe.is_silent:
            return "The guard has stopped answering. A driver may hang: check the devices, then try again."
        restore = f"Run `{restore_command(self._uid)}`"
        remedy = "Check the sudoers line that `autotune doctor` shows" if self._is_elevated else restore
        return f"The guard has ended unexpectedly. {remedy}, then try again."


def still_changed(job: str | None = None, deadline_s: float = math.inf) -> list[Leftover]:
    """List what is on record as changed on this host, by anyone; or only by one Slurm job."""
    return leftovers(_record(), partial(discovery.discover, Scope()), job, deadline_s)


@contextmanager
def _printed_if_lost(undone: Undone) -> Iterator[None]:
    """Print a report if the block fails or is interrupted, since the report then never reaches the caller."""
    try:
        yield
    except BaseException:
        print_unheard(asdict(undone))
        raise


def _only_request(guard: Guard, request: Callable[[], Undone]) -> Undone:
    """Make one request, and end the guard."""
    try:
        undone = request()
    except BaseException:
        guard._end()
        raise
    with _printed_if_lost(undone):
        guard._end()
    return undone


def repair_leftovers(deadline_s: float = math.inf) -> Undone:
    """Undo what this account's killed guards left behind, as each guard does first. An empty journal costs nothing."""
    record = _record()
    journals = [journal for uid, journal in record.of_others() if not uid] if install.chosen() else record.own()
    if read_only() or all(journal.is_empty() for journal in journals):
        return Undone()
    guard = Guard(deadline_s=deadline_s)
    return _only_request(guard, partial(guard.open, Scope(gpus="", cpus=[])))


def recover(deadline_s: float = math.inf) -> Undone:
    """Repair after a guard that was killed. Whatever is left without a guard after that is among the failures."""
    try:
        undone, has_failed = repair_leftovers(deadline_s), False
    except MachineError as error:
        undone, has_failed = Undone(warnings=[str(error)]), True
    with _printed_if_lost(undone):
        remaining = still_changed(deadline_s=deadline_s)
    for left in remaining:
        if not left.is_held and (has_failed or not left.is_guarded):  # its guard may be the repair that hangs
            undone.failures.append(left.text)
    return undone


def _restored_by(guard: Guard, job: str | None) -> Undone:
    return _only_request(guard, partial(guard.restore, job))


def _passed_over_in_homes() -> list[str]:
    """Name what release 0.1.0 left in the user's home, where a guard with more rights than theirs does not look."""
    import pwd  # Windows has none

    if _journal_in_home():
        return []
    user, homes, lines = caller() or os.geteuid(), {paths.home()}, []
    if caller():  # sudo has replaced HOME
        with suppress(KeyError):
            homes.add(Path(pwd.getpwuid(user).pw_dir, ".local/share/autotune"))
    for home in sorted(homes):
        command = f"-u AUTOTUNE_ELEVATE AUTOTUNE_HOME={shlex.quote(str(home))} autotune restore"
        for uid, remedy in {user: f"`env {command}` without sudo", 0: f"`sudo env -u SUDO_UID {command}`"}.items():
            lines += [
                f"{entry.knob} of {entry.device} is still set by release 0.1.0. Run {remedy}."
                for entry in Journal(home / "journal", owners=(uid,)).entries()
            ]
    return lines


def restore(job: str | None = None) -> Undone:
    """Undo all that this account can, or only one Slurm job's entries. What others must undo is a failure."""
    undone = _restored_by(Guard(), job)
    if install.chosen() and not all(journal.is_empty() for journal in _record().own()):
        with _printed_if_lost(undone):
            own = _restored_by(Guard(may_elevate=False), job)  # the elevated guard never replays a user's journal
        undone = Undone(undone.restored + own.restored, undone.warnings + own.warnings, undone.failures + own.failures)
    with _printed_if_lost(undone):
        remaining = still_changed(job)
    for left in remaining:
        if left.uid != os.geteuid():
            could_be_forged = job and left.uid  # a failing epilog drains the node, which no user may cause at will
            (undone.warnings if left.is_guarded or could_be_forged else undone.failures).append(left.text)
    if not job:
        undone.failures += _passed_over_in_homes()
    return undone
