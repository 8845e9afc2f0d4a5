"""Two versions of a workload: what changed, and which resources account for it."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from autotune.analysis import pursuit
from autotune.analysis.explain import FEWEST_SETTINGS, resource_counters, utilisation_of
from autotune.analysis.subject import Subject
from autotune.errors import InputError
from autotune.space.space import Key, key_of
from autotune.surrogate.data import Array
from autotune.surrogate.power import Run, table_of


@dataclass(frozen=True)
class Difference:
    """B against A, over the settings at which both were measured."""

    energy_source: str
    settings: int
    time_ratio: float
    energy_ratio: float
    utilisation_change: float | None
    resources: dict[str, float]
    """Significance for the change in time: positive through counters that rose, negative through those that fell."""


def _by_setting(subject: Subject) -> dict[Key, list[Run]]:
    groups = defaultdict(list)
    for run in subject.runs:
        groups[key_of(run.setting)].append(run)
    return groups


def _means(groups: Sequence[Sequence[Run]], names: Sequence[str]) -> Array:
    """Time, energy, and then the counters."""
    tables = (np.c_[[(run.time_s, run.time_s * run.power_w) for run in runs], table_of(runs, names)] for runs in groups)
    return np.array([table.mean(axis=0) for table in tables])


def compare(a: Subject, b: Subject) -> Difference:
    if a.source != b.source:
        raise InputError(f"{a.name} is {a.source} and {b.name} is {b.source}. Compare two of one kind.")
    ours, theirs = _by_setting(a), _by_setting(b)
    if not (shared := [key for key in ours if key in theirs]):
        raise InputError(f"{a.name} and {b.name} share no setting. Measure both on one machine.")
    names = [
        name for name in resource_counters([*a.runs, *b.runs]) if name in a.runs[0].rates and name in b.runs[0].rates
    ]
    before, after = (_means([groups[key] for key in shared], names) for groups in (ours, theirs))
    time_ratio, energy_ratio = np.exp(np.log(after[:, :2] / before[:, :2]).mean(axis=0)).tolist()
    busy = [utilisation_of([groups[key][0] for key in shared]) for groups in (ours, theirs)]
    resources: dict[str, float] = defaultdict(float)
    if names and len(shared) >= FEWEST_SETTINGS:
        moves, gain = (after - before)[:, 2:], (before - after)[:, 0] * (1 if time_ratio < 1 else -1)
        groups = [
            f"{'+' if rose else '-'}{pursuit.resource_of(name)}"
            for name, rose in zip(names, moves.mean(axis=0) > 0, strict=True)
        ]
        atoms = pursuit.dictionary(np.abs(moves))
        for group, share in pursuit.significance(atoms, gain, pursuit.pursue(atoms, gain), groups).items():
            resources[group[1:]] += share if group[0] == "+" else -share
    busier = None if busy[0] is None or busy[1] is None else float((busy[1] - busy[0]).mean())
    return Difference(a.source, len(shared), time_ratio, energy_ratio, busier, dict(resources))
