"""Maps our records to the attributes of an Optuna study and its trials."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeVar

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution
from optuna.trial import FrozenTrial, TrialState
from pydantic import ValidationError

from autotune.errors import InputError
from autotune.hardware.knobs import Setting
from autotune.record import Record
from autotune.store.recommendation import Recommendation
from autotune.store.records import FORMAT, Curve, Failure, Identity, Trial
from autotune.store.results import TechniqueResult

RECORD, RESERVATION = "autotune", "autotune:claim"
REGIONAL_RECORD = "autotune:regional"
"""Holds a trial with regions. Version 0.1.0 would take one under RECORD for a result of its setting alone."""
CURVE, RECOMMENDATION = "autotune:curve", "autotune:recommendation"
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
    def recommendation(self) -> Recommendation | None:
        """The study's latest result."""
        try:
            return Recommendation.parse(self.attributes.get(RECOMMENDATION), self.name)
        except InputError:
            return None


def failure_name(setting: Setting) -> str:
    """Return the name of the study attribute that holds a setting's failure."""
    return FAILURE + ",".join(f"{name}={value}" for name, value in sorted(setting.items()))


def trial_in(frozen: FrozenTrial) -> Trial | None:
    """Return our record in an Optuna trial, or None if it has no valid one."""
    return valid(Trial, frozen.user_attrs.get(RECORD) or frozen.user_attrs.get(REGIONAL_RECORD))


def finished_trial(trial: Trial, state: TrialState, value: float | None) -> FrozenTrial:
    """Build the Optuna trial that holds our record. One with regions gets no parameters: no one setting was held."""
    if trial.regions:
        return optuna_trial({}, {}, state, value, {REGIONAL_RECORD: trial.as_json()})
    return optuna_trial(trial.start, trial.setting, state, value, {RECORD: trial.as_json()})


def optuna_trial(
    start: Setting, setting: Setting, state: TrialState, value: float | None, attributes: dict[str, Any]
) -> FrozenTrial:
    """Build an Optuna trial whose parameters are the knob values in force."""
    params = {
        name: v for name, v in {**start, **setting}.items() if not isinstance(v, str) or v in _WORDS.get(name, ())
    }
    distributions: dict[str, BaseDistribution] = {
        name: CategoricalDistribution(_WORDS[name])
        if isinstance(v, str)
        else FloatDistribution(0, max(v, float(start.get(name, v))))
        for name, v in params.items()
    }
    return optuna.create_trial(
        state=state, value=value, params=params, distributions=distributions, user_attrs=attributes
    )
