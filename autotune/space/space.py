"""The settings that a search may try."""

import itertools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from autotune.hardware.effects import ClockSwitch, CoreCap, CoreClock, CoreCount, Governor
from autotune.hardware.effects import pins_lowest as pins_lowest
from autotune.hardware.knobs import SPECS, UNITS, Range, Setting, Value, knobs_with, part_of, tidy
from autotune.space.stages import DEFAULT_STAGES, Stage, split

MOST_SETTINGS = 1500
_STAGE_ROOM = 2  # a stage may hold this many times the settings of a whole grid
_CLOCKS_AND_CAPS = [(knobs_with(CoreClock, part), knobs_with(CoreCap, part)) for part in ("gpu", "cpu")]
_MOST_VALUES = 28
_LOWEST_SHARE = 0.3  # of the starting value; no objective has had its best below this, and trials there are slow
_LOWEST_SAFE_SHARE = 0.5

Axes = Mapping[str, Sequence[Value]]
Key = tuple[tuple[str, Value], ...]


def key_of(setting: Setting) -> Key:
    """Return a hashable form of a setting."""
    return tuple(sorted(setting.items()))


def without_start(setting: Setting, start: Setting) -> dict[str, Value]:
    """Return the knobs of a setting that differ from the start, in the order of writing."""
    return {name: setting[name] for name in UNITS if name in setting and setting[name] != start.get(name)}


def thinned(values: Sequence[Value], count: int) -> list[Value]:
    """Choose at most `count` of the values, evenly and with both ends."""
    if len(values) <= count:
        return list(values)
    return [values[round(i * (len(values) - 1) / (count - 1))] for i in range(count)]


def default_axis(name: str, known: Range) -> list[Value]:
    """Choose the values to try for a knob. None is above the start, which may be an administrator's limit."""
    if isinstance(effect := SPECS[name].effect, ClockSwitch):
        return [word for word in known.values if effect.ratios.get(word, 1) <= effect.ratios.get(known.start, 1)]
    if isinstance(known.start, str):
        return [word for word in known.values if word != "default" or word == known.start]  # an alias of another
    lowest = 0 if isinstance(SPECS[name].effect, CoreCount) else _LOWEST_SHARE * known.start
    return thinned([value for value in known.values if lowest <= float(value) <= known.start], _MOST_VALUES)


@dataclass(frozen=True)
class Space:
    """The settings that one search may try, and the knobs' starting values and ranges."""

    start: Setting
    """Every knob's value as it was found. A knob without a limit may be missing."""
    ranges: Mapping[str, Range]
    settings: Sequence[Setting]
    """Each names only what differs from the start. The first is the start itself."""
    stages: Sequence["Space"] = ()
    """Where the full grid is too large: one space for each group of knobs, with all their values.

    The space then holds every combination of the stages' settings, and `settings` is only a coarse sample of it.
    """
    most_trials: int | None = None
    """For the space of one stage."""
    with_extremes: "Space | None" = field(default=None, compare=False)
    """For a cautious space: the one that it was narrowed from."""

    @classmethod
    def of(cls, start: Setting, ranges: Mapping[str, Range], settings: Iterable[Setting]) -> "Space":
        """Build a space from a list of settings. The start comes first, and repeats are dropped."""
        changes = (without_start(setting, start) for setting in itertools.chain([{}], settings))
        return cls(start, ranges, list({key_of(change): change for change in changes}.values()))

    @classmethod
    def grid(
        cls,
        ranges: Mapping[str, Range],
        axes: Axes,
        most: int = MOST_SETTINGS,
        stages: Sequence[Stage] = DEFAULT_STAGES,
    ) -> "Space":
        """Build the space of every possible combination of the axes. More than `most` are split into stages."""
        space = cls._coarse(ranges, axes, most)
        groups = split([name for name in axes if axes[name]], stages)
        if len(groups) < 2 or math.prod(len(values) for values in axes.values() if values) <= most:
            return space
        parts = [
            replace(cls._coarse(ranges, {name: axes[name] for name in names}, _STAGE_ROOM * most), most_trials=trials)
            for names, trials in groups
        ]
        return replace(space, stages=tuple(part for part in parts if part.knobs))

    @classmethod
    def _coarse(cls, ranges: Mapping[str, Range], axes: Axes, most: int) -> "Space":
        """Build a grid of at most `most` combinations. The knobs that gain least are thinned first."""
        start = {name: known.start for name, known in ranges.items()}
        whole, axes = axes, {name: list(values) for name, values in axes.items() if values}
        crossed = math.prod(map(len, axes.values())) <= most
        groups = _groups(axes, start, crossed=crossed)
        while math.prod(map(len, groups)) > most:
            numeric = [name for name in axes if UNITS[name] is not None and len(axes[name]) > 2]
            if not numeric:
                break
            longest = max(numeric, key=lambda name: len(axes[name]) * SPECS[name].thinning_weight)
            axes[longest] = thinned(whole[longest], len(axes[longest]) * 9 // 10)
            groups = _groups(axes, start, crossed=crossed)
        combined = ({k: v for part in parts for k, v in part.items()} for parts in itertools.product(*groups))
        return cls.of(start, ranges, (setting for setting in combined if _possible(setting, start, ranges)))

    @property
    def knobs(self) -> list[str]:
        """The knobs that some setting changes, in the order of writing."""
        named = {name for setting in self._every_part() for name in setting}
        return [name for name in UNITS if name in named]

    def values(self, name: str) -> list[Value]:
        """List the values of a knob that differ from the start."""
        return sorted({setting[name] for setting in self._every_part() if name in setting})

    def _every_part(self) -> Iterable[Setting]:
        return itertools.chain(self.settings, *(stage.settings for stage in self.stages))

    @property
    def size(self) -> int:
        """The number of settings, counting every combination of the stages."""
        return math.prod(len(stage.settings) for stage in self.stages) if self.stages else len(self.settings)

    def __contains__(self, setting: Setting) -> bool:
        if not self.stages or not setting.keys() <= set(self.knobs):
            return setting in self.settings
        parts = ((stage, set(stage.knobs)) for stage in self.stages)
        return all({k: setting[k] for k in setting if k in knobs} in stage.settings for stage, knobs in parts)

    def admits(self, proved: Setting) -> bool:
        """Tell whether a setting that the job is known to survive may be held. Caution is for untried ones."""
        return proved in self or (self.with_extremes is not None and proved in self.with_extremes)

    def varied(self, setting: Setting, stage: "Space") -> list[Setting]:
        """List the variants of a setting, with the knobs of one stage in all their combinations."""
        knobs = set(stage.knobs)
        rest = {name: value for name, value in setting.items() if name not in knobs}
        # Where a clock is set already, a cap would only lower it again.
        needless = {cap for clocks, caps in _CLOCKS_AND_CAPS if clocks.keys() & rest.keys() for cap in caps}
        parts = (part for part in stage.settings if not needless & part.keys())
        combined = (without_start({**rest, **part}, self.start) for part in parts)
        return [each for each in combined if _possible(each, self.start, self.ranges)]

    def around(self, setting: Setting) -> "Space":
        """Build a space without stages that holds the setting, and all that differs from it in one stage."""
        near = [each for stage in self.stages for each in self.varied(setting, stage)]
        return Space.of(self.start, self.ranges, [*(near or self.settings), setting])

    def without(self, knobs: Iterable[str]) -> "Space":
        """Return the space with these knobs left as they were found."""
        gone = set(knobs)
        return self._mapped(lambda setting: {name: setting[name] for name in setting if name not in gone})

    def _mapped(self, change: Callable[[Setting], Setting]) -> "Space":
        stages = (stage._mapped(change) for stage in self.stages)
        space = Space.of(self.start, self.ranges, map(change, self.settings))
        kept, whole = tuple(stage for stage in stages if stage.knobs), self.with_extremes
        return replace(space, stages=kept, most_trials=self.most_trials, with_extremes=whole and whole._mapped(change))

    def away_from_extremes(self) -> "Space":
        """Narrow the space for a job that must not crash: no knob at its lowest, and no clock near it."""

        def safe(name: str, value: Value) -> bool:
            known = self.ranges[name]
            if isinstance(value, str):
                return not pins_lowest(value, known.values)
            if UNITS[name] == "MHz" and value < _LOWEST_SAFE_SHARE * float(known.values[-1]):
                return False
            return isinstance(SPECS[name].effect, CoreCount) or value > float(known.values[0])

        def eased(name: str, value: Value) -> Value:
            """A cap takes any value, so its lowest gives way to one a little above."""
            known = self.ranges[name]
            if UNITS[name] != "W" or not known.continuous or value != known.values[0]:
                return value
            raised_w = 1.03 * float(value)
            return tidy(math.ceil(raised_w)) if raised_w + 1 < float(known.start) else value

        def cautious(setting: Setting) -> Setting:
            setting = {name: eased(name, value) for name, value in setting.items()}
            return setting if all(safe(*item) for item in setting.items()) else {}

        return replace(self._mapped(cautious), with_extremes=self)


def _groups(axes: Axes, start: Setting, *, crossed: bool) -> list[list[Setting]]:
    """Return the lists of choices whose product is the grid.

    Unless `crossed`, a clock and a cap of one part are alternatives: both act through the effective clock.
    """
    groups: dict[str, list[Setting]] = {name: [{name: value} for value in axes[name]] for name in axes}
    for clocks, caps in _CLOCKS_AND_CAPS:
        clock = next((name for name in clocks if name in axes), None)
        cap = next((name for name in caps if name in axes), None)
        if not crossed and clock and cap:
            free = {n: start[n] if start[n] in axes[n] else max(axes[n]) for n in (clock, cap)}
            groups[clock] = [{**free, **alone} for alone in groups[clock] + groups.pop(cap)]
    return list(groups.values())


def _possible(setting: Setting, start: Setting, ranges: Mapping[str, Range]) -> bool:
    """Tell whether the changes in a setting can be made together, and none makes another pointless."""
    changes = without_start(setting, start)
    for name, value in changes.items():
        spec = SPECS[name]
        if spec.conflicts and spec.conflicts(changes, start):
            return False
        is_pinned = isinstance(spec.effect, Governor) and pins_lowest(value, ranges[name].values)
        if is_pinned and any(_sets_core_speed(other, part_of(name)) for other in changes):
            return False
    return True


def _sets_core_speed(name: str, part: str) -> bool:
    return part_of(name) == part and isinstance(SPECS[name].effect, CoreClock | CoreCap | ClockSwitch)
