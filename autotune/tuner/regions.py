"""Finds a setting for each region, where regions are long enough to repay the switch."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from autotune.hardware.knobs import Setting
from autotune.measure.reading import Reading
from autotune.search.confirm import confirm
from autotune.search.evidence import observe
from autotune.search.loop import Search
from autotune.search.runner import BudgetExhaustedError, SettingFailedError
from autotune.search.strategies import situation_of
from autotune.surrogate.data import Observation
from autotune.surrogate.knowledge import Knowledge
from autotune.surrogate.prior import Prior
from autotune.tuner.outcome import Outcome
from autotune.tuner.session import Session

SHORTEST_REGION_S = 1.0  # five times the delay of a switch; a slower knob needs five times its own settling
_REFINEMENTS = 4
Plan = dict[str, Setting]


class RegionSearch:
    """Looks for a setting for each region that beats the best single one.

    Every window measures all regions at once, so each region's model starts from the trials already made.
    """

    def __init__(self, session: Session, search: Search, windows: Sequence[tuple[Setting, Reading]]) -> None:
        self._session, self._search, self._space = session, search, search.strategy.space
        self._goal, self._baseline = search.strategy.goal, search.strategy.baseline
        self._windows = [(dict.fromkeys(reading.regions, setting), reading) for setting, reading in windows]

    def improve(self, outcome: Outcome) -> Outcome:
        """Add settings by region to an outcome, if they prove better."""
        knobs = [knob for knob in self._session.machine.found.knobs if knob.name in self._space.knobs]
        shortest_s = max([SHORTEST_REGION_S, *(5 * knob.settle_s for knob in knobs)])
        regions = self._baseline.regions.items()
        long = {name: own for name, own in regions if own.duration_s >= shortest_s and own.power_w > 0}
        if not long or (len(long) == 1 and next(iter(long.values())).time_s > 0.9 * self._baseline.time_s):
            why = f"no two parts of a step last {shortest_s:g} s, as they must to repay a switch"
            return outcome.noting(f"One setting serves all regions: {why}.")
        single = outcome.setting
        settings = self._search.strategy.usable(self._space.around(single).settings)
        priors = {name: Prior(situation_of(self._space, own), settings, Knowledge()) for name, own in long.items()}
        try:
            for _ in range(_REFINEMENTS):
                self._measure(single, self._best(priors))
            plan = self._best(priors)
            # To the confirmation the plan is the candidate, and the single setting is the start.
            unlimited = replace(self._goal, max_slowdown=None)
            proof = confirm(lambda tried: self._measure(single, plan if tried else {}), {"by": "region"}, unlimited)
        except (BudgetExhaustedError, SettingFailedError) as reason:
            return outcome.noting(f"Settings by region were given up: {reason}.")
        slowdown = np.mean([r.time_s for tried, r in self._windows if tried == plan] or [0]) / self._baseline.time_s
        if not (proof.proved and self._goal.allows_time(float(slowdown))):
            return outcome.noting("Settings by region did not prove better than one setting.")
        return replace(
            outcome, verdict="change", confirmed=True, rejected=None, regions=plan, regions_change=proof.change
        )

    def _measure(self, single: Setting, plan: Plan) -> Reading:
        with self._session.runner.by_regions(plan):
            reading = self._search.measure("confirm", single)
        self._windows.append((dict(plan) or dict.fromkeys(reading.regions, single), reading))
        return reading

    def _best(self, priors: Mapping[str, Prior]) -> Plan:
        """Improve one region at a time, by the objective of the whole step."""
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
            chosen[name] = int(
                np.where([self._goal.allows_time(t / base.time_s) for t in time_s], cost, np.inf).argmin()
            )
        return {name: priors[name].settings[i] for name, i in chosen.items()}
