"""Updates a prior with measurements.

The prior is a weighted set of whole curves, each blurred by a Gaussian process. Measurements reweigh the curves, and
bend them through the process. Several widths of blur compete by how well they explain the data, so a prior that the
measurements contradict loses its weight to a wide one that simply follows them.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy.linalg import block_diag
from scipy.special import logsumexp, softmax

from autotune.surrogate.data import Array, Observation

Indices = NDArray[np.intp]
_WORD_EFFECT = 0.03  # what a governor may do to time or power, beyond what physics says
_SIMILAR_SPEEDS = 0.25
_POWER_SMOOTH, _POWER_ROUGH = 0.8, 0.6  # power strays less than time
_HOST_TIME, _HOST_POWER = 0.15, 0.02  # a host that keeps up has next to no say in the time
_NEGLIGIBLE = 1e-3


@dataclass(frozen=True)
class Source:
    """Curves of one origin. A row holds the log time at every setting, and then the log power."""

    curves: Array
    weights: Array
    trust: float
    """The prior probability of this source."""
    blend: float
    """From 0, the job is one of these curves, to 1, it is any mix of them."""
    blurs: Sequence[tuple[float, float, float]]
    """(probability, smooth deviation, deviation that neighbouring settings do not share)"""


@dataclass(frozen=True)
class Geometry:
    """Where the settings lie. The first is the start."""

    speeds: Array
    """The logarithms of the effective clocks of the part that does the work."""
    host_speeds: Array
    """The same of a GPU's host. No columns where the machine has one part."""
    workers: Indices
    """Equal for settings that differ only in the host."""
    words: Array
    """For each setting, 1 for each governor or other word that it has, and its place on the scale of EPP."""

    def kernels(self, rows: Indices, columns: Indices) -> Array:
        """Four covariances between settings, all zero at the start: smooth, rough, by word, and smooth in the host."""
        # The start was measured no better than any other setting, and its own roughness is in every ratio.
        a, b = self.workers[rows], self.workers[columns]
        rough = np.outer(a > 0, b > 0) * (1.0 + (a[:, None] == b))
        by_word = (self.words[rows] - self.words[0]) @ (self.words[columns] - self.words[0]).T
        return np.array([_smooth(self.speeds, rows, columns), rough, by_word, _smooth(self.host_speeds, rows, columns)])


def _smooth(speeds: Array, rows: Indices, columns: Indices) -> Array:
    def near(a: Array, b: Array) -> Array:
        """Each clock has an effect of its own (a Matérn kernel), so a trial teaches about every one."""
        distance = np.sqrt(3) * np.abs(a[:, None] - b[None]) / _SIMILAR_SPEEDS
        return np.asarray(((1 + distance) * np.exp(-distance) - 1).sum(axis=2))

    a, b, zero = speeds[rows], speeds[columns], speeds[:1]
    return np.asarray(near(a, b) - near(a, zero) - near(zero, b) + 4 * a @ b.T)


class _Process:
    """The curves of one source under one blur. An index below the number of settings means time, above it power."""

    def __init__(self, source: Source, smooth: float, rough: float) -> None:
        self._source, self._kept = source, np.sqrt(1 - source.blend**2)
        self._centre = source.weights @ source.curves
        of_time = [smooth, rough, _WORD_EFFECT, _HOST_TIME * smooth]
        of_power = [_POWER_SMOOTH * smooth, _POWER_ROUGH * rough, _WORD_EFFECT, _HOST_POWER]
        self._variances = np.square([of_time, of_power])

    def _offsets(self, at: Indices) -> Array:
        return np.asarray(self._source.curves[:, at] - self._centre[at])

    def means(self, at: Indices) -> Array:
        return np.asarray(self._centre[at] + self._kept * self._offsets(at))

    def covariance(self, rows: Indices, columns: Indices, kernels: Array) -> Array:
        shared = self._source.blend**2 * (self._offsets(rows).T * self._source.weights) @ self._offsets(columns)
        return np.asarray(shared + block_diag(*np.tensordot(self._variances, kernels, 1)))

    def everywhere(self, weights: Array, seen: Indices, correction: Array, kernels: Array) -> Array:
        """`weights @ means + correction @ covariance` at all settings, without making either matrix."""
        pull = self._kept * weights + self._source.blend**2 * self._source.weights * (self._offsets(seen) @ correction)
        own = np.einsum("qk,qn,knc->qc", self._variances, correction.reshape(2, -1), kernels, optimize=True)
        return np.asarray(pull @ self._source.curves + (1 - pull.sum()) * self._centre + own.ravel())


@dataclass(frozen=True)
class _Fit:
    process: _Process
    log_weights: Array
    inverse: Array
    corrections: Array
    """For each curve, its misses at the measured settings, through the inverse covariance."""


def _noise(observations: Sequence[Observation], start: Observation) -> Array:
    """Every ratio shares the error of the start's measurement."""

    def block(rows: str, columns: str) -> Array:
        def covariance(o: Observation) -> float:
            return float(getattr(o, rows) * getattr(o, columns) * (1 if rows == columns else o.error_correlation))

        return np.asarray(np.diag([covariance(o) for o in observations]) + covariance(start))

    kinds = ("time_error", "power_error")
    return np.block([[block(rows, columns) for columns in kinds] for rows in kinds])


class Belief:
    def __init__(
        self,
        sources: Sequence[Source],
        geometry: Geometry,
        at: Sequence[int],
        seen: Sequence[Observation],
        start: Observation,
    ) -> None:
        """`seen` was measured at the settings numbered `at`; `start` gives the errors of the baseline."""
        self._geometry, self._count, self._at = geometry, len(geometry.speeds), np.array(at, dtype=np.intp)
        self._seen = self._both(self._at)
        values = np.array([o.log_time for o in seen] + [o.log_power for o in seen])
        noise, kernels = _noise(seen, start), geometry.kernels(self._at, self._at)
        fits = []
        for source in sources:
            for probability, smooth, rough in source.blurs:
                process = _Process(source, smooth, rough)
                covariance = process.covariance(self._seen, self._seen, kernels) + noise
                misses = values - process.means(self._seen)
                corrections = misses @ (inverse := np.asarray(np.linalg.inv(covariance), dtype=float))
                likelihood = -0.5 * ((misses * corrections).sum(axis=1) + np.linalg.slogdet(covariance)[1])
                log_prior = np.log(source.trust * probability * source.weights + 1e-300)
                fits.append(_Fit(process, log_prior + likelihood, inverse, corrections))
        shares = softmax([logsumexp(fit.log_weights) for fit in fits])
        shares[shares < _NEGLIGIBLE] = 0
        self._fits = [(share / shares.sum(), fit) for share, fit in zip(shares, fits, strict=True) if share]

    def _both(self, settings: Indices) -> Indices:
        return np.concatenate([settings, settings + self._count])

    def means(self) -> tuple[Array, Array]:
        """The expected log time and log power at every setting."""
        kernels, mean = self._geometry.kernels(self._at, np.arange(self._count)), np.zeros(2 * self._count)
        for share, fit in self._fits:
            weights = softmax(fit.log_weights)
            mean += share * fit.process.everywhere(weights, self._seen, weights @ fit.corrections, kernels)
        return mean[: self._count], mean[self._count :]

    def covariance(self, settings: Indices) -> Array:
        """Of the log times and then the log powers of some settings."""
        at = self._both(settings)
        across, within = self._geometry.kernels(self._at, settings), self._geometry.kernels(settings, settings)
        mean, second_moment = np.zeros(len(at)), np.zeros((len(at), len(at)))
        for share, fit in self._fits:
            weights, cross = share * softmax(fit.log_weights), fit.process.covariance(self._seen, at, across)
            curves = fit.process.means(at) + fit.corrections @ cross
            mean += weights @ curves
            second_moment += (curves.T * weights) @ curves
            second_moment += share * (fit.process.covariance(at, at, within) - cross.T @ fit.inverse @ cross)
        return np.asarray(second_moment - np.outer(mean, mean))
