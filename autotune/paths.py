"""Locates the files that autotune keeps and ships, and writes files safely."""

import errno
import os
import shutil
import sys
import time
from pathlib import Path

from autotune.errors import InputError

PACKAGE = Path(__file__).parent
_START = "import runpy, sys; sys.path.append(sys.argv.pop(1)); runpy.run_module(sys.argv.pop(1), run_name='__main__')"
_READER_WAIT_S = 5.0


def home() -> Path:
    """Return the folder of the default store, the logs, the recommendations and the journal."""
    if chosen := os.environ.get("AUTOTUNE_HOME"):
        return Path(chosen).expanduser().absolute()
    import platformdirs

    return platformdirs.user_data_path("autotune")


def bundled(folder: str, suffix: str) -> dict[str, Path]:
    """Return the shipped files of one kind, by name. A wheel has them inside the package, a checkout beside it."""
    root = PACKAGE / "bundled" / folder
    root = root if root.is_dir() else PACKAGE.parent / folder
    return {path.stem: path for path in sorted(root.glob(f"*{suffix}"))}


def module_command(module: str, *args: str) -> list[str]:
    """Return the command that runs one of our modules, without the working directory on its path."""
    return [sys.executable, "-P", "-c", _START, str(PACKAGE.parent), module, *args]


def write_atomically(path: Path, text: str, *, private: bool = False) -> None:
    """Write a file so that readers see the old content or the new, also after a crash."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".draft-{os.urandom(8).hex()}")  # containers that share a folder also share process ids
    try:
        with draft.open("w", encoding="utf-8", newline="") as file:
            if private:
                draft.chmod(0o600)
            elif path.is_file():
                shutil.copymode(path, draft)
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def is_stream(path: Path) -> bool:
    """Tell whether a path leads to a pipe, a device or an open descriptor, which can be written but not replaced."""
    names_descriptor = os.path.abspath(path).startswith(("/dev/stdout", "/dev/stderr", "/dev/fd/", "/proc/"))
    return names_descriptor or (os.path.exists(path) and not os.path.isfile(path) and not os.path.isdir(path))


def write_output(path: Path, text: str) -> None:
    """Write a file that the user named. A link, a pipe or a device is written through, and stays what it is."""
    target = Path(os.path.realpath(path))
    if is_stream(path):
        with open(_open_stream(path), "w", encoding="utf-8", newline="") as stream:
            stream.write(text)
    elif target.is_dir() or target.is_symlink() or (target.exists() and target.stat().st_nlink > 1):
        target.write_text(text, encoding="utf-8", newline="")  # keeps hard links; a folder or a loop of links raises
    else:
        write_atomically(target, text)


def _open_stream(path: Path) -> int:
    """Open a pipe or a device for writing. A pipe's reader is waited for, but not for ever."""
    until_s = time.monotonic() + _READER_WAIT_S
    while True:
        try:
            descriptor = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_NONBLOCK)
        except OSError as error:
            if error.errno != errno.ENXIO or not path.is_fifo():
                raise
            if time.monotonic() > until_s:
                raise OSError(error.errno, "nothing reads from this pipe") from None
            time.sleep(0.05)
        else:
            os.set_blocking(descriptor, True)
            return descriptor


def require_writable(path: Path, *, new_folders: bool = False) -> None:
    """Refuse an `--output` that `write_output` could not write, before any time is spent on its content.

    Its folder must exist, unless `new_folders` may be made.
    """
    target = Path(os.path.realpath(path))
    folder = next(filter(os.path.exists, target.parents), target) if new_folders else target.parent
    is_replaceable = os.path.isdir(folder) and os.access(folder, os.W_OK) and not os.path.isdir(target)
    if not (os.access(path, os.W_OK) if is_stream(path) else is_replaceable):
        raise InputError(f"--output {path} cannot be written. Name a file in a folder that exists.")
