"""Fits the physical parameters of one study, so that what it showed can carry over to other hardware."""

from collections.abc import Sequence

import numpy as np

from autotune.surrogate import physics, textbook
from autotune.surrogate.data import Array, Observation, Parameters, Situation

_MISFIT = 0.01  # no smooth model follows a real machine more closely than this
_NUDGE = 1e-4
_STARTS = 200


def fit_parameters(situation: Situation, observations: Sequence[Observation]) -> Parameters:
    """Find the most probable parameters. Those that the trials say nothing about stay as expected."""
    from scipy.optimize import least_squares  # slow to import, and needed only when a search has ended

    parts, table = situation.parts, physics.SettingTable([seen.setting for seen in observations])
    means, deviations = np.hstack([textbook.expected(situation, part) for part in parts])
    values = np.array([o.log_time for o in observations] + [o.log_power for o in observations])
    errors = np.hypot(_MISFIT, [o.time_error for o in observations] + [o.power_error for o in observations])
    errors *= 1 + 2 * np.abs(values)

    def misses(standard: Array) -> Array:
        parameters = dict(zip(parts, np.hsplit(means + standard * deviations, len(parts)), strict=True))
        found = physics.curves(parameters, situation, table)
        return np.hstack([(np.hstack([found.log_time, found.log_power]) - values) / errors, standard])

    def slopes(standard: Array) -> Array:
        nudged = misses(standard + _NUDGE * np.eye(len(means) + 1, len(means), k=-1))
        return np.asarray((nudged[1:] - nudged[0]).T / _NUDGE)

    starts = np.random.default_rng(0).standard_normal((_STARTS, len(means)))
    first = starts[(misses(starts) ** 2).sum(axis=1).argmin()].clip(-3.9, 3.9)
    best = least_squares(lambda z: misses(z[None])[0], first, slopes, bounds=(-4, 4), max_nfev=25, ftol=1e-3).x
    fitted = np.split((means + best * deviations).round(3), len(parts))
    return {
        part: dict(zip(textbook.PARAMETERS, row.tolist(), strict=True)) for part, row in zip(parts, fitted, strict=True)
    }
