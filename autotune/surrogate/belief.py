"""Updates a prior with measurements.

The prior is a weighted set of whole curves, each blurred by a Gaussian process. Measurements reweigh the curves, and
bend them through the process. Several widths of blur compete by how well they explain the data, so a prior that the
measurements contradict loses its weight to a wide one that simply follows them.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy.special import logsumexp, softmax

from autotune.surrogate.data import Array, Observation

Indices = NDArray[np.intp]
_WORD_EFFECT = 0.03  # what a governor may do to time or power, beyond what physics says
_SIMILAR_SPEEDS = 0.25
_POWER_SMOOTH, _POWER_ROUGH = 0.8, 0.6  # power strays less than time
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
    words: Array
    """For each setting, 1 for each governor or other word that it has."""

    def smooth(self, rows: Indices, columns: Indices) -> Array:
        """A Matérn kernel with a linear trend, tied to zero at the start."""

        def kernel(a: Array, b: Array) -> Array:
            distance = np.sqrt(3 * ((a[:, None] - b[None]) ** 2).sum(axis=2)) / _SIMILAR_SPEEDS
            return np.asarray((1 + distance) * np.exp(-distance))

        a, b, zero = self.speeds[rows], self.speeds[columns], self.speeds[:1]
        return np.asarray(kernel(a, b) - kernel(a, zero) - kernel(zero, b) + 1 + 4 * a @ b.T)

    def by_word(self, rows: Indices, columns: Indices) -> Array:
        return np.asarray(
            _WORD_EFFECT**2 * (self.words[rows] - self.words[0]) @ (self.words[columns] - self.words[0]).T
        )


class _Process:
    """The curves of one source under one blur. An index below the number of settings means time, above it power."""

    def __init__(self, source: Source, geometry: Geometry, smooth: float, rough: float) -> None:
        self._geometry, self._smooth, self._rough = geometry, smooth, rough
        self._blend, self.weights = source.blend, source.weights
        self._centre = source.weights @ source.curves
        self._curves = source.curves

    def means(self, at: Indices) -> Array:
        kept = np.sqrt(1 - self._blend**2)
        return np.asarray(kept * self._curves[:, at] + (1 - kept) * self._centre[at])

    def covariance(self, rows: Indices, columns: Indices) -> Array:
        count = len(self._geometry.speeds)
        a, b = (self._curves[:, at] - self._centre[at] for at in (rows, columns))
        (row_is_power, i), (column_is_power, j) = np.divmod(rows, count), np.divmod(columns, count)
        same_kind = row_is_power[:, None] == column_is_power
        # The start was measured no better than any other setting, and its own roughness is in every ratio.
        rough = np.outer(i > 0, j > 0) * (1.0 + (i[:, None] == j))
        smooth = self._smooth**2 * self._geometry.smooth(i, j)
        own = np.where(row_is_power[:, None], _POWER_SMOOTH**2, 1) * smooth + self._geometry.by_word(i, j)
        own += np.where(row_is_power[:, None], _POWER_ROUGH**2, 1) * self._rough**2 * rough
        return np.asarray(self._blend**2 * (a.T * self.weights) @ b + same_kind * own)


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
        self._count = len(geometry.speeds)
        self._seen = self._both(np.array(at, dtype=np.intp))
        values = np.array([o.log_time for o in seen] + [o.log_power for o in seen])
        noise = _noise(seen, start)
        fits = []
        for source in sources:
            for probability, smooth, rough in source.blurs:
                process = _Process(source, geometry, smooth, rough)
                covariance = process.covariance(self._seen, self._seen) + noise
                misses = values - process.means(self._seen)
                corrections = misses @ (inverse := np.asarray(np.linalg.inv(covariance), dtype=float))
                likelihood = -0.5 * ((misses * corrections).sum(axis=1) + np.linalg.slogdet(covariance)[1])
                log_prior = np.log(source.trust * probability * source.weights + 1e-300)
                fits.append(_Fit(process, log_prior + likelihood, inverse, corrections))
        shares = softmax([logsumexp(fit.log_weights) for fit in fits])
        kept = shares >= _NEGLIGIBLE
        self._fits = [
            (share / shares[kept].sum(), fit) for share, fit in zip(shares, fits, strict=True) if share >= _NEGLIGIBLE
        ]

    def _both(self, settings: Indices) -> Indices:
        return np.concatenate([settings, settings + self._count])

    def means(self) -> tuple[Array, Array]:
        """The expected log time and log power at every setting."""
        at, mean = np.arange(2 * self._count), np.zeros(2 * self._count)
        for share, fit in self._fits:
            weights = softmax(fit.log_weights)
            mean += share * (weights @ fit.process.means(at))
            mean += share * (weights @ fit.corrections) @ fit.process.covariance(self._seen, at)
        return mean[: self._count], mean[self._count :]

    def covariance(self, settings: Indices) -> Array:
        """Of the log times and then the log powers of some settings."""
        at = self._both(settings)
        mean, second_moment = np.zeros(len(at)), np.zeros((len(at), len(at)))
        for share, fit in self._fits:
            weights, cross = share * softmax(fit.log_weights), fit.process.covariance(self._seen, at)
            curves = fit.process.means(at) + fit.corrections @ cross
            mean += weights @ curves
            second_moment += (curves.T * weights) @ curves
            second_moment += share * (fit.process.covariance(at, at) - cross.T @ fit.inverse @ cross)
        return np.asarray(second_moment - np.outer(mean, mean))
