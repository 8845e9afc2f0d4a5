"""A setting for each region, where regions are long enough to repay the switch."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from autotune.hardware.knobs import Setting
from autotune.measure.reading import Reading
from autotune.runners.live import LiveRunner
from autotune.search.confirm import confirm
from autotune.search.evidence import observe
from autotune.search.runner import BudgetExhaustedError, SettingFailedError
from autotune.search.strategies import situation_of
from autotune.search.strategy import SearchStrategy
from autotune.surrogate.data import Observation
from autotune.surrogate.prior import Knowledge, Prior

SHORTEST_REGION_S = 1.0  # five times the delay of a switch; a slower knob needs five times its own settling
_REFINEMENTS = 4
Plan = dict[str, Setting]


class RegionSearch:
    """Every window measures all regions at once, so each region's model starts from the trials already made."""

    def __init__(
        self, runner: LiveRunner, strategy: SearchStrategy, windows: list[tuple[Setting, Reading]], single: Setting
    ) -> None:
        self._runner, self._goal, self._baseline, self._single = runner, strategy.goal, strategy.baseline, single
        self._settings = strategy.open(strategy.space.around(single).settings)
        self._space, self._windows = strategy.space, [(dict.fromkeys(r.regions, s), r) for s, r in windows]

    def run(self, settle_s: float) -> dict[str, Any]:
        """Fields for the recommendation."""
        shortest_s = max(SHORTEST_REGION_S, 5 * settle_s)
        long = {
            name: own
            for name, own in self._baseline.regions.items()
            if own.duration_s >= shortest_s and own.power_w > 0
        }
        if not long or (len(long) == 1 and next(iter(long.values())).time_s > 0.9 * self._baseline.time_s):
            why = f"no two parts of a step last {shortest_s:g} s, as they must to repay a switch"
            return {"notes": [f"One setting serves all regions: {why}."]}
        priors = {
            name: Prior(situation_of(self._space, own), self._settings, Knowledge()) for name, own in long.items()
        }
        try:
            for _ in range(_REFINEMENTS):
                self._measure(self._best(priors))
            plan = self._best(priors)
            proof = confirm(
                lambda chosen: self._measure(plan if chosen else {}),
                {"by": "region"},
                replace(self._goal, max_slowdown=None),
            )
        except (BudgetExhaustedError, SettingFailedError) as reason:
            return {"notes": [f"Settings by region were given up: {reason}."]}
        slowdown = np.mean([r.time_s for tried, r in self._windows if tried == plan] or [0]) / self._baseline.time_s
        if not (proof.proved and self._goal.allows(float(slowdown))):
            return {"notes": ["Settings by region did not prove better than one setting."]}
        return {
            "verdict": "change",
            "confirmed": True,
            "rejected": None,
            "regions": plan,
            "regions_change": proof.change,
        }

    def _measure(self, plan: Mapping[str, Setting]) -> Reading:
        self._runner.by_region = plan
        try:
            reading = self._runner.measure(self._single)
        finally:
            self._runner.by_region = {}
        self._windows.append((dict(plan) or dict.fromkeys(reading.regions, self._single), reading))
        return reading

    def _best(self, priors: Mapping[str, Prior]) -> Plan:
        """Improves one region at a time, by the objective of the whole step."""
        base, times, joules = self._baseline, {}, {}
        for name, prior in priors.items():
            own = base.regions[name]
            seen = [
                observe(plan[name], r.regions[name], own)
                for plan, r in self._windows
                if name in r.regions and name in plan
            ]
            log_time, log_power = prior.updated(seen, Observation({}, 0, 0, own.time_error, own.power_error)).means()
            times[name], joules[name] = own.time_s * np.expm1(log_time), own.energy_j * np.expm1(log_time + log_power)
        chosen = dict.fromkeys(priors, 0)
        for name in [*priors] * 3:
            time_s = base.time_s + times[name] + sum(times[other][i] for other, i in chosen.items() if other != name)
            energy_j = (
                base.energy_j + joules[name] + sum(joules[other][i] for other, i in chosen.items() if other != name)
            )
            cost = self._goal.log_cost(base, np.log(time_s / base.time_s), np.log(energy_j / time_s / base.power_w))
            chosen[name] = int(np.where([self._goal.allows(t / base.time_s) for t in time_s], cost, np.inf).argmin())
        return {name: self._settings[i] for name, i in chosen.items()}
