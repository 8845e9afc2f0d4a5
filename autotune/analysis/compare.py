"""Compares two versions of a workload: what changed, and which resources account for it."""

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

_NOTABLE, _SAME = 0.1, 0.02
_USE_OF = {
    "floating point": "keeps the floating-point units {} busy",
    "tensor": "keeps the tensor cores {} busy",
    "shared memory": "makes {} use of shared memory",
    "L2": "moves {} data through the cache",
    "texture": "reads {} data through the texture units",
    "DRAM": "moves {} data through memory",
    "PCIe": "moves {} data to and from the host",
    "instructions": "does {} work in instructions a second",
}


@dataclass(frozen=True)
class Difference:
    """How B differs from A, over the settings at which both were measured."""

    energy_source: str
    settings: int
    time_ratio: float
    energy_ratio: float
    utilisation_change: float | None
    resources: dict[str, float]
    """Significance for the change in time: positive through counters that rose, negative through those that fell."""

    def findings(self, a: str, b: str) -> list[str]:
        """Say what goes with the difference, and last what to do."""
        gap = "gain" if self.time_ratio < 1 else "loss"
        leading = sorted(
            (item for item in self.resources.items() if abs(item[1]) >= _NOTABLE), key=lambda item: -abs(item[1])
        )
        causes = [
            f"{b} {_USE_OF[name].format('more' if share > 0 else 'less')}, "
            f"which goes with {'most' if abs(share) > 0.5 else 'some'} of its {gap} in time."
            for name, share in leading
        ]
        if not self.resources:
            causes = ["To learn why, measure both over the same settings with `autotune sweep`."]
        return [*causes, f"What to do: {self._advice(a, b)}"]

    def _advice(self, a: str, b: str) -> str:
        time, energy = self.time_ratio, self.energy_ratio
        if max(abs(time - 1), abs(energy - 1)) < _SAME:
            return "Use either. They differ by less than 2% in time and in energy."
        if max(time, energy) < 1 + _SAME / 2 or min(time, energy) > 1 - _SAME / 2:
            return f"If a step does the same work in both, use {b if time * energy < 1 else a}."
        faster, thriftier = (b, a) if time < 1 else (a, b)
        return f"If a step does the same work in both, use {faster} to save time, or {thriftier} to save energy."


def _by_setting(subject: Subject) -> dict[Key, list[Run]]:
    groups = defaultdict(list)
    for run in subject.runs:
        groups[key_of(run.setting)].append(run)
    return groups


def _means(groups: Sequence[Sequence[Run]], names: Sequence[str]) -> Array:
    """Return one row for each group of runs: its mean time, energy and counters."""
    tables = (np.c_[[(run.time_s, run.time_s * run.power_w) for run in runs], table_of(runs, names)] for runs in groups)
    return np.array([table.mean(axis=0) for table in tables])


def _resources_behind(time_gap_s: Array, counter_changes: Array, names: Sequence[str]) -> dict[str, float]:
    """Return each resource's significance for the gap in time: positive if its counters rose, negative if they fell."""
    groups = [
        f"{'+' if rose else '-'}{pursuit.resource_of(name)}"
        for name, rose in zip(names, counter_changes.mean(axis=0) > 0, strict=True)
    ]
    atoms = pursuit.dictionary(np.abs(counter_changes))
    resources: dict[str, float] = defaultdict(float)
    for group, share in pursuit.significance(atoms, time_gap_s, pursuit.pursue(atoms, time_gap_s), groups).items():
        sign, resource = group[0], group[1:]
        resources[resource] += share if sign == "+" else -share
    return dict(resources)


def compare(a: Subject, b: Subject) -> Difference:
    """Compare workload B with workload A."""
    if a.source != b.source:
        raise InputError(f"{a.name} is {a.source} and {b.name} is {b.source}. Compare two of one kind.")
    runs_a, runs_b = _by_setting(a), _by_setting(b)
    if not (shared := [key for key in runs_a if key in runs_b]):
        raise InputError(f"{a.name} and {b.name} share no setting. Measure both on one machine.")
    names = [
        name for name in resource_counters([*a.runs, *b.runs]) if name in a.runs[0].rates and name in b.runs[0].rates
    ]
    before, after = (_means([groups[key] for key in shared], names) for groups in (runs_a, runs_b))
    time_ratio, energy_ratio = np.exp(np.log(after[:, :2] / before[:, :2]).mean(axis=0)).tolist()
    busy_a, busy_b = (utilisation_of([groups[key][0] for key in shared]) for groups in (runs_a, runs_b))
    busier = None if busy_a is None or busy_b is None else float((busy_b - busy_a).mean())
    resources = {}
    if names and len(shared) >= FEWEST_SETTINGS:
        change = after - before
        time_gap_s = -change[:, 0] if time_ratio < 1 else change[:, 0]
        resources = _resources_behind(time_gap_s, change[:, 2:], names)
    return Difference(a.source, len(shared), time_ratio, energy_ratio, busier, resources)
