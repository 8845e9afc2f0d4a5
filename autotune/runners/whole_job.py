"""Makes a confirmation speak for the whole job, with its rare pauses, and at the temperature that it settles at."""

import math
from collections.abc import Callable, Sequence
from statistics import fmean

from autotune.hardware.knobs import Setting, part_of
from autotune.measure.heat import Warming
from autotune.measure.pauses import is_work
from autotune.measure.reading import Reading
from autotune.runners.live import LiveRunner
from autotune.search.confirm import Measure, Pair, WholeJob

_SMALLEST_SHARE = 0.02
_LONGEST_GAP_S = 30.0  # between pauses, for one to be waited for
_GAPS_WAITED = 2
_CLEAR_STRETCH = 1.1
_UNSEEN_STRETCH = 1.5  # what a slower host may do to a pause that was never seen under it


class LiveJob(WholeJob):
    """Pauses are the job's own, and cost the same under both settings, unless the windows show otherwise."""

    def __init__(self, runner: LiveRunner, windows: Sequence[tuple[Setting, Reading]]) -> None:
        """`windows` grows as the confirmation goes on."""
        self._runner, self._windows = runner, windows
        self._absent_at_start = False

    def complete(self, measure: Measure, setting: Setting) -> None:
        """Waits for a pause under each of the two settings, where pauses are frequent enough to matter and to see."""
        pauses, baseline = self._runner.pauses(), self._runner.start
        if len(pauses.seen) < 2 and not self._runner.pauses(setting).seen:
            return
        gap = 1 / pauses.rate
        if pauses.coverage(baseline) > 1 - _SMALLEST_SHARE or gap * baseline.time_s > _LONGEST_GAP_S:
            return
        for each in (setting, {}):
            until = self._runner.pauses(each).work + _GAPS_WAITED * gap
            while not (under := self._runner.pauses(each)).seen and under.work < until:
                measure(each)
        self._absent_at_start = not under.seen

    def settler(self) -> Callable[[Reading], Reading]:
        return next((warming.settled for warming in self._warmings()), super().settler())

    def _warmings(self) -> list[Warming]:
        return self._runner.observer.heat.warmings([({}, self._runner.start), *self._windows])

    def versions(self, pairs: Sequence[Pair], setting: Setting) -> Sequence[Sequence[Pair]]:
        warmings = self._warmings()
        warmed = [[(each.settled(new), each.settled(old)) for new, old in pairs] for each in warmings]
        return [version for each in warmed or [list(pairs)] for version in self._with_pauses(each, setting)]

    def _with_pauses(self, pairs: Sequence[Pair], setting: Setting) -> Sequence[Sequence[Pair]]:
        pauses, under = self._runner.pauses(), self._runner.pauses(setting)
        if not pauses.seen or (self._absent_at_start and not under.seen):
            return [pairs]
        if self._absent_at_start:
            rates = (under.rate, *under.rate_bounds)
            return [[(under.weigh(new, new, rate), old) for new, old in pairs] for rate in rates]
        stretch, *other_stretches = self._stretches(pairs, setting)
        cases = [(rate, stretch) for rate in (pauses.rate, *pauses.rate_bounds)]
        cases += [(pauses.rate, other) for other in other_stretches]
        usual = self._runner.pauses({}) if stretch > 1 else pauses
        return [
            [(usual.weigh(new, old, rate, longer), usual.weigh(old, old, rate)) for new, old in pairs]
            for rate, longer in cases
        ]

    def _stretches(self, pairs: Sequence[Pair], setting: Setting) -> list[float]:
        """How much longer the pauses get under the setting than its steps explain: the likeliest, then others."""
        under, at_start = self._runner.pauses(setting), self._runner.pauses({})
        if not (under.seen and at_start.seen):
            return [1, _UNSEEN_STRETCH] if any(part_of(name) == "cpu" for name in setting) else [1]
        slowdown = math.exp(fmean(math.log(new.time_s / old.time_s) for new, old in pairs))
        explained = fmean(slowdown if is_work(pause) else 1 for pause in under.seen)
        stretch = under.length_s / at_start.length_s / explained
        return [stretch, 1] if stretch > _CLEAR_STRETCH else [1]
