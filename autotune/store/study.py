"""Maps our records to the attributes of an Optuna study and its trials."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any, TypeVar

from optuna.distributions import CategoricalDistribution, FloatDistribution, distribution_to_json
from optuna.trial import TrialState
from pydantic import ValidationError

from autotune.errors import InputError
from autotune.hardware.knobs import Setting
from autotune.record import Record
from autotune.store.backend import NewTrial, StoredTrial
from autotune.store.recommendation import Recommendation
from autotune.store.records import FORMAT, Curve, Failure, Identity, Origin, Reservation, Trial
from autotune.store.results import TechniqueResult
from autotune.store.serving import ServingResult

RECORD, RESERVATION = "autotune", "autotune:claim"
MIXED_RECORD = "autotune:regional"
"""Holds a trial with regions or devices. Version 0.1.0 would take one under RECORD for its setting's result."""
CURVE, RECOMMENDATION = "autotune:curve", "autotune:recommendation"
SERVING = "autotune:serving"
FAILURE, TECHNIQUE = "autotune:failure:", "autotune:technique:"
MIGRATIONS: dict[int, Callable[[dict[str, Any]], dict[str, Any]]] = {}
"""By format: turns a study's attributes into those of the next format. They run on reading; nothing is rewritten."""
# Optuna fixes a parameter's choices at its first trial, so they are all the words that a kernel knows.
_WORDS = {
    "cpu_governor": ("performance", "powersave", "schedutil", "ondemand", "conservative", "userspace"),
    "cpu_epp": ("default", "performance", "balance_performance", "balance_power", "power"),
    "cpu_boost": ("on", "off"),
}
R = TypeVar("R", bound=Record)


class NewerFormatError(InputError):
    """A study was written by a later version, in a format that this one cannot read."""


def valid(model: type[R], document: object) -> R | None:
    """Return the document as a record of this model, or None if it does not validate."""
    try:
        return model.model_validate(document)
    except ValidationError:
        return None


def document_of(value: object) -> object:
    """Return a record as plain JSON. Anything else is taken to be that already."""
    return value.as_json() if isinstance(value, Record) else value


@dataclass(frozen=True)
class Study:
    """A study without its trials. A record that does not validate counts as absent."""

    name: str
    identity: Identity
    attributes: Mapping[str, Any]

    @classmethod
    def read(cls, name: str, attributes: dict[str, Any]) -> "Study":
        """Build a study from Optuna's attributes, migrating an older format."""
        stored = attributes.get(RECORD)
        version = stored.get("format") if isinstance(stored, dict) else None
        if isinstance(version, int) and version > FORMAT:
            raise NewerFormatError(
                f"Study {name} has format {version}, and this version reads {FORMAT}. Upgrade autotune."
            )
        while isinstance(version, int) and version in MIGRATIONS:
            attributes, version = MIGRATIONS[version](attributes), version + 1
        if version != FORMAT or not (identity := valid(Identity, attributes[RECORD] | {"format": version})):
            raise InputError(f"Study {name} was not made by autotune. `autotune studies` lists those that were.")
        return cls(name, identity, attributes)

    def _all(self, model: type[R], prefix: str) -> dict[str, R]:
        stored = ((name, valid(model, value)) for name, value in self.attributes.items() if name.startswith(prefix))
        return {name.removeprefix(prefix): record for name, record in stored if record}

    @cached_property
    def curve(self) -> Curve | None:
        """The summary of the study's trials."""
        return valid(Curve, self.attributes.get(CURVE))

    @property
    def failures(self) -> list[Failure]:
        """The settings at which the job has failed."""
        return list(self._all(Failure, FAILURE).values())

    @property
    def techniques(self) -> dict[str, TechniqueResult]:
        """The results of `autotune techniques`, by technique."""
        return self._all(TechniqueResult, TECHNIQUE)

    @cached_property
    def served(self) -> ServingResult | None:
        """What `autotune serving` has learnt of a server."""
        return valid(ServingResult, self.attributes.get(SERVING))

    @property
    def origin(self) -> Origin:
        """That of the study's latest result, or else its own."""
        return (self.recommendation or self.served or self.identity).origin

    @property
    def distinction(self) -> str:
        """What tells it from other studies of its job: the hardware, the date and the user."""
        hardware = self.identity.hardware.get("gpu") or ", ".join(self.identity.hardware.values())
        return f"{hardware}, {self.origin.at:%Y-%m-%d}, by {self.origin.user}"

    @cached_property
    def recommendation(self) -> Recommendation | None:
        """The study's latest result."""
        try:
            return Recommendation.parse(self.attributes.get(RECOMMENDATION), self.name)
        except InputError:
            return None


def failure_name(setting: Setting) -> str:
    """Return the name of the study attribute that holds a setting's failure."""
    return FAILURE + ",".join(f"{name}={value}" for name, value in sorted(setting.items()))


def _record_in(stored: StoredTrial) -> object:
    return stored.user_attrs.get(RECORD) or stored.user_attrs.get(MIXED_RECORD)


def trial_in(stored: StoredTrial) -> Trial | None:
    """Return our record in an Optuna trial, or None if it has no valid one."""
    return valid(Trial, _record_in(stored))


def id_in(stored: StoredTrial) -> str | None:
    """Return the id of our record in an Optuna trial, which is far quicker than validating the record."""
    record = _record_in(stored)
    return str(record.get("id")) if isinstance(record, dict) else None


def reservation_in(stored: StoredTrial) -> Reservation | None:
    """Return the reservation that a running trial stands for."""
    return valid(Reservation, stored.user_attrs.get(RESERVATION)) if stored.state == TrialState.RUNNING else None


def finished_trial(trial: Trial, value: float | None) -> NewTrial:
    """Build the Optuna trial that holds our record. One that held no single setting gets no parameters."""
    state = TrialState.FAIL if value is None else TrialState.COMPLETE
    if not trial.is_uniform:
        return NewTrial(state, value, {}, {MIXED_RECORD: trial.as_json()})
    return NewTrial(state, value, _params(trial.start, trial.setting), {RECORD: trial.as_json()})


def running_trial(reservation: Reservation) -> NewTrial:
    """Build the Optuna trial that holds a reservation."""
    params = _params(reservation.start, reservation.setting)
    return NewTrial(TrialState.RUNNING, None, params, {RESERVATION: reservation.as_json()})


def _params(start: Setting, setting: Setting) -> dict[str, tuple[float, str]]:
    """Turn the knob values in force into Optuna's parameters."""
    params: dict[str, tuple[float, str]] = {}
    for name, value in {**start, **setting}.items():
        if not isinstance(value, str):
            params[name] = float(value), _numbers_up_to(max(value, float(start.get(name, value))))
        elif value in _WORDS.get(name, ()):
            params[name] = _WORDS[name].index(value), _words_of(name)
    return params


@lru_cache
def _numbers_up_to(highest: float) -> str:
    return distribution_to_json(FloatDistribution(0, highest))


@lru_cache
def _words_of(knob: str) -> str:
    return distribution_to_json(CategoricalDistribution(_WORDS[knob]))
