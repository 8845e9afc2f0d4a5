"""What is expected of a job before any trial: from physics, from other machines, and from this kind of machine."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from scipy.special import ndtri

from autotune.hardware.effects import Preference
from autotune.hardware.knobs import Setting, knobs_with, part_of
from autotune.surrogate import neighbours, parameter_forest, physics
from autotune.surrogate.belief import Belief, Geometry, Indices, Source
from autotune.surrogate.data import Array, Experience, Observation, Situation

SHIPPED = Path(__file__).with_name("prior.json")
MOST_RELATIVES = 70
Forests = Mapping[str, Sequence[parameter_forest.Node]]
_IMAGINED_JOBS, _IMAGINED_HOSTS = 256, 1024
_GPUS_KEPT = 3
_PHYSICS_BLURS = ((0.35, 0.015, 0.003), (0.3, 0.03, 0.012), (0.25, 0.03, 0.03), (0.1, 0.12, 0.015))
_RELATIVES_BLURS = ((0.6, 0.005, 0.003), (0.3, 0.015, 0.01), (0.1, 0.02, 0.025))
_SAME_SPEED = 0.02
_FOREST_WEIGHT = 0.85  # the rest of the weight is spread over all relatives, in case the forest is wrong


@cache
def shipped_forests() -> Forests:
    """Load the parameter forests that come with autotune."""
    return dict(json.loads(SHIPPED.read_text(encoding="utf-8"))["forests"])


@cache
def _noise(part: str, count: int) -> Array:
    """Evenly spread normal draws, in pairs of opposite sign, so that even the first few are balanced."""
    quantiles = ndtri((np.arange(count // 2) + 0.5) / (count // 2))
    rng = np.random.default_rng(1 if part == "gpu" else 0)
    half = rng.permuted(np.tile(quantiles[:, None], len(physics.PARAMETERS)), axis=0)
    return np.stack([half, -half], axis=1).reshape(count, -1)


def _by_physics(situation: Situation, part: str, count: int = _IMAGINED_JOBS) -> Array:
    means, deviations = physics.expected_of(situation, part)
    return np.asarray(means + deviations * _noise(part, count))


@dataclass(frozen=True)
class Knowledge:
    """What earlier studies offer a new search: the store's, and the forests that ship."""

    same_hardware: Sequence[Experience] = ()
    other_hardware: Sequence[Experience] = ()
    shipped: Forests = field(default_factory=shipped_forests)

    @cached_property
    def learnt(self) -> Forests:
        """A parameter forest for each part, grown from the stored studies."""
        return {
            part: parameter_forest.grow([*self.same_hardware, *self.other_hardware], part) for part in ("gpu", "cpu")
        }

    def imagine(self, situation: Situation, part: str) -> Array:
        """Draw the parameters of jobs that could have given this first window.

        The more evidence a forest has, the more of them it gives. The rest come from physics alone.
        """
        parameters, rng, first = _by_physics(situation, part), np.random.default_rng(0), 0
        if part == "cpu" and situation.has_host:  # the forests know only CPUs that do the work
            return parameters
        studies = len(self.same_hardware) + len(self.other_hardware)
        machines = parameter_forest.machines_behind(self.shipped.get(part, []))
        for forests, share in (
            (self.learnt, studies / (studies + 3) / 4),
            (self.shipped, machines / (machines + 3) / 2),
        ):
            if trees := forests.get(part):
                rows = slice(first, first + int(share * len(parameters)))
                first = rows.stop
                parameters[rows] = parameter_forest.draw(
                    trees, situation, part, _noise(part, len(parameters))[rows], rng
                )
        return parameters


def _key(setting: Setting) -> frozenset[tuple[str, object]]:
    return frozenset(setting.items())


def _word_columns(start: Setting, settings: Sequence[Setting]) -> Array:
    """Encode each setting's words: a column of 0 or 1 for each word, and one for each knob with words on a scale."""
    preferences = knobs_with(Preference)
    held = [{**start, **setting} for setting in settings]
    words = {(name, value) for each in held for name, value in each.items() if isinstance(value, str)}
    unordered = sorted((name, word) for name, word in words if name not in preferences)

    def row(setting: Setting) -> list[float]:
        marks = [1.0 if setting.get(name) == word else 0.0 for name, word in unordered]
        return marks + [effect.scale.get(setting.get(name, ""), 0) for name, effect in preferences.items()]

    return np.array([row(each) for each in held])


def _imagined(
    parameters: dict[str, Array], situation: Situation, settings: Sequence[Setting]
) -> tuple[Source, Geometry]:
    """Model the imagined jobs at the settings, and return them as a source, with the settings' geometry."""
    curves = physics.curves(parameters, situation, settings)
    words = _word_columns(situation.start, settings)
    if situation.has_host:
        numbers: dict[object, int] = {}
        of_gpu = (frozenset(item for item in setting.items() if part_of(item[0]) == "gpu") for setting in settings)
        workers = np.array([numbers.setdefault(each, len(numbers)) for each in of_gpu])
        geometry = Geometry(curves.speeds["gpu"], curves.speeds["cpu"], workers, words)
    else:
        speeds = np.hstack(list(curves.speeds.values()))
        geometry = Geometry(speeds, speeds[:, :0], np.arange(len(settings)), words)
    evenly = np.full(len(curves.log_time), 1 / len(curves.log_time))
    return Source(np.hstack([curves.log_time, curves.log_power]), evenly, 1.0, 0.3, _PHYSICS_BLURS), geometry


def _likeliest_gpus(parameters: dict[str, Array], situation: Situation, seen: Sequence[Observation]) -> Array:
    """Keep the few imagined GPUs that fit the trials best, each repeated to go with many hosts.

    Otherwise the GPU's trials would rule out most hosts by chance.
    """
    curves = physics.curves(parameters, situation, [o.setting for o in seen])
    misses = (curves.log_time - [o.log_time for o in seen]) ** 2 + (curves.log_power - [o.log_power for o in seen]) ** 2
    return np.resize(
        parameters["gpu"][np.argsort(misses.sum(axis=1))[:_GPUS_KEPT]], (_IMAGINED_HOSTS, len(physics.PARAMETERS))
    )


class Prior:
    """The expected time and power of a job at a fixed list of settings, of which the first is the start."""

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
        parameters = {part: knowledge.imagine(situation, part) for part in situation.parts}
        if situation.has_host and (of_gpu := [o for o in earlier if {*map(part_of, o.setting)} == {"gpu"}]):
            gpus = _likeliest_gpus(parameters, situation, of_gpu)
            parameters = {"gpu": gpus, "cpu": _by_physics(situation, "cpu", len(gpus))}
        source, self._geometry = _imagined(parameters, situation, settings)
        self._sources = [source]
        if relatives := [e for e in knowledge.same_hardware if self._comparable(e.situation)][-MOST_RELATIVES:]:
            self._sources.append(self._source_of(relatives))

    def column(self, setting: Setting) -> int | None:
        """Return a setting's position in the list, or None if it is not there."""
        return self._columns.get(_key(setting))

    def alike(self, column: int) -> NDArray[np.bool_]:
        """Mark the settings under which the devices run as they do under this one, as far as physics can tell."""
        return self._are_alike(np.arange(len(self.settings)), np.array([column]))

    def redundant(self) -> NDArray[np.bool_]:
        """Mark the settings with a number that adds nothing, such as a cap that their clock never meets."""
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
        """Return the belief after these observations. Those of settings that are not on the list are passed over."""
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

    def _source_of(self, relatives: Sequence[Experience]) -> Source:
        curves = np.array([self.curve_of(relative) for relative in relatives])
        weights = _FOREST_WEIGHT * neighbours.proximity(self.situation, relatives, curves)
        weights += (1 - _FOREST_WEIGHT) * neighbours.family_weights(relatives)
        # A forest cannot extrapolate, so physics moves each curve by what sets the two first windows apart.
        curves += self._typical(self.situation) - np.array([self._typical(r.situation) for r in relatives])
        return Source(curves, weights, len({relative.family for relative in relatives}), 0.6, _RELATIVES_BLURS)

    def _typical(self, situation: Situation) -> Array:
        few = 32 if len(self.settings) < 200 else 8
        parameters = {part: _by_physics(situation, part)[:few] for part in situation.parts}
        curves = physics.curves(parameters, situation, self.settings)
        return np.asarray(np.hstack([curves.log_time, curves.log_power]).mean(axis=0))

    def curve_of(self, relative: Experience) -> Array:
        """Return an earlier study's curve. Its fitted physics fills in the settings that it never tried."""
        seen = {_key(o.setting): (o.log_time, o.log_power) for o in relative.observations} | {_key({}): (0.0, 0.0)}
        if seen.keys() >= self._columns.keys():
            return np.array([seen[key] for key in self._columns]).T.ravel()
        parameters = {}
        for part in relative.situation.parts:
            expected = dict(zip(physics.PARAMETERS, physics.expected(part)[0], strict=True))
            parameters[part] = np.array(
                [[relative.parameters.get(part, {}).get(name, mean) for name, mean in expected.items()]]
            )
        few = relative.observations[:: 1 + len(relative.observations) // 12]
        source, geometry = _imagined(parameters, relative.situation, [*self.settings, *(o.setting for o in few)])
        at = range(len(self.settings), len(self.settings) + len(few))
        belief = Belief(
            [replace(source, blurs=[(1, 0.02, 0.01)])], geometry, at, few, Observation({}, 0, 0, 0.005, 0.005)
        )
        return np.concatenate([mean[: len(self.settings)] for mean in belief.means()])
