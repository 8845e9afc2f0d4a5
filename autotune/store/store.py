"""The studies of one storage."""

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
from autotune.store.connect import connect, turn
from autotune.store.location import file_of, resolve
from autotune.store.recommendation import Recommendation
from autotune.store.records import Claim, Curve, Failure, Identity, Trial
from autotune.store.results import TechniqueResult
from autotune.store.study import CLAIM, RECORD, NewerFormat, Study, finished_trial, optuna_trial, trial_in, valid

T = TypeVar("T")
_NOT_AWAY = ("authentication failed", "does not exist", "no password", "pg_hba")


class StorageUnavailableError(MachineError):
    """The server does not answer, and may come back."""


def _lost_connection(error: BaseException | None) -> BaseException | None:
    """A server that goes in mid-transaction may show only as the failure of the clean-up after it."""
    while error and not isinstance(error, OperationalError | InterfaceError | PendingRollbackError):
        error = error.__cause__ or error.__context__
    return error


@contextmanager
def explained(url: str) -> Iterator[None]:
    """Turns whatever a storage raises into a sentence without its password."""
    try:
        yield
    except (SQLAlchemyError, OptunaError, OSError, RuntimeError, ValueError) as raised:
        lost = _lost_connection(raised)
        error = lost or raised.__cause__ or raised
        cause = redact(str(error.orig if isinstance(error, DBAPIError) else error).strip().partition("\n")[0])
        away = lost and not any(words in cause for words in _NOT_AWAY)
        kind = StorageUnavailableError if away and not file_of(url) else MachineError
        raise kind(
            f"The store {redact(url)} cannot be used ({cause}). Check it, or name another with --storage."
        ) from None


class Store:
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
        """Oldest first. Other people's Optuna studies are left out."""
        found, self.too_new = [], []
        for frozen in self._do(lambda storage: storage.get_all_studies()):
            try:
                found.append(Study.read(frozen.study_name, frozen.user_attrs))
            except InputError as error:
                self.too_new += [frozen.study_name] * isinstance(error, NewerFormat)
        return found

    def study(self, name: str) -> Study:
        return Study.read(name, self._on(name, lambda storage, number: storage.get_study_user_attrs(number)))

    def latest(self) -> Study:
        """The study that was last made, or last got a result."""
        if not (studies := self.studies()):
            for name in self.too_new:
                self.study(name)  # says so
            raise InputError(f"{self.shown} has no study yet. Make one with `autotune run`.")
        return max(studies, key=lambda study: (study.recommendation or study.identity).origin.at)

    def open(self, identity: Identity, name: str | None = None) -> Study:
        """Creates the study unless it exists."""
        name = name or identity.study
        self._do(lambda storage: create(storage, identity, name))
        return self.study(name)

    def delete(self, name: str) -> None:
        self._on(name, lambda storage, number: storage.delete_study(number))

    def frozen_trials(self, study: str, *states: TrialState) -> list[FrozenTrial]:
        return self._on(study, lambda storage, number: storage.get_all_trials(number, False, states or None))

    def trials(self, study: str) -> list[Trial]:
        return [trial for each in self.frozen_trials(study) if (trial := trial_in(each))]

    def uniform_trials(self, study: str) -> list[Trial]:
        """Return the trials that held one setting throughout, leaving out those with regions."""
        return [trial for trial in self.trials(study) if not trial.regions]

    def add_trial(self, study: str, trial: Trial, value: float | None) -> None:
        """Completes the claim with the trial's id, if it still stands. Otherwise the trial is written whole."""
        state = TrialState.FAIL if value is None else TrialState.COMPLETE

        def add(storage: BaseStorage, number: int) -> None:
            for running in storage.get_all_trials(number, False, (TrialState.RUNNING,)):
                if (
                    (claim := valid(Claim, running.user_attrs.get(CLAIM)))
                    and claim.id == trial.id
                    and not trial.regions
                ):
                    with suppress(UpdateFinishedTrialError):
                        storage.set_trial_user_attr(running._trial_id, RECORD, trial.as_json())
                        with suppress(UpdateFinishedTrialError):
                            storage.set_trial_state_values(running._trial_id, state, None if value is None else [value])
                        return
            storage.create_new_trial(number, finished_trial(trial, state, value))

        self._on(study, add)

    def claim(self, study: str, choose: Callable[[list[Claim], list[Claim]], Claim | None]) -> Claim | None:
        """Lets one worker at a time choose its next trial, given the claims that stand and those of dead workers.

        The choice is stored as a running trial. A dead worker's trial is marked as failed, to be tried again.
        """
        with explained(self.url), self._turn(study):
            standing, dead = self.sort_claims(study)
            if claim := choose(standing, dead):
                running = optuna_trial(claim.start, claim.setting, TrialState.RUNNING, None, {CLAIM: claim.as_json()})
                self._on(study, lambda storage, number: storage.create_new_trial(number, running))
            return claim

    @contextmanager
    def _turn(self, study: str) -> Iterator[None]:
        with turn(self.url, study):
            yield

    def sort_claims(self, study: str, given_up: str | None = None) -> tuple[list[Claim], list[Claim]]:
        """Those that stand, and those that have just been failed: they ran out, or have the id `given_up`."""

        def sort(storage: BaseStorage, number: int) -> tuple[list[Claim], list[Claim]]:
            standing, dead = [], []
            for running in storage.get_all_trials(number, False, (TrialState.RUNNING,)):
                claim = valid(Claim, running.user_attrs.get(CLAIM))
                if claim and claim.id != given_up and claim.stands(time.time()):
                    standing.append(claim)
                elif claim:
                    with suppress(UpdateFinishedTrialError):
                        storage.set_trial_state_values(running._trial_id, TrialState.FAIL)
                        dead.append(claim)
            return standing, dead

        return self._on(study, sort)

    def add_failure(self, study: str, failure: Failure) -> None:
        self.set_attribute(study, layout.failure_name(failure.setting), failure)

    def clear_failures(self, study: Study) -> None:
        for failure in study.failures:
            self.set_attribute(study.name, layout.failure_name(failure.setting), None)

    def set_curve(self, study: str, curve: Curve) -> None:
        self.set_attribute(study, layout.CURVE, curve)

    def set_technique(self, study: str, technique: str, result: TechniqueResult) -> None:
        self.set_attribute(study, layout.TECHNIQUE + technique, result)

    def set_recommendation(self, recommendation: Recommendation) -> None:
        self.set_attribute(recommendation.study, layout.RECOMMENDATION, recommendation)

    def set_attribute(self, study: str, name: str, value: object) -> None:
        document = value.as_json() if isinstance(value, Record) else value
        self._on(study, lambda storage, number: storage.set_study_user_attr(number, name, document))


def create(storage: BaseStorage, identity: Identity, name: str) -> None:
    with suppress(DuplicatedStudyError):
        storage.create_new_study([StudyDirection.MINIMIZE], name)
    if RECORD not in storage.get_study_user_attrs(number := storage.get_study_id_from_name(name)):
        storage.set_study_user_attr(number, RECORD, identity.as_json())


def copy_study(study: Study, source: Store, target: Store) -> int:
    """Adds what the target lacks, and returns the number of trials added. Of two results, the newer one stays."""
    there = target.open(study.identity, study.name)
    ended = (TrialState.COMPLETE, TrialState.FAIL)
    known = {trial.id for each in target.frozen_trials(study.name, *ended) if (trial := trial_in(each))}
    added = 0
    for each in source.frozen_trials(study.name, *ended):
        if (trial := trial_in(each)) and trial.id not in known:
            target.add_trial(study.name, trial, each.value)
            added += 1
    ours, theirs = study.recommendation, there.recommendation
    newer = (
        {layout.RECOMMENDATION, layout.CURVE} if ours and (not theirs or ours.origin.at > theirs.origin.at) else set()
    )
    for name, value in study.attributes.items():
        if name in newer or name not in there.attributes:
            target.set_attribute(study.name, name, value)
    return added
