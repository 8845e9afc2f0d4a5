"""The store of a search: it never holds the search up, and loses nothing while it is unavailable.

Each write goes to the outbox at once, and from there to the store in the background. A read waits for a few seconds at
most. While the store is unavailable, reads return what is known of it already, with this process's own writes.
"""

import math
import time
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from concurrent.futures import wait
from contextlib import ExitStack, suppress
from dataclasses import replace
from typing import TypeVar

from autotune.errors import MachineError
from autotune.store.backend import Backend, Say
from autotune.store.connect import StorageUnavailableError, silence_of
from autotune.store.outbox import Outbox, Write, folder_of
from autotune.store.recommendation import Recommendation
from autotune.store.records import Identity, Reservation, Trial
from autotune.store.store import Choose, Store, Survey
from autotune.store.study import RECORD, Study, document_of

T = TypeVar("T")
_PATIENCE_S = 4.0  # of silence, after which the store counts as unavailable
_LONGEST_READ_S = 20.0  # of a store that is slow, but answers
_LONGEST_CLOSING_S = 3.0
_BRIEF_S = 1.0  # the wait near a deadline, after Ctrl-C, and for a store that has failed before
_SHARE_OF_TIME_LEFT = 0.2  # the most that one wait may take from a search with a deadline
_FIRST_RETRY_S, _LONGEST_RETRY_S = 2.0, 120.0


class DurableStore(Store):
    """A store whose writes wait in an outbox. Only opening it can fail, and only for a reason that will last."""

    def __init__(self, url: str | None, say: Say, *, deadline_s: float = math.inf, takes_turns: bool = False) -> None:
        """Open the store.

        Args:
            url: Its path or URL, or None for the usual one.
            say: Hears when the store goes away and comes back.
            deadline_s: On the monotonic clock. Waits shrink towards it, down to a second.
            takes_turns: Whether other workers are known to search the same study.
        """
        self._deadline_s, self._takes_turns = deadline_s, takes_turns
        self._server: Store | None = None
        self._is_away = False
        self._retry_s, self._retry_after_s = 0.0, _FIRST_RETRY_S
        self._studies: dict[str, Study] = {}
        self._trials: dict[str, dict[str, Trial]] = defaultdict(dict)
        self._surveys: dict[str, deque[Survey]] = defaultdict(deque)
        self._reserved: Reservation | None = None
        self._own_reservations: set[str] = set()
        super().__init__(url, say)

    def _connect(self) -> None:
        self._outbox = Outbox(folder_of(self.shown))
        try:
            self._wait_for(self._connected, _LONGEST_READ_S)
        except StorageUnavailableError as outage:
            self._note_outage(outage)

    def studies(self) -> list[Study]:
        with suppress(StorageUnavailableError):
            studies, self.too_new = self._ask(lambda server: (server.studies(), server.too_new))
            self._studies |= {study.name: study for study in studies}
            return studies
        return list(self._studies.values())

    def study(self, name: str) -> Study:
        try:
            self._studies[name] = self._ask(lambda server: server.study(name))
        except StorageUnavailableError:
            if name not in self._studies:
                raise
        return self._studies[name]

    def open(self, identity: Identity, name: str | None = None) -> Study:
        study = name or identity.study
        try:
            self._studies[study] = self._ask(lambda server: server.open(identity, study))
        except StorageUnavailableError:
            self._studies.setdefault(study, Study(study, identity, {RECORD: identity.as_json()}))
        return self._studies[study]

    def trials(self, study: str) -> list[Trial]:
        with suppress(StorageUnavailableError):
            stored = {trial.id: trial for trial in self._ask(lambda server: server.trials(study))}
            self._trials[study] = stored | self._trials[study]
        return list(self._trials[study].values())

    def add_trial(self, study: str, trial: Trial, value: float | None) -> None:
        if self._reserved and self._reserved.id == trial.id:
            self._reserved = None
        self._write(Write(study=study, identity=self._known(study).identity, trial=trial, value=value))
        self._trials[study][trial.id] = trial

    def set_attribute(self, study: str, name: str, value: object) -> None:
        known, document = self._known(study), document_of(value)
        self._write(Write(study=study, identity=known.identity, attribute=name, document=document))
        self._studies[study] = replace(known, attributes={**known.attributes, name: document})

    def update_recommendation(self, recommendation: Recommendation) -> bool:
        """Store a recommendation if it supersedes the study's. A store that answers has it when this returns."""
        is_better = super().update_recommendation(recommendation)
        self.study(recommendation.study)
        return is_better

    def reserve(self, study: str, choose: Choose, related: Sequence[str] = ()) -> Reservation | None:
        """Choose from the last survey, without waiting. The reservation and the next survey follow in the background.

        Workers that share a study would all choose the same. So they wait for their turns, while the store answers.
        """
        turn = ExitStack()

        def take_turn(server: Store) -> None:
            turn.enter_context(server.turn(study))
            self._surveys[study].append(server.survey(study, related))

        def publish(server: Store) -> None:
            if reservation and reservation is self._reserved:  # else its trial has overtaken it
                server.add_reservation(study, reservation)

        takes_turn = self._takes_turns and not self._is_away
        try:
            if takes_turn:
                with suppress(StorageUnavailableError):
                    self._ask(take_turn)
            reservation = self._reserved = choose(self._latest_survey(study))
            if reservation:
                self._own_reservations.add(reservation.id)
                self._post(publish)
        finally:
            self._worker.submit(turn.close)
        if not takes_turn:
            self._post(lambda server: self._surveys[study].append(server.survey(study, related)))
        return reservation

    def give_up(self, study: str, reservation: Reservation) -> None:
        self._reserved = None
        self._post(lambda server: server.give_up(study, reservation))

    def send(self, longest_s: float = _LONGEST_READ_S) -> bool:
        """Try now to deliver what is waiting. Return whether the store has everything."""

        def retry() -> None:
            self._retry_s = 0.0
            self._serve(lambda _: None)

        with suppress(StorageUnavailableError):
            self._wait_for(retry, longest_s)
        return not self._outbox.waiting

    def close(self, *, hurry: bool = False) -> None:
        """Try once more to deliver what is waiting, and leave the rest to the next process that opens the store."""
        if not self.send(_BRIEF_S if hurry else _LONGEST_CLOSING_S):
            if trouble := self._outbox.trouble:
                self._say(f"Some trials are lost: the store is away, and the outbox cannot be written ({trouble}).")
            else:
                self._say("The store does not have all trials yet. The next command that reaches it sends them.")
        wait([self._worker.submit(self._outbox.abandon)], 0.1)  # behind any call that hangs, which may yet deliver

    def _known(self, study: str) -> Study:
        return self._studies.get(study) or self.study(study)

    def _latest_survey(self, study: str) -> Survey:
        """Return what the other workers were last seen to do, with the dead reservations that are new since."""
        surveys = self._surveys[study]
        new = [surveys.popleft() for _ in range(len(surveys))] or [Survey()]
        standing = [each for each in new[-1].standing if each.id not in self._own_reservations]
        self._takes_turns |= bool(standing)
        return Survey(new[-1].trials, standing, [each for survey in new for each in survey.dead])

    def _write(self, write: Write) -> None:
        self._outbox.add(write)
        self._post(lambda _: None)

    def _post(self, action: Callable[[Store], object]) -> None:
        """Have the outbox delivered and then an action done, in the background."""
        if self._worker.silent_s > _PATIENCE_S:
            self._note_outage(silence_of(self.url))
        self._worker.submit(lambda: self._serve(action))

    def _ask(self, question: Callable[[Store], T]) -> T:
        """Have the outbox delivered and then a question answered, or raise `StorageUnavailableError`."""
        try:
            answer = self._wait_for(lambda: self._serve(question), _LONGEST_READ_S)
        except StorageUnavailableError as outage:
            self._note_outage(outage)
            raise
        self._is_away = False
        return answer

    def _do(self, action: Callable[[Backend], T]) -> T:
        return self._ask(lambda server: server._do(action))

    def _wait_for(self, call: Callable[[], T], longest_s: float) -> T:
        left_s = self._deadline_s - time.monotonic()
        affordable_s = min(_BRIEF_S, left_s) if self._is_away else max(_BRIEF_S, _SHARE_OF_TIME_LEFT * left_s)
        try:
            return self._worker.call(call, _PATIENCE_S, time.monotonic() + min(longest_s, affordable_s))
        except TimeoutError:
            raise silence_of(self.url) from None

    def _note_outage(self, cause: MachineError) -> None:
        if not self._is_away:
            self._is_away = True
            self._say(f"{cause} Until it is back, trials are kept in {self._outbox.folder}, and sent later.")

    def _connected(self) -> Store:
        """In the worker's thread: return the store itself, opening it the first time."""
        self._server = self._server or Store(self.url, self._say)
        return self._server

    def _serve(self, action: Callable[[Store], T]) -> T:
        """In the worker's thread: deliver the outbox, and then act. After a failure, ever more time is let pass."""
        if time.monotonic() < self._retry_s:
            raise silence_of(self.url)
        try:
            self._deliver(server := self._connected())
            return action(server)
        except MachineError as cause:
            self._retry_s = time.monotonic() + self._retry_after_s
            self._retry_after_s = min(_LONGEST_RETRY_S, 2 * self._retry_after_s)
            self._note_outage(cause)
            raise StorageUnavailableError(str(cause)) from None

    def _deliver(self, server: Store) -> None:
        """In the worker's thread: empty the outbox. A write that gets through shows that the store is back."""
        added = []
        while writes := self._outbox.waiting:
            added.append(server.deliver(writes, is_late=self._is_away))
            self._outbox.remove_oldest(len(writes))
        if added and self._is_away:
            self._is_away, self._retry_after_s = False, _FIRST_RETRY_S
            self._say(f"The store is back. Sent {sum(added)} trials that were waiting for it.")
