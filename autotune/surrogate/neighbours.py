"""Weighs earlier studies of the same hardware by how much their first windows resemble a new job's."""

from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np
from scipy.special import softmax

from autotune.surrogate.data import Array, Experience, Situation
from autotune.surrogate.selection import as_rates

_FEWEST_FAMILIES = 3
_MOST_FEATURES = 4  # a few dozen jobs support no more
_SHARPNESSES = (0, 5, 15, 50, 150)
_MEMORY_TRAFFIC = ("dram_active", "mem_busy", "dram_read_throughput", "dram_write_throughput", "cache_misses_per_s")


def describe(situation: Situation) -> dict[str, float]:
    """Return the features by which first windows are compared: power, memory traffic and the counters' rates."""
    rates = as_rates(situation.counters, situation.time_s)
    traffic = [rates[name] for name in _MEMORY_TRAFFIC if name in rates]
    return {"power_w": sum(situation.watts.values()), **({"memory_traffic": sum(traffic)} if traffic else {}), **rates}


def family_weights(experiences: Sequence[Experience]) -> Array:
    """Weigh studies so that a large family counts less: ten batch sizes are not ten times the evidence."""
    relatives = Counter(experience.family for experience in experiences)
    weights = np.array([relatives[experience.family] ** -0.5 for experience in experiences])
    return np.asarray(weights / weights.sum())


def proximity(situation: Situation, experiences: Sequence[Experience], curves: Array) -> Array:
    """Weigh each earlier job by a Gaussian kernel on the features that go with the differences between `curves`.

    The kernel's width is the one that best predicts each family's curves from the other families'. Where the features
    tell nothing, that is the widest, and all jobs weigh alike.
    """
    weights = family_weights(experiences)
    families = np.unique([experience.family for experience in experiences], return_inverse=True)[1]
    if families.max() + 1 < _FEWEST_FAMILIES:
        return weights
    places, targets = _places([describe(situation), *(describe(e.situation) for e in experiences)]), _targets(curves)
    places = places * _relevance(places[1:], targets, weights)
    distances = ((places[:, None] - places[1:]) ** 2).sum(axis=2)
    log_weights = np.where(np.r_[-1, families][:, None] == families, -np.inf, np.log(weights))
    kernels = [softmax(log_weights - distances * sharpness, axis=1) for sharpness in _SHARPNESSES]
    errors = [weights @ ((kernel[1:] @ targets - targets) ** 2).sum(axis=1) for kernel in kernels]
    return np.asarray(kernels[np.argmin(errors)][0])


def _places(rows: Sequence[Mapping[str, float]]) -> Array:
    """Put each feature of the first row on a scale of ranks, from 0 to 1. A missing value lies in the middle."""
    table = np.array([[row.get(name, np.nan) for name in rows[0]] for row in rows])
    return np.asarray(0.5 + 0.5 * np.nan_to_num(np.sign(table[:, None] - table)).mean(axis=1))


def _targets(curves: Array) -> Array:
    """Return what sets jobs apart where a setting could win, and not where it is hopeless for all."""
    log_time, log_power = np.hsplit(curves, 2)
    cost = 2 * log_time + log_power
    could_win = 1 / (1 + np.maximum(0, cost.mean(axis=0)) / 0.1)
    return np.hstack([cost * could_win, log_time * could_win * 0.5])


def _relevance(places: Array, targets: Array, weights: Array) -> Array:
    """Return a scale for each feature, by how much of the targets it explains. Only the best few count."""
    x, y = (np.sqrt(weights)[:, None] * (each - weights @ each) for each in (places, targets))
    explained = ((x.T @ y) ** 2).sum(axis=1) / ((x**2).sum(axis=0) + 1e-12)
    explained[np.argsort(-explained)[_MOST_FEATURES:]] = 0
    return np.asarray(np.sqrt(explained / (explained.sum() + 1e-12)))
