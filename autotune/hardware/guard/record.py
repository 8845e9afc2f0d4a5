"""The host's record of what is changed: one journal for each account, in places that every other account knows.

A guard reads them all, so that it never saves another's change as the old value. It replays only its own account's.
"""

import os
import socket
import stat
import zlib
from contextlib import suppress
from pathlib import Path

from autotune.hardware.drivers import sysfs
from autotune.hardware.guard.journal import BackedUpJournal, Entry, Journal, file_name
from autotune.hardware.guard.locks import Locks
from autotune.hardware.sudo import caller

ROOT_STATE = Path("/run/autotune")
_OPEN_FOLDERS = (Path("/var/tmp"), Path("/tmp"))  # for other accounts, and for a root that cannot write in /run
_GET_GENERATION = 0x80087601  # FS_IOC_GETVERSION


def _owner(folder: Path) -> int | None:
    """Return who owns a folder, if it is no link and nobody else can write in it."""
    with suppress(OSError):
        status = folder.lstat()
        if stat.S_ISDIR(status.st_mode) and not status.st_mode & 0o022:
            return status.st_uid
    return None


def _identity(folder: Path) -> str:
    """Tell a folder from an earlier one at its path. That may have had the same inode, but of another generation."""
    import fcntl  # Windows has none

    inode, generation = 0, bytes(8)
    with suppress(OSError):
        file = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
        try:
            inode = os.fstat(file).st_ino
            generation = fcntl.ioctl(file, _GET_GENERATION, generation)
        finally:
            os.close(file)
    return f"{zlib.crc32(bytes(folder) + generation):08x}.{inode}"


def _for_this_machine(place: Path) -> Path:
    """Return the folder in a place that holds this machine's state. A stand-in for /sys is another machine."""
    root = sysfs.root().resolve()
    if root == Path("/sys") or os.path.ismount(root):
        return place
    return place / "stand-ins" / _identity(root)


def state_folder() -> Path:
    """Return this account's folder for its journal and locks. It does not depend on the home folder."""
    uid = os.geteuid()
    places = [folder / f"autotune-{uid}" for folder in _OPEN_FOLDERS]
    for place in places if uid else [ROOT_STATE, *places]:
        with suppress(OSError):
            place.mkdir()
            place.chmod(0o755)
        if _owner(place) == uid and os.access(place, os.W_OK):
            return _for_this_machine(place)
    return _for_this_machine(ROOT_STATE)  # nobody else can write there; if we cannot either, the guard will say so


def every_journal() -> list[tuple[int, Path]]:
    """List the journal folders of this host, each with the account that owns it."""
    named = (place for folder in _OPEN_FOLDERS for place in folder.glob("autotune-[0-9]*"))
    places = [ROOT_STATE, *(place for place in named if place.name == f"autotune-{_owner(place)}")]
    folders = [(_owner(place), _for_this_machine(place) / "journal") for place in places]
    folders.append((0, ROOT_STATE / "journal"))  # release 0.1.0 wrote here for a stand-in too
    return [(uid, folder) for uid, folder in dict.fromkeys(folders) if uid is not None and _owner(folder) == uid]


def _file_system(path: Path) -> int:
    """Return the number of the file system that holds a path, or would."""
    return next(filter(os.path.exists, (path, *path.absolute().parents))).stat().st_dev


def _name_of_record(state: Path) -> str:
    """Return a random name that lasts as long as a state folder. It is kept as a link, which appears whole."""
    state.mkdir(parents=True, exist_ok=True)
    with suppress(FileExistsError):
        os.symlink(os.urandom(8).hex(), state / "name")
    return os.readlink(state / "name")


def _backups(state: Path, home: Path, uid: int) -> tuple[Path | None, list[Path]]:
    """Return the folder in a home for this record's backup, and the backups of this host's records that are lost.

    A container's record ends with it, while its home may be a volume. A home on the record's file system is no safer.
    """
    folder = _for_this_machine(home / "journal-backups" / file_name(socket.gethostname()))
    with suppress(OSError):
        if _file_system(home) != _file_system(state):
            current = folder / _name_of_record(state)
            return current, [other for other in folder.glob("*") if other != current and other.lstat().st_uid == uid]
    return None, []


class Record:
    """The host's journals of changed knobs, as one account sees them."""

    def __init__(self, state: Path, uid: int, in_home: Path | None = None) -> None:
        """`in_home` is where release 0.1.0 kept this account's journal. What it left there is restored too."""
        folder = state / "journal"
        backup, self._of_lost_records = _backups(state, in_home.parent, uid) if in_home else (None, [])
        self.journal = BackedUpJournal(folder, backup) if backup else Journal(folder, is_local=True)
        """Where new entries go."""
        self.uid, self._state, self._in_home = uid, state, in_home

    def locks(self, holder: str) -> Locks:
        """Make a set of device locks for a guard of this account."""
        return Locks(f"{holder} as uid {self.uid}", self._state / "locks")

    def own(self) -> list[Journal]:
        """List this account's journals, with the one that has the latest changes first."""
        on_host = [folder for uid, folder in every_journal() if uid == self.uid and folder != self.journal.folder]
        journals = [self.journal, *(Journal(folder, is_local=True) for folder in (*on_host, *self._of_lost_records))]
        if self._in_home and all(journal.folder != self._in_home for journal in journals):
            journals.append(Journal(self._in_home, owners=(0, self.uid)))
        return journals

    def of_others(self) -> list[tuple[int, Journal]]:
        """List the other accounts' journals, each with its owner."""
        others = [(uid, Journal(folder, is_local=True)) for uid, folder in every_journal() if uid != self.uid]
        if self._in_home:  # a home may be shared, or be a user's in a root shell
            strangers = Journal(self._in_home).writers() - {0, self.uid}
            others += [(uid, Journal(self._in_home, owners=(uid,))) for uid in sorted(strangers)]
        return others


def restore_command(uid: int) -> str:
    """Return the command with which the user can restore an account's entries."""
    import pwd  # Windows has none

    if uid == os.geteuid() and not caller():
        return "autotune restore"
    if not uid:
        return "sudo autotune restore"
    try:
        return f"sudo -u {pwd.getpwuid(uid).pw_name} autotune restore"
    except KeyError:
        return f"sudo -u '#{uid}' autotune restore"


def still_set(entry: Entry, uid: int, others: int = 0) -> str:
    """Say that an entry, and those of some other devices, are in force, and how to restore them."""
    devices = entry.device + (f" and {others} more" if others else "")
    maker = "`autotune apply`" if entry.held else "another run"
    return f"{entry.knob} of {devices} is still set by {maker}. Run `{restore_command(uid)}`."
