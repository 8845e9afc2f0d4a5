"""The record of a real run that was tuned on the way. Each is an attribute of its study."""

import uuid
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from pydantic import Field, ValidationError

from autotune.hardware.meters import EnergySource
from autotune.record import Record
from autotune.store.records import Origin, StoredDevices, StoredSetting

_PREFIX = "autotune:run:"


class Saving(Record):
    """An estimate of what a run saved against the starting setting, net of its search. Negative for a loss."""

    time_s: float = 0.0
    energy_j: float = 0.0


class RealRun(Record):
    """What one run of `exec --tune` took, and what it saved."""

    id: str = Field(default_factory=lambda: uuid.uuid4().hex)
    status: int
    """Negative for the signal that killed the job."""
    time_s: float
    energy_j: float | None
    """Of the metered parts. None if the meters missed some of the run."""
    energy_source: EnergySource
    counted: str | None
    """What was counted as a step, for most of the time."""
    steps: int
    step_s: float | None
    setting: StoredSetting
    """The last one that was held."""
    devices: StoredDevices = {}
    saving: Saving | None
    origin: Origin = Field(default_factory=Origin)

    @property
    def attribute(self) -> str:
        """The name of the study attribute that holds it."""
        return _PREFIX + self.id


def runs_in(attributes: Mapping[str, Any]) -> list[RealRun]:
    """Return the valid runs among a study's attributes."""
    runs = []
    for name, document in attributes.items():
        if name.startswith(_PREFIX):
            with suppress(ValidationError):
                runs.append(RealRun.model_validate(document))
    return runs
