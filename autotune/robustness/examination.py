"""Tries a recommended setting on one variant: its gain, its loss against the variant's own best, and failures."""

from contextlib import suppress
from dataclasses import dataclass
from statistics import fmean

import numpy as np

from autotune.hardware.knobs import Setting, describe
from autotune.measure.change import Ratio
from autotune.measure.reading import Reading
from autotune.search.confirm import compare, error_at, interval
from autotune.search.evidence import observe, ruled_out
from autotune.search.loop import Search
from autotune.search.runner import BudgetExhaustedError
from autotune.search.surrogate_strategy import SurrogateStrategy
from autotune.space.space import Space, without_start
from autotune.store.results import Candidate, VariantResult
from autotune.surrogate.data import Array
from autotune.tuner.verdict import predicted

LARGEST_LOSS = 0.05
_LOOKS = {4: 0.01, 8: 0.01, 16: 0.01, 28: 0.02}
"""The rounds after which a duel may stop, and how they share the 5% chance that an interval is wrong."""
_OWN_TRIALS = 6
_NEIGHBOUR_DISTANCE = 0.07
_BISECTIONS = 3
_ERRATIC_SPREAD = 0.2


@dataclass(frozen=True)
class VariantFindings:
    """What was learnt of one variant."""

    result: VariantResult
    recommended: Setting
    worked: list[Setting]
    costs: Array
    """The expected log cost at each setting of the space; infinite where it fails or breaks the slowdown limit."""


def neighbours_of(setting: Setting, space: Space) -> list[Setting]:
    """List a step down and up on each numeric knob of a setting. For the start, on the space's first two."""
    found: list[Setting] = []
    for name in setting or space.knobs[:2]:
        if not isinstance(here := {**space.start, **setting}.get(name, ""), str):
            values = [float(value) for value in (*space.values(name), space.start[name])]
            below = [value for value in values if value <= here * (1 - _NEIGHBOUR_DISTANCE)]
            above = [value for value in values if value >= here * (1 + _NEIGHBOUR_DISTANCE)]
            near = (without_start({**setting, name: v}, space.start) for v in (*sorted(below)[-1:], *sorted(above)[:1]))
            found += [space.settings[space.settings.index(each)] for each in near if each and each in space.settings]
    return found


class VariantCheck:
    """The trials that check a setting on one variant."""

    def __init__(self, search: Search) -> None:
        assert isinstance(search.strategy, SurrogateStrategy)
        self._search, self._strategy, self._goal = search, search.strategy, search.strategy.goal
        self._space = search.strategy.space
        self._readings: dict[str, list[Reading]] = {"recommended": [], "rival": [], "start": []}

    def run(self, recommended: Setting | None, *, probe_limits: bool = False) -> VariantFindings:
        """Examine a setting. Without one, this variant's own best is examined."""
        strategy = self._strategy
        if recommended:
            with suppress(BudgetExhaustedError):
                self._try(recommended)
        self._search.explore(None if recommended is None else _OWN_TRIALS)
        recommended = strategy.best() if recommended is None else recommended
        neighbours, rival = neighbours_of(recommended, self._space), recommended
        with suppress(BudgetExhaustedError):
            for setting in neighbours:
                self._try(setting)
            self._duel(recommended, rival := self._rival_of(recommended))
            for name in self._space.knobs if probe_limits else []:
                self._find_limit(name)
        result = self._result(recommended, rival, neighbours)
        return VariantFindings(result, recommended, self._worked(), self._costs())

    def _worked(self) -> list[Setting]:
        return [seen.setting for seen in self._strategy.observations if seen.setting not in self._strategy.failed]

    def _fails(self, setting: Setting) -> bool:
        return ruled_out([setting], self._strategy.failed, self._worked(), self._space.start)[0]

    def _try(self, setting: Setting) -> Reading | None:
        return None if self._fails(setting) else self._search.try_setting(setting, "confirm")

    def _costs(self) -> Array:
        settings = self._space.settings
        log_time, log_power = (means[: len(settings)] for means in self._strategy.plan().belief.means())
        out = ruled_out(settings, self._strategy.failed, self._worked(), self._space.start)
        usable = ~np.array(out) & (self._goal.log_excess(self._strategy.baseline, log_time, log_power) <= 0)
        return np.where(usable, self._goal.log_cost(self._strategy.baseline, log_time, log_power), np.inf)

    def _rival_of(self, recommended: Setting) -> Setting:
        ranked = (self._space.settings[i] for i in np.argsort(self._costs()))
        return next((setting for setting in ranked if setting != recommended and not self._fails(setting)), {})

    def _duel(self, recommended: Setting, rival: Setting) -> None:
        """Alternate the recommended setting with the variant's best other one. The first rounds add the start."""
        for done in range(1, max(_LOOKS) + 1):
            order = {"rival": rival, "recommended": recommended}
            order |= {"start": {}} if recommended and rival and done <= min(_LOOKS) else {}
            for role in order if done % 2 == 1 else reversed(order):
                if not (reading := self._try(order[role])):
                    return
                self._readings[role].append(reading)
            if done in _LOOKS and (loss := self._loss()) and not loss.low <= 1 + LARGEST_LOSS <= loss.high:
                return

    def _pairs(self, role: str) -> list[tuple[Reading, Reading]]:
        return list(zip(self._readings["recommended"], self._readings[role], strict=False))

    def _loss(self) -> Ratio | None:
        if len(pairs := self._pairs("rival")) < 2:
            return None
        seen = [observe({}, ours, theirs) for ours, theirs in pairs]
        costs = self._goal.log_cost(pairs[0][1], [o.log_time for o in seen], [o.log_power for o in seen])
        found = interval(costs, error_at(len(pairs), _LOOKS))
        return Ratio(ratio=max(1, found.ratio), low=max(1, found.low), high=max(1, found.high))

    def _find_limit(self, name: str) -> None:
        """Try the far end of the machine's range, and close in on where the variant breaks."""
        known = self._space.ranges[name]
        if isinstance(known.start, str):
            for word in self._space.values(name):
                self._try({name: word})
            return
        values = [value for value in known.values if float(value) <= known.start]
        bad, good = 0, len(values) - 1
        if good and not self._try({name: values[bad]}):
            for _ in range(_BISECTIONS):
                if (middle := (bad + good) // 2) > bad:
                    bad, good = (bad, middle) if self._try({name: values[middle]}) else (middle, good)

    def _result(self, recommended: Setting, rival: Setting, neighbours: list[Setting]) -> VariantResult:
        def spread_of(role: str) -> float | None:
            spreads = [reading.spread for reading in self._readings[role] if reading.spread is not None]
            return fmean(spreads) if spreads else None

        start = "recommended" if not recommended else "start" if rival else "rival"
        pairs = self._pairs(start)
        spread, calm, loss = spread_of("recommended"), spread_of(start), self._loss()
        reason = next((f"cannot run at {describe(s)}" for s in (recommended, *neighbours) if self._fails(s)), None)
        if not reason and spread and calm is not None and spread > max(_ERRATIC_SPREAD, 3 * calm):
            reason = f"its step times spread by {spread:.0%}, against {calm:.0%} at the start"
        return VariantResult(
            reason=reason,
            unstable=bool(reason),
            change=compare(pairs, self._goal, error_at(len(pairs), _LOOKS)) if len(pairs) > 1 else None,
            own_best=dict(recommended if loss and loss.ratio == 1 else rival),
            loss=loss,
            spread=spread,
            spread_at_start=calm,
            neighbours=[
                Candidate(setting=dict(s), change=predicted(self._strategy, s))
                for s in neighbours
                if s in self._worked()
            ],
            failed_settings=[dict(setting) for setting in self._strategy.failed],
        )
