"""Watches the working folder for what a job changes in it, and keeps a scratch copy for a job to run in."""

import os
import shutil
import stat
import tempfile
import time
from collections import deque
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from pathlib import Path

import psutil

from autotune import paths
from autotune.errors import InputError

_LONGEST_SCAN_S = 1.0
_MOST_LISTED = 8
_CACHES = ("__pycache__", ".git")
_SCRATCH_ADVICE = "With --scratch, each launch runs in a fresh copy of the folder."

State = tuple[int, int, int]
"""A file's size, the time of its last change in nanoseconds, and its inode."""


def _is_the_jobs(folder: Path) -> bool:
    """Tell a folder of the job's own files from a cache, a virtual environment and our home."""
    return folder.name not in _CACHES and folder != paths.home() and not os.path.exists(folder / "pyvenv.cfg")


def _files_under(top: Path) -> Iterator[tuple[Path, State]]:
    """Yield the files under a folder, the nearest first. Sockets, such as the probe's, are left out."""
    folders = deque([top])
    while folders:
        with suppress(OSError), os.scandir(folders.popleft()) as entries:
            for entry in entries:
                with suppress(OSError):
                    if not entry.is_dir(follow_symlinks=False):
                        seen = entry.stat(follow_symlinks=False)
                        if not stat.S_ISSOCK(seen.st_mode):
                            yield Path(entry.path), (seen.st_size, seen.st_mtime_ns, seen.st_ino)
                    elif _is_the_jobs(Path(entry.path)):
                        folders.append(Path(entry.path))


class Snapshot:
    """The files under a folder at one moment. Of a huge one, it holds those that can be listed in the given time."""

    def __init__(self, top: Path, longest_s: float = _LONGEST_SCAN_S) -> None:
        self._taken_ns, deadline_s = time.time_ns(), time.monotonic() + longest_s
        self.files: dict[Path, State] = {}
        self.is_whole = True
        for path, state in _files_under(top):
            self.files[path] = state
            if time.monotonic() > deadline_s:
                self.is_whole = False
                break

    def changes_by(self, later: "Snapshot") -> set[Path]:
        """Return the files that were written, made or removed between the two moments."""
        written = {path for path, state in later.files.items() if self.files.get(path, state) != state}
        new = later.files.keys() - self.files.keys()
        made = {path for path in new if self.is_whole or later.files[path][1] >= self._taken_ns}
        removed = {path for path in self.files.keys() - later.files.keys() if not os.path.lexists(path)}
        return written | made | removed


class ScratchCopy:
    """A copy of the working folder in the temporary one. Links stand for what is around it, and for environments."""

    def __init__(self, original: Path) -> None:
        self._original = original
        self._holder = tempfile.TemporaryDirectory(prefix="autotune-scratch-", ignore_cleanup_errors=True)
        self.path = Path(self._holder.name) / original.relative_to("/")
        self._fresh: Snapshot | None = None
        size = sum(state[0] for _, state in _files_under(original))
        if size > shutil.disk_usage(self._holder.name).free / 2 or self.path.is_relative_to(original):
            self.close()
            raise InputError(
                f"--scratch cannot copy this folder ({size / 1e9:.1f} GB) to {tempfile.gettempdir()}. "
                "Point TMPDIR at a folder outside it, with twice that room."
            )
        self._link_surroundings()

    def _link_surroundings(self) -> None:
        """Make a path such as ../data lead where it does from the original."""
        for level in reversed((self._original, *self._original.parents[:-1])):
            copy = Path(self._holder.name) / level.parent.relative_to("/")
            copy.mkdir(exist_ok=True)
            with suppress(OSError):
                for entry in set(level.parent.iterdir()) - {level}:
                    (copy / entry.name).symlink_to(entry)

    def refresh(self) -> None:
        """Make the copy, and make it again if a launch has changed it."""
        if self._fresh and not self._fresh.changes_by(Snapshot(self.path, float("inf"))):
            return
        shutil.rmtree(self.path, ignore_errors=True)
        try:
            shutil.copytree(self._original, self.path, symlinks=True, ignore=self._link_the_rest, dirs_exist_ok=True)
        except OSError as error:
            raise InputError(f"--scratch cannot copy this folder ({str(error)[:200]}). Run without it.") from None
        self._fresh = Snapshot(self.path, float("inf"))

    def close(self) -> None:
        """Remove the copy."""
        self._holder.cleanup()

    def _link_the_rest(self, folder: str, names: list[str]) -> list[str]:
        """Link the virtual environments and our home, and return their names."""
        entries = (Path(folder, name) for name in names)
        linked = [entry for entry in entries if entry.is_dir() and not (_is_the_jobs(entry) or entry.name in _CACHES)]
        copy = self.path / Path(folder).relative_to(self._original)
        copy.mkdir(parents=True, exist_ok=True)
        for entry in linked:
            (copy / entry.name).symlink_to(entry)
        return [entry.name for entry in linked]


class WorkingFolder:
    """The folder that a job is launched in, perhaps many times. It tells the user what the job changes there."""

    def __init__(
        self,
        say: Callable[[str], None],
        ask: Callable[[str], bool] | None = None,
        *,
        scratch: bool = False,
        own_files: Collection[Path] = (),
    ) -> None:
        """`ask` puts a question to the user. Files whose paths begin like one of `own_files` are ours."""
        self._top, self._say, self._ask = Path.cwd(), say, ask
        self._own = tuple(str(path.absolute()) for path in own_files)
        self._scratch = ScratchCopy(self._top) if scratch else None
        self._before: Snapshot | None = None
        self._may_relaunch: bool | None = None
        self._told: set[Path] = set()

    @property
    def scratch(self) -> Path | None:
        """Where the job runs, if not in the working folder itself."""
        return self._scratch.path if self._scratch else None

    @property
    def is_declined(self) -> bool:
        """Whether the user has said that the job must not start again."""
        return self._may_relaunch is False

    def prepare_launch(self) -> bool:
        """Get ready for a launch. Returns False if the user wants none over the files that an earlier one changed."""
        if not self._before:
            self._before = Snapshot(self._top)
        elif self._may_relaunch is None and (changed := self._changes()):
            advice = "" if self._scratch else f" {_SCRATCH_ADVICE}"
            self._say(
                f"Warning: the job is about to start again, over files that it changed: {self._list(changed)}.{advice}"
            )
            self._may_relaunch = not self._ask or self._ask("Start it again, as often as the search needs?")
        if self._scratch:
            self._scratch.refresh()
        return not self.is_declined

    def tell_of_changes(self) -> None:
        """List the files that have changed since the first launch, if there are any that were not listed before."""
        changed = self._changes()
        if changed - self._told:
            self._told = changed
            self._say(f"Changed in the working folder while the job ran: {self._list(changed)}.")
        if self._before and not self._before.is_whole:
            self._say(f"The working folder is large, so only {len(self._before.files)} of its files were watched.")

    def close(self) -> None:
        """Remove the scratch copy."""
        if self._scratch:
            self._scratch.close()

    def _changes(self) -> set[Path]:
        if not self._before:
            return set()
        ours = {file.path for file in psutil.Process().open_files()}  # such as the file that our output goes to
        changed = self._before.changes_by(Snapshot(self._top))
        return {path for path in changed if str(path) not in ours and not str(path).startswith(self._own)}

    def _list(self, files: Collection[Path]) -> str:
        names = sorted(str(path.relative_to(self._top)) for path in files)
        more = f", and {len(names) - _MOST_LISTED} more" if len(names) > _MOST_LISTED else ""
        return ", ".join(names[:_MOST_LISTED]) + more
