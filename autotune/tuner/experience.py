"""Sums studies up as curves, and turns those into what the surrogate knows before a search."""

import math
from collections.abc import Iterable, Sequence

from autotune.measure.reading import Reading
from autotune.store.records import (
    Curve,
    Point,
    digest_of,
)
from autotune.store.study import Study
from autotune.surrogate.data import Experience, Observation, Situation
from autotune.surrogate.fitting import fit_parameters
from autotune.surrogate.knowledge import Knowledge
from autotune.tuner.pooling import measured_of

_MOST_POINTS = 200


def curve_of(situation: Situation, baseline: Reading, seen: Sequence[Observation]) -> Curve:
    """Sum a study up for later warm starts: its points, and the physics fitted to them."""
    seen = seen[:: 1 + len(seen) // _MOST_POINTS]
    points = [
        Point(
            setting=dict(o.setting),
            time_ratio=math.exp(o.log_time),
            power_ratio=math.exp(o.log_power),
            error=o.time_error,
        )
        for o in seen
    ]
    shape = {part: dict(values) for part, values in fit_parameters(situation, seen).items()}
    return Curve(
        start=dict(situation.start),
        limits=dict(situation.limits),
        baseline=measured_of(baseline),
        points=points,
        shape=shape,
    )


def experience_of(study: Study) -> Experience | None:
    """Turn a study's curve into what the surrogate learns from. None if it has no usable curve."""
    if not (curve := study.curve) or not curve.points or curve.baseline.power_w <= 0:
        return None
    situation = Situation(
        curve.start, curve.limits, curve.baseline.time_s, curve.baseline.watts, curve.baseline.counters
    )
    seen = [
        Observation(p.setting, math.log(p.time_ratio), math.log(p.power_ratio), p.error, p.error) for p in curve.points
    ]
    identity = study.identity
    return Experience(situation, seen, curve.shape, digest_of(identity.hardware), identity.family or identity.workload)


def knowledge_from(studies: Iterable[Study], hardware: dict[str, str]) -> Knowledge:
    """Collect what measured studies teach. Simulated and estimated ones hold only our own assumptions."""
    same: list[Experience] = []
    other: list[Experience] = []
    for study in studies:
        if study.identity.energy_source == "measured" and (experience := experience_of(study)):
            (same if study.identity.hardware == hardware else other).append(experience)
    return Knowledge(same, other)
