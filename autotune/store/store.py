"""Reads and writes the studies of one storage."""

import logging
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import TypeVar

from optuna.trial import TrialState

from autotune.errors import AutotuneError, InputError, MachineError
from autotune.secrets import redact
from autotune.store import outbox
from autotune.store import study as layout
from autotune.store.backend import Backend, NoSuchStudyError, Say, StoredTrial
from autotune.store.connect import StorageUnavailableError, connect, explained, silence_of
from autotune.store.location import resolve
from autotune.store.locks import exclusive
from autotune.store.outbox import Write
from autotune.store.recommendation import Recommendation
from autotune.store.records import Curve, Failure, Identity, Reservation, Trial
from autotune.store.results import TechniqueResult
from autotune.store.study import RECORD, NewerFormatError, Study, id_in, reservation_in, trial_in, valid
from autotune.store.worker import Worker

T = TypeVar("T")
_LOG = logging.getLogger("autotune")
_PATIENCE_S = 15.0
_TURN_S = 3.0
_MOST_NAMED = 8
_BATCH = 2000  # trials in one write, between which other writers get in


@dataclass(frozen=True)
class Survey:
    """What the workers on a job have measured, and what they are measuring."""

    trials: Sequence[StoredTrial] = ()
    standing: Sequence[Reservation] = ()
    dead: Sequence[Reservation] = ()
    """Those that have expired, or whose workers have died. Each is in one survey only."""


Choose = Callable[[Survey], Reservation | None]


class Store:
    """The studies in one Optuna storage, with their trials and results. No call waits for ever on a silent one."""

    def __init__(self, url: str | None = None, say: Say = _LOG.warning) -> None:
        self.url = resolve(url)
        self.shown = redact(self.url)
        self.too_new: list[str] = []
        """The studies that the last listing left out, because a newer version wrote them."""
        self._say, self._worker = say, Worker()
        self._turn_s = _TURN_S
        self._connect()

    def _connect(self) -> None:
        self._backend = self._bounded(lambda: connect(self.url, self._say))
        try:
            for file in outbox.abandoned(outbox.folder_of(self.shown)):
                self._send(file)
        except StorageUnavailableError:
            raise
        except (AutotuneError, OSError) as error:
            self._say(f"An outbox cannot be sent, and is kept. {error}")

    def _bounded(self, call: Callable[[], T]) -> T:
        def explain() -> T:
            with explained(self.url):
                return call()

        try:
            return self._worker.call(explain, _PATIENCE_S)
        except TimeoutError:
            raise silence_of(self.url) from None

    def _do(self, action: Callable[[Backend], T]) -> T:
        try:
            return self._bounded(lambda: action(self._backend))
        except NoSuchStudyError as error:
            raise InputError(f"{self.shown} has no study {error.args[0]!r}. `autotune studies` lists them.") from None

    def studies(self) -> list[Study]:
        """Return our studies, oldest first. Optuna studies that autotune did not make are left out."""
        found, self.too_new = [], []
        for name, attributes in self._do(lambda backend: backend.studies()).items():
            try:
                found.append(Study.read(name, attributes))
            except NewerFormatError:
                self.too_new.append(name)
            except InputError:
                continue
        return found

    def study(self, name: str) -> Study:
        """Return the study of this name."""
        return Study.read(name, self._do(lambda backend: backend.attributes(name)))

    def find(self, written: str) -> Study:
        """Return the study that a user means: by its whole name, by its job's `--name`, or by a unique prefix."""
        try:
            return self.study(written)
        except InputError:
            studies = self.studies()
            fitting = [study for study in studies if study.identity.workload == written]
            fitting = fitting or [study for study in studies if written and study.name.startswith(written)]
            if not fitting or written in self.too_new:
                raise
        if len(fitting) > 1:
            listing = "".join(f"\n  {study.name}: {study.distinction}" for study in fitting[-_MOST_NAMED:])
            raise InputError(f"{written!r} fits {len(fitting)} studies. Name one, such as:{listing}")
        return fitting[0]

    def latest(self) -> Study:
        """Return the study that was last made, or last got a result."""
        if not (studies := self.studies()):
            for name in self.too_new:
                self.study(name)  # raises the error that asks for an upgrade
            raise InputError(f"{self.shown} has no study yet. Make one with `autotune run`.")
        return max(studies, key=lambda study: study.origin.at)

    def named_or_latest(self, name: str | None) -> Study:
        """Return the study of this name or, without a name, the latest."""
        return self.find(name) if name else self.latest()

    def open(self, identity: Identity, name: str | None = None) -> Study:
        """Return the study for an identity, creating it unless it exists."""
        study = name or identity.study

        def attributes_of(backend: Backend) -> dict[str, object]:
            with suppress(NoSuchStudyError):
                if RECORD in (attributes := backend.attributes(study)):
                    return attributes
            backend.create(study)
            backend.set_attribute(study, RECORD, identity.as_json())
            return backend.attributes(study)

        return Study.read(study, self._do(attributes_of))

    def delete(self, name: str) -> None:
        """Delete a study with its trials."""
        self._do(lambda backend: backend.delete(name))

    def frozen_trials(self, study: str, *states: TrialState) -> list[StoredTrial]:
        """Return a study's trials as Optuna holds them: all, or those in the given states."""
        return self._do(lambda backend: backend.trials(study, *states))

    def trials(self, study: str) -> list[Trial]:
        """Return a study's finished trials, oldest first."""
        return [trial for trial, _ in self.trials_with_values(study)]

    def trials_with_values(self, study: str) -> list[tuple[Trial, float | None]]:
        """Return a study's finished trials with their objective's values. One that was sent twice counts once."""
        found = {trial.id: (trial, each.value) for each in self.frozen_trials(study) if (trial := trial_in(each))}
        return list(found.values())

    def uniform_trials(self, study: str) -> list[Trial]:
        """Return the trials that held one setting throughout and on every GPU."""
        return [trial for trial in self.trials(study) if trial.is_uniform]

    def add_trial(self, study: str, trial: Trial, value: float | None) -> None:
        """Store a finished trial, with its objective's value or None for a failure."""
        self._add(study, [(trial, value)], self.frozen_trials(study, TrialState.RUNNING))

    def add_missing(self, study: str, trials: Iterable[tuple[Trial, float | None]]) -> int:
        """Store those of the trials, with their values, whose ids the study lacks. Returns how many that were."""
        return self._add(study, trials, self.frozen_trials(study))

    def _add(self, study: str, trials: Iterable[tuple[Trial, float | None]], stored: Sequence[StoredTrial]) -> int:
        """Store trials in bulk. Each completes the reservation with its id, if it is uniform and that still runs."""
        known = {id_in(each) for each in stored}
        reserved = {reservation.id: each.key for each in stored if (reservation := reservation_in(each))}
        missing = ((trial, value) for trial, value in trials if trial.id not in known)

        def add(backend: Backend) -> None:
            unreserved = []
            for trial, value in batch:
                new, key = layout.finished_trial(trial, value), reserved.get(trial.id) if trial.is_uniform else None
                if key is None or not backend.finish(key, new.state, new.value, new.user_attrs):
                    unreserved.append(new)
            if unreserved:
                backend.add_trials(study, unreserved)

        added = 0
        while batch := list(islice(missing, _BATCH)):
            self._do(add)
            added += len(batch)
        return added

    def reserve(self, study: str, choose: Choose, related: Sequence[str] = ()) -> Reservation | None:
        """Let one worker at a time choose its next trial, and store the choice as a running trial.

        The survey that `choose` gets also has the trials of the `related` studies.
        """
        with self.turn(study):
            if reservation := choose(self.survey(study, related)):
                self.add_reservation(study, reservation)
            return reservation

    @contextmanager
    def turn(self, study: str) -> Iterator[None]:
        """Keep a study's other workers from choosing. One that has kept its turn too long is not waited for again."""
        held = ExitStack()
        is_ours = self._bounded(lambda: held.enter_context(exclusive(self.url, study, self._turn_s)))
        self._turn_s = _TURN_S if is_ours else 0
        try:
            yield
        finally:
            with suppress(MachineError):  # a lost connection has released the lock
                self._bounded(held.close)

    def survey(self, study: str, related: Sequence[str] = ()) -> Survey:
        """Read a study's reservations, and its trials with those of related studies. Dead ones are marked as failed."""
        trials, standing, dead = self.frozen_trials(study), [], []
        for each in trials:
            if not (reservation := reservation_in(each)):
                continue
            if reservation.stands(time.time()):
                standing.append(reservation)
            elif self._fail(each):
                dead.append(reservation)
        for name in related:
            with suppress(InputError):  # it has been deleted meanwhile
                trials += self.frozen_trials(name)
        return Survey(trials, standing, dead)

    def add_reservation(self, study: str, reservation: Reservation) -> None:
        """Store a reservation as a running trial."""
        self._do(lambda backend: backend.add_trials(study, [layout.running_trial(reservation)]))

    def give_up(self, study: str, reservation: Reservation) -> None:
        """Mark a reservation's trial as failed, so that it is not left running."""
        for running in self.frozen_trials(study, TrialState.RUNNING):
            if (stored := reservation_in(running)) and stored.id == reservation.id:
                self._fail(running)

    def _fail(self, running: StoredTrial) -> bool:
        return self._do(lambda backend: backend.finish(running.key, TrialState.FAIL, None, {}))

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
        self._do(lambda backend: backend.set_attribute(study, name, layout.document_of(value)))

    def deliver(self, writes: Sequence[Write], *, is_late: bool) -> int:
        """Carry out writes from an outbox, each study's trials in bulk, and return the number of trials added.

        A write that `is_late` may have arrived before, and others may have stored better results meanwhile.
        """
        added = 0
        for study, identity in {write.study: write.identity for write in writes}.items():
            self.open(identity, study)
            if trials := [(write.trial, write.value) for write in writes if write.trial and write.study == study]:
                stored = self.frozen_trials(study) if is_late else self.frozen_trials(study, TrialState.RUNNING)
                added += self._add(study, trials, stored)
        for write in writes:
            if write.attribute and not (is_late and _is_outdated(write, self.study(write.study))):
                self.set_attribute(write.study, write.attribute, write.document)
        return added

    def _send(self, file: Path) -> None:
        """Deliver an outbox whose owner has ended. What cannot be read of it is set aside."""
        try:
            is_released = file.suffix == outbox.RELEASED_SUFFIX
            writes, damaged = (_writes_in(Store(str(file), self._say)), 0) if is_released else outbox.read_writes(file)
        except MachineError:
            return outbox.set_aside(file, "it cannot be read", self._say)
        if sent := self.deliver(writes, is_late=True):
            self._say(f"Sent {sent} trials that were waiting for {self.shown}.")
        if damaged:
            return outbox.set_aside(file, f"{damaged} of its {damaged + len(writes)} records are lost", self._say)
        outbox.discard(file)


def _is_newer(ours: Recommendation | None, theirs: Recommendation | None) -> bool:
    return bool(ours and (not theirs or (ours.origin.at > theirs.origin.at and ours.supersedes(theirs))))


def _is_outdated(write: Write, there: Study) -> bool:
    """Tell whether a late write would replace a better result, or a curve with more points."""
    if write.attribute == layout.RECOMMENDATION:
        return not _is_newer(valid(Recommendation, write.document), there.recommendation)
    curve = valid(Curve, write.document) if write.attribute == layout.CURVE else None
    return bool(curve and there.curve and len(curve.points) < len(there.curve.points))


def _writes_in(store: Store) -> list[Write]:
    """Return all that a store holds, as writes."""
    writes = []
    for study in store.studies():
        bare = Write(study=study.name, identity=study.identity)
        changes: list[dict[str, object]] = [{"trial": t, "value": v} for t, v in store.trials_with_values(study.name)]
        changes += [{"attribute": name, "document": each} for name, each in study.attributes.items() if name != RECORD]
        writes += [bare.model_copy(update=change) for change in changes]
    return writes


def copy_study(study: Study, source: Store, target: Store) -> int:
    """Copy what the target lacks of a study, and return the number of trials added. The newer result stays."""
    there = target.open(study.identity, study.name)
    added = target.add_missing(study.name, source.trials_with_values(study.name))
    replaced = (layout.RECOMMENDATION, layout.CURVE) if _is_newer(study.recommendation, there.recommendation) else ()
    for name, value in study.attributes.items():
        if name in replaced or name not in there.attributes:
            target.set_attribute(study.name, name, value)
    return added
