"""The settings that a search may try."""

import itertools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from autotune.hardware.knobs import UNITS, Range, Setting, Value, tidy
from autotune.space.stages import DEFAULT_STAGES, Stage, split

MOST_SETTINGS = 1500
_STAGE_ROOM = 2
_CLOCK_AND_CAP = (("gpu_clock_mhz", "gpu_cap_w"), ("cpu_freq_mhz", "cpu_cap_w"))
_MINOR = ("dram_cap_w", "cpu_uncore_mhz", "gpu_mem_clock_mhz")
_MOST_VALUES = 28
_LOWEST_SHARE = 0.3  # of the starting value; no objective has had its best below this, and trials there are slow
_LOWEST_SAFE_SHARE = 0.5

Axes = Mapping[str, Sequence[Value]]
Key = tuple[tuple[str, Value], ...]


def key_of(setting: Setting) -> Key:
    return tuple(sorted(setting.items()))


def without_start(setting: Setting, start: Setting) -> dict[str, Value]:
    return {name: setting[name] for name in UNITS if name in setting and setting[name] != start.get(name)}


def thinned(values: Sequence[Value], count: int) -> list[Value]:
    """Evenly, with both ends."""
    if len(values) <= count:
        return list(values)
    return [values[round(i * (len(values) - 1) / (count - 1))] for i in range(count)]


def default_axis(name: str, known: Range) -> list[Value]:
    """Never above what was found: a lower limit may be an administrator's decision."""
    if isinstance(known.start, str):
        return [word for word in known.values if word != "default" or word == known.start]  # it stands for another
    lowest = 0 if name == "cpu_cores" else _LOWEST_SHARE * known.start
    return thinned([value for value in known.values if lowest <= float(value) <= known.start], _MOST_VALUES)


def pins_lowest(governor: Value | None, offered: Iterable[Value]) -> bool:
    """The generic powersave governor holds the lowest frequency. Drivers that offer only two scale under it."""
    return governor == "powersave" and set(offered) != {"performance", "powersave"}


@dataclass(frozen=True)
class Space:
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

    @classmethod
    def of(cls, start: Setting, ranges: Mapping[str, Range], settings: Iterable[Setting]) -> "Space":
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
        """Every possible combination. More than `most` are split into stages."""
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
        """At most `most` combinations. The knobs that gain least are thinned first."""
        start = {name: known.start for name, known in ranges.items()}
        whole, axes = axes, {name: list(values) for name, values in axes.items() if values}
        crossed = math.prod(map(len, axes.values())) <= most
        while math.prod(map(len, groups := _groups(axes, start, crossed=crossed))) > most:
            numeric = [name for name in axes if UNITS[name] is not None and len(axes[name]) > 2]
            if not numeric:
                break
            longest = max(
                numeric, key=lambda name: len(axes[name]) * (1 if "clock_mhz" in name else 3 if name in _MINOR else 1.6)
            )
            axes[longest] = thinned(whole[longest], len(axes[longest]) * 9 // 10)
        combined = ({k: v for part in parts for k, v in part.items()} for parts in itertools.product(*groups))
        return cls.of(start, ranges, (setting for setting in combined if _possible(setting, start, ranges)))

    @property
    def knobs(self) -> list[str]:
        named = {name for setting in self._every_part() for name in setting}
        return [name for name in UNITS if name in named]

    def values(self, name: str) -> list[Value]:
        """Those that differ from the start."""
        return sorted({setting[name] for setting in self._every_part() if name in setting})

    def _every_part(self) -> Iterable[Setting]:
        return itertools.chain(self.settings, *(stage.settings for stage in self.stages))

    @property
    def size(self) -> int:
        return math.prod(len(stage.settings) for stage in self.stages) if self.stages else len(self.settings)

    def __contains__(self, setting: Setting) -> bool:
        if not self.stages or not setting.keys() <= set(self.knobs):
            return setting in self.settings
        parts = ((stage, set(stage.knobs)) for stage in self.stages)
        return all({k: setting[k] for k in setting if k in knobs} in stage.settings for stage, knobs in parts)

    def varied(self, setting: Setting, stage: "Space") -> list[Setting]:
        """The setting, with the knobs of one stage in all their combinations."""
        knobs = set(stage.knobs)
        rest = {name: value for name, value in setting.items() if name not in knobs}
        spent = {cap for clock, cap in _CLOCK_AND_CAP if clock in rest}  # a cap would only lower that clock again
        combined = (without_start({**rest, **part}, self.start) for part in stage.settings if not spent & part.keys())
        return [each for each in combined if _possible(each, self.start, self.ranges)]

    def around(self, setting: Setting) -> "Space":
        """A space without stages. It holds the setting, and all that differs from it in one stage."""
        near = [each for stage in self.stages for each in self.varied(setting, stage)]
        return Space.of(self.start, self.ranges, [*(near or self.settings), setting])

    def without(self, knobs: Iterable[str]) -> "Space":
        gone = set(knobs)
        return self._mapped(lambda setting: {name: setting[name] for name in setting if name not in gone})

    def _mapped(self, change: Callable[[Setting], Setting]) -> "Space":
        stages = (stage._mapped(change) for stage in self.stages)
        space = Space.of(self.start, self.ranges, map(change, self.settings))
        return replace(space, stages=tuple(stage for stage in stages if stage.knobs), most_trials=self.most_trials)

    def away_from_extremes(self) -> "Space":
        """For a job that must not crash: no knob at the bottom of its range, and no clock near it."""

        def safe(name: str, value: Value) -> bool:
            known = self.ranges[name]
            if isinstance(value, str):
                return not pins_lowest(value, known.values)
            if name.endswith("_mhz") and value < _LOWEST_SAFE_SHARE * float(known.values[-1]):
                return False
            return name == "cpu_cores" or value > float(known.values[0])

        def eased(name: str, value: Value) -> Value:
            """A cap takes any value, so its lowest gives way to one a little above."""
            known = self.ranges[name]
            at_bottom = name.endswith("_w") and known.continuous and value == known.values[0]
            return (
                tidy(math.ceil(1.03 * float(value)))
                if at_bottom and 1.03 * float(value) + 1 < float(known.start)
                else value
            )

        def cautious(setting: Setting) -> Setting:
            setting = {name: eased(name, value) for name, value in setting.items()}
            return setting if all(safe(*item) for item in setting.items()) else {}

        return self._mapped(cautious)


def _groups(axes: Axes, start: Setting, *, crossed: bool) -> list[list[Setting]]:
    """Uncrossed, a clock and a cap of one device are alternatives: both act through the effective clock."""
    groups: dict[str, list[Setting]] = {name: [{name: value} for value in axes[name]] for name in axes}
    for clock, cap in _CLOCK_AND_CAP:
        if not crossed and clock in axes and cap in axes:
            free = {n: start[n] if start[n] in axes[n] else max(axes[n]) for n in (clock, cap)}
            groups[clock] = [{**free, **alone} for alone in groups[clock] + groups.pop(cap)]
    return list(groups.values())


def _possible(setting: Setting, start: Setting, ranges: Mapping[str, Range]) -> bool:
    changed, governor = without_start(setting, start), setting.get("cpu_governor", start.get("cpu_governor"))
    if governor == "performance" and changed.get("cpu_epp", "performance") != "performance":
        return False  # the kernel answers EBUSY
    if "cpu_governor" in changed and pins_lowest(governor, ranges["cpu_governor"].values):
        return not changed.keys() & {"cpu_freq_mhz", "cpu_cap_w", "cpu_boost"}  # they would change nothing
    return not ("cpu_boost" in changed and "cpu_freq_mhz" in changed)  # the switch moves the ceiling's range
