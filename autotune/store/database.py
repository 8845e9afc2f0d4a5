"""Keeps studies in Optuna's tables, in SQLite or on a database server.

Optuna creates the tables and checks their version. The statements are our own, because its storage class adds one
trial in about a dozen of them, and fails to read any study if one attribute is damaged.
"""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from functools import partial
from typing import Any

from optuna.storages import RDBStorage
from optuna.storages._rdb import models
from optuna.study import StudyDirection
from optuna.trial import TrialState
from sqlalchemy import Connection, create_engine, event, func, inspect, select, text
from sqlalchemy.exc import IntegrityError

from autotune.secrets import redact
from autotune.store.backend import Backend, NewTrial, NoSuchStudyError, Say, StoredTrial
from autotune.store.locks import connection_options, exclusive
from autotune.store.worker import note_progress

_TABLES = models.BaseModel.metadata.tables
_STUDIES, _STUDY_ATTRIBUTES = _TABLES["studies"], _TABLES["study_user_attributes"]
_TRIALS, _TRIAL_ATTRIBUTES = _TABLES["trials"], _TABLES["trial_user_attributes"]
_VALUES, _PARAMS = _TABLES["trial_values"], _TABLES["trial_params"]
_CREATION_WAIT_S = 60


def _now() -> datetime:
    return datetime.now(UTC).replace(tzinfo=None)


def _tolerate_damaged_text(connection: Any, _: object) -> None:
    connection.text_factory = partial(bytes.decode, errors="replace")


def _key_of(connection: Connection, study: str) -> int:
    key: int | None = connection.scalar(select(_STUDIES.c.study_id).where(_STUDIES.c.study_name == study))
    if key is None:
        raise NoSuchStudyError(study)
    return key


def _add_details(connection: Connection, trials: Mapping[int, NewTrial]) -> None:
    """Insert the values, parameters and attributes of the trials with these keys."""
    values, params, attributes = [], [], []
    for key, trial in trials.items():
        if trial.value is not None:
            value, kind = models.TrialValueModel.value_to_stored_repr(trial.value)
            values.append({"trial_id": key, "objective": 0, "value": value, "value_type": kind})
        for name, (number, distribution) in trial.params.items():
            params.append(
                {"trial_id": key, "param_name": name, "param_value": number, "distribution_json": distribution}
            )
        for name, document in trial.user_attrs.items():
            attributes.append({"trial_id": key, "key": name, "value_json": json.dumps(document)})
    for table, rows in ((_VALUES, values), (_PARAMS, params), (_TRIAL_ATTRIBUTES, attributes)):
        if rows:
            connection.execute(table.insert(), rows)


class Database(Backend):
    """A database with Optuna's tables. Opening one that has them writes nothing and takes no lock."""

    def __init__(self, url: str, say: Say) -> None:
        self._shown, self._say = redact(url), say
        self._reported: set[str] = set()
        self._engine = create_engine(url, connect_args=connection_options(url), pool_pre_ping=True)
        event.listen(self._engine, "after_cursor_execute", note_progress)
        if url.startswith("sqlite"):
            event.listen(self._engine, "connect", _tolerate_damaged_text)
        options = {"connect_args": connection_options(url)}
        if self._has_tables():
            RDBStorage(url, options, skip_table_creation=True).engine.dispose()
        else:
            with exclusive(url, "autotune: tables", _CREATION_WAIT_S):  # processes that start together would clash
                RDBStorage(url, options).engine.dispose()

    def _has_tables(self) -> bool:
        """Tell whether the tables are complete. Their version is the last thing that Optuna writes."""
        with self._engine.connect() as connection:
            has_version = inspect(connection).has_table("alembic_version")
            return has_version and bool(connection.scalar(text("SELECT count(*) FROM alembic_version")))

    def _decode(self, attributes: dict[str, Any], name: str, stored: str, owner: str) -> None:
        """Add a stored attribute to `attributes`, or report that it is damaged."""
        note_progress()
        try:
            attributes[name] = json.loads(stored)
        except (TypeError, ValueError, RecursionError):
            message = f"The record {name} of {owner} in {self._shown} is damaged, and is passed over."
            if message not in self._reported:
                self._reported.add(message)
                self._say(message)

    def _attributes(self, *conditions: Any) -> dict[str, dict[str, Any]]:
        columns = _STUDIES.c.study_name, _STUDY_ATTRIBUTES.c.key, _STUDY_ATTRIBUTES.c.value_json
        query = select(*columns).outerjoin_from(_STUDIES, _STUDY_ATTRIBUTES).where(*conditions)
        with self._engine.connect() as connection:
            rows = connection.execute(query.order_by(_STUDIES.c.study_id, *_STUDY_ATTRIBUTES.primary_key)).all()
        found: dict[str, dict[str, Any]] = {}
        for study, name, stored in rows:
            attributes = found.setdefault(study, {})
            if name is not None:
                self._decode(attributes, name, stored, study)
        return found

    def studies(self) -> dict[str, dict[str, Any]]:
        return self._attributes()

    def attributes(self, study: str) -> dict[str, Any]:
        for attributes in self._attributes(_STUDIES.c.study_name == study).values():
            return attributes
        raise NoSuchStudyError(study)

    def create(self, study: str) -> None:
        with suppress(IntegrityError), self._engine.begin() as connection:
            connection.execute(_STUDIES.insert().values(study_name=study))
            direction = {"study_id": _key_of(connection, study), "objective": 0, "direction": StudyDirection.MINIMIZE}
            connection.execute(_TABLES["study_directions"].insert(), direction)

    def delete(self, study: str) -> None:
        with self._engine.begin() as connection:
            key = self._lock(connection, study)
            trials = select(_TRIALS.c.trial_id).where(_TRIALS.c.study_id == key)
            for table in reversed(models.BaseModel.metadata.sorted_tables):
                if "study_id" in table.c:
                    connection.execute(table.delete().where(table.c.study_id == key))
                elif "trial_id" in table.c:
                    connection.execute(table.delete().where(table.c.trial_id.in_(trials)))

    def set_attribute(self, study: str, name: str, document: object) -> None:
        table, stored = _STUDY_ATTRIBUTES, json.dumps(document)
        with self._engine.begin() as connection:
            key = self._lock(connection, study)
            update = table.update().where(table.c.study_id == key, table.c.key == name).values(value_json=stored)
            if not connection.execute(update).rowcount:
                connection.execute(table.insert().values(study_id=key, key=name, value_json=stored))

    @staticmethod
    def _lock(connection: Connection, study: str) -> int:
        """Keep other writers from a study until the transaction ends, and return its key. SQLite has no FOR UPDATE."""
        connection.execute(_STUDIES.update().where(_STUDIES.c.study_name == study).values(study_name=study))
        return _key_of(connection, study)

    def trials(self, study: str, *states: TrialState) -> list[StoredTrial]:
        own = _TRIALS.c.trial_id, _TRIALS.c.number, _TRIALS.c.state, _VALUES.c.value
        query = select(*own, _TRIAL_ATTRIBUTES.c.key, _TRIAL_ATTRIBUTES.c.value_json).order_by(_TRIALS.c.trial_id)
        query = query.select_from(_TRIALS.outerjoin(_VALUES).outerjoin(_TRIAL_ATTRIBUTES))
        if states:
            query = query.where(_TRIALS.c.state.in_(states))
        with self._engine.connect() as connection:
            rows = connection.execute(query.where(_TRIALS.c.study_id == _key_of(connection, study))).all()
        found: dict[int, StoredTrial] = {}
        for key, number, state, value, name, stored in rows:
            trial = found.setdefault(key, StoredTrial(key, number, state, value, {}))
            if name is not None:
                self._decode(trial.user_attrs, name, stored, f"trial {number} of {study}")
        return list(found.values())

    def add_trials(self, study: str, trials: Sequence[NewTrial]) -> None:
        now = _now()
        with self._engine.begin() as connection:
            key = self._lock(connection, study)
            of_study = _TRIALS.c.study_id == key
            first = connection.execute(select(func.count()).where(of_study)).scalar_one()
            rows = [
                {
                    "study_id": key,
                    "number": number,
                    "state": trial.state,
                    "datetime_start": now,
                    "datetime_complete": now if trial.state.is_finished() else None,
                }
                for number, trial in enumerate(trials, first)
            ]
            connection.execute(_TRIALS.insert(), rows)
            newest = select(_TRIALS.c.trial_id).where(of_study).order_by(_TRIALS.c.trial_id.desc()).limit(len(rows))
            _add_details(connection, dict(zip(sorted(connection.scalars(newest)), trials, strict=True)))

    def finish(self, key: int, state: TrialState, value: float | None, user_attrs: Mapping[str, Any]) -> bool:
        running = _TRIALS.update().where(_TRIALS.c.trial_id == key, _TRIALS.c.state == TrialState.RUNNING)
        with self._engine.begin() as connection:
            if not connection.execute(running.values(state=state, datetime_complete=_now())).rowcount:
                return False
            _add_details(connection, {key: NewTrial(state, value, {}, user_attrs)})
        return True
