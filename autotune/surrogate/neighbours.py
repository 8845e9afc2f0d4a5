"""Weighs earlier studies of the same hardware by how much their first windows resemble a new job's."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from autotune.surrogate.data import Array, Experience, Situation
from autotune.surrogate.selection import as_rates, select

_TREES = 60
_FEWEST_TO_SPLIT = 4
_MOST_COUNTERS = 4  # a few dozen jobs support no more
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
    """Weigh each earlier job by its share of the leaves that the new job reaches, in a forest fitted to `curves`."""
    weights = family_weights(experiences)
    if len(experiences) < _FEWEST_TO_SPLIT:
        return weights
    from sklearn.ensemble import ExtraTreesRegressor  # slow to import

    new, rows = describe(situation), [describe(experience.situation) for experience in experiences]
    shared = [({n: v for n, v in row.items() if n in new and n != "power_w"}, row["power_w"]) for row in rows]
    # Selection finds what explains power. Time depends most on memory traffic, which gets three draws at each split.
    names = ["power_w"]
    if "memory_traffic" in new:
        names += ["memory_traffic"] * 3
    names += select({"this hardware": shared}, _MOST_COUNTERS).kept
    features = np.array([[row.get(name, np.nan) for name in names] for row in (new, *rows)])
    features = np.where(np.isnan(features), np.nanmedian(features, axis=0), features)
    log_time, log_power = np.hsplit(curves, 2)
    # Differences between jobs matter where a setting could win, not where it is hopeless for all.
    cost = 2 * log_time + log_power
    relevance = 1 / (1 + np.maximum(0, cost.mean(axis=0)) / 0.1)
    targets = np.hstack([cost * relevance, log_time * relevance * 0.5])
    forest = ExtraTreesRegressor(_TREES, min_samples_leaf=2, random_state=0)
    leaves = forest.fit(features[1:], targets, sample_weight=weights).apply(features)
    together = np.where(leaves[1:] == leaves[0], weights[:, None], 0)
    return np.asarray((together / together.sum(axis=0)).mean(axis=1))
