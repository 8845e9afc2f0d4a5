"""Installs the elevated guard: a root-owned copy of the guard's code, which users start through sudo."""

import json
import os
import shutil
import stat
import subprocess
from collections.abc import Sequence
from pathlib import Path

from autotune import paths
from autotune.errors import MachineError

FOLDER = Path("/usr/local/lib/autotune-guard")
# sudo gives it no arguments and none of the caller's environment; -I ignores what is left, and -S every other package.
_LAUNCHER = """#!{python} -ISB
import sys
sys.path.insert(0, {folder!r})
from autotune.hardware.guard.elevated import main
main()
"""


def chosen() -> Path | None:
    """Return the folder of the elevated guard, if the user has asked for it.

    It is never used with a stand-in for /sys: root would act on the real one.
    """
    asked = os.environ.get("AUTOTUNE_ELEVATE", "")
    if asked in ("", "0") or os.environ.get("AUTOTUNE_SYSFS") or os.geteuid() == 0:
        return None
    return Path(asked) if asked.startswith("/") else FOLDER


def _open_to_others(path: Path) -> bool:
    status = path.lstat()
    shared_safely = stat.S_ISDIR(status.st_mode) and status.st_mode & stat.S_ISVTX
    return bool(status.st_uid or (status.st_mode & 0o022 and not shared_safely and not path.is_symlink()))


def first_writable(folder: Path) -> Path | None:
    """Find any of the guard's code, its policy or its Python that someone other than root could change."""
    python = Path((folder / "guard").read_text().split()[0].removeprefix("#!")).resolve()
    library = python.parent.parent.glob("lib/python3*")
    own = [folder, *folder.rglob("*")]
    inside = (path for path in own if path.lstat().st_mode & 0o022 or path.is_symlink())
    around = (path for path in (*own, *folder.parents, python, *python.parents, *library) if _open_to_others(path))
    return next(inside, None) or next(around, None)


def sudoers_line(folder: Path) -> str:
    """Return the line that lets users start this install. Raises MachineError if that would be unsafe."""
    if unsafe := first_writable(folder):
        raise MachineError(
            f"{unsafe} can be changed by a user other than root, so the guard must not run as root. Fix that."
        )
    return f'ALL ALL=(root) NOPASSWD: {folder / "guard"} ""'


def install(folder: Path, python: Path, users: Sequence[str]) -> None:
    """Copy the guard's code into a folder, replacing any there. A policy that exists is kept."""
    import pynvml

    if os.geteuid():
        raise MachineError("Installing the guard needs root. Run it with sudo.")
    if (
        not python.exists()
        or subprocess.run([python, "-ISc", "import ctypes, tomllib"], capture_output=True).returncode
    ):
        raise MachineError(f"{python} is no Python from 3.11. Name one that only root can change with --python.")
    mask = os.umask(0o022)
    try:
        shutil.rmtree(folder / "autotune", ignore_errors=True)
        shared = [paths.PACKAGE / f"{name}.py" for name in ("errors", "paths", "units")]
        for source in (*paths.PACKAGE.glob("hardware/**/*.py"), *shared):
            target = folder / "autotune" / source.relative_to(paths.PACKAGE)
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(source, target)
        (folder / "autotune/__init__.py").touch()
        shutil.copyfile(pynvml.__file__, folder / "pynvml.py")
        if not (folder / "policy.toml").exists():
            (folder / "policy.toml").write_text(f"users = {json.dumps(list(users))}\n")
        (folder / "guard").write_text(_LAUNCHER.format(python=python, folder=str(folder)))
        (folder / "guard").chmod(0o755)
    except OSError as error:
        raise MachineError(f"The guard cannot be installed in {folder} ({error}). Choose another --folder.") from None
    finally:
        os.umask(mask)
