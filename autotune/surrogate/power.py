"""Predicts power from the counters read at a setting, to validate a choice of counters and to explain a draw.

Physics gives a first answer: a static part, and for each counter a non-negative cost that grows with the voltage. A
forest corrects that, and the result is averaged with a kernel regression, which errs in other ways.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from scipy.optimize import nnls
from sklearn.ensemble import ExtraTreesRegressor
from sklearn.svm import SVR

from autotune.hardware.effects import CoreClock
from autotune.hardware.knobs import UNITS, Setting, knobs_with
from autotune.surrogate.data import Array
from autotune.surrogate.selection import Sample, select

_VOLTAGE_EXPONENT = 6  # flat, and then steep near the top clock
_SHRINKAGE = 0.15
_MOST_RUNS = 600


@dataclass(frozen=True)
class Run:
    """One measurement of a workload at a setting, with its counters as rates."""

    workload: str
    family: str
    setting: Setting
    time_s: float
    power_w: float
    rates: Mapping[str, float]


def samples_of(runs: Sequence[Run]) -> list[Sample]:
    """Convert runs into the samples that `select` takes."""
    return [(run.rates, run.power_w) for run in runs]


def table_of(runs: Sequence[Run], names: Sequence[str]) -> Array:
    """Tabulate counters or numeric knobs as columns. A missing counter takes its median, and a knob its highest."""
    table = np.array([[{**run.rates, **run.setting}.get(name, np.nan) for name in names] for run in runs], dtype=float)
    table = table.reshape(len(runs), len(names))
    for name, column in zip(names, table.T, strict=True):
        known = column[~np.isnan(column)]
        if len(known):
            column[np.isnan(column)] = known.max() if name in UNITS else np.median(known)
        else:
            column[:] = 0
    return table


def numeric_knobs(runs: Sequence[Run]) -> list[str]:
    """List the numeric knobs that the runs set, core clocks first."""
    names = {name for run in runs for name in run.setting if UNITS[name] is not None}
    return sorted(names, key=lambda name: (name not in knobs_with(CoreClock), name))


class PowerModel:
    """Power as a function of the knobs and some counters, fitted to runs."""

    def __init__(self, runs: Sequence[Run], counters: Sequence[str]) -> None:
        runs = runs[:: 1 + len(runs) // _MOST_RUNS]
        knobs = numeric_knobs(runs)
        self._names = [*knobs, *counters]
        self._knob_count = len(knobs)
        self._scale = np.maximum(np.abs(table_of(runs, self._names)).max(axis=0), 1e-12)
        watts = np.array([run.power_w for run in runs])
        terms, smooth = self._inputs(runs)
        penalty = np.eye(terms.shape[1])[2 + self._knob_count :] * _SHRINKAGE * np.sqrt(len(runs)) / watts.mean()
        targets = np.r_[np.ones(len(runs)), np.zeros(len(penalty))]
        self._costs = nnls(np.r_[terms / watts[:, None], penalty], targets, maxiter=10_000)[0]
        first = np.log(terms @ self._costs + 1e-9)
        self._forest = ExtraTreesRegressor(25, min_samples_leaf=3, max_features=0.5, random_state=0)
        self._forest.fit(np.c_[smooth, first], np.log(watts) - first)
        self._kernel = SVR(C=3, epsilon=0.03, gamma=0.1).fit(smooth, np.log(watts))

    def _inputs(self, runs: Sequence[Run]) -> tuple[Array, Array]:
        knobs, rates = np.hsplit((table_of(runs, self._names) / self._scale).clip(0, 1.2), [self._knob_count])
        voltage = knobs[:, :1] ** _VOLTAGE_EXPONENT if self._knob_count else np.zeros((len(runs), 1))
        activity, length = np.sqrt(rates), np.log([run.time_s for run in runs]) / 10
        terms = np.c_[np.ones(len(runs)), knobs, voltage, activity, activity * voltage]
        return terms, np.c_[2 * knobs, 2 * voltage, activity / np.sqrt(max(1, rates.shape[1]) / 10), length]

    def predict(self, runs: Sequence[Run]) -> Array:
        """Return the watts that each run is expected to draw."""
        terms, smooth = self._inputs(runs)
        first = np.log(terms @ self._costs + 1e-9)
        return np.asarray(
            np.exp((first + self._forest.predict(np.c_[smooth, first]) + self._kernel.predict(smooth)) / 2)
        )


def errors(known: Sequence[Run], unseen: Sequence[Run], counters: Sequence[str]) -> Array:
    """Fit a model to `known`, and return its absolute error on each of `unseen`, as a share of the true power."""
    return np.asarray(np.abs(PowerModel(known, counters).predict(unseen) / [run.power_w for run in unseen] - 1))


def error_on_unseen_families(runs: Sequence[Run], *, selected: bool) -> float:
    """Return the mean error with one family left out at a time, also from the choice of counters."""
    each = []
    for family in sorted({run.family for run in runs}):
        known = [run for run in runs if run.family != family]
        unseen = [run for run in runs if run.family == family]
        everything = sorted({name for run in known for name in run.rates})
        each.append(errors(known, unseen, list(select({"": samples_of(known)}).kept) if selected else everything))
    return float(np.concatenate(each).mean())
