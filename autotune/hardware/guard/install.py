"""Installs the elevated guard: a root-owned copy of the guard's code, which users start through sudo."""

import json
import os
import re
import shutil
import stat
import subprocess
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from autotune import paths
from autotune.errors import MachineError

FOLDER = Path("/usr/local/lib/autotune-guard")
_OFF = ("", "0", "false", "no", "off")
_SHARED_MODULES = ("errors.py", "paths.py", "units.py")
"""What the guard needs beside `hardware/`."""
_ENTRY_POINT = "from autotune.hardware.guard.elevated import main"
_PRINT_PATH = "import ctypes, sys, tomllib; print(*sys.path, sep='\\n')"
# sudo gives it no arguments and none of the caller's environment; -I ignores what is left, and -S every other package.
_LAUNCHER = f"""#!{{python}} -ISB
import sys
sys.path.insert(0, {{folder!r}})
{_ENTRY_POINT}
main()
"""


def chosen() -> Path | None:
    """Return the folder of the elevated guard, if the user has asked for it.

    It is never used with a stand-in for /sys: root would act on the real one.
    """
    asked = os.environ.get("AUTOTUNE_ELEVATE", "").strip()
    if asked.lower() in _OFF or os.environ.get("AUTOTUNE_SYSFS") or os.geteuid() == 0:
        return None
    return Path(asked) if asked.startswith("/") else FOLDER


def _open_to_others(path: Path, *, may_be_shared: bool = False) -> bool:
    """Tell whether a user other than root can change a path. In a shared folder, such as /tmp, they can only add."""
    status = path.lstat()
    is_shared = may_be_shared and stat.S_ISDIR(status.st_mode) and status.st_mode & stat.S_ISVTX
    return bool(status.st_uid or (status.st_mode & 0o022 and not is_shared and not path.is_symlink()))


def _first_open(paths: Iterable[Path]) -> Path | None:
    """Find one of these paths, or a folder or link on the way to one, through which a user could change it."""
    seen: set[tuple[Path, bool]] = set()

    def find(path: Path, may_be_shared: bool) -> Path | None:
        if (path, may_be_shared) in seen:
            return None
        seen.add((path, may_be_shared))
        if not os.path.lexists(path):
            return find(path.parent, False)  # whoever can add to that folder can supply it
        if _open_to_others(path, may_be_shared=may_be_shared):
            return path
        target = Path(os.path.realpath(path.parent), path.readlink()) if path.is_symlink() else path
        return find(target, may_be_shared) or find(path.parent, True)

    return next(filter(None, (find(path, False) for path in paths)), None)


def _parts_of(python: Path) -> Iterator[Path]:
    """Yield an interpreter, its standard library, and the folders in which it looks for them.

    A copy in a virtual environment loads the library of the Python that it was made from, even with -I and -S.
    """
    yield from (python, python.parent)
    yield from _libraries_in(python.parent.parent)
    for file in filter(os.path.isfile, (folder / "pyvenv.cfg" for folder in python.parents[:2])):
        yield file
        for home in map(Path, re.findall(r"(?im)^\s*home\s*=\s*(.*\S)", file.read_text(errors="replace"))):
            yield home
            yield from _libraries_in(home.parent)


def _libraries_in(prefix: Path) -> Iterator[Path]:
    yield from (prefix, *prefix.glob("lib*/libpython3*"))
    walked: set[Path] = set()
    for library in prefix.glob("lib*/python3*"):
        yield from (library.parent, library)  # it may be the zip file, which comes first on the path
        for folder, inner, files in os.walk(library, followlinks=True):
            is_new = (real := Path(folder).resolve()) not in walked
            walked.add(real)
            inner[:] = [name for name in inner if is_new and not name.endswith("-packages")]  # -S leaves those out
            yield from (Path(folder, name) for name in (*inner, *files))


def first_writable(folder: Path) -> Path | None:
    """Find any of the guard's code, its policy or its Python that someone other than root could change."""
    python = Path((folder / "guard").read_text().split()[0].removeprefix("#!")).resolve()
    own = [folder, *folder.rglob("*")]
    return next(filter(Path.is_symlink, own), None) or _first_open(own) or _first_open(_parts_of(python))


def sudoers_line(folder: Path) -> str:
    """Return the line that lets users start this install. Raises MachineError if that would be unsafe."""
    if unsafe := first_writable(folder):
        raise MachineError(
            f"{unsafe} can be changed by a user other than root, so the guard must not run as root. Fix that."
        )
    command = re.sub(r"[ ,:=#]", r"\\\g<0>", str(folder / "guard"))
    return f'ALL ALL=(root) NOPASSWD: {command} ""'


def _is_plain(path: Path) -> bool:
    return path.is_file() and not path.is_symlink()


def _first_stranger(folder: Path) -> Path | None:
    """Find a file that an install would replace, and that no earlier install wrote."""
    launcher, package, binding = (folder / name for name in ("guard", "autotune", "pynvml.py"))
    present = [path for path in (package, launcher, binding) if os.path.lexists(path)]
    if not (_is_plain(launcher) and _ENTRY_POINT.encode() in launcher.read_bytes()):
        return next(iter(present), None)
    own_names = ("hardware", "__init__.py", "__pycache__", *_SHARED_MODULES)
    added = (path for path in package.glob("*") if path.name not in own_names)
    paths_inside = (*present, *package.rglob("*"))
    files = (path for path in paths_inside if path != launcher and (path.is_symlink() or not path.is_dir()))
    not_code = (path for path in files if not _is_plain(path) or path.suffix not in (".py", ".pyc"))
    return next(added, None) or next(not_code, None)


def _require_fit(folder: Path) -> None:
    """Raise unless root can safely write in a folder, and nothing there would be lost."""
    if odd := re.search(r"[*?[\]\\\x00-\x1f]", str(folder)):
        raise MachineError(f"A sudoers line cannot safely name a path with {odd[0]!r}. Choose another --folder.")
    if stranger := _first_stranger(folder):
        raise MachineError(f"{stranger} is no part of an installed guard. Move it, or choose another --folder.")
    present = filter(Path.exists, (folder, *folder.parents))
    if unsafe := next((path for path in present if _open_to_others(path, may_be_shared=path != folder)), None):
        raise MachineError(f"{unsafe} can be changed by a user other than root. Choose another --folder.")


def _require_python(python: Path) -> None:
    """Raise unless the guard can run under a Python. One that a user can change is not even started."""
    remedy = "Name a Python from 3.11 that only root can change with --python."
    if not os.path.isfile(python) or not os.access(python, os.X_OK) or re.search(r"\s", str(python)):
        raise MachineError(f"{python} is no program, or has a space in its path. {remedy}")
    if unsafe := _first_open(_parts_of(python)):
        raise MachineError(f"{unsafe} can be changed by a user other than root. {remedy}")
    asked = subprocess.run([python, "-ISc", _PRINT_PATH], capture_output=True, text=True)
    if asked.returncode:
        raise MachineError(f"{python} is no Python from 3.11. {remedy}")
    loaded = set(filter(os.path.exists, map(Path, asked.stdout.splitlines())))
    if unchecked := loaded.difference(_parts_of(python)):
        raise MachineError(f"{python} loads its library from {min(unchecked)}, which is not beside it. {remedy}")


def _write_files(folder: Path, python: Path, users: Sequence[str]) -> None:
    import pynvml

    for name in ("guard", "pynvml.py"):
        (folder / name).unlink(missing_ok=True)  # the new ones are root's, whoever owned these
    (folder / "guard").write_text(_LAUNCHER.format(python=python, folder=str(folder)))  # first: it marks an install
    shutil.rmtree(folder / "autotune", ignore_errors=True)
    shared = [paths.PACKAGE / name for name in _SHARED_MODULES]
    for source in (*paths.PACKAGE.glob("hardware/**/*.py"), *shared):
        target = folder / "autotune" / source.relative_to(paths.PACKAGE)
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source, target)
    (folder / "autotune/__init__.py").touch()
    shutil.copyfile(pynvml.__file__, folder / "pynvml.py")
    if not os.path.lexists(folder / "policy.toml"):
        (folder / "policy.toml").write_text(f"users = {json.dumps(list(users))}\n")
    (folder / "guard").chmod(0o755)


def install(folder: Path, python: Path, users: Sequence[str]) -> None:
    """Copy the guard's code into a folder. It replaces an earlier install and nothing else, and keeps the policy."""
    if os.geteuid():
        raise MachineError("Installing the guard needs root. Run it with sudo.")
    _require_python(python)
    mask = os.umask(0o022)
    try:
        _require_fit(folder)
        folder.mkdir(parents=True, exist_ok=True)
        _require_fit(folder)  # in a folder such as /tmp, someone else may have made it meanwhile
        _write_files(folder, python, users)
    except OSError as error:
        raise MachineError(f"The guard cannot be installed in {folder} ({error}). Choose another --folder.") from None
    finally:
        os.umask(mask)
