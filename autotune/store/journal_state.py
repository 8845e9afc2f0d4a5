"""Replays the entries of an Optuna journal, also when some of them are lost.

An entry names a study or a trial by its place in the order of creation. So one lost entry would send all later ones to
the wrong study or trial. The ids inside our own records show where each belongs, and put the count right again.
"""

import json
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any

from optuna.trial import TrialState

from autotune.store.records import Identity
from autotune.store.study import RECORD, RESERVATION, valid

Entry = dict[str, Any]
_MOST_LOST = 1_000_000


class Operation(IntEnum):
    """The kinds of entry that we read and write, by Optuna's codes."""

    CREATE_STUDY = 0
    DELETE_STUDY = 1
    SET_STUDY_ATTRIBUTE = 2
    CREATE_TRIAL = 4
    FINISH_TRIAL = 6
    SET_TRIAL_ATTRIBUTE = 8


@dataclass(eq=False, slots=True)
class JournalTrial:
    """One trial, as far as the journal has been read."""

    key: int
    state: TrialState
    value: float | None = None
    attributes: str = "{}"
    """As JSON text, which takes a third of the memory."""


@dataclass
class JournalStudy:
    """One study, as far as the journal has been read."""

    attributes: dict[str, Any] = field(default_factory=dict)
    trials: list[JournalTrial] = field(default_factory=list)


def _id_in(record: object) -> str | None:
    return str(record.get("id")) if isinstance(record, dict) else None


def _writer_of(entry: Entry) -> str:
    """Return the process that wrote an entry. Optuna's worker id ends in the number of its thread."""
    return str(entry["worker_id"]).rpartition("-")[0]


class JournalState:
    """The studies and trials that a journal's entries add up to."""

    def __init__(self) -> None:
        self.keys: dict[str, int] = {}
        """Of the studies, by name."""
        self.studies: list[JournalStudy | None] = []
        self.trials: list[JournalTrial] = []
        self.has_losses = False
        """Set by the reader, once it has passed over a damaged entry."""
        self._reserved: dict[str, JournalTrial] = {}
        self._last_studies: dict[str, JournalStudy] = {}

    def apply(self, entry: Entry) -> None:
        """Take in the next entry. One that is malformed raises LookupError, TypeError or ValueError."""
        match entry["op_code"]:
            case Operation.CREATE_STUDY if entry["study_name"] not in self.keys:
                self.keys[entry["study_name"]] = len(self.studies)
                self.studies.append(JournalStudy())
            case Operation.DELETE_STUDY if self._study(entry):
                self._forget_name(entry["study_id"])
                self.studies[entry["study_id"]] = None
            case Operation.SET_STUDY_ATTRIBUTE if study := self._study(entry):
                study.attributes.update(entry["user_attr"])
                if self.has_losses and (identity := valid(Identity, dict(entry["user_attr"]).get(RECORD))):
                    self._forget_name(entry["study_id"])
                    self.keys[identity.study] = entry["study_id"]
            case Operation.CREATE_TRIAL if study := self._study(entry):
                self._create_trial(study, entry)
            case Operation.SET_TRIAL_ATTRIBUTE:
                self._set_trial_attribute(entry)
            case Operation.FINISH_TRIAL if trial := self.unfinished(entry["trial_id"]):
                trial.state, trial.value = TrialState(entry["state"]), next(iter(entry["values"] or ()), None)

    def unfinished(self, key: int) -> JournalTrial | None:
        """Return the trial with this key, if it can still change."""
        trial = self.trials[key] if 0 <= key < len(self.trials) else None
        return trial if trial and not trial.state.is_finished() else None

    def _forget_name(self, key: int) -> None:
        self.keys = {name: own for name, own in self.keys.items() if own != key}

    def _study(self, entry: Entry) -> JournalStudy | None:
        """Return the study that an entry names. One whose creation was lost gets its name from its identity."""
        key = entry["study_id"]
        while self.has_losses and len(self.studies) <= key < len(self.studies) + _MOST_LOST:
            self.studies.append(JournalStudy())
        if study := self.studies[key] if 0 <= key < len(self.studies) else None:
            self._last_studies[_writer_of(entry)] = study
        return study

    def _create_trial(self, study: JournalStudy, entry: Entry) -> None:
        attributes = dict(entry.get("user_attrs", {}))
        state = TrialState(entry.get("state", TrialState.RUNNING))
        trial = JournalTrial(len(self.trials), state, entry.get("value"), json.dumps(attributes))
        self.trials.append(trial)
        study.trials.append(trial)
        if reservation := _id_in(attributes.get(RESERVATION)):
            self._reserved[reservation] = trial

    def _set_trial_attribute(self, entry: Entry) -> None:
        attributes = dict(entry["user_attr"])
        if self.has_losses and (record := _id_in(attributes.get(RECORD))):
            self._realign(entry, record)
        if trial := self.unfinished(entry["trial_id"]):
            trial.attributes = json.dumps(json.loads(trial.attributes) | attributes)

    def _realign(self, entry: Entry, record: str) -> None:
        """Move the trial that reserved a record to the key that the entry gives it. If it was lost, make it anew."""
        key, trial = entry["trial_id"], self._reserved.get(record)
        if not trial:
            trial = self._reserved[record] = JournalTrial(min(key, len(self.trials)), TrialState.RUNNING)
            self._insert(trial.key, [trial])
            self._last_studies.get(_writer_of(entry), JournalStudy()).trials.append(trial)
        if not 0 <= key - trial.key < _MOST_LOST:
            raise ValueError("The entry names another trial than its record does.")
        if key > trial.key:
            self._insert(trial.key, [JournalTrial(0, TrialState.FAIL) for _ in range(key - trial.key)])

    def _insert(self, first: int, trials: list[JournalTrial]) -> None:
        self.trials[first:first] = trials
        for key, trial in enumerate(self.trials[first:], first):
            trial.key = key
