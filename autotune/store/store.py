"""The studies of one storage."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeVar

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution
from optuna.exceptions import DuplicatedStudyError, OptunaError
from optuna.study import StudyDirection
from optuna.trial import TrialState
from pydantic import ValidationError
from sqlalchemy.exc import SQLAlchemyError

from autotune.errors import InputError, MachineError
from autotune.hardware.knobs import Setting
from autotune.secrets import redact
from autotune.store.connect import connect, default_url
from autotune.store.recommendation import Recommendation
from autotune.store.records import FORMAT, Curve, Failure, Identity, Record, Trial
from autotune.store.results import TechniqueResult

_RECORD, _TECHNIQUE = "autotune", "autotune:technique:"
_CURVE, _RECOMMENDATION, _FAILURE = "autotune:curve", "autotune:recommendation", "autotune:failure:"
# Optuna fixes a parameter's choices at its first trial, so they are all the words that a kernel knows.
_WORDS = {
    "cpu_governor": ("performance", "powersave", "schedutil", "ondemand", "conservative", "userspace"),
    "cpu_epp": ("default", "performance", "balance_performance", "balance_power", "power"),
    "cpu_boost": ("on", "off"),
}
R = TypeVar("R", bound=Record)


def _valid(model: type[R], document: object) -> R | None:
    try:
        return model.model_validate(document)
    except ValidationError:
        return None


@dataclass(frozen=True)
class Study:
    """A study without its trials. A record that does not validate counts as absent."""

    name: str
    identity: Identity
    attributes: Mapping[str, Any]

    @cached_property
    def curve(self) -> Curve | None:
        return _valid(Curve, self.attributes.get(_CURVE))

    @property
    def failures(self) -> list[Failure]:
        stored = (value for name, value in self.attributes.items() if name.startswith(_FAILURE))
        return [failure for value in stored if (failure := _valid(Failure, value))]

    @property
    def techniques(self) -> dict[str, TechniqueResult]:
        stored = (
            (name, _valid(TechniqueResult, v)) for name, v in self.attributes.items() if name.startswith(_TECHNIQUE)
        )
        return {name.removeprefix(_TECHNIQUE): result for name, result in stored if result}

    @cached_property
    def recommendation(self) -> Recommendation | None:
        stored = self.attributes.get(_RECOMMENDATION)
        return Recommendation.parse(stored, f"The result of study {self.name}") if stored else None


def _as_optuna(trial: Trial, value: float | None) -> optuna.trial.FrozenTrial:
    params = {**trial.start, **trial.setting}
    params = {name: v for name, v in params.items() if not isinstance(v, str) or v in _WORDS.get(name, ())}
    distributions: dict[str, BaseDistribution] = {
        name: CategoricalDistribution(_WORDS[name])
        if isinstance(v, str)
        else FloatDistribution(0, max(v, float(trial.start.get(name, v))))
        for name, v in params.items()
    }
    state = TrialState.FAIL if value is None else TrialState.COMPLETE
    attributes = {_RECORD: trial.as_json()}
    return optuna.create_trial(
        state=state, value=value, params=params, distributions=distributions, user_attrs=attributes
    )


class Store:
    def __init__(self, url: str | None = None) -> None:
        self._url = url or os.environ.get("AUTOTUNE_STORAGE") or default_url()
        self.shown = redact(self._url)
        with self._errors():
            self._storage = connect(self._url)

    @contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            yield
        except (SQLAlchemyError, OptunaError, OSError, ImportError) as error:
            cause = redact(str(error.__cause__ or error).strip().partition("\n")[0])
            raise MachineError(f"The store {self.shown} cannot be used ({cause}). Check --storage.") from None

    def _id(self, name: str) -> int:
        return self._storage.get_study_id_from_name(name)

    def studies(self) -> list[Study]:
        """Oldest first. Other people's Optuna studies, and those of a newer format, are left out."""
        with self._errors():
            frozen = self._storage.get_all_studies()
        found = ((each, _valid(Identity, each.user_attrs.get(_RECORD))) for each in frozen)
        return [Study(f.study_name, who, f.user_attrs) for f, who in found if who and who.format <= FORMAT]

    def study(self, name: str) -> Study:
        with self._errors():
            try:
                attributes = self._storage.get_study_user_attrs(self._id(name))
            except KeyError:
                raise InputError(f"{self.shown} has no study {name!r}. `autotune studies` lists them.") from None
        stored = attributes.get(_RECORD)
        if isinstance(stored, dict) and isinstance(version := stored.get("format"), int) and version > FORMAT:
            raise InputError(
                f"Study {name} has format {version}, and this version reads up to {FORMAT}. Upgrade autotune."
            )
        if not (identity := _valid(Identity, stored)):
            raise InputError(f"Study {name} was not made by autotune. `autotune studies` lists those that were.")
        return Study(name, identity, attributes)

    def latest(self) -> Study:
        """The study that was last made, or last got a result."""
        if not (studies := self.studies()):
            raise InputError(f"{self.shown} has no study yet. Make one with `autotune run`.")
        return max(studies, key=lambda study: (study.recommendation or study.identity).origin.at)

    def open(self, identity: Identity) -> Study:
        """Creates the study unless it exists."""
        with self._errors():
            with suppress(DuplicatedStudyError):
                self._storage.create_new_study([StudyDirection.MINIMIZE], identity.study)
            if _RECORD not in self._storage.get_study_user_attrs(self._id(identity.study)):
                self._set(identity.study, _RECORD, identity)
        return self.study(identity.study)

    def trials(self, study: str) -> list[Trial]:
        with self._errors():
            frozen = self._storage.get_all_trials(self._id(study), deepcopy=False)
        return [trial for each in frozen if (trial := _valid(Trial, each.user_attrs.get(_RECORD)))]

    def add_trial(self, study: str, trial: Trial, value: float | None) -> None:
        """A trial is written whole, once it has ended, so that an interruption leaves nothing half done."""
        with self._errors():
            self._storage.create_new_trial(self._id(study), _as_optuna(trial, value))

    def add_failure(self, study: str, failure: Failure) -> None:
        self._set(study, _failure_name(failure.setting), failure)

    def clear_failures(self, study: Study) -> None:
        for failure in study.failures:
            self._set(study.name, _failure_name(failure.setting), None)

    def set_curve(self, study: str, curve: Curve) -> None:
        self._set(study, _CURVE, curve)

    def set_technique(self, study: str, technique: str, result: TechniqueResult) -> None:
        self._set(study, _TECHNIQUE + technique, result)

    def set_recommendation(self, recommendation: Recommendation) -> None:
        self._set(recommendation.study, _RECOMMENDATION, recommendation)

    def _set(self, study: str, name: str, record: Record | None) -> None:
        with self._errors():
            self._storage.set_study_user_attr(self._id(study), name, record and record.as_json())


def _failure_name(setting: Setting) -> str:
    return _FAILURE + ",".join(f"{name}={value}" for name, value in sorted(setting.items()))
