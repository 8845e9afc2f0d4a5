"""Translates between a space's settings and Optuna's parameters."""

from collections.abc import Mapping, Sequence
from typing import Any

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution
from optuna.trial import FrozenTrial, TrialState

from autotune.hardware.knobs import UNITS, Setting, Value
from autotune.space.space import Space


class Parameters:
    """One Optuna distribution for each knob of a space."""

    def __init__(self, space: Space) -> None:
        self.distributions: dict[str, BaseDistribution] = {}
        self._start: dict[str, Value] = {}
        self._widths: dict[str, float] = {}
        for name in space.knobs:
            values = space.values(name)
            if UNITS[name] is None:
                self._start[name] = space.start.get(name, "")
                self.distributions[name] = CategoricalDistribution([self._start[name], *values])
            else:
                # "No limit" stands just above the highest value.
                self._start[name] = space.start.get(name, 1.1 * float(values[-1]) + 1)
                numbers = [float(value) for value in (self._start[name], *values)]
                self.distributions[name] = FloatDistribution(min(numbers), max(numbers))
                self._widths[name] = max(numbers) - min(numbers)

    def of(self, setting: Setting) -> dict[str, Value]:
        """Give every knob's value under a setting."""
        return {name: setting.get(name, start) for name, start in self._start.items()}

    def nearest(self, params: Mapping[str, Any], settings: Sequence[Setting]) -> Setting:
        """Pick the setting that lies nearest to a sampler's proposal."""

        def distance(setting: Setting) -> float:
            return sum(self._distance(name, value, params[name]) for name, value in self.of(setting).items())

        exact = {name: value for name, value in params.items() if value != self._start[name]}
        return settings[settings.index(exact)] if exact in settings else min(settings, key=distance)

    def _distance(self, name: str, value: Value, proposed: Any) -> float:
        if name in self._widths:
            return float(abs(float(value) - proposed) / self._widths[name])
        return 0.0 if value == proposed else 1.0

    def trial(
        self, setting: Setting, state: TrialState, value: float | None, attributes: dict[str, Any]
    ) -> FrozenTrial:
        """Build a finished Optuna trial. One from outside this space has attributes, but no parameters."""
        try:
            return optuna.create_trial(
                state=state,
                value=value,
                params=self.of(setting),
                distributions=self.distributions,
                user_attrs=attributes,
            )
        except ValueError:
            return optuna.create_trial(state=state, value=value, user_attrs=attributes)
