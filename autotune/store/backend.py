"""What a store needs of the place that holds it. Each back end keeps Optuna's layout, so Optuna opens it too."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from optuna.trial import TrialState

Say = Callable[[str], None]


class NoSuchStudyError(LookupError):
    """The back end has no study of this name."""


@dataclass(frozen=True)
class NewTrial:
    """An Optuna trial that is to be added."""

    state: TrialState
    value: float | None
    params: Mapping[str, tuple[float, str]]
    """Each one's value and its distribution, as Optuna stores them."""
    user_attrs: Mapping[str, Any]


@dataclass(frozen=True)
class StoredTrial:
    """An Optuna trial as it is read back, without its parameters."""

    key: int
    """Names it in the whole back end."""
    number: int
    """Its place in its study."""
    state: TrialState
    value: float | None
    user_attrs: dict[str, Any]


class Backend(ABC):
    """Holds studies and their trials. A damaged record is reported and passed over, and the others are read."""

    @abstractmethod
    def studies(self) -> dict[str, dict[str, Any]]:
        """Return the attributes of each study by its name, oldest first."""

    @abstractmethod
    def attributes(self, study: str) -> dict[str, Any]:
        """Return the attributes of one study."""

    @abstractmethod
    def create(self, study: str) -> None:
        """Create an empty study, unless it exists."""

    @abstractmethod
    def delete(self, study: str) -> None:
        """Delete a study with its trials."""

    @abstractmethod
    def set_attribute(self, study: str, name: str, document: object) -> None:
        """Store plain JSON in an attribute of a study."""

    @abstractmethod
    def trials(self, study: str, *states: TrialState) -> list[StoredTrial]:
        """Return a study's trials, oldest first: all, or those in the given states."""

    @abstractmethod
    def add_trials(self, study: str, trials: Sequence[NewTrial]) -> None:
        """Add trials to a study in one write."""

    @abstractmethod
    def finish(self, key: int, state: TrialState, value: float | None, user_attrs: Mapping[str, Any]) -> bool:
        """End a running trial, with further attributes. Returns False if it had ended already."""
