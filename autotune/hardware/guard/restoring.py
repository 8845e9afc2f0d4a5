"""Puts journalled values back: each knob on its own, read back, and never over what someone else has written."""

import itertools
import os
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from autotune.errors import MachineError
from autotune.hardware.guard.journal import WRITE_ORDER, Entry, Journal, damage_report
from autotune.hardware.guard.locks import Busy, Locks
from autotune.hardware.guard.persistence import PersistenceMode, persistence_modes
from autotune.hardware.guard.record import Record, restore_command
from autotune.hardware.inventory import Inventory
from autotune.hardware.knobs import MOVES, Knob, State

if TYPE_CHECKING:
    from autotune.hardware.guard.policy import Policy

_POLL_S = 0.005
_LANDING_S = 0.1  # the kernel applies some requests later; those that it clamps never show
_READ_BACK_S = 1.0
_LOCK_WAIT_S = 2.0


@dataclass
class Undone:
    """What a restore did, in sentences."""

    restored: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    failures: list[str] = field(default_factory=list)


def repair_report(undone: Undone) -> list[str]:
    """Return what a user is told of the repair at a command's start, apart from its failures."""
    repaired = [f"Repaired after an earlier run: {line}." for line in undone.restored]
    return repaired + [f"Warning: {line}" for line in undone.warnings]


def print_unheard(answer: Mapping[str, Any]) -> None:
    """Print what the user must know of a guard's answer that no caller is left to pass on.

    A warning of a knob that is left to someone else cannot be had again: its entry, with the old value, is dropped.
    """
    left = (f"Warning: {line}" for line in answer.get("warnings", []) if "changed by someone else" in line)
    with suppress(OSError):
        if sys.stderr:
            sys.stderr.write("".join(f"autotune: {line}\n" for line in (*left, *answer.get("failures", []))))


def knobs_by_key(found: Inventory) -> dict[tuple[str, str], Knob]:
    """Return all that an entry may name on a machine, by device and name."""
    return {(knob.device, knob.name): knob for knob in (*found.restorable(), *persistence_modes(found))}


def by_name(knobs: Iterable[Knob]) -> list[list[Knob]]:
    """Group knobs by name, in the order of writing."""
    ordered = sorted(knobs, key=lambda knob: WRITE_ORDER.index(knob.name))
    return [list(group) for _, group in itertools.groupby(ordered, lambda knob: knob.name)]


def _polls(limit_s: float) -> Iterator[None]:
    """Yield at once, and then after each short sleep until the time is up."""
    deadline_s = time.monotonic() + limit_s
    yield
    while time.monotonic() < deadline_s:
        time.sleep(_POLL_S)
        yield


def await_writes(knobs: list[Knob]) -> list[Knob]:
    """Wait for the last writes to show, on all these devices together. Returns those on which they have not."""
    for _ in _polls(_LANDING_S):
        if not (knobs := [knob for knob in knobs if not knob.has_landed()]):
            break
    return knobs


def is_in_force(knob: Knob, entry: Entry) -> bool:
    """Tell whether a device may still hold an entry's change. The entry may be another user's, and hold anything."""
    with suppress(MachineError):
        if not knob.accepts(entry.old):
            return False
        if not knob.readable or knob.may_hide(entry.written):
            return True
        return knob.plan_restore(entry.old, entry.written or []).state not in (None, knob.read())
    return True


def _failure(entry: Entry, error: Exception | str) -> str:
    return f"{entry.knob} of {entry.device} COULD NOT BE RESTORED: {error} Then run `{restore_command(os.geteuid())}`."


class _Restore:
    """One pass over some changed knobs."""

    def __init__(self, changes: Mapping[Knob, Entry], journal: Journal, undone: Undone) -> None:
        self._changes, self._journal, self._undone = changes, journal, undone
        self._moved = {MOVES.get(knob.name) for knob in changes}
        self._unconfirmed: dict[Knob, State] = {}
        self._postponed: set[Knob] = set()
        self._shortfalls: dict[Knob, str] = {}
        self.yielded: list[Entry] = []
        """The changes that are left to someone else. Their entries are still in the journal."""

    def run(self) -> None:
        for knobs in reversed(by_name(self._changes)):
            self._each(knobs, self._write)
            await_writes([knob for knob in knobs if knob in self._unconfirmed])
            written = [knob for knob in self._unconfirmed if knob not in self._postponed]
            self._each(written, self._confirm)  # a ceiling may show only once turbo is back
        postponed = [knob for knob in self._unconfirmed if knob in self._postponed]
        self._each(postponed, lambda knob: knob.restore(self._unconfirmed[knob]))
        for _ in _polls(_READ_BACK_S):
            self._each(list(self._unconfirmed), self._confirm)
            if not self._unconfirmed:
                break
        self._each(list(self._unconfirmed), self._give_up)
        self._each(list(self._shortfalls), self._leave_to_others)

    def _each(self, knobs: Iterable[Knob], act: Callable[[Knob], None]) -> None:
        for knob in knobs:
            try:
                act(knob)
            except Exception as error:  # whatever it is, the other knobs must still come back
                self._fail(knob, error)

    def _fail(self, knob: Knob, error: Exception) -> None:
        """Report a knob that is not back, and keep its entry in a form that the next restore can act on."""
        entry, state, reason = self._changes[knob], self._unconfirmed.pop(knob, []), str(error)
        self._shortfalls.pop(knob, None)
        with suppress(MachineError):
            if self._may_be_hidden(knob, state):
                reason += " Turbo is off, which may be the cause: turn it on."
                if state == entry.old and entry.written:  # or what we have written so far would pass for another's
                    entry = replace(entry, written=knob.read())
        self._keep(entry)
        self._undone.failures.append(_failure(entry, reason))

    def _may_be_hidden(self, knob: Knob, state: State) -> bool:
        """Tell whether a state that was written has the old value, and turbo may keep that from showing."""
        old = self._changes[knob].old
        return state[:1] == old[:1] and knob.may_hide(old)

    def _keep(self, entry: Entry) -> None:
        with suppress(MachineError):  # a full disk must not stop a restore
            self._journal.put(entry)

    def _write(self, knob: Knob) -> None:
        entry = self._changes[knob]
        plan = knob.plan_restore(entry.old, entry.written or [])
        if plan.shortfall:
            self._shortfalls[knob] = plan.shortfall
        if (state := plan.state) is None:
            return
        self._unconfirmed[knob] = state
        if state == entry.old and (knob.name in self._moved or knob.may_hide(state)):
            self._keep(replace(entry, written=None))  # it may show neither value for a while, and we may die
        try:
            knob.restore(state)
        except MachineError:
            if knob.name not in self._moved:
                raise
            self._postponed.add(knob)  # such as a floor above the base frequency, until turbo is back

    def _leave_to_others(self, knob: Knob) -> None:
        entry = self._changes[knob]
        self._undone.warnings.append(
            f"{knob.name} of {knob.device} was changed by someone else, {self._shortfalls[knob]}. "
            f"It shows {knob.describe(knob.read())}, and was found at {knob.describe(entry.old)}."
        )
        self.yielded.append(entry)

    def _confirm(self, knob: Knob) -> None:
        state, shown = self._unconfirmed[knob], knob.read()
        if shown[: len(state)] != state:
            return
        del self._unconfirmed[knob]
        if shown != self._changes[knob].old:
            self._shortfalls.setdefault(knob, "in a part that is left as they set it. The rest is put back")
            return
        self._journal.drop(self._changes[knob])
        outcome = "restored" if knob.readable else "reset (a lock cannot be read back)"
        self._undone.restored.append(f"{knob.name} of {knob.device} {outcome}")

    def _give_up(self, knob: Knob) -> None:
        """End the wait for a knob that does not show its old state. That is an error, unless turbo explains it."""
        state, shown, entry = self._unconfirmed[knob], knob.read(), self._changes[knob]
        parts = zip(shown, entry.written or shown, state, strict=False)
        still_shows_ours = any(now == ours != wanted for now, ours, wanted in parts)
        if not self._may_be_hidden(knob, state) or still_shows_ours:
            raise MachineError(
                f"it shows {knob.describe(shown)} after {knob.describe(state)} was written. Find what holds it."
            )
        self._shortfalls[knob] = "or is clamped. The old value is written, but cannot be read back with turbo off"


def undo(changes: Mapping[Knob, Entry], journal: Journal, undone: Undone) -> None:
    """Restore some knobs, and report each in `undone`. Where that fails, the entry stays for `autotune restore`.

    It goes in the reverse order of writing, so that each knob is restored in the state in which it was saved.
    """
    modes: dict[Knob, Entry] = {knob: entry for knob, entry in changes.items() if isinstance(knob, PersistenceMode)}
    settings = _Restore({knob: entry for knob, entry in changes.items() if knob not in modes}, journal, undone)
    settings.run()
    yielded = settings.yielded
    if modes:
        yielded = _undo_persistence(modes, {entry.device for entry in yielded}, journal, undone) + yielded
    for entry in yielded:  # last, so that after a kill the next restore warns of them again
        journal.drop(entry)


def _undo_persistence(modes: Mapping[Knob, Entry], yielded: set[str], journal: Journal, undone: Undone) -> list[Entry]:
    """Turn persistence mode off, except on a GPU that would then forget a limit that is to stay or is not back yet.

    Returns the changes that are left to someone else.
    """
    unrestored = {entry.device for entry in journal.entries() if entry.knob != PersistenceMode.name}
    unrestored |= journal.with_damage(mode.device for mode in modes)
    free, left = {}, []
    for mode, entry in modes.items():
        left_on = f"{mode.name} of {mode.device} is left on"
        if mode.device not in yielded | unrestored or not is_in_force(mode, entry):
            free[mode] = entry
        elif mode.device in yielded:
            undone.warnings.append(f"{left_on}, so that the GPU keeps what was changed by someone else.")
            left.append(entry)
        else:
            undone.warnings.append(f"{left_on} until the GPU's other knobs are restored.")
    restore = _Restore(free, journal, undone)
    restore.run()
    return left + restore.yielded


def _lock_all(devices: Iterable[str], locks: Locks, *, shared: bool, wait_s: float) -> dict[str, str]:
    """Lock what can be locked. Returns the reason for each other device."""
    busy = dict.fromkeys(devices, "")
    for _ in _polls(wait_s):
        for device in list(busy):
            try:
                locks.take(device, shared=shared)
                del busy[device]
            except Busy as error:
                busy[device] = str(error)
        if not busy:
            break
    return busy


@dataclass(frozen=True)
class Repair:
    """A restore from the journal alone, of what dead guards left behind."""

    asked: bool = False
    """Whether this is `autotune restore`. No other user's lock stops that."""
    held: bool = False
    """Whether to undo what `autotune apply` set, too."""
    job: str | None = None
    """Only the entries of this Slurm job."""
    has_job_ended: bool = False
    policy: "Policy | None" = None
    """That of the user who asks. A held setting may be an administrator's, or another user's."""

    def run(self, record: Record, discover: Callable[[], Inventory], locks: Locks) -> Undone:
        """Restore from each of the account's journals. `locks` must hold nothing, and is left so."""
        undone = Undone()
        for journal in record.own():
            journal.prune()
            (undone.failures if self.asked else undone.warnings).extend(map(damage_report, journal.damaged()))
            if entries := self._wanted(journal):
                found = discover()
                free = self._locked(entries, journal, locks, undone)
                permitted = self._permitted(free, journal, found, undone)
                undo(self._checked(permitted, journal, found, undone), journal, undone)
                locks.release_all()
        return undone

    def _wanted(self, journal: Journal) -> list[Entry]:
        return [e for e in journal.entries() if (self.held or not e.held) and self.job in (None, e.job)]

    def _locked(self, entries: list[Entry], journal: Journal, locks: Locks, undone: Undone) -> list[Entry]:
        """Lock the entries' devices, and return the entries that no living guard looks after.

        A held entry has no guard, and an ended job's must not keep it. So there a lock is only waited for, briefly.
        """
        devices = {entry.device for entry in entries}
        overdue = {entry.device for entry in entries if entry.held or self.has_job_ended}
        _lock_all(overdue, locks, shared=False, wait_s=_LOCK_WAIT_S)
        busy = _lock_all(devices - overdue, locks, shared=not self.asked, wait_s=0)
        if self.asked:
            undone.warnings += busy.values()
        free = devices - busy.keys()
        return [entry for entry in self._wanted(journal) if entry.device in free]  # a guard may have finished since

    def _checked(self, entries: list[Entry], journal: Journal, found: Inventory, undone: Undone) -> dict[Knob, Entry]:
        changes, knobs = {}, knobs_by_key(found)
        for entry in entries:
            what = f"{entry.knob} of {entry.device}"
            try:
                knob = knobs.get((entry.device, entry.knob))
                if not knob and entry.device in found.gpu_of:
                    remedy = f"Check it, or delete {journal.path(entry)} if the knob is gone for good."
                    raise MachineError(f"the GPU does not offer this knob now. {remedy}")
                if not knob:
                    (undone.failures if self.asked else undone.warnings).append(
                        f"{what} is in the journal, but the device is not visible, or its driver fails. Restore it "
                        f"where it can be read. If it is gone for good, delete {journal.path(entry)}."
                    )
                elif knob.accepts(entry.old):
                    changes[knob] = entry
                else:
                    invalid = f"The journal's value for {what} is invalid: {entry.old}."
                    undone.failures.append(f"{invalid} Check that knob, and delete {journal.path(entry)}.")
            except MachineError as error:
                undone.failures.append(_failure(entry, error))
        return changes

    def _permitted(self, entries: list[Entry], journal: Journal, found: Inventory, undone: Undone) -> list[Entry]:
        """Leave out each device that holds a setting which the policy would not let this user make, or may hold one."""
        if not self.policy:
            return entries
        held = sorted((entry for entry in entries if entry.held), key=lambda entry: WRITE_ORDER.index(entry.knob))
        devices = {entry.device for entry in held}
        unknown = found.devices_around(journal.with_damage(found.devices()), among=devices) & devices
        refused = {device: f"{device} is not restored while a journal entry of it is damaged." for device in unknown}
        for entry in held:
            if why := self.policy.refusal(entry.knob, entry.device, found):
                refused[entry.device] = f"{entry.knob} of {entry.device} is not restored: {why}"
        undone.warnings += refused.values()
        kept = found.devices_around(set(refused), among=(entry.device for entry in entries))
        return [entry for entry in entries if entry.device not in kept]
