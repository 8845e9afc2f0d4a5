"""One lock for each device, seen by every user of the host, and gone with its holder."""

import fcntl
import os
import re
from contextlib import suppress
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


def _open(name: str) -> int:
    """Anyone may write in the folder, so no link is followed, and no file with a second name is used."""
    folder = os.open(_folder(), os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        try:
            file = os.open(name, os.O_RDWR | os.O_CREAT | os.O_EXCL, dir_fd=folder)
            os.fchmod(file, 0o666)
        except FileExistsError:
            file = os.open(name, os.O_RDWR | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=folder)
    finally:
        os.close(folder)
    if os.fstat(file).st_nlink != 1:
        os.close(file)
        raise OSError(f"{name} is a hard link")
    return file


class Locks:
    def __init__(self, holder: str) -> None:
        self._holder = holder
        self._files: dict[str, int] = {}

    def take(self, device: str) -> None:
        if device in self._files:
            return
        try:
            file = _open(re.sub(r"[^\w@.-]", "_", device) + ".lock")
        except OSError as error:
            raise MachineError(f"{device} cannot be locked ({error}). Check the folder {_folder()}.") from error
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            holder = "".join(filter(str.isprintable, os.read(file, 300).decode(errors="replace")))
            os.close(file)
            raise Busy(f"{device} is in use by {holder or 'another tuner'}. Wait for it to end, or stop it.") from None
        self._files[device] = file
        with suppress(OSError):  # on a full disk the lock still holds; it only names nobody
            os.ftruncate(file, 0)
            os.write(file, self._holder.encode())

    def release(self, device: str) -> None:
        os.close(self._files.pop(device))

    def __contains__(self, device: str) -> bool:
        return device in self._files
