"""One lock for each device, seen by every user of the host, and gone with its holder."""

import os
import re
from contextlib import ExitStack, suppress
from pathlib import Path

from autotune.errors import MachineError


class Busy(MachineError):
    """Another tuner has the device."""


def _folder() -> Path:
    folder = Path("/run/lock" if os.access("/run/lock", os.W_OK) or Path("/run/lock/autotune").is_dir() else "/tmp")
    with suppress(FileExistsError):
        (folder / "autotune").mkdir()
        (folder / "autotune").chmod(0o1777)
    return folder / "autotune"


def _open(path: Path, name: str) -> int:
    """Open a lock file. Anyone may write in the folder, so links and files with a second name are refused."""
    folder = os.open(path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        try:
            file = os.open(name, os.O_RDWR | os.O_CREAT | os.O_EXCL, dir_fd=folder)
            os.fchmod(file, 0o666 if path == _folder() else 0o600)
        except FileExistsError:
            file = os.open(name, os.O_RDWR | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=folder)
    finally:
        os.close(folder)
    if os.fstat(file).st_nlink != 1:
        os.close(file)
        raise OSError(f"{name} is a hard link")
    return file


def _lock(folder: Path, device: str, holder: str) -> int:
    import fcntl  # Windows has none

    try:
        folder.mkdir(parents=True, exist_ok=True)
        file = _open(folder, re.sub(r"[^\w@.-]", "_", device) + ".lock")
    except OSError as error:
        raise MachineError(f"{device} cannot be locked ({error}). Check the folder {folder}.") from error
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        other = "".join(filter(str.isprintable, os.read(file, 300).decode(errors="replace")))
        os.close(file)
        raise Busy(f"{device} is in use by {other or 'another tuner'}. Wait for it to end, or stop it.") from None
    with suppress(OSError):  # on a full disk the lock still holds; it only names nobody
        os.ftruncate(file, 0)
        os.write(file, holder.encode())
    return file


class Locks:
    """The device locks that one guard holds."""

    def __init__(self, holder: str, private: Path | None = None) -> None:
        """An elevated guard also locks in a `private` folder, where no user can take a lock away."""
        self._holder, self._private = holder, private
        self._held: dict[str, ExitStack] = {}

    def take(self, device: str) -> None:
        """Lock a device. Raises Busy, naming the holder, if another guard has it."""
        if device not in self._held:
            with ExitStack() as files:
                for folder in filter(None, (self._private, _folder())):
                    files.callback(os.close, _lock(folder, device, self._holder))
                self._held[device] = files.pop_all()

    def release(self, device: str) -> None:
        """Unlock a device, if we hold it."""
        if device in self._held:
            self._held.pop(device).close()
