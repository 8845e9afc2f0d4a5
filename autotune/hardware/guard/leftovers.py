"""Reads the host's record, to tell the user what is still changed and which command restores it. It writes nothing."""

import functools
import math
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from autotune.hardware import driver_calls
from autotune.hardware.guard.journal import Entry, damage_report
from autotune.hardware.guard.locks import in_use
from autotune.hardware.guard.record import Record, still_set
from autotune.hardware.guard.restoring import is_in_force, knobs_by_key
from autotune.hardware.inventory import Inventory
from autotune.hardware.knobs import part_of


@dataclass(frozen=True)
class Leftover:
    """A change that is on record, or the like changes of several devices."""

    text: str
    uid: int
    """The account that can restore it."""
    is_held: bool = False
    is_guarded: bool = False
    """Whether a living guard will put it back."""


def leftovers(
    record: Record, discover: Callable[[], Inventory], job: str | None = None, deadline_s: float = math.inf
) -> list[Leftover]:
    """List the changes in every account's journals, or only those of one Slurm job."""
    discover, found = functools.cache(discover), []
    for uid, journal in (*((record.uid, own) for own in record.own()), *record.of_others()):
        is_trusted = uid in (0, record.uid)
        if is_trusted:
            found += [Leftover(damage_report(path), uid) for path in journal.damaged()]
        entries = journal.entries() if is_trusted else _borne_out(journal.entries(), discover, deadline_s)
        found += _grouped((entry for entry in entries if job in (None, entry.job)), uid)
    return found


def _borne_out(entries: list[Entry], discover: Callable[[], Inventory], deadline_s: float) -> list[Entry]:
    """Keep the entries that their devices do not contradict. Another user may write anything in their own journal."""

    def check() -> list[Entry]:
        knobs, devices = knobs_by_key(discover()), discover().devices()

        def is_borne_out(entry: Entry) -> bool:
            if knob := knobs.get((entry.device, entry.knob)):
                return is_in_force(knob, entry)
            return entry.device in devices or part_of(entry.knob) == "cpu"  # a CPU's devices show only by their knobs

        return list(filter(is_borne_out, entries))

    try:
        return driver_calls.opening(check, deadline_s) if entries else []
    except driver_calls.DriverHungError:
        return entries


def _grouped(entries: Iterable[Entry], uid: int) -> Iterable[Leftover]:
    groups: dict[tuple[str, bool, bool], list[Entry]] = defaultdict(list)
    for entry in sorted(entries, key=lambda entry: (entry.knob, entry.device)):
        groups[entry.knob, entry.held, not entry.held and bool(in_use(entry.device, uid))].append(entry)
    for (knob, is_held, is_guarded), (first, *others) in groups.items():
        text = f"{knob} is set now: {in_use(first.device)}" if is_guarded else still_set(first, uid, len(others))
        yield Leftover(text, uid, is_held, is_guarded)
