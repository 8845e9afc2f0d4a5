"""Keeps old values on disk: one file for each changed knob of a device, written before the change."""

import json
import re
import socket
from dataclasses import asdict, dataclass, field
from pathlib import Path

from autotune.errors import MachineError
from autotune.hardware.knobs import UNITS, State
from autotune.paths import write_atomically

FORMAT = 1
ROOT_STATE = Path("/run/autotune")


def boot_id() -> str:
    """Return the kernel's id of this boot."""
    return Path("/proc/sys/kernel/random/boot_id").read_text().strip()


@dataclass(frozen=True)
class Entry:
    """What is needed to undo the change of one knob of one device."""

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


def _parse(path: Path) -> Entry | None:
    try:
        entry = Entry(**json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError):
        return None
    well_formed = isinstance(entry.device, str) and isinstance(entry.old, list) and entry.knob in list(UNITS)
    return entry if well_formed and entry.format == FORMAT else None


class Journal:
    """A folder of entries, which outlives the guard that wrote them."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def _path(self, entry: Entry) -> Path:
        return self._folder / re.sub(r"[^\w@.-]", "_", f"{entry.host}.{entry.device}.{entry.knob}.json")

    def put(self, entry: Entry) -> None:
        """Write an entry, replacing the one for the same knob and device."""
        try:
            write_atomically(self._path(entry), json.dumps(asdict(entry)))
        except OSError as error:
            remedy = "Free some space, or point AUTOTUNE_HOME at a writable folder."
            raise MachineError(f"The journal in {self._folder} cannot be written ({error}). {remedy}") from error

    def drop(self, entry: Entry) -> None:
        """Delete an entry."""
        self._path(entry).unlink(missing_ok=True)

    def entries(self) -> list[Entry]:
        """List this host's entries in the order of restoring. Those that a reboot has undone are deleted."""
        found = (_parse(path) for path in self._folder.glob("*.json"))
        current = []
        for entry in (entry for entry in found if entry and entry.host == socket.gethostname()):
            if entry.boot_id == boot_id():
                current.append(entry)
            else:
                self.drop(entry)
        return sorted(current, key=lambda entry: -list(UNITS).index(entry.knob))

    def unreadable(self) -> list[Path]:
        """List the files that hold no entry that this version can read."""
        return [path for path in self._folder.glob("*.json") if not _parse(path) and path.exists()]
