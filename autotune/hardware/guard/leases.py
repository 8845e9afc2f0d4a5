"""Changes and restores knobs: journal before writing, restore each on its own, leave what others changed."""

from collections.abc import Container, Iterable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

from autotune.errors import InputError, MachineError
from autotune.hardware.guard.journal import Entry, Journal
from autotune.hardware.guard.locks import Busy, Locks
from autotune.hardware.inventory import Inventory
from autotune.hardware.knobs import MOVES, UNITS, Knob, KnobRefusedError, Setting, State, Value

if TYPE_CHECKING:
    from autotune.hardware.guard.policy import Policy


@dataclass
class Undone:
    """What a restore did, in sentences."""

    restored: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    failures: list[str] = field(default_factory=list)


def undo(knob: Knob, entry: Entry, journal: Journal, undone: Undone) -> None:
    """Restore one knob, and report it in `undone`. If that fails, the entry stays for `autotune restore`."""
    what = f"{entry.knob} of {entry.device}"
    try:
        # Part by part, since a guard may have been killed halfway through a restore.
        parts = zip(knob.own_part(knob.read()), entry.written or [], entry.old, strict=False)
        if any(now not in (written, old) for now, written, old in parts):
            undone.warnings.append(f"{what} was changed by someone else, and is left as they set it.")
        else:
            knob.restore(entry.old)
            undone.restored.append(f"{what} " + ("restored" if knob.readable else "reset (a lock cannot be read back)"))
    except Exception as error:  # whatever it is, the other knobs must still come back
        undone.failures.append(f"{what} COULD NOT BE RESTORED: {error} Then run `autotune restore`.")
    else:
        with suppress(OSError):
            journal.drop(entry)


def repair(knobs: Iterable[Knob], journal: Journal, locks: Locks, *, held: bool, job: str | None = None) -> Undone:
    """Undo what dead guards left behind and, with `held`, what `autotune apply` set."""
    undone = Undone(
        warnings=[f"{path} is no journal entry that this version can read." for path in journal.unreadable()]
    )
    by_key = {(knob.device, knob.name): knob for knob in knobs}
    for seen in journal.entries():
        if (seen.held and not held) or job not in (None, seen.job):
            continue
        if not (knob := by_key.get((seen.device, seen.knob))):
            undone.warnings.append(f"{seen.knob} of {seen.device} is in the journal, but the device is not visible.")
            continue
        try:
            locks.take(seen.device)
        except Busy as busy:  # its guard is alive
            if held:
                undone.warnings.append(str(busy))
            continue
        if seen in journal.entries():  # its guard may have finished since we looked
            if knob.accepts(seen.old):
                undo(knob, seen, journal, undone)
            else:
                undone.failures.append(f"The journal's value for {seen.knob} of {seen.device} is invalid: {seen.old}.")
        locks.release(seen.device)
    return undone


class Leases:
    """The knobs that one guard has locked and changed, with what it needs to put them back."""

    def __init__(
        self, found: Inventory, journal: Journal, locks: Locks, job: str | None = None, policy: "Policy | None" = None
    ) -> None:
        self._found, self._policy = found, policy
        self._knobs = sorted(found.knobs, key=lambda knob: list(UNITS).index(knob.name))
        self._ranges = found.ranges()
        self._journal, self._locks, self._job = journal, locks, job
        self._claimed: set[str] = set()
        self._entries: dict[Knob, Entry] = {}
        self._values: dict[Knob, Value] = {}
        self.undone = Undone()

    def narrow(self, gpus: Container[str]) -> None:
        """Give up every other GPU for good: its knobs go back, and its locks are freed."""
        self._found = self._found.with_gpus(gpus)
        kept = set(self._found.knobs)
        dropped = [knob for knob in self._knobs if knob not in kept]
        for knob in reversed(dropped):
            if knob in self._entries:
                self._undo(knob)
        for knob in dropped:
            self._locks.release(knob.device)
        self._knobs = [knob for knob in self._knobs if knob in kept]
        self._ranges = self._found.ranges()
        self._claimed &= self._ranges.keys()

    def claim(self, names: Iterable[str]) -> dict[str, str]:
        """Lock the devices of these knobs. Returns the reason for each knob that cannot be set."""
        knobs = [knob for knob in self._knobs if knob.name in set(names)]
        refused = {k.name: why for k in knobs if self._policy and (why := self._policy.refusal(k, self._found))}
        knobs = [knob for knob in knobs if knob.name not in refused]
        for knob in knobs:
            self._locks.take(knob.device)
        devices = {knob.device for knob in knobs}
        if left := [e for e in self._journal.entries() if e.device in devices and e not in self._entries.values()]:
            by = "`autotune apply`" if left[0].held else "an earlier run"
            raise Busy(f"{left[0].knob} of {left[0].device} is still set by {by}. Run `autotune restore` first.")
        for knob in knobs:
            try:
                if knob.name not in refused:
                    knob.probe()
            except KnobRefusedError as refusal:
                refused[knob.name] = str(refusal)
        self._claimed |= {knob.name for knob in knobs} - set(refused)
        return refused

    def set(self, setting: Setting) -> None:
        """Apply all of a setting or none of it. Knobs that it leaves out go back to how they were found."""
        for name, value in setting.items():
            if name not in self._claimed:
                raise InputError(f"{name} cannot be set on this machine. `autotune doctor` shows what can.")
            self._ranges[name].check(name, value)
        wanted = {knob: knob.range.nearest(setting[knob.name]) for knob in self._knobs if knob.name in setting}
        for knob, value in wanted.items():
            self._check_policy(knob, value)
        if self.changed_outside():
            self.release()
        try:
            self.release(keep=setting.keys() - self._pairs_to_redo(wanted))
            if self.undone.failures:  # a further write would journal our own value as the old one
                raise MachineError(self.undone.failures[0])
            unmoved = {knob: knob.read() for knob in wanted if knob.name in MOVES.values()}
            for knob, value in wanted.items():
                self._write(knob, value, unmoved.get(knob))
        except Exception:
            self.release()
            raise

    def _pairs_to_redo(self, wanted: dict[Knob, Value]) -> list[str]:
        """Names the coupled knobs that must go back before they are written again.

        Changed in place, one of a pair would save our own value of the other as the old one, or undo it unseen.
        """
        involved = {knob.name for knob in (*wanted, *self._values)}
        changing = {knob.name for knob in self._knobs if wanted.get(knob) != self._values.get(knob)}
        pairs = (pair for pair in MOVES.items() if pair[0] in involved and changing.intersection(pair))
        return [name for pair in pairs for name in pair]

    def bounds(self) -> dict[str, tuple[float, float]]:
        """Return the lowest and highest value that the policy allows for each numeric knob."""
        bounds: dict[str, tuple[float, float]] = {}
        for knob in self._knobs:
            if self._policy and UNITS[knob.name] is not None:
                low, high = self._policy.bounds(knob)
                other_low, other_high = bounds.get(knob.name, (low, high))
                bounds[knob.name] = max(low, other_low), max(high, other_high)
        return bounds

    def _check_policy(self, knob: Knob, value: Value) -> None:
        if self._policy and (why := self._policy.refusal(knob, self._found)):
            raise KnobRefusedError(why, knob.name)
        if self._policy and not isinstance(value, str):
            low, high = self._policy.bounds(knob)
            if not low <= value <= high:
                raise KnobRefusedError(
                    f"The site's policy keeps {knob.name} from {low:g} to {high:g}. Stay within that.", knob.name
                )

    def _write(self, knob: Knob, value: Value, unmoved: State | None) -> None:
        if self._values.get(knob) == value:
            return
        first = knob not in self._entries
        if first:
            shown = knob.read()
            entry = Entry(knob.device, knob.name, knob.state_to_save(unmoved or shown, shown), job=self._job)
        else:
            entry = replace(self._entries[knob], written=None)
        self._journal.put(entry)
        self._entries[knob] = entry
        try:
            knob.write(value)
        except KnobRefusedError as refusal:
            if first and knob.read() == shown:  # nothing to undo, and trying would be refused too
                self._journal.drop(self._entries.pop(knob))
            raise KnobRefusedError(str(refusal), knob.name) from refusal
        self._values[knob] = value
        self._entries[knob] = replace(entry, written=knob.read())
        self._journal.put(self._entries[knob])

    def _undo(self, knob: Knob) -> None:
        self._values.pop(knob, None)
        undo(knob, self._entries.pop(knob), self._journal, self.undone)

    def changed_outside(self) -> list[str]:
        """Name the knobs that no longer show what we wrote."""
        return sorted(
            {
                knob.name
                for knob, entry in self._entries.items()
                if knob.own_part(knob.read()) != knob.own_part(entry.written or [])
            }
        )

    def hold(self) -> None:
        """Make the present setting outlive this guard."""
        for entry in self._entries.values():
            self._journal.put(replace(entry, held=True))
        self._entries.clear()

    def release(self, keep: Container[str] = ()) -> None:
        """Restore every changed knob but those in `keep`.

        It goes in the reverse order of writing, so that each knob is restored in the state in which it was saved.
        """
        for knob in reversed(self._knobs):
            if knob in self._entries and knob.name not in keep:
                self._undo(knob)

    @property
    def active(self) -> bool:
        """Whether any knob is changed."""
        return bool(self._entries)
