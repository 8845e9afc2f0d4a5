"""Chooses the counters that carry across architectures, after Pi Puig et al. (2019). The steps are our own."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from autotune.surrogate.data import Array

MOST_COUNTERS = 10
_REPEATS = 0.85
_WEAK = 0.1  # a correlation smaller than this has no sign to speak of
_TOTAL = re.compile(
    r"(transactions|_executed|_count(_\w+)?|^inst_(fp_\d+|integer)|^warps|^instructions|^cycles|misses|references|bytes)$"
)
_STATE = re.compile(r"_seen_mhz$|_throttled$|_processes$")

Sample = tuple[Mapping[str, float], float]
"""Counters as rates, and the watts drawn meanwhile."""


def as_rates(counters: Mapping[str, float], time_s: float) -> dict[str, float]:
    """Divide the counters that are totals by the time. A total says more about a run's length than its power."""
    return {name: value / time_s if _TOTAL.search(name) else value for name, value in counters.items()}


@dataclass(frozen=True)
class Selection:
    """The counters that were kept, and those that were dropped."""

    kept: dict[str, float]
    """Each with its mean rank correlation with power."""
    dropped: dict[str, str]
    """Each with the reason."""


def _standard_ranks(samples: Sequence[Sample], names: Sequence[str]) -> Array:
    """One column for each counter, and a last one for power. A constant gives zeros, and so does a missing value."""
    from scipy.stats import rankdata  # slow to import, and a search with an empty store never gets here

    table = np.array([[*(counters.get(name, np.nan) for name in names), watts] for counters, watts in samples])
    ranks = rankdata(table, axis=0, nan_policy="omit")
    ranks = np.nan_to_num(ranks - np.nanmean(ranks, axis=0))
    return np.asarray(ranks / np.maximum(np.linalg.norm(ranks, axis=0), 1e-12))


def select(devices: Mapping[str, Sequence[Sample]], most: int = MOST_COUNTERS) -> Selection:
    """Choose up to `most` counters that follow power on every device, and do not repeat one another."""
    present = {device: {name for counters, _ in samples for name in counters} for device, samples in devices.items()}
    dropped = {}
    for name in sorted(set().union(*present.values())):
        if lacking := [device for device in devices if name not in present[device]]:
            dropped[name] = f"missing on {', '.join(lacking)}"
        elif _STATE.search(name):
            dropped[name] = "describes the setting, not the job"
    names = sorted(set().union(*present.values()) - set(dropped))
    if not names:
        return Selection({}, dropped)
    ranks = [_standard_ranks(samples, names) for samples in devices.values()]
    correlations = np.array([own.T @ own for own in ranks])
    with_power, with_others = correlations[:, :-1, -1], np.abs(correlations.mean(axis=0))
    kept: list[int] = []
    for i in np.argsort(-np.abs(with_power.mean(axis=0)), kind="stable"):
        if constant := [device for device, own in zip(devices, correlations[:, i, i], strict=True) if own < 0.5]:
            dropped[names[i]] = f"constant on {', '.join(constant)}"
        elif with_power[:, i].min() < -_WEAK and with_power[:, i].max() > _WEAK:
            dropped[names[i]] = "rises with power on one device and falls with it on another"
        elif twins := [j for j in kept if with_others[i, j] > _REPEATS]:
            dropped[names[i]] = f"repeats {names[twins[0]]} (correlation {with_others[i, twins[0]]:.2f})"
        elif len(kept) == most:
            dropped[names[i]] = f"{most} others follow power more closely"
        else:
            kept.append(i)
    return Selection({names[i]: float(with_power[:, i].mean()) for i in kept}, dropped)
