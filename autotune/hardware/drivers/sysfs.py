"""Reading and writing sysfs, whose files may each be absent, root-only or failing."""

import errno
import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from autotune.errors import MachineError
from autotune.hardware.device_knob import Knob, KnobRefusedError, State, require_writable

_FIRMWARE_LOCK = "The firmware has locked it; unlock it in the BIOS set-up."
_REFUSALS = {
    errno.EACCES: "Run `sudo autotune ...`, or ask an administrator to.",
    errno.EPERM: "The firmware or the kernel forbids it; check the BIOS set-up.",
    errno.EROFS: "/sys is read-only, as in a container. Mount it writable and name the mount in AUTOTUNE_SYSFS.",
    errno.ENODATA: _FIRMWARE_LOCK,
    errno.ENOSYS: _FIRMWARE_LOCK,
}


def root() -> Path:
    """Return where sysfs is mounted: AUTOTUNE_SYSFS, or /sys."""
    return Path(os.environ.get("AUTOTUNE_SYSFS") or "/sys")


def text(path: Path) -> str | None:
    """Return a file's first line, or None if it cannot be read."""
    try:
        with open(path, "rb", buffering=0) as file:  # quicker than read_text, and a server has thousands of these
            return file.readall().decode().partition("\n")[0].strip()
    except (OSError, ValueError):
        return None


def number(path: Path) -> int | None:
    """Return the integer in a file, or None if there is none."""
    try:
        return int(text(path) or "")
    except ValueError:
        return None


def cpu_list(written: str | None) -> set[int]:
    """Parse a list of CPUs in either of the kernel's forms: "0-3,8" and "0 1 2 3 8"."""
    spans = (part.partition("-") for part in (written or "").replace(",", " ").split())
    return {cpu for first, _, last in spans for cpu in range(int(first), int(last or first) + 1)}


def has_package(cpus: Sequence[int] | None, package: int) -> bool:
    """Tell whether any of the job's CPUs is on this socket. None stands for all CPUs."""
    own = {number(root() / f"devices/system/cpu/cpu{n}/topology/physical_package_id") for n in cpus or []} - {None}
    return not own or package in own


def identity(folder: Path) -> str:
    """Name a folder's device: alike for every user and mount of one sysfs, and differently in any other tree."""
    status = folder.stat()
    name = folder.resolve().name if folder.is_symlink() else folder.name
    return f"{name}@{status.st_dev}.{status.st_ino}"


def write(path: Path, value: int | str | None) -> None:
    """Write a value to a file that exists. With None it only opens the file, which shows the permission."""
    require_writable()
    try:
        file = os.open(path, os.O_WRONLY)
        try:
            if value is not None:
                written = os.write(file, f"{value}\n".encode())
                with suppress(OSError):  # for an ordinary file in sysfs's place, which is then never seen empty
                    os.ftruncate(file, written)
        finally:
            os.close(file)
    except OSError as error:
        cause = f"{path.name} of {path.parent.name} cannot be written ({error.strerror})."
        if error.errno in _REFUSALS:
            raise KnobRefusedError(f"{cause} {_REFUSALS[error.errno]}") from error
        raise MachineError(f"{cause} `autotune doctor` shows the device's state.") from error


class FileKnob(Knob):
    """A knob whose state is the content of some files of one folder."""

    def __init__(self, folder: Path, *names: str) -> None:
        self.device = identity(folder)
        self._files = [folder / name for name in names]
        self._awaited: dict[Path, str] = {}
        """For each file whose last write has not shown yet, what it held before."""

    def read(self) -> State:
        return [self._read_file(path) for path in self._files]

    def describe(self, state: State) -> str:
        return " and ".join(f"{path.name}={part}" for path, part in zip(self._files, state, strict=False))

    def has_landed(self) -> bool:
        self._awaited = {path: before for path, before in self._awaited.items() if text(path) == before}
        return not self._awaited

    def _restore(self, state: State) -> None:
        self._put(self._files, state)

    def _probe(self) -> None:
        write(self._files[0], None)

    def _read_file(self, path: Path) -> int | str:
        if not (content := text(path)):
            raise MachineError(f"{path.name} of {path.parent.name} cannot be read. Is the device offline?")
        return int(content) if content.isdigit() else content

    def _put(self, paths: Sequence[Path], values: Sequence[int | str], *, always: Path | None = None) -> None:
        """Write each file that shows another value or may be about to, and `always` that one file."""
        for path, value in zip(paths, values, strict=True):
            before = str(self._read_file(path))
            if before != str(value):
                write(path, value)
                self._awaited[path] = before
            elif self._awaited.pop(path, None) or path == always:
                write(path, value)
