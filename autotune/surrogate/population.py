"""How real jobs and machines differ from the textbook: the fitted part of the prior, and the file that ships it."""

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from autotune.surrogate import textbook
from autotune.surrogate.belief import Blur
from autotune.surrogate.data import Array, Situation

SHIPPED = Path(__file__).with_name("prior.json")
FEATURES = ("constant", "throttled", "headroom", "memory_pressure")
_UNFITTED_BLURS = (Blur(0.5, 0.015, 0.003), Blur(0.4, 0.03, 0.02), Blur(0.1, 0.1, 0.03))


def features_of(situation: Situation, part: str) -> Array:
    """Describe a first window by quantities that mean the same on every machine.

    Each is scaled to lie about between -1 and 1. One that is unknown is 0, which stands for a typical job.
    """
    load, pressure = situation.load(part), textbook.memory_pressure(situation, part)
    throttled = 2 * situation.throttled(part) - 0.6 if load else 0
    headroom = -2 * math.log(min(max(load, 0.15), 1)) - 0.6 if load else 0
    memory = 0 if pressure is None else 3 * (min(pressure, 1) - textbook.TYPICAL_PRESSURE)
    return np.array([1, throttled, headroom, memory], dtype=float)


@dataclass(frozen=True)
class Population:
    """The spread of one part's parameters over jobs and machines, counted in the textbook's deviations from its means.

    A job's parameters lie at `features @ slopes`, plus normal scatter with this covariance. The default is the
    textbook itself.
    """

    slopes: Array = field(default_factory=lambda: np.zeros((len(FEATURES), len(textbook.PARAMETERS))))
    covariance: Array = field(default_factory=lambda: np.eye(len(textbook.PARAMETERS)))

    def expected(self, situation: Situation, part: str) -> tuple[Array, Array]:
        """Return the most likely parameters of a job, and the deviations in which its scatter is counted."""
        means, deviations = textbook.expected(situation, part)
        return means + deviations * (features_of(situation, part) @ self.slopes), deviations

    def scatter(self, noise: Array) -> Array:
        """Turn each row of standard normal `noise` into the scatter of one job."""
        return np.asarray(noise @ np.linalg.cholesky(self.covariance).T)


@dataclass(frozen=True)
class FittedPrior:
    """All that is learnt from recorded sweeps. The default has learnt nothing."""

    populations: Mapping[str, Population] = field(default_factory=dict)
    """For "gpu" and "cpu"."""
    blurs: Sequence[Blur] = _UNFITTED_BLURS
    """How far real curves stray from the physics."""

    def population_of(self, situation: Situation, part: str) -> Population:
        """Return the population that a part belongs to. The fitted CPUs did the work, so they say nothing of a host."""
        is_host = part == "cpu" and situation.has_host
        return Population() if is_host else self.populations.get(part, Population())

    def as_json(self) -> dict[str, Any]:
        """Return the content of the file that ships."""
        populations = {
            part: {name: values.round(3).tolist() for name, values in vars(population).items()}
            for part, population in self.populations.items()
        }
        names = {"parameters": list(textbook.PARAMETERS), "features": FEATURES}
        return {**names, "populations": populations, "blurs": np.round(self.blurs, 3).tolist()}


@cache
def shipped_prior() -> FittedPrior:
    """Load the fitted prior that comes with autotune."""
    stored = json.loads(SHIPPED.read_text(encoding="utf-8"))
    populations = {
        part: Population(np.array(each["slopes"]), np.array(each["covariance"]))
        for part, each in stored["populations"].items()
    }
    return FittedPrior(populations, [Blur(*each) for each in stored["blurs"]])
