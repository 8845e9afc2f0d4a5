"""Reads and writes the studies of one storage."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import TypeVar

from optuna.exceptions import DuplicatedStudyError, OptunaError, UpdateFinishedTrialError
from optuna.storages import BaseStorage
from optuna.study import StudyDirection
from optuna.trial import FrozenTrial, TrialState
from sqlalchemy.exc import DBAPIError, InterfaceError, OperationalError, PendingRollbackError, SQLAlchemyError

from autotune.errors import InputError, MachineError
from autotune.record import Record
from autotune.secrets import redact
from autotune.store import study as layout
from autotune.store.connect import connect, exclusive
from autotune.store.location import file_of, resolve
from autotune.store.recommendation import Recommendation
from autotune.store.records import Curve, Failure, Identity, Reservation, Trial
from autotune.store.results import TechniqueResult
from autotune.store.study import (
    RECORD,
    RESERVATION,
    NewerFormatError,
    Study,
    finished_trial,
    optuna_trial,
    trial_in,
    valid,
)

T = TypeVar("T")
_LASTING_REFUSALS = ("authentication failed", "does not exist", "no password", "pg_hba")


class StorageUnavailableError(MachineError):
    """The server does not answer, and may come back."""


def _lost_connection(error: BaseException | None) -> BaseException | None:
    """Find a lost connection among the causes of an error, which may be only that of the clean-up after it."""
    while error and not isinstance(error, OperationalError | InterfaceError | PendingRollbackError):
        error = error.__cause__ or error.__context__
    return error


@contextmanager
def explained(url: str) -> Iterator[None]:
    """Turn whatever a storage raises into an error for the user, without its password."""
    try:
        yield
    except (SQLAlchemyError, OptunaError, OSError, RuntimeError, ValueError) as raised:
        lost = _lost_connection(raised)
        error = lost or raised.__cause__ or raised
        cause = redact(str(error.orig if isinstance(error, DBAPIError) else error).strip().partition("\n")[0])
        may_return = lost and not any(words in cause for words in _LASTING_REFUSALS)
        kind = StorageUnavailableError if may_return and not file_of(url) else MachineError
        raise kind(
            f"The store {redact(url)} cannot be used ({cause}). Check it, or name another with --storage."
        ) from None


class Store:
    """The studies in one Optuna storage, with their trials and results."""

    def __init__(self, url: str | None = None) -> None:
        self.url = resolve(url)
        self.shown = redact(self.url)
        self.too_new: list[str] = []
        """The studies that the last listing left out, because a newer version wrote them."""
        self._connect()

    def _connect(self) -> None:
        with explained(self.url):
            self._storage = connect(self.url)

    def _do(self, action: Callable[[BaseStorage], T]) -> T:
        with explained(self.url):
            return action(self._storage)

    def _on(self, name: str, action: Callable[[BaseStorage, int], T]) -> T:
        def find_and_act(storage: BaseStorage) -> T:
            try:
                number = storage.get_study_id_from_name(name)
            except KeyError:
                raise InputError(f"{self.shown} has no study {name!r}. `autotune studies` lists them.") from None
            return action(storage, number)

        return self._do(find_and_act)

    def studies(self) -> list[Study]:
        """Return our studies, oldest first. Optuna studies that autotune did not make are left out."""
        found, self.too_new = [], []
        for frozen in self._do(lambda storage: storage.get_all_studies()):
            try:
                found.append(Study.read(frozen.study_name, frozen.user_attrs))
            except NewerFormatError:
                self.too_new.append(frozen.study_name)
            except InputError:
                continue
        return found

    def study(self, name: str) -> Study:
        """Return the study of this name."""
        return Study.read(name, self._on(name, lambda storage, number: storage.get_study_user_attrs(number)))

    def latest(self) -> Study:
        """Return the study that was last made, or last got a result."""
        if not (studies := self.studies()):
            for name in self.too_new:
                self.study(name)  # raises the error that asks for an upgrade
            raise InputError(f"{self.shown} has no study yet. Make one with `autotune run`.")
        return max(studies, key=lambda study: (study.recommendation or study.identity).origin.at)

    def named_or_latest(self, name: str | None) -> Study:
        """Return the study of this name or, without a name, the latest."""
        return self.study(name) if name else self.latest()

    def open(self, identity: Identity, name: str | None = None) -> Study:
        """Return the study for an identity, creating it unless it exists."""
        name = name or identity.study
        self._do(lambda storage: create(storage, identity, name))
        return self.study(name)

    def delete(self, name: str) -> None:
        """Delete a study with its trials."""
        self._on(name, lambda storage, number: storage.delete_study(number))

    def frozen_trials(self, study: str, *states: TrialState) -> list[FrozenTrial]:
        """Return a study's trials as Optuna holds them: all, or those in the given states."""
        return self._on(study, lambda storage, number: storage.get_all_trials(number, False, states or None))

    def trials(self, study: str) -> list[Trial]:
        """Return a study's finished trials, oldest first."""
        return [trial for each in self.frozen_trials(study) if (trial := trial_in(each))]

    def uniform_trials(self, study: str) -> list[Trial]:
        """Return the trials that held one setting throughout, leaving out those with regions."""
        return [trial for trial in self.trials(study) if not trial.regions]

    def add_trial(self, study: str, trial: Trial, value: float | None) -> None:
        """Store a finished trial, with its objective's value or None for a failure.

        It completes the reservation that has its id, if that still stands and the trial has no regions.
        """
        state = TrialState.FAIL if value is None else TrialState.COMPLETE

        def add(storage: BaseStorage, number: int) -> None:
            for running in storage.get_all_trials(number, False, (TrialState.RUNNING,)):
                reservation = valid(Reservation, running.user_attrs.get(RESERVATION))
                if reservation and reservation.id == trial.id and not trial.regions:
                    with suppress(UpdateFinishedTrialError):
                        storage.set_trial_user_attr(running._trial_id, RECORD, trial.as_json())
                        with suppress(UpdateFinishedTrialError):
                            storage.set_trial_state_values(running._trial_id, state, None if value is None else [value])
                        return
            storage.create_new_trial(number, finished_trial(trial, state, value))

        self._on(study, add)

    def reserve(
        self, study: str, choose: Callable[[list[Reservation], list[Reservation]], Reservation | None]
    ) -> Reservation | None:
        """Let one worker at a time choose its next trial, and store the choice as a running trial.

        `choose` gets the reservations that stand and those of dead workers, whose trials are marked as failed.
        """
        with explained(self.url), self._exclusive(study):
            standing, dead = self.sort_reservations(study)
            if reservation := choose(standing, dead):
                attributes = {RESERVATION: reservation.as_json()}
                running = optuna_trial(reservation.start, reservation.setting, TrialState.RUNNING, None, attributes)
                self._on(study, lambda storage, number: storage.create_new_trial(number, running))
            return reservation

    @contextmanager
    def _exclusive(self, study: str) -> Iterator[None]:
        with exclusive(self.url, study):
            yield

    def sort_reservations(self, study: str, given_up: str | None = None) -> tuple[list[Reservation], list[Reservation]]:
        """Return the reservations that stand and those that do not, marking the latter as failed.

        One does not stand if it has expired, its worker has died, or its id is `given_up`.
        """

        def sort(storage: BaseStorage, number: int) -> tuple[list[Reservation], list[Reservation]]:
            standing, dead = [], []
            for running in storage.get_all_trials(number, False, (TrialState.RUNNING,)):
                reservation = valid(Reservation, running.user_attrs.get(RESERVATION))
                if reservation and reservation.id != given_up and reservation.stands(time.time()):
                    standing.append(reservation)
                elif reservation:
                    with suppress(UpdateFinishedTrialError):
                        storage.set_trial_state_values(running._trial_id, TrialState.FAIL)
                        dead.append(reservation)
            return standing, dead

        return self._on(study, sort)

    def add_failure(self, study: str, failure: Failure) -> None:
        """Record that the job fails at a setting."""
        self.set_attribute(study, layout.failure_name(failure.setting), failure)

    def clear_failures(self, study: Study) -> None:
        """Forget a study's failures, so that searches try those settings again."""
        for failure in study.failures:
            self.set_attribute(study.name, layout.failure_name(failure.setting), None)

    def set_curve(self, study: str, curve: Curve) -> None:
        """Store the summary of a study's trials."""
        self.set_attribute(study, layout.CURVE, curve)

    def set_technique(self, study: str, technique: str, result: TechniqueResult) -> None:
        """Store one technique's result."""
        self.set_attribute(study, layout.TECHNIQUE + technique, result)

    def set_recommendation(self, recommendation: Recommendation) -> None:
        """Store a recommendation as the latest result of its study."""
        self.set_attribute(recommendation.study, layout.RECOMMENDATION, recommendation)

    def update_recommendation(self, recommendation: Recommendation) -> bool:
        """Store a recommendation if it supersedes the one that its study has now. Returns whether it did."""
        if is_better := recommendation.supersedes(self.study(recommendation.study).recommendation):
            self.set_recommendation(recommendation)
        return is_better

    def set_attribute(self, study: str, name: str, value: object) -> None:
        """Store a record, or plain JSON, in an attribute of a study."""
        document = value.as_json() if isinstance(value, Record) else value
        self._on(study, lambda storage, number: storage.set_study_user_attr(number, name, document))


def create(storage: BaseStorage, identity: Identity, name: str) -> None:
    """Create a study with its identity, unless it exists."""
    with suppress(DuplicatedStudyError):
        storage.create_new_study([StudyDirection.MINIMIZE], name)
    number = storage.get_study_id_from_name(name)
    if RECORD not in storage.get_study_user_attrs(number):
        storage.set_study_user_attr(number, RECORD, identity.as_json())


def copy_study(study: Study, source: Store, target: Store) -> int:
    """Copy what the target lacks of a study, and return the number of trials added. The newer result stays."""
    there = target.open(study.identity, study.name)
    ended = (TrialState.COMPLETE, TrialState.FAIL)
    known = {trial.id for each in target.frozen_trials(study.name, *ended) if (trial := trial_in(each))}
    added = 0
    for each in source.frozen_trials(study.name, *ended):
        if (trial := trial_in(each)) and trial.id not in known:
            target.add_trial(study.name, trial, each.value)
            added += 1
    ours, theirs = study.recommendation, there.recommendation
    ours_is_newer = ours and (not theirs or (ours.origin.at > theirs.origin.at and ours.supersedes(theirs)))
    replaced = (layout.RECOMMENDATION, layout.CURVE) if ours_is_newer else ()
    for name, value in study.attributes.items():
        if name in replaced or name not in there.attributes:
            target.set_attribute(study.name, name, value)
    return added
