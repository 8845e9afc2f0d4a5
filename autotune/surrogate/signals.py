"""Lets the counters of each trial say which imagined jobs resemble the real one.

Time and power alone leave much open. A cap may cost no time because the clock held, or because the job does not
mind a lower one. A GPU that waits for its input loses no time until its slack is used up, but it gets busier on the
way. A signal is a counter that tells such cases apart, and that the physics can predict.
"""

import math
from collections.abc import Mapping, Sequence

import numpy as np
from scipy.special import softmax

from autotune.hardware.knobs import part_of
from autotune.surrogate.data import Array, Observation, seen_mhz

_TOLERANCE, _RELATIVE_TOLERANCE = 0.08, 0.3  # counters are sampled seldom, and the physics is crude


def signals_in(counters: Mapping[str, float], watts: Mapping[str, float]) -> dict[str, float]:
    """Return the logarithm of each signal that a window has: the parts' clocks and watts, and `gpu_busy`."""
    found = {"gpu_busy": counters.get("gpu_busy")}
    for part in ("gpu", "cpu"):
        found[f"{part}_clock"] = seen_mhz(counters, part)
        found[f"{part}_power"] = sum(own_w for domain, own_w in watts.items() if part_of(domain) == part)
    return {name: math.log(value) for name, value in found.items() if value and 0 < value < math.inf}


def reweighed(weights: Array, modelled: Mapping[str, Array], at: Sequence[int], seen: Sequence[Observation]) -> Array:
    """Return the imagined jobs' weights, given the signals `seen` at the settings numbered `at`.

    The likelihood is Cauchy's, so a counter that no job explains changes little.
    """
    log_weights = np.log(weights)
    for column, observation in zip(at, seen, strict=True):
        for name in sorted(observation.signals.keys() & modelled.keys()):
            value = observation.signals[name]
            miss = (np.log(modelled[name][:, column]) - value) / (_TOLERANCE + _RELATIVE_TOLERANCE * abs(value))
            log_weights -= np.log1p(miss**2)
    return np.asarray(softmax(log_weights))
