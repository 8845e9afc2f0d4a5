"""Updates a prior over curves with measurements, in closed form.

A curve f holds the log time at each setting, and then the log power, as ratios to the start. The prior is a mixture
of Gaussians, with one component for each source s, each of its blurs b and each of its curves i:

    p(f) = sum of pi[s,b,i] N(f; m[s,i], C[s,b]),   pi proportional to trust[s] probability[b] weight[i]

`_Process` defines m and C. The measurements y are the entries X of f, plus noise of covariance R (see `_noise`).
Conditioning on them gives a mixture again. With A = C[X,X] + R, and the correction a = inverse(A) (y - m[X]):

    pi' is proportional to pi N(y; m[X], A)
    m'  = m + C[:,X] a
    C'  = C - C[:,X] inverse(A) C[X,:]

So measurements reweigh the curves, and bend them. Several widths of blur compete by how well they explain the data,
so a prior that the measurements contradict loses its weight to a wide one that simply follows them.
Last, each source is given its `least_share` of pi', so that no other can be quite sure of itself.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.special import ndtr, softmax

from autotune.surrogate.data import Array, Observation
from autotune.surrogate.hosts import times_beside_hosts

Indices = NDArray[np.intp]
_WORD_EFFECT = 0.03  # what a governor may do to time or power, beyond what physics says
_SIMILAR_SPEEDS, _TREND = 0.12, 12
_SIMILAR_HOST_SPEEDS = 0.5  # a host that keeps up has no sweet spots, so its clocks need no fine search
_POWER_SMOOTH, _POWER_ROUGH = 0.8, 0.6  # power strays less than time
_HOST_TIME, _HOST_POWER = 0.5, 0.02  # a host that keeps up affects the time less
_NEGLIGIBLE = 1e-3  # a source and blur with less of the posterior is dropped, to save time


class Blur(NamedTuple):
    """How far a real curve may stray from one of a source's, in log time."""

    probability: float
    smooth: float
    rough: float
    """The deviation that neighbouring settings do not share."""


_SHARP_BLURS = (Blur(0.6, 0.01, 0.003), Blur(0.3, 0.03, 0.005), Blur(0.1, 0.1, 0.01))


@dataclass(frozen=True)
class Source:
    """One part of the prior: a family of curves that the job's time and power may follow.

    A row holds the log time at every setting, and then the log power.
    """

    curves: Array
    weights: Array
    trust: float
    """The prior probability of this source."""
    blend: float
    """From 0, the job is one of these curves, to 1, it is any mix of them."""
    blurs: Sequence[Blur]
    least_share: float = 0.0
    """The share of the posterior that is set aside for this source, whatever the measurements say."""


@dataclass(frozen=True)
class Geometry:
    """Says how near the settings are to one another, and so how much a trial of one tells about the others.

    The first setting is the start.
    """

    speeds: Array
    """The logarithms of the effective clocks of the part that does the work."""
    host_speeds: Array
    """The same of a GPU's host. No columns where the machine has one part."""
    workers: Indices
    """Equal for settings that differ only in the host."""
    words: Array
    """For each setting, 1 for each governor or other word that it has, and its place on the scale of EPP."""

    def kernels(self, rows: Indices, columns: Indices) -> Array:
        """Return four covariances between settings p and q, all zero at the start (setting 0).

        smooth:   `_smooth` of the speeds
        rough:    `_rough` of the workers; beside a host, plus that of the settings themselves
        by word:  (words[p] - words[0]) . (words[q] - words[0])
        host:     `_smooth` of the host's speeds
        """
        rough = _rough(self.workers[rows], self.workers[columns])
        if self.host_speeds.size:
            rough += _rough(rows, columns)
        by_word = (self.words[rows] - self.words[0]) @ (self.words[columns] - self.words[0]).T
        host = _smooth(self.host_speeds, rows, columns, _SIMILAR_HOST_SPEEDS)
        return np.array([_smooth(self.speeds, rows, columns, _SIMILAR_SPEEDS), rough, by_word, host])

    def with_host_as_found(self) -> Indices:
        """Return for each setting the one with the same worker whose host is changed least."""
        change = np.abs(self.host_speeds).sum(axis=1) + np.abs(self.words - self.words[0]).sum(axis=1)
        order = np.argsort(change, kind="stable")
        first_of_each_worker = np.unique(self.workers[order], return_index=True)[1]
        return order[first_of_each_worker][self.workers]


def _rough(these: Indices, those: Indices) -> Array:
    """Return 0 where either number is the start's, else 2 where they are equal, else 1.

    The start was measured no better than any other setting, and its own roughness is in every ratio.
    """
    a, b = these[:, None], those
    return np.where((a > 0) & (b > 0), np.where(a == b, 2.0, 1.0), 0.0)


def _smooth(speeds: Array, rows: Indices, columns: Indices, similar: float) -> Array:
    """Return the covariance of a smooth function of the log speeds that is zero at the start, plus a linear trend.

    k(p, q) = near(p, q) - near(p, 0) - near(0, q) + _TREND p . q
    near(p, q) = sum over clocks of (1 + d) exp(-d) - 1,   d = sqrt(3) |p - q| / similar
    """

    def near(a: Array, b: Array) -> Array:
        """Each clock has an effect of its own (a Matérn kernel), so a trial teaches about every one."""
        distance = np.sqrt(3) * np.abs(a[:, None] - b[None]) / similar
        return np.asarray(((1 + distance) * np.exp(-distance) - 1).sum(axis=2))

    a, b, zero = speeds[rows], speeds[columns], speeds[:1]
    return np.asarray(near(a, b) - near(a, zero) - near(zero, b) + _TREND * a @ b.T)


class _Process:
    """The prior components of one source under one blur. They differ in their means, and share one covariance.

    With the source's curves c[i], their weights w[i] and their centre c0 = sum of w[i] c[i]:

        m[i] = c0 + sqrt(1 - blend^2) (c[i] - c0)
        C    = blend^2 sum of w[i] outer(c[i] - c0, c[i] - c0) + block_diag(K_time, K_power)

    Blending thus moves spread from between the components into each, and leaves the total as it is. Each K is a sum
    of the four kernels of `Geometry`, times their variances. An index below the number of settings means a time, and
    any other a power.
    """

    def __init__(self, source: Source, smooth: float, rough: float) -> None:
        self._source, self._kept = source, np.sqrt(1 - source.blend**2)
        self._centre = source.weights @ source.curves
        of_time = [smooth, rough, _WORD_EFFECT, _HOST_TIME * smooth]
        of_power = [_POWER_SMOOTH * smooth, _POWER_ROUGH * rough, _WORD_EFFECT, _HOST_POWER]
        self._variances = np.square([of_time, of_power])

    def _offsets(self, at: Indices) -> Array:
        return np.asarray(self._source.curves[:, at] - self._centre[at])

    def means(self, at: Indices) -> Array:
        """Return m[i] at some indices, one row for each curve."""
        return np.asarray(self._centre[at] + self._kept * self._offsets(at))

    def covariance(self, rows: Indices, columns: Indices, kernels: Array) -> Array:
        """Return C between two lists of indices, given the kernels between their settings."""
        shared = self._source.blend**2 * (self._offsets(rows).T * self._source.weights) @ self._offsets(columns)
        (height, width), (of_time, of_power) = kernels.shape[1:], np.einsum("qk,krc->qrc", self._variances, kernels)
        shared[:height, :width] += of_time
        shared[height:, width:] += of_power
        return np.asarray(shared)

    def mean_everywhere(self, weights: Array, seen: Indices, correction: Array, kernels: Array) -> Array:
        """Return `weights @ m + correction @ C[X,:]` at all settings, without making either matrix."""
        pull = self._kept * weights + self._source.blend**2 * self._source.weights * (self._offsets(seen) @ correction)
        own = np.einsum("qk,qn,knc->qc", self._variances, correction.reshape(2, -1), kernels)
        return np.asarray(pull @ self._source.curves + (1 - pull.sum()) * self._centre + own.ravel())


@dataclass(frozen=True)
class _Fit:
    """The posterior components of one source under one blur."""

    process: _Process
    log_weights: Array
    """For each curve, log pi', up to a constant that all fits share."""
    inverse: Array
    """Of A."""
    corrections: Array
    """For each curve, a = inverse(A) (y - m[X])."""


def _fit(source: Source, blur: Blur, seen: Indices, values: Array, kernels: Array, noise: Array) -> _Fit:
    """Condition one source under one blur on the `values` at the indices `seen`."""
    process = _Process(source, blur.smooth, blur.rough)
    covariance = process.covariance(seen, seen, kernels) + noise
    misses, inverse = values - process.means(seen), np.asarray(np.linalg.inv(covariance), dtype=float)
    corrections = misses @ inverse
    likelihood = -0.5 * ((misses * corrections).sum(axis=1) + np.linalg.slogdet(covariance)[1])
    log_prior = np.log(source.trust * blur.probability * source.weights + 1e-300)
    return _Fit(process, log_prior + likelihood, inverse, corrections)


def log_likelihoods(source: Source, geometry: Geometry, seen: Sequence[Observation], start: Observation) -> Array:
    """Return log pi' for each blur and each curve of a source, given a measurement of every setting but the start."""
    at = np.arange(1, len(seen) + 1)
    both, kernels, noise = np.concatenate([at, at + len(seen) + 1]), geometry.kernels(at, at), _noise(seen, start)
    return np.array([_fit(source, blur, both, _values(seen), kernels, noise).log_weights for blur in source.blurs])


def _values(seen: Sequence[Observation]) -> Array:
    return np.array([o.log_time for o in seen] + [o.log_power for o in seen])


def _noise(observations: Sequence[Observation], start: Observation) -> Array:
    """Return R, the covariance of the errors in the measured log times and then log powers.

    Each measurement has its own error, and every ratio shares that of the start's measurement.
    """

    time = np.diag([o.time_error**2 for o in observations]) + start.time_error**2
    power = np.diag([o.power_error**2 for o in observations]) + start.power_error**2
    both = np.diag([_error_covariance(o) for o in observations]) + _error_covariance(start)
    return np.block([[time, both], [both, power]])


def _error_covariance(seen: Observation) -> float:
    return seen.time_error * seen.power_error * seen.error_correlation


class Belief:
    """The posterior over time and power at every setting. The module's docstring has its equations."""

    def __init__(
        self,
        sources: Sequence[Source],
        geometry: Geometry,
        at: Sequence[int],
        seen: Sequence[Observation],
        start: Observation,
    ) -> None:
        """Condition on `seen`, measured at the settings numbered `at`. `start` gives the errors of the baseline."""
        self._geometry, self._count, self._at = geometry, len(geometry.speeds), np.array(at, dtype=np.intp)
        self._seen, self._trials, self._start = self._both(self._at), seen, start
        values, noise, kernels = _values(seen), _noise(seen, start), geometry.kernels(self._at, self._at)
        fits = [[_fit(source, blur, self._seen, values, kernels, noise) for blur in source.blurs] for source in sources]
        evidence = [np.array([np.logaddexp.reduce(fit.log_weights) for fit in own]) for own in fits]
        set_aside = np.concatenate(
            [each.least_share * softmax(own) for each, own in zip(sources, evidence, strict=True)]
        )
        shares = set_aside + (1 - set_aside.sum()) * softmax(np.concatenate(evidence))
        shares[shares < _NEGLIGIBLE] = 0
        self._fits = [(share / shares.sum(), fit) for share, fit in zip(shares, chain(*fits), strict=True) if share]

    def _both(self, settings: Indices) -> Indices:
        return np.concatenate([settings, settings + self._count])

    def means(self) -> tuple[Array, Array]:
        """Return the expected log time and log power at every setting: the sum of pi' m'."""
        kernels, mean = self._geometry.kernels(self._at, np.arange(self._count)), np.zeros(2 * self._count)
        for share, fit in self._fits:
            weights = softmax(fit.log_weights)
            mean += share * fit.process.mean_everywhere(weights, self._seen, weights @ fit.corrections, kernels)
        return mean[: self._count], mean[self._count :]

    def sharpened(self) -> "Belief":
        """Return a belief in which a GPU's host costs no time until it is the slower of the two.

        A host is best just before that edge, and wide blurs round it off. So the host's time is fitted apart, and only
        the GPU's time and the power are kept. The new belief counts the trials twice, and is too sure for intervals.
        If no host fits, or its core count is a third speed, this belief is returned as it is.
        """
        geometry = self._geometry
        if geometry.host_speeds[:, 2:].any():
            return self
        log_time, log_power = self.means()
        gpu_log_time = log_time[geometry.with_host_as_found()]
        log_times = times_beside_hosts(gpu_log_time, geometry.host_speeds[:, :2], self._at.tolist(), self._trials)
        if log_times is None:
            return self
        curves = np.hstack([log_times, np.broadcast_to(log_power, log_times.shape)])
        source = Source(curves, np.full(len(curves), 1 / len(curves)), trust=1, blend=0, blurs=_SHARP_BLURS)
        return Belief([source], geometry, self._at.tolist(), self._trials, self._start)

    def covariance(self, settings: Indices) -> Array:
        """Return the covariance of the log times, and then the log powers, of some settings.

        covariance = sum of pi' (C' + outer(m', m')) - outer(mean, mean)
        """
        mean, second_moment = np.zeros(2 * len(settings)), np.zeros((2 * len(settings),) * 2)
        for weights, curves, within in self._components(settings):
            mean += weights @ curves
            second_moment += (curves.T * weights) @ curves + weights.sum() * within
        return np.asarray(second_moment - np.outer(mean, mean))

    def quantiles(self, setting: int, exponents: Sequence[float], levels: Sequence[float]) -> Array:
        """Return quantiles of `exponents @ (log time, log power)` at one setting. The mixture is often skewed."""
        from scipy.optimize import brentq  # slow to import, and a search has no need of it

        of = np.array(exponents)
        parts = [
            (weights, curves @ of, np.full(len(weights), np.sqrt(max(of @ within @ of, 1e-18))))
            for weights, curves, within in self._components(np.array([setting]))
        ]
        weights, means, deviations = np.hstack(parts)
        ends = (means - 6 * deviations).min(), (means + 6 * deviations).max()

        def beyond(value: float, level: float) -> float:
            return float(ndtr((value - means) / deviations) @ weights - level)

        return np.array([brentq(beyond, *ends, args=(level,), xtol=1e-6) for level in levels])

    def _components(self, settings: Indices) -> Iterator[tuple[Array, Array, Array]]:
        """Yield pi', m' and C' at some settings, for each source and blur."""
        at = self._both(settings)
        across, within = self._geometry.kernels(self._at, settings), self._geometry.kernels(settings, settings)
        for share, fit in self._fits:
            cross = fit.process.covariance(self._seen, at, across)
            covariance = fit.process.covariance(at, at, within) - cross.T @ fit.inverse @ cross
            yield share * softmax(fit.log_weights), fit.process.means(at) + fit.corrections @ cross, covariance
