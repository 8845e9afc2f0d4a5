"""The starting setting over time: what each trial is compared with while the machine warms up or the job wanders."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from autotune.hardware.knobs import Setting
from autotune.measure.reading import Reading
from autotune.search.evidence import observe
from autotune.surrogate.data import Array, Observation

_CLEAR_DRIFT = 3.0  # mean squared difference between successive readings, over what their errors explain
_NOTABLE_DRIFT = 0.015


@dataclass(frozen=True)
class StartChecks:
    """Says when the start is measured again, in trials since it last was."""

    first: float = math.inf
    """Trials before the first check. The distance doubles from there."""
    longest: float = math.inf
    while_drifting: float = math.inf

    def is_due(self, trials_since: int, checks: int, *, drifts: bool) -> bool:
        """Tell whether to check now, after `checks` earlier ones."""
        return trials_since >= (self.while_drifting if drifts else min(self.first * 2**checks, self.longest))


NO_CHECKS = StartChecks()


class _Walk:
    """One quantity of the start, as a random walk that is seen through noise."""

    def __init__(self, positions: Array, values: Array, errors: Array) -> None:
        self._positions, self._values, self._errors = positions, values, errors
        steps, noise = np.diff(values) ** 2, errors[1:] ** 2 + errors[:-1] ** 2
        is_clear = len(steps) and np.mean(steps / noise) > _CLEAR_DRIFT
        self._rate = max(0.0, float(np.mean((steps - noise) / np.diff(positions)))) if is_clear else 0.0
        self.is_notable = bool(is_clear and steps.max() > _NOTABLE_DRIFT**2)

    def at(self, position: int) -> tuple[float, float]:
        """Return the expected value, and the deviation that the walk adds to a trial made there."""
        between = 1 + self._rate * np.minimum.outer(self._positions, self._positions) + np.diag(self._errors**2)
        weights = np.linalg.solve(between, 1 + self._rate * np.minimum(self._positions, position))
        before = position - self._positions[self._positions <= position].max()
        after = min(self._positions[self._positions >= position], default=math.inf) - position
        return float(weights @ self._values), math.sqrt(self._rate * before / (1 + before / max(after, 1e-9)))


class Reference:
    """Readings of the start, each at its position in the sequence of windows. The baseline is at 0."""

    def __init__(self, readings: Mapping[int, Reading]) -> None:
        self._baseline = readings[0]
        seen = {position: observe({}, reading, self._baseline) for position, reading in readings.items()}
        rows = [(at, o.log_time, o.time_error, o.log_power, o.power_error) for at, o in seen.items()]
        positions, *columns = np.array(rows).T
        self._time, self._power = _Walk(positions, *columns[:2]), _Walk(positions, *columns[2:])

    @property
    def drifts(self) -> bool:
        return self._time.is_notable or self._power.is_notable

    def observe(self, position: int, setting: Setting, reading: Reading) -> Observation:
        """Return a trial's ratios to the start as it was at that moment."""
        (log_time, time_doubt), (log_power, power_doubt) = self._time.at(position), self._power.at(position)
        seen = observe(setting, reading, self._baseline)
        return replace(
            seen,
            log_time=seen.log_time - log_time,
            log_power=seen.log_power - log_power,
            time_error=math.hypot(seen.time_error, time_doubt),
            power_error=math.hypot(seen.power_error, power_doubt),
        )
