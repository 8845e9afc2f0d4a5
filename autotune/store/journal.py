"""Keeps studies in a file of Optuna's journal format: one JSON entry a line, which any process may append to.

The reader is our own, because Optuna's refuses the whole file for one damaged line.
"""

import json
import os
import re
import uuid
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from optuna.storages.journal import JournalFileOpenLock
from optuna.study import StudyDirection
from optuna.trial import TrialState

from autotune.store.backend import Backend, NewTrial, NoSuchStudyError, Say, StoredTrial
from autotune.store.journal_state import Entry, JournalState, JournalStudy, Operation
from autotune.store.records import now
from autotune.store.worker import note_progress

_ENTRY_START = re.compile(rb'(?=\{"op_code": ?\d+, ?"worker_id")')
_HEAD_BYTES = 1 << 20
_STALE_LOCK_S = 10  # a lock that is held this long belongs to a process that has died or was stopped


def _timestamp() -> str:
    return now().isoformat(timespec="microseconds")


def _require_journal(file: Path) -> None:
    """Refuse a file of another kind, such as a training's log. It would be taken for a damaged journal, and mended."""
    with file.open("rb") as opened:
        head = opened.read(_HEAD_BYTES).strip(b"\0\r\n")
    is_empty_or_torn = b'{"op_code"'.startswith(head)
    if b'"op_code"' not in head and not is_empty_or_torn:
        raise ValueError("the file is not a journal, and is left as it is")


def _creation_of(trial: NewTrial, study: int, at: str) -> Entry:
    return {
        "op_code": Operation.CREATE_TRIAL,
        "study_id": study,
        "datetime_start": at,
        **({"datetime_complete": at} if trial.state.is_finished() else {}),
        "state": trial.state,
        "value": trial.value,
        "values": None,
        "distributions": {name: distribution for name, (_, distribution) in trial.params.items()},
        "params": {name: number for name, (number, _) in trial.params.items()},
        "user_attrs": trial.user_attrs,
    }


class Journal(Backend):
    """A journal file. Reading one that is whole writes nothing and takes no lock."""

    def __init__(self, file: Path, say: Say) -> None:
        self._file, self._say = file, say
        self._worker = f"{uuid.uuid4()}-0"
        if not file.exists():
            file.touch()
        self._rewind()
        if self._read():
            try:
                with self._writing():
                    pass
            except OSError:
                say(f"The last line of {file} is cut short, and is passed over.")

    def _rewind(self) -> None:
        """Forget what has been read."""
        _require_journal(self._file)
        self._state = JournalState()
        self._offset = self._lines = 0
        self._last_line = b""

    def _read(self) -> bytes:
        """Take in the lines that are new. Return what follows the last whole one: it is torn, or being written."""
        with self._file.open("rb") as file:
            file.seek(self._offset - len(self._last_line))
            if file.read(len(self._last_line)) != self._last_line:  # it was replaced, and now numbers things otherwise
                self._rewind()
                file.seek(0)
            for line in file:
                if not line.endswith(b"\n"):
                    return line
                self._offset += len(line)
                self._lines += 1
                self._last_line = line
                if line.strip() and not self._apply(line):
                    self._salvage(line)
                note_progress()
        return b""

    def _apply(self, text: bytes) -> bool:
        try:
            self._state.apply(json.loads(text))
        except (LookupError, TypeError, ValueError, RecursionError):
            return False
        return True

    def _salvage(self, line: bytes) -> None:
        """Take in the whole entries of a damaged line. Other programs append to a torn one without starting anew."""
        self._state.has_losses = True
        for part in _ENTRY_START.split(line):
            self._apply(part.rstrip(b"\0\n"))
        self._say(
            f"Line {self._lines} of {self._file} is damaged, and is passed over. "
            "Leave it there; `autotune studies copy --to NEW.journal` makes a clean store."
        )

    @contextmanager
    def _writing(self) -> Iterator[None]:
        """Hold the file's lock, with everything read and the file ending in a whole line."""
        self._read()  # most of it, while others may still write
        lock = JournalFileOpenLock(str(self._file), _STALE_LOCK_S)
        lock.acquire()
        try:
            if tail := self._read():
                self._mend(tail)
            yield
        finally:
            with suppress(RuntimeError):  # we were stopped for so long that another process took it
                lock.release()

    def _mend(self, tail: bytes) -> None:
        """End the last line if it lacks only that. Otherwise move it to a file of its own."""
        try:
            json.loads(tail)
        except (ValueError, RecursionError):
            aside = Path(f"{self._file}.damaged")
            with aside.open("ab") as file:
                file.write(tail + b"\n")
            os.truncate(self._file, self._offset)
            self._say(f"The last line of {self._file} was cut short, as by a full disk. It is set aside in {aside}.")
        else:
            self._write(b"\n")
            self._read()

    def _write(self, content: bytes) -> None:
        with self._file.open("ab") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())

    def _append(self, *entries: Entry) -> None:
        signed = ({"op_code": entry["op_code"], "worker_id": self._worker} | entry for entry in entries)
        self._write("".join(json.dumps(entry, separators=(",", ":")) + "\n" for entry in signed).encode())

    def _key_of(self, study: str) -> int:
        if study not in self._state.keys:
            raise NoSuchStudyError(study)
        return self._state.keys[study]

    def _study(self, name: str) -> JournalStudy:
        study = self._state.studies[self._key_of(name)]
        assert study
        return study

    def studies(self) -> dict[str, dict[str, Any]]:
        self._read()
        return {name: dict(self._study(name).attributes) for name in self._state.keys}

    def attributes(self, study: str) -> dict[str, Any]:
        self._read()
        return dict(self._study(study).attributes)

    def create(self, study: str) -> None:
        with self._writing():
            if study not in self._state.keys:
                directions = [StudyDirection.MINIMIZE]
                self._append({"op_code": Operation.CREATE_STUDY, "study_name": study, "directions": directions})

    def delete(self, study: str) -> None:
        with self._writing():
            self._append({"op_code": Operation.DELETE_STUDY, "study_id": self._key_of(study)})

    def set_attribute(self, study: str, name: str, document: object) -> None:
        with self._writing():
            key = self._key_of(study)
            self._append({"op_code": Operation.SET_STUDY_ATTRIBUTE, "study_id": key, "user_attr": {name: document}})

    def trials(self, study: str, *states: TrialState) -> list[StoredTrial]:
        self._read()
        found = []
        for number, trial in enumerate(self._study(study).trials):
            if not states or trial.state in states:
                found.append(StoredTrial(trial.key, number, trial.state, trial.value, json.loads(trial.attributes)))
                note_progress()
        return found

    def add_trials(self, study: str, trials: Sequence[NewTrial]) -> None:
        with self._writing():
            key, at = self._key_of(study), _timestamp()
            self._append(*(_creation_of(trial, key, at) for trial in trials))

    def finish(self, key: int, state: TrialState, value: float | None, user_attrs: Mapping[str, Any]) -> bool:
        details = [
            {"op_code": Operation.SET_TRIAL_ATTRIBUTE, "trial_id": key, "user_attr": {name: document}}
            for name, document in user_attrs.items()
        ]
        end = {"state": state, "values": None if value is None else [value], "datetime_complete": _timestamp()}
        with self._writing():
            if not (trial := self._state.unfinished(key)):
                return False
            self._append(*details, {"op_code": Operation.FINISH_TRIAL, "trial_id": key, **end})
        self._read()  # had we been stopped, another process may have taken the lock and ended the trial first
        return set(user_attrs) <= set(json.loads(trial.attributes))
