"""Imagines jobs that could have given a first window, from the fitted prior and from the store's studies."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache

import numpy as np
from scipy.special import ndtri

from autotune.surrogate import textbook
from autotune.surrogate.data import Array, Experience, Situation
from autotune.surrogate.neighbours import family_weights
from autotune.surrogate.population import FittedPrior, shipped_prior
from autotune.surrogate.textbook import PARAMETERS

_IMAGINED_JOBS = 512
_BY_TEXTBOOK = 1 / 3  # this machine may be unlike all that were measured
# The largest share of the other imagined jobs that take after stored studies, and how closely (a correlation).
_ON_SAME_HARDWARE, _ON_OTHER_HARDWARE = (0.7, 0.9), (0.3, 0.7)
_STUDIES_FOR_HALF = 3


@cache
def _noise(part: str, count: int) -> Array:
    """Evenly spread normal draws, in pairs of opposite sign, so that even the first few are balanced."""
    quantiles = ndtri((np.arange(count // 2) + 0.5) / (count // 2))
    rng = np.random.default_rng(1 if part == "gpu" else 0)
    half = rng.permuted(np.tile(quantiles[:, None], len(PARAMETERS)), axis=0)
    return np.stack([half, -half], axis=1).reshape(count, -1)


@dataclass(frozen=True)
class Knowledge:
    """What earlier work offers a new search: the store's studies, and the prior that was fitted to sweeps."""

    same_hardware: Sequence[Experience] = ()
    other_hardware: Sequence[Experience] = ()
    shipped: FittedPrior = field(default_factory=shipped_prior)

    def imagine(self, situation: Situation, part: str, count: int = _IMAGINED_JOBS) -> Array:
        """Draw the parameters of jobs that could have given this first window, one row for each.

        Some differ from what is expected as a stored study did. The more studies there are, the more do so.
        """
        population = self.shipped.population_of(situation, part)
        expected, deviations = population.expected(situation, part)
        noise, by_population = _noise(part, count), 2 * round(count * (1 - _BY_TEXTBOOK) / 2)
        scatter, first = population.scatter(noise[:by_population]), 0
        for studies, (most, likeness) in (
            (self.same_hardware, _ON_SAME_HARDWARE),
            (self.other_hardware, _ON_OTHER_HARDWARE),
        ):
            known = [e for e in studies if part in e.parameters and _same_role(e.situation, situation, part)]
            if taken := int(by_population * most * len(known) / (len(known) + _STUDIES_FOR_HALF)):
                rows, first = slice(first, first + taken), first + taken
                theirs = self._scatter_of(known, part, taken)
                scatter[rows] = likeness * theirs + math.sqrt(1 - likeness**2) * scatter[rows]
        by_textbook = textbook.expected(situation, part)[0] + deviations * noise[by_population:]
        return np.vstack([expected + deviations * scatter, by_textbook])

    def _scatter_of(self, studies: Sequence[Experience], part: str, count: int) -> Array:
        """Draw studies, and return how far the fitted parameters of each lie from those that were expected of it."""
        drawn = np.random.default_rng(0).choice(len(studies), count, p=family_weights(studies))
        scatter = {}
        for number in set(drawn):
            situation, fitted = studies[number].situation, studies[number].parameters[part]
            expected, deviations = self.shipped.population_of(situation, part).expected(situation, part)
            values = np.array([fitted.get(name, usual) for name, usual in zip(PARAMETERS, expected, strict=True)])
            scatter[number] = np.clip((values - expected) / deviations, -4, 4)
        return np.array([scatter[number] for number in drawn])


def _same_role(one: Situation, other: Situation, part: str) -> bool:
    """Tell whether a part does the work in both, or is a host in both."""
    return part == "gpu" or one.has_host == other.has_host
