"""Belief against a dense reference: every component of the mixture, over all settings, conditioned by the textbook."""

import itertools
import math
from dataclasses import replace

import numpy as np
import pytest
from scipy.stats import multivariate_normal

from autotune.surrogate import belief
from autotune.surrogate.belief import Belief, Blur, Geometry, Source
from autotune.surrogate.data import Observation

COUNT = 7
START = Observation({}, 0, 0, 0.01, 0.02, 0.4)


def geometry_of(rng, has_host):
    speeds, host_speeds = -0.4 * rng.random((2, COUNT, 2))
    speeds[0] = host_speeds[0] = 0
    words = rng.integers(0, 2, (COUNT, 2)).astype(float)
    if not has_host:
        return Geometry(speeds, speeds[:, :0], np.arange(COUNT), words)
    workers = np.array([0, 0, 1, 1, 2, 2, 3])
    return Geometry(speeds[workers], host_speeds, workers, words)


def sources_of(rng):
    curves = rng.normal(0, 0.04, (7, 2 * COUNT))
    curves[:, [0, COUNT]] = 0
    return [
        Source(curves[:4], rng.dirichlet(np.ones(4)), 1.0, 0.3, [Blur(0.7, 0.03, 0.02), Blur(0.3, 0.1, 0.03)]),
        Source(curves[4:], rng.dirichlet(np.ones(3)), 2.0, 0.6, [Blur(1.0, 0.05, 0.04)]),
    ]


def smooth_kernel(speeds, p, q, similar=belief._SIMILAR_SPEEDS):
    def matern(a, b):
        distances = math.sqrt(3) * abs(speeds[a] - speeds[b]) / similar
        return sum((1 + d) * math.exp(-d) for d in distances)

    return matern(p, q) - matern(p, 0) - matern(0, q) + matern(0, 0) + belief._TREND * speeds[p] @ speeds[q]


def blur_covariance(geometry, smooth, rough):
    # A ratio's roughness is its own worker's less the start's.
    own = np.eye(COUNT)[geometry.workers] - np.eye(COUNT)[0]
    if geometry.host_speeds.size:
        own = np.hstack([own, np.eye(COUNT) - np.eye(COUNT)[0]])
    words = geometry.words - geometry.words[0]
    of_time = np.array([smooth, rough, belief._WORD_EFFECT, belief._HOST_TIME * smooth])
    of_power = np.array(
        [belief._POWER_SMOOTH * smooth, belief._POWER_ROUGH * rough, belief._WORD_EFFECT, belief._HOST_POWER]
    )
    covariance = np.zeros((2 * COUNT, 2 * COUNT))
    for p, q in itertools.product(range(COUNT), repeat=2):
        of_worker, of_host = (
            smooth_kernel(geometry.speeds, p, q),
            smooth_kernel(geometry.host_speeds, p, q, belief._SIMILAR_HOST_SPEEDS),
        )
        kernels = [of_worker, own[p] @ own[q], words[p] @ words[q], of_host]
        covariance[p, q] = of_time**2 @ kernels
        covariance[COUNT + p, COUNT + q] = of_power**2 @ kernels
    return covariance


def prior_components(sources, geometry):
    for source in sources:
        centre = np.average(source.curves, axis=0, weights=source.weights)
        spread = np.cov(source.curves.T, aweights=source.weights, ddof=0)
        for probability, smooth, rough in source.blurs:
            covariance = source.blend**2 * spread + blur_covariance(geometry, smooth, rough)
            for curve, weight in zip(source.curves, source.weights, strict=True):
                mean = centre + math.sqrt(1 - source.blend**2) * (curve - centre)
                yield source.trust * probability * weight, mean, covariance


def error_covariance(seen):
    both = seen.error_correlation * seen.time_error * seen.power_error
    return np.array([[seen.time_error**2, both], [both, seen.power_error**2]])


def dense_posterior(sources, geometry, at, seen):
    """Return the mixture's mean and covariance. Measurements are laid out as (time, power) pairs."""
    picks = np.eye(2 * COUNT)[[index for setting in at for index in (setting, COUNT + setting)]]
    values = np.array([[each.log_time, each.log_power] for each in seen]).ravel()
    noise = np.kron(np.ones((len(seen), len(seen))), error_covariance(START))
    for i, each in enumerate(seen):
        noise[2 * i : 2 * i + 2, 2 * i : 2 * i + 2] += error_covariance(each)
    weights, means, covariances = [], [], []
    for weight, mean, covariance in prior_components(sources, geometry):
        predicted = picks @ covariance @ picks.T + noise
        gain = covariance @ picks.T @ np.linalg.inv(predicted)
        weights.append(weight * multivariate_normal.pdf(values, picks @ mean, predicted) if seen else weight)
        means.append(mean + gain @ (values - picks @ mean))
        covariances.append(covariance - gain @ picks @ covariance)
    between = np.cov(np.transpose(means), aweights=weights, ddof=0)
    return np.average(means, axis=0, weights=weights), between + np.average(covariances, axis=0, weights=weights)


@pytest.mark.parametrize("has_host", [False, True])
@pytest.mark.parametrize("at", [[], [4], [5, 1, 2, 5]])
def test_means_and_covariance_match_the_dense_mixture(has_host, at, monkeypatch):
    monkeypatch.setattr(belief, "_NEGLIGIBLE", 0)  # the reference drops no component
    rng = np.random.default_rng(0)
    geometry, sources = geometry_of(rng, has_host), sources_of(rng)
    seen = [Observation({}, *rng.normal(0, 0.04, 2), *rng.uniform(0.01, 0.03, 2), -0.3) for _ in at]
    mean, covariance = dense_posterior(sources, geometry, at, seen)
    found = Belief(sources, geometry, at, seen, START)
    assert np.concatenate(found.means()) == pytest.approx(mean, abs=1e-12)
    for settings in (np.arange(COUNT), np.array([6, 1, 4])):
        indices = np.concatenate([settings, COUNT + settings])
        assert found.covariance(settings) == pytest.approx(covariance[np.ix_(indices, indices)], abs=1e-12)


def test_quantiles_are_those_of_draws_from_the_skewed_mixture():
    rng = np.random.default_rng(0)
    geometry, curves = geometry_of(rng, False), rng.exponential(0.2, (50, 2 * COUNT))
    sources = [Source(curves, np.full(50, 0.02), 1.0, 0.3, [Blur(0.9, 0.01, 0.01), Blur(0.1, 0.1, 0.03)])]
    of = np.zeros(2 * COUNT)
    of[[3, COUNT + 3]] = 2, 1
    weights, means, deviations = np.array(
        [(w, of @ mean, math.sqrt(of @ covariance @ of)) for w, mean, covariance in prior_components(sources, geometry)]
    ).T
    drawn = rng.choice(len(weights), 200_000, p=weights)
    expected = np.quantile(rng.normal(means[drawn], deviations[drawn]), [0.025, 0.5, 0.975])
    assert Belief(sources, geometry, [], [], START).quantiles(3, (2, 1), [0.025, 0.5, 0.975]) == pytest.approx(
        expected, abs=0.02
    )


def test_a_source_keeps_its_least_share_however_well_another_fits():
    geometry, blurs = geometry_of(np.random.default_rng(0), False), [Blur(1, 1e-6, 1e-6)]
    geometry = replace(geometry, words=geometry.words[:, :0])
    wrong, right = np.ones((1, 2 * COUNT)), np.zeros((1, 2 * COUNT))
    sources = [Source(wrong, np.ones(1), 1, 0, blurs, 0.1), Source(right, np.ones(1), 50, 0, blurs)]
    log_time, _ = Belief(sources, geometry, [2], [Observation({}, 0, 0, 0.01, 0.01)], START).means()
    assert log_time[5] == pytest.approx(0.1, abs=1e-3)
