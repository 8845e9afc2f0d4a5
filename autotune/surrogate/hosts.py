"""Fits the time that a GPU's host needs for a step, to find the edge at which it starts to hold the job back.

A step takes the longer of the GPU's time and the host's time beside it, and then any time that the host needs alone.
"""

from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import numpy as np
from scipy.special import softmax

from autotune.surrogate.data import Array, Observation

_HOSTS, _HOSTS_DRAWN = 2**15, 64
_LEAST_NEED, _MOST_UNCORE_SHARE, _MOST_FIXED_SHARE, _MOST_SERIAL_SHARE = 0.15, 0.9, 0.4, 0.35
_SOFTEST, _SHARPEST = 5, 100
_WORST_MISS = 2.5  # in errors of the fit
_ONLY_UNCORE = (0, 0, 1, 0)
_FIT_ERROR, _FIT_ERROR_OF_DELAY, _FIT_FREEDOM = 0.01, 0.05, 4  # the scale and the tails of Student's t


class _Hosts(NamedTuple):
    """Imagined hosts of a GPU, one in each row."""

    beside: Array
    """Its time that overlaps the GPU's, as shares of a step at the start. They follow no clock, the core's, the
    uncore's, and both."""
    between: Array
    """Its time for which the GPU waits anyway, likewise."""
    sharpness: Array
    """The order of the norm that stands for the longer of the two times. Uneven steps round that edge off."""

    def log_times(self, gpu_log_time: Array, host_speeds: Array) -> Array:
        """Return each host's curve of log time, over some settings."""
        core, uncore = np.exp(-host_speeds.T)
        delays, order = np.array([np.ones_like(core), core, uncore, core * uncore]), self.sharpness
        beside, between = self.beside.sum(axis=1, keepdims=True), self.between.sum(axis=1, keepdims=True)
        of_gpu = np.maximum(0, np.maximum(0, np.exp(gpu_log_time) - between) ** order - beside**order)
        return np.asarray(np.log((of_gpu + (self.beside @ delays) ** order) ** (1 / order) + self.between @ delays))


def _shares(rng: np.random.Generator) -> Array:
    """Draw how a host's time splits by the clocks that it follows. Their delays may add up, or multiply."""
    uncore, product, fixed = rng.random((3, _HOSTS, 1))
    uncore, fixed = _MOST_UNCORE_SHARE * uncore**3, _MOST_FIXED_SHARE * fixed**3
    multiplied = np.clip(2 * product - 0.5, 0, 1)  # a quarter only add, and a quarter only multiply
    clocked = np.hstack([1 - uncore, uncore * (1 - multiplied), uncore * multiplied])
    return np.hstack([fixed, (1 - fixed) * clocked])


@cache
def _hosts() -> _Hosts:
    """Draw the hosts, once."""
    rng = np.random.default_rng(0)
    need, serial, edge, copying = rng.random((4, _HOSTS, 1))
    between = _MOST_SERIAL_SHARE * np.maximum(0, 2 * serial - 1) ** 1.5  # half overlap fully
    shares = _shares(rng)
    serial_shares = np.where(copying < 0.5, _ONLY_UNCORE, shares)  # the GPU waits for copies, or for any work
    sharpness = _SOFTEST * (_SHARPEST / _SOFTEST) ** np.minimum(1, 3 * edge)  # two thirds are as sharp as can be
    return _Hosts((1 - between) * _LEAST_NEED**need * shares, between * serial_shares, sharpness)


def times_beside_hosts(
    gpu_log_time: Array, host_speeds: Array, at: list[int], seen: Sequence[Observation]
) -> Array | None:
    """Return equally likely curves of log time, each beside a host that fits the trials `seen` at these settings.

    Returns None if no imagined host comes near all of them.
    """
    measured, errors = np.array([(o.log_time, o.time_error) for o in seen]).T
    delays = np.maximum(0, measured - gpu_log_time[at])
    misses = _hosts().log_times(gpu_log_time[at], host_speeds[at]) - measured
    misses /= np.hypot(errors, _FIT_ERROR + _FIT_ERROR_OF_DELAY * delays)
    if np.abs(misses).max(axis=1).min() > _WORST_MISS:
        return None
    weights = softmax(-(_FIT_FREEDOM + 1) / 2 * np.log1p(misses**2 / _FIT_FREEDOM).sum(axis=1))
    drawn = np.searchsorted(weights.cumsum(), (np.arange(_HOSTS_DRAWN) + 0.5) / _HOSTS_DRAWN)
    return _Hosts(*(part[drawn] for part in _hosts())).log_times(gpu_log_time, host_speeds)
