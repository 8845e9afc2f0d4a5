"""Corrects the windows of a live job for its rare pauses, and for the temperature that it settles at."""

import math
from collections.abc import Callable, Sequence
from statistics import fmean

from autotune.hardware import positions
from autotune.hardware.effects import Clock, CoreClock, CoreCount
from autotune.hardware.knobs import SPECS, Setting, knobs_with, part_of
from autotune.measure.heat import Warming
from autotune.measure.pauses import is_work
from autotune.measure.reading import Reading
from autotune.runners.live import LiveRunner
from autotune.search.confirm import Correction, Measure, Pair

_SMALLEST_SHARE = 0.02
_LONGEST_GAP_S = 45.0  # between pauses, for one to be waited for
_GAPS_WAITED, _IRREGULAR_GAPS_WAITED = 2, 4
_CLEAR_STRETCH, _CLEAR_RATE = 1.1, 2.0
_UNSEEN_STRETCH = 1.5  # what a setting that shows no clock may do to a pause that was never seen under it


class PauseAndHeatCorrection(Correction):
    """Corrects for pauses and heat. Pauses cost the same under both settings, unless the windows show otherwise."""

    def __init__(
        self,
        runner: LiveRunner,
        windows: Sequence[tuple[Setting, Reading]],
        start: Setting,
        against: Setting | None = None,
    ) -> None:
        """Follow a runner. `windows` grows as the search goes on; `start` has each knob's value as it was found.

        `against` is the setting of each pair's second window, if that is not the start.
        """
        self._runner, self._windows, self._start, self._against = runner, windows, start, against or {}
        self._watched: Setting | None = None
        self._rates_differ = False

    def complete(self, measure: Measure, setting: Setting) -> None:
        """Watch for pauses under each of the two settings, where they are frequent enough to matter and to see."""
        pauses, baseline = self._runner.pauses(), self._runner.start
        if setting == self._watched or pauses.coverage(baseline) > 1 - _SMALLEST_SHARE:
            return
        if baseline.time_s / pauses.rate > _LONGEST_GAP_S:
            return
        self._watched, self._rates_differ = setting, False
        self._watch(measure, setting, 1 / pauses.rate)
        if not (under := self._runner.pauses(setting)).seen:
            return
        self._watch(lambda _: measure({}), self._against, 1 / pauses.rate)
        at_start = self._runner.pauses(self._against)
        expected = len(at_start.seen) * under.work / at_start.work
        is_more_often = not self._runner.pauses().is_regular and len(under.seen) > _CLEAR_RATE * expected
        self._rates_differ = not at_start.seen or is_more_often

    def _watch(self, measure: Measure, setting: Setting, gap: float) -> None:
        """Hold a setting until a pause has fallen under it; for several gaps, if the pauses keep no beat."""
        began = self._runner.pauses(setting).work
        while True:
            under, is_regular = self._runner.pauses(setting), self._runner.pauses().is_regular
            gaps = _GAPS_WAITED if is_regular else _IRREGULAR_GAPS_WAITED
            if (under.seen and is_regular) or under.work > began + gaps * gap:
                return
            measure(setting)

    def settler(self) -> Callable[[Reading], Reading]:
        return next((warming.settled for warming in self._warmings()), super().settler())

    def _warmings(self) -> list[Warming]:
        return self._runner.observer.heat.warmings([({}, self._runner.start), *self._windows])

    def versions(self, pairs: Sequence[Pair], setting: Setting) -> Sequence[Sequence[Pair]]:
        warmings = self._warmings()
        warmed = [[(each.settled(new), each.settled(old)) for new, old in pairs] for each in warmings]
        return [version for each in warmed or [list(pairs)] for version in self._with_pauses(each, setting)]

    def _with_pauses(self, pairs: Sequence[Pair], setting: Setting) -> Sequence[Sequence[Pair]]:
        """Weigh the pauses into both windows of each pair: the likeliest version, and then the extremes."""
        pauses, under, at_start = (self._runner.pauses(each) for each in (None, setting, self._against))
        if not pauses.seen:
            return [pairs]
        by_own_rates = []
        if setting == self._watched and under.seen:
            rates = [len(under.seen) / under.work, *under.rate_bounds]
            start_rate = len(at_start.seen) / at_start.work
            by_own_rates = [
                [(under.weigh(new, old, rate), at_start.weigh(old, old, start_rate)) for new, old in pairs]
                for rate in rates
            ]
            if self._rates_differ:
                return by_own_rates
        stretch, *other_stretches = self._stretches(pairs, setting)
        cases = [(rate, stretch) for rate in (pauses.rate, *pauses.rate_bounds)]
        cases += [(pauses.rate, other) for other in other_stretches]
        usual = at_start if stretch > 1 else pauses
        alike = [
            [(usual.weigh(new, old, rate, longer), usual.weigh(old, old, rate)) for new, old in pairs]
            for rate, longer in cases
        ]
        return alike if pauses.is_regular else [*alike, *by_own_rates[:1]]

    def _stretches(self, pairs: Sequence[Pair], setting: Setting) -> list[float]:
        """Say how much longer the pauses get under the setting than its steps explain: the likeliest, then others."""
        under, at_start = self._runner.pauses(setting), self._runner.pauses(self._against)
        slowdown = math.exp(fmean(math.log(new.time_s / old.time_s) for new, old in pairs))
        if under.seen and at_start.seen:
            explained = fmean(slowdown if is_work(pause) else 1 for pause in under.seen)
            stretch = under.length_s / at_start.length_s / explained
            return [stretch, 1] if stretch > _CLEAR_STRETCH else [1]
        # Unseen, a pause may follow the host's clock fully, and the GPU's too if that works in it.
        at_work = [is_work(pause) for pause in self._runner.pauses().seen]
        worst = max(
            self._clock_ratio(part, pairs[0], setting) for part in (("cpu", "gpu") if any(at_work) else ("cpu",))
        )
        return [1, max(1, worst / slowdown if all(at_work) else worst)]

    def _clock_ratio(self, part: str, pair: Pair, setting: Setting) -> float:
        """Estimate how many times slower, at most, the setting makes the "gpu" or the "cpu"."""
        (new, old), ratios = pair, [1.0]
        for name, value in positions.lowest(setting).items():
            if part_of(name) == part:
                is_proportional = isinstance(SPECS[name].effect, Clock | CoreCount) and name in self._start
                ratios.append(float(self._start[name]) / float(value) if is_proportional else _UNSEEN_STRETCH)
        seen = [clock.seen_counter or "" for clock in knobs_with(CoreClock, part).values()]
        ratios += [
            old.counters[name] / new.counters[name] for name in seen if name in old.counters and name in new.counters
        ]
        return max(ratios)
