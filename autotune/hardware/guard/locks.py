"""One lock for each device, seen by every user of the host, and gone with its holder."""

import functools
import os
import re
import stat
from contextlib import suppress
from pathlib import Path

from autotune.errors import MachineError
from autotune.hardware.guard.journal import file_name


class Busy(MachineError):
    """Another tuner has the device."""


@functools.cache
def _shared_folder() -> Path:
    is_usable = os.access("/run/lock", os.W_OK) or os.path.isdir("/run/lock/autotune")
    folder = Path("/run/lock/autotune" if is_usable else "/tmp/autotune")
    with suppress(OSError):
        folder.mkdir()
        folder.chmod(0o1777)
    return folder


def _open(path: Path, name: str, mode: int) -> int:
    """Open a lock file. Anyone may write in the shared folder, so only a plain file with one name will do."""
    folder = os.open(path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        try:
            file = os.open(name, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600, dir_fd=folder)
            os.fchmod(file, mode)
        except FileExistsError:
            file = os.open(name, os.O_RDWR | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=folder)
    finally:
        os.close(folder)
    status = os.fstat(file)
    if status.st_nlink != 1 or not stat.S_ISREG(status.st_mode):
        os.close(file)
        raise OSError(f"{name} is no plain file")
    return file


def _lock(folder: Path, device: str, holder: str, mode: int) -> int:
    import fcntl  # Windows has none

    file = _open(folder, f"{file_name(device)}.lock", mode)
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        other = "".join(filter(str.isprintable, os.read(file, 300).decode(errors="replace"))).strip()
        os.close(file)
        raise Busy(f"{device} is in use by {other or 'another tuner'}. Wait for it to end, or stop it.") from None
    with suppress(OSError):  # on a full disk the lock still holds; it only names nobody
        os.write(file, holder.encode().ljust(300))
    return file


def in_use(device: str, uid: int | None = None) -> str | None:
    """Say who has locked a device, if anyone has, unless that is a guard of an account other than `uid`."""
    try:
        os.close(_lock(_shared_folder(), device, "autotune", 0o666))
    except Busy as busy:
        account = re.search(r" as uid (\d+)\. ", str(busy))  # a guard of release 0.1.0 does not say
        return None if account and uid not in (None, int(account[1])) else str(busy)
    except OSError:
        pass
    return None


class Locks:
    """The device locks that one guard holds.

    Each is two files. One is in the account's own folder, where no other user can take it, or take it away. The other
    is in a folder that all share. Whoever made that folder can spoil it, so one that cannot be used is done without.
    """

    def __init__(self, holder: str, own_folder: Path) -> None:
        self._holder, self._own_folder = holder, own_folder
        self._held: dict[str, list[int]] = {}

    def take(self, device: str, *, shared: bool = True) -> None:
        """Lock a device against this account's guards and, if `shared`, all others. Raises Busy, naming the holder."""
        if device in self._held:
            return
        try:
            if not os.path.isdir(self._own_folder):
                self._own_folder.mkdir(parents=True, exist_ok=True)
            self._held[device] = [_lock(self._own_folder, device, self._holder, 0o600)]
        except OSError as error:
            raise MachineError(f"{device} cannot be locked ({error}). Check the folder {self._own_folder}.") from error
        if shared:
            try:
                with suppress(OSError):
                    self._held[device].append(_lock(_shared_folder(), device, self._holder, 0o666))
            except Busy:
                self.release(device)
                raise

    def holds(self, device: str) -> bool:
        """Tell whether we have locked a device."""
        return device in self._held

    def release(self, device: str) -> None:
        """Unlock a device, if we hold it."""
        for file in self._held.pop(device, []):
            os.close(file)

    def release_all(self) -> None:
        """Unlock every device."""
        for device in list(self._held):
            self.release(device)
