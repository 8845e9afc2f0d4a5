"""What is expected of a job at each setting before any trial: imagined jobs' curves, and those of its relatives."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from autotune.hardware.effects import Preference
from autotune.hardware.knobs import Setting, knobs_with, part_of
from autotune.surrogate import neighbours, physics, signals
from autotune.surrogate.belief import Belief, Blur, Geometry, Indices, Source
from autotune.surrogate.data import Array, Experience, Observation, Situation
from autotune.surrogate.knowledge import Knowledge
from autotune.surrogate.physics import Curves, SettingTable

MOST_RELATIVES = 70
_IMAGINED_HOSTS, _GPUS_KEPT = 1024, 3
_IMAGINED_BLEND, _RELATIVES_BLEND = 0.4, 0.6
_SAME_SPEED = 0.02
_BY_PROXIMITY = 0.85  # the rest of the weight is spread over all relatives, in case the counters mislead
_LEAST_FOR_PHYSICS = 0.1  # of the posterior: relatives that have fitted so far may still be wrong elsewhere
_MOST_POINTS = 12
_STORED_START = Observation({}, 0, 0, 0.005, 0.005)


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


def geometry_of(curves: Curves, situation: Situation, settings: Sequence[Setting]) -> Geometry:
    """Say how near the settings are to one another, by the speeds that the imagined jobs run at."""
    words = _word_columns(situation.start, settings)
    if not situation.has_host:
        speeds = np.hstack(list(curves.speeds.values()))
        return Geometry(speeds, speeds[:, :0], np.arange(len(settings)), words)
    numbers: dict[object, int] = {}
    of_gpu = (frozenset(item for item in setting.items() if part_of(item[0]) == "gpu") for setting in settings)
    workers = np.array([numbers.setdefault(each, len(numbers)) for each in of_gpu])
    return Geometry(curves.speeds["gpu"], curves.speeds["cpu"], workers, words)


def source_of(curves: Curves, blend: float, blurs: Sequence[Blur]) -> Source:
    """Make a source of imagined jobs that are all equally likely."""
    evenly = np.full(len(curves.log_time), 1 / len(curves.log_time))
    return Source(np.hstack([curves.log_time, curves.log_power]), evenly, 1.0, blend, blurs)


def _likeliest_gpus(parameters: Mapping[str, Array], situation: Situation, seen: Sequence[Observation]) -> Array:
    """Keep the few imagined GPUs that fit the trials best, each repeated to go with many hosts.

    Otherwise the GPU's trials would rule out most hosts by chance.
    """
    curves = physics.curves(parameters, situation, SettingTable([o.setting for o in seen]))
    misses = (curves.log_time - [o.log_time for o in seen]) ** 2 + (curves.log_power - [o.log_power for o in seen]) ** 2
    kept = parameters["gpu"][np.argsort(misses.sum(axis=1))[:_GPUS_KEPT]]
    return np.resize(kept, (_IMAGINED_HOSTS, kept.shape[1]))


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
        self.situation, self.settings, self.earlier_trials = situation, settings, len(earlier)
        self._table, self._cold = SettingTable(settings), Knowledge(shipped=knowledge.shipped)
        self._columns = {_key(setting): column for column, setting in enumerate(settings)}
        parameters = {part: knowledge.imagine(situation, part) for part in situation.parts}
        if situation.has_host and (of_gpu := [o for o in earlier if {*map(part_of, o.setting)} == {"gpu"}]):
            gpus = _likeliest_gpus(parameters, situation, of_gpu)
            parameters = {"gpu": gpus, "cpu": knowledge.imagine(situation, "cpu", len(gpus))}
        curves = physics.curves(parameters, situation, self._table)
        self._geometry, self._signals = geometry_of(curves, situation, settings), curves.signals
        self._imagined = source_of(curves, _IMAGINED_BLEND, knowledge.shipped.blurs)
        relatives = [e for e in knowledge.same_hardware if self._comparable(e.situation)][-MOST_RELATIVES:]
        self._relatives = [self._source_of(relatives)] if relatives else []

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

    @property
    def has_relatives(self) -> bool:
        """Whether the store holds comparable studies."""
        return bool(self._relatives)

    def updated(self, observations: Sequence[Observation], start: Observation, *, relatives: bool = True) -> Belief:
        """Return the belief after these observations. Those of settings that are not on the list are passed over."""
        at, seen = self._placed(observations)
        weights = signals.reweighed(self._imagined.weights, self._signals, at, seen)
        imagined = replace(self._imagined, weights=weights, least_share=_LEAST_FOR_PHYSICS if seen else 0)
        return Belief([imagined, *(self._relatives if relatives else [])], self._geometry, at, seen, start)

    def _placed(self, observations: Sequence[Observation]) -> tuple[list[int], list[Observation]]:
        placed = [(column, seen) for seen in observations if (column := self.column(seen.setting))]
        return [column for column, _ in placed], [seen for _, seen in placed]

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
        weights = _BY_PROXIMITY * neighbours.proximity(self.situation, relatives, curves)
        weights += (1 - _BY_PROXIMITY) * neighbours.family_weights(relatives)
        # Weights cannot extrapolate, so physics moves each curve by what sets the two first windows apart.
        curves += self._typical(self.situation) - np.array([self._typical(r.situation) for r in relatives])
        families = len({relative.family for relative in relatives})
        return Source(curves, weights, families, _RELATIVES_BLEND, self._imagined.blurs)

    def _typical(self, situation: Situation) -> Array:
        few = 32 if len(self.settings) < 200 else 4
        parameters = {part: self._cold.imagine(situation, part, few) for part in situation.parts}
        curves = physics.curves(parameters, situation, self._table)
        return np.asarray(np.hstack([curves.log_time, curves.log_power]).mean(axis=0))

    def curve_of(self, relative: Experience) -> Array:
        """Return an earlier study's curve. Its fitted physics fills in the settings that it never tried."""
        seen = {_key(o.setting): (o.log_time, o.log_power) for o in relative.observations} | {_key({}): (0.0, 0.0)}
        if seen.keys() >= self._columns.keys():
            return np.array([seen[key] for key in self._columns]).T.ravel()
        situation = relative.situation
        job = {part: physics.row_of(relative.parameters.get(part, {}), situation, part) for part in situation.parts}
        source = source_of(physics.curves(job, situation, self._table), 0, [Blur(1, 0.02, 0.01)])
        at, points = self._placed(relative.observations)
        few = slice(None, None, 1 + len(at) // _MOST_POINTS)
        return np.concatenate(Belief([source], self._geometry, at[few], points[few], _STORED_START).means())
