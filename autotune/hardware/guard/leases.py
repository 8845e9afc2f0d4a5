"""Changes knobs for as long as their guard lives: lock the device, journal the old value, and only then write."""

import functools
from collections.abc import Callable, Container, Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING

from autotune.errors import InputError, MachineError
from autotune.hardware.clock_locks import SeenClock, slow_clocks
from autotune.hardware.guard.ceilings import Ceilings, is_above
from autotune.hardware.guard.journal import Entry, Journal, JournalError, damage_report, file_name
from autotune.hardware.guard.locks import Busy, Locks, in_use
from autotune.hardware.guard.persistence import persistence_modes
from autotune.hardware.guard.record import Record, still_set
from autotune.hardware.guard.restoring import Undone as Undone
from autotune.hardware.guard.restoring import await_writes, by_name, is_in_force, knobs_by_key, undo
from autotune.hardware.inventory import Inventory
from autotune.hardware.knobs import MOVES, UNITS, Knob, KnobRefusedError, Setting, State, Value, part_of
from autotune.hardware.slurm import in_prolog

if TYPE_CHECKING:
    from autotune.hardware.guard.policy import Policy


class Leases:
    """The knobs that one guard has locked and changed, with what it needs to put them back."""

    def __init__(
        self,
        discover: Callable[[], Inventory],
        record: Record,
        locks: Locks,
        job: str | None = None,
        policy: "Policy | None" = None,
        discover_all_cpus: Callable[[], Inventory] = Inventory,
    ) -> None:
        self._found = found = discover()
        self._record, self._locks, self._job, self._policy = record, locks, job, policy
        self._ranges, self._ceilings = found.ranges(), Ceilings(found.knobs, discover)
        self._partners = _partners_across_devices(found.knobs)
        self._persistence_modes, self._by_key = persistence_modes(found), knobs_by_key(found)
        self._of_all_cpus = functools.cache(lambda: knobs_by_key(discover_all_cpus()))
        self._locked_clocks = _locked_by_others(found, record) if policy else {}
        self._claimed: set[str] = set()
        self._asked: dict[Knob, Value] = {}
        self._entries: dict[Knob, Entry] = {}
        self._values: dict[Knob, Value] = {}
        self.undone = Undone()

    def _knobs(self, names: Container[str]) -> list[Knob]:
        return [knob for knob in self._found.knobs if knob.name in names]

    def _devices(self, knobs: Iterable[Knob]) -> set[str]:
        tunable = (knob.device for knob in self._found.knobs)
        return self._found.devices_around({knob.device for knob in knobs}, among=tunable)

    def _devices_on_record(self, knobs: Iterable[Knob]) -> set[str]:
        """Return the devices whose entries bear on these knobs: also those parts of their GPUs that offer no knob."""
        found = self._found
        whole = (device for device in found.devices() if found.gpus_under(device) <= found.gpus.keys())
        return found.devices_around({knob.device for knob in knobs}, among=whole)

    def narrow(self, gpus: Container[str]) -> None:
        """Give up every other GPU for good: its knobs go back, and its locks are freed."""
        narrowed = self._found.with_gpus(gpus)
        dropped = set(self._found.knobs) - set(narrowed.knobs)
        self._undo(dropped)
        for knob in dropped:
            self._locks.release(knob.device)
        self._found, self._ranges = narrowed, narrowed.ranges()
        self._claimed &= self._ranges.keys()

    def claim(self, names: Iterable[str]) -> dict[str, str]:
        """Lock the devices of these knobs. Returns the reason for each knob that cannot be set.

        A device stays locked only for a knob that can be set, so a run that can only advise holds nothing.
        """
        wanted = set(names) & self._ranges.keys()
        try:
            refused = {knob.name: why for knob in self._knobs(wanted) if (why := self._refusal(knob))}
            knobs = self._knobs(wanted - refused.keys())
            for device in sorted(self._devices(knobs)):
                self._locks.take(device)
            self._require_no_own_entry(knobs)
            refused |= _probed(knobs)
            self._require_no_entry_of_others(self._knobs(wanted - refused.keys()))
            self._claimed |= wanted - refused.keys()
            return refused
        finally:
            for device in self._devices(self._knobs(wanted)) - self._devices(self._knobs(self._claimed)):
                self._locks.release(device)

    def _refusal(self, knob: Knob) -> str | None:
        if clock := self._locked_clocks.get(knob):
            return f"{clock}. Ask an administrator."
        return self._policy.refusal(knob.name, knob.device, self._found) if self._policy else None

    def _in_the_way(self, journal: Journal, knobs: list[Knob]) -> list[Entry]:
        """List other guards' entries under which we would save a wrong old value. Persistence modes come last."""
        devices = self._devices_on_record(knobs)
        partners = {self._partners.get(knob.name) for knob in knobs}
        ours = {(knob.device, knob.name) for knob in self._entries}
        others = (entry for entry in journal.entries() if (entry.device, entry.knob) not in ours)
        in_the_way = (entry for entry in others if entry.device in devices or entry.knob in partners)
        return sorted(in_the_way, key=lambda entry: entry.knob not in UNITS)

    def _obstacle(self, entry: Entry, uid: int) -> str:
        """Say who has made an entry. On a coupled device, which we have not locked, that may be a living tuner."""
        may_be_guarded = not entry.held and not self._locks.holds(entry.device)
        return (may_be_guarded and in_use(entry.device, uid)) or still_set(entry, uid)

    def _require_no_damage(self, journal: Journal, knobs: list[Knob]) -> None:
        """Raise Busy if a journal has a file that cannot be read, and by its name would be in the way."""
        for path in journal.damaged():
            partners = (self._partners[knob.name] for knob in knobs if knob.name in self._partners)
            if any(f".{file_name(name)}." in path.name for name in (*self._devices_on_record(knobs), *partners)):
                raise Busy(damage_report(path))

    def _require_no_own_entry(self, knobs: list[Knob]) -> None:
        """Raise Busy if this account's journals have an entry in the way, or one that cannot be read."""
        for journal in self._record.own():
            for entry in self._in_the_way(journal, knobs):
                raise Busy(self._obstacle(entry, self._record.uid))
            self._require_no_damage(journal, knobs)

    def _require_no_entry_of_others(self, knobs: list[Knob]) -> None:
        """Likewise. Only its owner can clear such an entry, so a user's that is no longer in force does not count.

        Nor does any where root acts for users because they cannot write: it could only be forged, to block the node.
        """
        if self._policy or in_prolog():
            return
        for uid, journal in self._record.of_others():
            if not uid:  # a user's damaged file could be forged
                self._require_no_damage(journal, knobs)
            for entry in self._in_the_way(journal, knobs):
                key = entry.device, entry.knob
                knob = self._by_key.get(key) or self._of_all_cpus().get(key)  # turbo moves ceilings beyond the scope
                if not uid or not knob or is_in_force(knob, entry):
                    raise Busy(self._obstacle(entry, uid))

    def bounds(self) -> dict[str, tuple[float, float]]:
        """Return the lowest and highest value that the policy allows for each numeric knob."""
        bounds: dict[str, tuple[float, float]] = {}
        for knob in self._found.knobs:
            if self._policy and UNITS[knob.name] is not None:
                low, high = self._policy.bounds(knob.name, self._ceilings.found[knob])
                other_low, other_high = bounds.get(knob.name, (low, high))
                bounds[knob.name] = max(low, other_low), max(high, other_high)
        return bounds

    def set(self, setting: Setting, by_gpu: Mapping[str, Setting] | None = None) -> None:
        """Apply all of a setting or none of it. Knobs that it leaves out go back to how they were found.

        `by_gpu` has, by UUID, what single GPUs get on top of it.
        """
        asked = self._asked_of_each_device(setting, by_gpu or {})
        if self.changed_outside():
            self.release()
        try:
            self._change_to(asked)
        except Exception:
            self.release()
            raise

    def _asked_of_each_device(self, setting: Setting, by_gpu: Mapping[str, Setting]) -> dict[Knob, Value]:
        """Check a request, and return the value that it asks of each knob, in the order of writing."""
        for name, value in (item for each in (setting, *by_gpu.values()) for item in each.items()):
            if name not in self._claimed:
                raise InputError(f"{name} cannot be set on this machine. `autotune doctor` shows what can.")
            self._ranges[name].check(name, value)
        for gpu, own in by_gpu.items():
            if gpu not in self._found.gpus or any(part_of(name) != "gpu" for name in own):
                raise InputError("A setting for one GPU takes that GPU's knobs, and the GPU must be the job's.")
        asked = {}
        for knob in self._found.knobs:
            own = by_gpu.get(self._found.gpu_of.get(knob.device, ""), {})
            if knob.name in own or knob.name in setting:
                asked[knob] = own[knob.name] if knob.name in own else setting[knob.name]
        return asked

    def _change_to(self, asked: dict[Knob, Value]) -> None:
        redone = self._pairs_to_redo(asked)
        self._undo(knob for knob in self._entries if knob not in asked or knob.name in redone)
        knobs = [knob for knob in asked if knob.name in redone or asked[knob] != self._asked.get(knob)]
        untouched = [knob for knob in knobs if knob not in self._entries]
        if unlocked := [knob for knob in untouched if knob.name in self._partners]:
            self._require_no_own_entry(unlocked)
        if untouched:  # the lock that all accounts share may be missing
            self._require_no_entry_of_others(untouched)
        self._ceilings.refresh(untouched)
        targets: dict[Knob, Value] = {}
        for name, value in dict.fromkeys((knob.name, asked[knob]) for knob in knobs):
            shares = self._ceilings.share_out(self._knobs([name]), value)  # all devices decide whether it may raise
            targets |= {knob: shares[knob] for knob in knobs if knob in shares and asked[knob] == value}
        for knob, value in targets.items():
            self._check_policy(knob, value)
        self._require_all_undone()  # a further write would journal our own value as the old one
        self._write(targets)
        self._undo(knob for knob in knobs if knob not in targets)  # last, as it raises them
        self._require_all_undone()
        self._asked = asked

    def _require_all_undone(self) -> None:
        if self.undone.failures:
            raise MachineError(self.undone.failures[0])

    def _pairs_to_redo(self, asked: dict[Knob, Value]) -> list[str]:
        """Name the coupled knobs that must go back before they are written again.

        Changed in place, one of a pair would save our own value of the other as the old one, or undo it unseen.
        """
        knobs = {*asked, *self._asked}
        involved = {knob.name for knob in knobs}
        changing = {knob.name for knob in knobs if asked.get(knob) != self._asked.get(knob)}
        pairs = (pair for pair in MOVES.items() if pair[0] in involved and changing.intersection(pair))
        return [name for pair in pairs for name in pair]

    def _check_policy(self, knob: Knob, value: Value) -> None:
        if self._policy:
            why = self._refusal(knob) or self._policy.objection(knob.name, value, self._ceilings.found[knob])
            if why:
                raise KnobRefusedError(why, knob.name)

    def _write(self, targets: dict[Knob, Value]) -> None:
        """Write one knob on all its devices, wait for them together, and then go on to the next knob."""
        unmoved = {knob: knob.read() for knob in targets if knob.name in MOVES.values()}

        def rises(knob: Knob) -> bool:
            return knob in self._values and is_above(knob.name, targets[knob], self._values[knob])

        for knobs in by_name(knob for knob, value in targets.items() if self._values.get(knob) != value):
            for knob in sorted(knobs, key=rises):  # lowering first, so that a sum of caps holds in between
                self._write_one(knob, targets[knob], unmoved.get(knob))
            late = set(await_writes(knobs))
            for knob in knobs:
                if knob not in late:  # what it shows may be stale, and our own value would then pass for another's
                    self._entries[knob] = replace(self._entries[knob], written=knob.settle())
                    self._record.journal.put(self._entries[knob])

    def _write_one(self, knob: Knob, value: Value, unmoved: State | None) -> None:
        first = knob not in self._entries
        if first:
            shown = knob.read()
            entry = Entry(knob.device, knob.name, knob.state_to_save(unmoved or shown, shown), job=self._job)
            if not knob.accepts(entry.old):
                why = f"someone else has set {knob.device} to {entry.old}, which could not be restored. Ask them."
                raise KnobRefusedError(why, knob.name)
        else:
            entry = replace(self._entries[knob], written=None)
        self._record.journal.put(entry)
        self._entries[knob] = entry
        try:
            knob.write(value)
        except KnobRefusedError as refusal:
            if first and knob.read() == shown:  # nothing to undo, and trying would be refused too
                self._record.journal.drop(self._entries.pop(knob))
            raise KnobRefusedError(str(refusal), knob.name) from refusal
        self._values[knob] = value

    def _undo(self, knobs: Iterable[Knob]) -> None:
        changes = {knob: self._entries.pop(knob) for knob in list(knobs) if knob in self._entries}
        for knob in changes:
            self._values.pop(knob, None)
        undo(changes, self._record.journal, self.undone)
        self.undone.restored = list(dict.fromkeys(self.undone.restored))  # each trial would repeat them

    def changed_outside(self) -> list[str]:
        """Name the knobs that no longer show what we wrote. A write that has landed late is settled first."""
        changed = set()
        for knob, entry in self._entries.items():
            if entry.written is not None:
                if knob.own_part(knob.read()) != knob.own_part(entry.written):
                    changed.add(knob.name)
            elif knob.has_landed():
                self._entries[knob] = replace(entry, written=knob.settle())
                with suppress(MachineError):  # the old value is on record already
                    self._record.journal.put(self._entries[knob])
        return sorted(changed)

    def prepare_hold(self) -> list[str]:
        """Lease persistence mode on the changed GPUs, trying each once. Returns a warning for each where that fails."""
        warnings, changed = [], {knob.device for knob in self._entries}
        for mode in [mode for mode in self._persistence_modes if mode.device in changed]:
            self._persistence_modes.remove(mode)
            if mode.is_off():
                try:
                    self._write({mode: "on"})
                except JournalError:
                    raise
                except MachineError as error:
                    warnings.append(
                        f"{mode.device} is not in persistence mode, so it forgets this setting whenever no program "
                        f"has it open. Turning the mode on failed: {error} Or use `autotune exec`."
                    )
        return warnings

    def hold(self) -> list[str]:
        """Make the present setting outlive this guard. Returns the warnings of `prepare_hold`, if that was left out."""
        warnings = self.prepare_hold()
        await_writes([knob for knob, entry in self._entries.items() if entry.written is None])
        for knob, entry in self._entries.items():
            written = knob.settle() if entry.written is None and knob.has_landed() else entry.written
            self._record.journal.put(replace(entry, written=written, held=True))
        self._entries, self._values, self._asked = {}, {}, {}
        self._claimed.clear()  # a further write would journal the held value as the old one
        return warnings

    def release(self) -> None:
        """Restore every changed knob."""
        self._asked = {}
        self._undo(self._entries)

    @property
    def active(self) -> bool:
        """Whether any knob is changed."""
        return bool(self._entries)


def _locked_by_others(found: Inventory, record: Record) -> dict[Knob, SeenClock]:
    """Find the clocks that look locked, without those that a guard has locked."""
    on_record = {(entry.device, entry.knob) for entry in record.journal.entries()}
    locked = (clock for clock in slow_clocks(found) if clock.is_idle)
    return {clock.knob: clock for clock in locked if (clock.knob.device, clock.knob.name) not in on_record}


def _probed(knobs: Iterable[Knob]) -> dict[str, str]:
    """Return the reason for each knob that some device does not let us set."""
    refused: dict[str, str] = {}
    for knob in knobs:
        try:
            if knob.name not in refused:
                knob.probe()
        except KnobRefusedError as refusal:
            refused[knob.name] = str(refusal)
    return refused


def _partners_across_devices(knobs: list[Knob]) -> dict[str, str]:
    """Pair up, both ways, the coupled knobs that no lock holds together: one turbo switch moves every ceiling."""
    partners: dict[str, str] = {}
    for mover, moved in MOVES.items():
        movers, others = ({knob.device for knob in knobs if knob.name == name} for name in (mover, moved))
        if movers - others or not movers:  # a switch that cannot be read now may be on record all the same
            partners |= {mover: moved, moved: mover}
    return partners
