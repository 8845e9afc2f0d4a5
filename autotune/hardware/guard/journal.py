"""Keeps old values on disk: one file for each changed knob of a device, written before the change."""

import functools
import itertools
import json
import os
import re
import socket
import time
from collections.abc import Container, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from autotune.errors import MachineError
from autotune.hardware.guard.persistence import PersistenceMode
from autotune.hardware.knobs import UNITS, State

FORMAT = 1
WRITE_ORDER = (PersistenceMode.name, *UNITS)
"""All that an entry may name. Restoring goes in reverse."""
# Other users' journals are read too, and may hold anything.
_MOST_FILES, _LARGEST_FILE = 20_000, 4096
_REREADS, _REREAD_AFTER_S = 3, 0.02


class JournalError(MachineError):
    """An entry cannot be written."""


@functools.cache
def boot_id() -> str:
    """Return the kernel's id of this boot."""
    return Path("/proc/sys/kernel/random/boot_id").read_text().strip()


def file_name(text: str) -> str:
    """Return a name for a file about a device or a host."""
    return re.sub(r"[^\w@.-]", "_", text)


@dataclass(frozen=True)
class Entry:
    """What is needed to undo the change of one knob of one device.

    An elevated guard of an earlier version shares root's journal, and passes over an entry with any other field.
    """

    device: str
    knob: str
    old: State
    written: State | None = None
    """What the device showed after our last write; None while a write is under way."""
    held: bool = False
    """Made by `autotune apply`: only `autotune restore` undoes it."""
    job: str | None = None
    host: str = field(default_factory=socket.gethostname)
    boot_id: str = field(default_factory=boot_id)
    format: int = FORMAT


def _read(path: Path, owners: Container[int] | None = None) -> bytes:
    file = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
    try:
        is_trusted = owners is None or os.fstat(file).st_uid in owners  # it may have been swapped since the listing
        return os.read(file, _LARGEST_FILE) if is_trusted else b""
    finally:
        os.close(file)


def _overwrite(path: str, content: bytes) -> None:
    """Replace a small file's content in one write, which no kill cuts short.

    Renaming a new file over it, or truncating it, would make ext4 go to the disk for each of a thousand entries.
    """
    file = os.open(path, os.O_WRONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
    try:
        os.write(file, content.ljust(os.fstat(file).st_size))
    finally:
        os.close(file)


def _parse(path: Path, owners: Container[int] | None = None) -> Entry | None:
    try:
        entry = Entry(**json.loads(_read(path, owners)))
    except (OSError, ValueError, TypeError, RecursionError):
        return None
    has_names = isinstance(entry.device, str) and entry.knob in WRITE_ORDER
    has_states = isinstance(entry.old, list) and isinstance(entry.written, list | None)
    return entry if has_names and has_states and isinstance(entry.held, bool) and entry.format == FORMAT else None


def _owner(path: Path) -> int | None:
    with suppress(OSError):
        return path.lstat().st_uid
    return None


def _is_damaged(path: Path) -> bool:
    """Tell whether a file of this boot cannot be read."""
    with suppress(OSError):
        is_of_this_boot = time.time() - path.lstat().st_mtime < time.clock_gettime(time.CLOCK_BOOTTIME)
        return is_of_this_boot and not _parse(path) and os.path.lexists(path)
    return False


class Journal:
    """A folder of entries, which outlives the guard that wrote them."""

    def __init__(self, folder: Path, *, is_local: bool = False, owners: Container[int] | None = None) -> None:
        """Other hosts may share a folder that is not local. In one that is, another host name is a container's.

        With `owners`, only the files of those accounts count.
        """
        self.folder, self._is_local, self._owners = folder, is_local, owners

    def path(self, entry: Entry) -> str:
        """Return the file that holds an entry."""
        return os.path.join(self.folder, file_name(f"{entry.host}.{entry.device}.{entry.knob}.json"))

    def put(self, entry: Entry) -> None:
        """Write an entry, replacing the one for the same knob and device. A crash of the host voids it, so no fsync."""
        path, content = self.path(entry), json.dumps(vars(entry)).encode()
        try:
            if os.path.lexists(path):
                _overwrite(path, content)
            else:
                os.makedirs(self.folder, exist_ok=True)
                with open(f"{path}.draft", "wb") as draft:
                    draft.write(content)
                os.rename(f"{path}.draft", path)
        except OSError as error:
            raise JournalError(f"The journal in {self.folder} cannot be written ({error}). Make room there.") from error

    def drop(self, entry: Entry) -> None:
        """Delete an entry. One that cannot be deleted is only restored a second time."""
        with suppress(OSError):
            os.unlink(self.path(entry))

    def _files(self) -> Iterator[Path]:
        with suppress(OSError), os.scandir(self.folder) as listing:
            names = (file.name for file in itertools.islice(listing, _MOST_FILES))
            files = (self.folder / name for name in names if name.endswith(".json"))
            yield from (path for path in files if self._owners is None or _owner(path) in self._owners)

    def writers(self) -> set[int]:
        """Return the accounts that own its files."""
        return {uid for uid in map(_owner, self._files()) if uid is not None}

    def _of_this_host(self) -> list[Entry]:
        found = filter(None, (_parse(path, self._owners) for path in self._files()))
        return [entry for entry in found if self._is_local or entry.host == socket.gethostname()]

    def is_empty(self) -> bool:
        """Tell whether there is no file to read."""
        return not any(self._files())

    def entries(self) -> list[Entry]:
        """List the entries that this host has made since it started."""
        return [entry for entry in self._of_this_host() if entry.boot_id == boot_id()]

    def prune(self) -> None:
        """Delete the entries that a reboot has undone."""
        for entry in self._of_this_host():
            if entry.boot_id != boot_id():
                self.drop(entry)

    def damaged(self) -> list[Path]:
        """List the files that this host has written since it started, and that this version cannot read."""
        own = "" if self._is_local else file_name(f"{socket.gethostname()}.")
        suspects = [path for path in self._files() if path.name.startswith(own) and _is_damaged(path)]
        for _ in range(_REREADS):  # a living guard may have been rewriting one
            if suspects:
                time.sleep(_REREAD_AFTER_S)
                suspects = list(filter(_is_damaged, suspects))
        return suspects

    def with_damage(self, devices: Iterable[str]) -> set[str]:
        """Return those of some devices that a damaged file is named after."""
        names = [path.name for path in self.damaged()]
        return {device for device in devices if any(file_name(f".{device}.") in name for name in names)}


class BackedUpJournal(Journal):
    """A journal with a second copy of each entry, for when its own folder is lost. The copy may fail unnoticed."""

    def __init__(self, folder: Path, backup: Path) -> None:
        super().__init__(folder, is_local=True)
        self._backup = Journal(backup, is_local=True)

    def put(self, entry: Entry) -> None:
        super().put(entry)
        with suppress(MachineError):
            self._backup.put(entry)

    def drop(self, entry: Entry) -> None:
        self._backup.drop(entry)
        super().drop(entry)

    def prune(self) -> None:
        """Also delete the copies of entries that a guard with another backup has restored."""
        super().prune()
        for entry in self._backup._of_this_host():
            if not os.path.lexists(self.path(entry)):
                self._backup.drop(entry)


def damage_report(path: Path) -> str:
    """Say what a damaged entry means, and what to do about it."""
    return (
        f"The journal entry {path} is damaged, or from a newer autotune, so the old value of the knob that it is named "
        "after is not known. Check that knob, set it by hand if need be, and delete the file."
    )
