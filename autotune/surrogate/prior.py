"""What is expected of a job before any trial: from physics, from other machines, and from this kind of machine."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from scipy.special import ndtri

from autotune.hardware.knobs import Setting, Value, part_of
from autotune.surrogate import neighbours, physics, shape_forest
from autotune.surrogate.belief import Belief, Geometry, Indices, Source
from autotune.surrogate.data import Array, Experience, Observation, Situation

SHIPPED = Path(__file__).with_name("prior.json")
MOST_RELATIVES = 70
Forests = Mapping[str, Sequence[shape_forest.Node]]
_IMAGINED_JOBS, _IMAGINED_HOSTS = 256, 1024
_GPUS_KEPT = 3
_PHYSICS_BLURS = ((0.35, 0.015, 0.003), (0.3, 0.03, 0.012), (0.25, 0.03, 0.03), (0.1, 0.12, 0.015))
_RELATIVES_BLURS = ((0.6, 0.005, 0.003), (0.3, 0.015, 0.01), (0.1, 0.02, 0.025))
_THRIFT: Mapping[Value, float] = {"performance": -0.3, "balance_power": 0.5, "power": 1.0}
"""The preferences of EPP lie on one scale, so a trial of one tells about all."""
_SAME_SPEED = 0.02
_FOREST_SAY = 0.85  # the rest of the weight is spread over all relatives, in case the forest is wrong


@cache
def shipped_forests() -> Forests:
    return dict(json.loads(SHIPPED.read_text(encoding="utf-8"))["forests"])


@cache
def _noise(part: str, count: int) -> Array:
    """Evenly spread normal draws, in pairs of opposite sign, so that even the first few are balanced."""
    quantiles = ndtri((np.arange(count // 2) + 0.5) / (count // 2))
    half = np.random.default_rng(int(part == "gpu")).permuted(
        np.tile(quantiles[:, None], len(physics.PARAMETERS)), axis=0
    )
    return np.stack([half, -half], axis=1).reshape(count, -1)


def _by_physics(situation: Situation, part: str, count: int = _IMAGINED_JOBS) -> Array:
    means, deviations = physics.expected_of(situation, part)
    return np.asarray(means + deviations * _noise(part, count))


@dataclass(frozen=True)
class Knowledge:
    same_hardware: Sequence[Experience] = ()
    other_hardware: Sequence[Experience] = ()
    shipped: Forests = field(default_factory=shipped_forests)

    @cached_property
    def learnt(self) -> Forests:
        return {part: shape_forest.grow([*self.same_hardware, *self.other_hardware], part) for part in ("gpu", "cpu")}

    def imagine(self, situation: Situation, part: str) -> Array:
        """Parameters of jobs that could have given this first window. A forest's share grows with its evidence."""
        shapes, rng, first = _by_physics(situation, part), np.random.default_rng(0), 0
        if part == "cpu" and situation.has_host:  # the forests know only CPUs that do the work
            return shapes
        studies = len(self.same_hardware) + len(self.other_hardware)
        machines = shape_forest.machines_behind(self.shipped.get(part, []))
        for forests, share in (
            (self.learnt, studies / (studies + 3) / 4),
            (self.shipped, machines / (machines + 3) / 2),
        ):
            if trees := forests.get(part):
                rows = slice(first, first := first + int(share * len(shapes)))
                shapes[rows] = shape_forest.draw(trees, situation, part, _noise(part, len(shapes))[rows], rng)
        return shapes


def _key(setting: Setting) -> frozenset[tuple[str, object]]:
    return frozenset(setting.items())


def _imagined(shapes: dict[str, Array], situation: Situation, settings: Sequence[Setting]) -> tuple[Source, Geometry]:
    curves = physics.curves(shapes, situation, settings)
    held = [{**situation.start, **setting} for setting in settings]
    words = sorted(
        {item for each in held for item in each.items() if isinstance(item[1], str) and item[0] != "cpu_epp"}
    )
    marks = [
        [*(float(word in each.items()) for word in words), _THRIFT.get(each.get("cpu_epp", ""), 0)] for each in held
    ]
    if situation.has_host:
        numbers: dict[object, int] = {}
        of_gpu = (frozenset(item for item in setting.items() if part_of(item[0]) == "gpu") for setting in settings)
        workers = np.array([numbers.setdefault(each, len(numbers)) for each in of_gpu])
        geometry = Geometry(curves.speeds["gpu"], curves.speeds["cpu"], workers, np.array(marks))
    else:
        speeds = np.hstack(list(curves.speeds.values()))
        geometry = Geometry(speeds, speeds[:, :0], np.arange(len(settings)), np.array(marks))
    evenly = np.full(len(curves.log_time), 1 / len(curves.log_time))
    return Source(np.hstack([curves.log_time, curves.log_power]), evenly, 1.0, 0.3, _PHYSICS_BLURS), geometry


def _likeliest_gpus(shapes: dict[str, Array], situation: Situation, seen: Sequence[Observation]) -> Array:
    """The few that fit best, each beside many hosts. Else the GPU's trials would rule out most hosts by chance."""
    curves = physics.curves(shapes, situation, [o.setting for o in seen])
    misses = (curves.log_time - [o.log_time for o in seen]) ** 2 + (curves.log_power - [o.log_power for o in seen]) ** 2
    return np.resize(
        shapes["gpu"][np.argsort(misses.sum(axis=1))[:_GPUS_KEPT]], (_IMAGINED_HOSTS, len(physics.PARAMETERS))
    )


class Prior:
    """Over a fixed list of settings, of which the first is the start."""

    def __init__(
        self,
        situation: Situation,
        settings: Sequence[Setting],
        knowledge: Knowledge,
        earlier: Sequence[Observation] = (),
    ) -> None:
        """`earlier` are the trials of the stages before, which narrow down the jobs that are worth imagining."""
        self.situation, self.settings = situation, settings
        self._columns = {_key(setting): column for column, setting in enumerate(settings)}
        shapes = {part: knowledge.imagine(situation, part) for part in situation.parts}
        if situation.has_host and (of_gpu := [o for o in earlier if {*map(part_of, o.setting)} == {"gpu"}]):
            gpus = _likeliest_gpus(shapes, situation, of_gpu)
            shapes = {"gpu": gpus, "cpu": _by_physics(situation, "cpu", len(gpus))}
        source, self._geometry = _imagined(shapes, situation, settings)
        self._sources = [source]
        if relatives := [e for e in knowledge.same_hardware if self._comparable(e.situation)][-MOST_RELATIVES:]:
            self._sources.append(self._from(relatives))

    def column(self, setting: Setting) -> int | None:
        return self._columns.get(_key(setting))

    def alike(self, column: int) -> NDArray[np.bool_]:
        """The settings under which the devices run as they do under this one, as far as physics can tell."""
        return self._are_alike(np.arange(len(self.settings)), np.array([column]))

    def redundant(self) -> NDArray[np.bool_]:
        """The settings with a number that adds nothing to their others, such as a cap that their clock never meets."""
        pairs = [
            (column, simpler)
            for column, setting in enumerate(self.settings)
            for name, value in setting.items()
            if not isinstance(value, str) and (simpler := self._columns.get(_key(setting) - {(name, value)}))
        ]
        columns, simpler_columns = np.array(pairs, dtype=np.intp).reshape(-1, 2).T
        return np.isin(np.arange(len(self.settings)), columns[self._are_alike(columns, simpler_columns)])

    def _are_alike(self, these: Indices, those: Indices) -> NDArray[np.bool_]:
        speeds, words = np.hstack([self._geometry.speeds, self._geometry.host_speeds]), self._geometry.words
        same_speeds = np.abs(speeds[these] - speeds[those]).max(axis=1) < _SAME_SPEED
        return np.asarray(same_speeds & (words[these] == words[those]).all(axis=1))

    def updated(self, observations: Sequence[Observation], start: Observation) -> Belief:
        """Observations of settings that are not on the list are passed over."""
        placed = [(column, seen) for seen in observations if (column := self.column(seen.setting))]
        return Belief(self._sources, self._geometry, [c for c, _ in placed], [seen for _, seen in placed], start)

    def _comparable(self, other: Situation) -> bool:
        """Ratios compare only if they are to the same start, and of the same parts of the machine."""
        own = self.situation
        return (
            other.start == own.start
            and other.watts.keys() == own.watts.keys()
            and other.limits.keys() >= own.limits.keys()
        )

    def _from(self, relatives: Sequence[Experience]) -> Source:
        curves = np.array([self.curve_of(relative) for relative in relatives])
        weights = _FOREST_SAY * neighbours.proximity(self.situation, relatives, curves)
        weights += (1 - _FOREST_SAY) * neighbours.family_weights(relatives)
        # A forest cannot extrapolate, so physics moves each curve by what sets the two first windows apart.
        curves += self._typical(self.situation) - np.array([self._typical(r.situation) for r in relatives])
        return Source(curves, weights, len({relative.family for relative in relatives}), 0.6, _RELATIVES_BLURS)

    def _typical(self, situation: Situation) -> Array:
        few = 32 if len(self.settings) < 200 else 8
        shapes = {part: _by_physics(situation, part)[:few] for part in situation.parts}
        curves = physics.curves(shapes, situation, self.settings)
        return np.asarray(np.hstack([curves.log_time, curves.log_power]).mean(axis=0))

    def curve_of(self, relative: Experience) -> Array:
        """Its measurements, with its fitted physics filling in the settings that it never tried."""
        seen = {_key(o.setting): (o.log_time, o.log_power) for o in relative.observations} | {_key({}): (0.0, 0.0)}
        if seen.keys() >= self._columns.keys():
            return np.array([seen[key] for key in self._columns]).T.ravel()
        shapes = {}
        for part in relative.situation.parts:
            expected = dict(zip(physics.PARAMETERS, physics.expected(part)[0], strict=True))
            shapes[part] = np.array(
                [[relative.shapes.get(part, {}).get(name, mean) for name, mean in expected.items()]]
            )
        few = relative.observations[:: 1 + len(relative.observations) // 12]
        source, geometry = _imagined(shapes, relative.situation, [*self.settings, *(o.setting for o in few)])
        at = range(len(self.settings), len(self.settings) + len(few))
        belief = Belief(
            [replace(source, blurs=[(1, 0.02, 0.01)])], geometry, at, few, Observation({}, 0, 0, 0.005, 0.005)
        )
        return np.concatenate([mean[: len(self.settings)] for mean in belief.means()])
