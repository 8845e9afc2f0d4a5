"""Estimates the gap between a node meter and the metered parts, when the meter's timing is unknown.

A reading is the node's mean power over some window that ended some time ago. Each guess at that timing gives its own
gap. The guesses are weighed by how constant they make the gap, so what the readings leave open goes into the error.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean, linear_regression, median, pstdev

_LAGS_S = [tenths / 10 for tenths in range(31)]
_USUAL_LAG_S = 1.0
_OTHER_WINDOWS_S = (0.25, 1.0, 2.0, 4.0, 10.0)
_OTHER_WINDOW_ODDS = 0.1  # against the window that the meter states
_LEAST_NOISE_W = 2.0
_OUTLIER_W = 100.0
_WORKING_SHARE = 0.6  # of the highest metered power; below it the job is starting or waiting
_FEWEST_WORKING = 3
_FEWEST_FOR_SLOPE = 8
_LEAST_SLOPE = 0.7


@dataclass(frozen=True)
class Timing:
    """One guess at what a reading stands for: the mean over `window_s`, ending `lag_s` before it appeared."""

    lag_s: float
    window_s: float
    log_prior: float


@dataclass(frozen=True)
class Sample:
    """One reading of the node meter, beside what the metered parts drew."""

    at_s: float
    node_w: float
    metered_w: Sequence[float]
    """What the metered parts drew, for each timing."""


@dataclass(frozen=True)
class Rest:
    """What the node draws beyond the metered parts."""

    watts: float
    error_w: float
    follows: bool
    """False when the readings clearly fail to rise and fall with the metered parts."""


def timings_for(interval_s: float) -> list[Timing]:
    """Return the guesses at the timing of a meter that says it averages over `interval_s`."""
    odds = dict.fromkeys(_OTHER_WINDOWS_S, _OTHER_WINDOW_ODDS) | {interval_s: 1.0}
    return [
        Timing(lag_s, window_s, math.log(odds[window_s]) - lag_s / _USUAL_LAG_S)
        for window_s in odds
        for lag_s in _LAGS_S
    ]


def fit_rest(samples: Sequence[Sample], timings: Sequence[Timing], interval_s: float) -> Rest:
    """Estimate what the node draws beyond the metered parts, from one or more samples."""
    node_w = [sample.node_w for sample in samples]
    metered_w = list(zip(*(sample.metered_w for sample in samples), strict=True))
    scores = [timing.log_prior + _log_likelihood(node_w, each) for timing, each in zip(timings, metered_w, strict=True)]
    best = max(scores)
    weights = [math.exp(score - best) for score in scores]
    gaps_w = [_working_gaps_w(node_w, each) for each in metered_w]
    levels_w = [_midmean(each) for each in gaps_w]
    rest_w = fmean(levels_w, weights)
    timing_error_w = math.sqrt(fmean([(level_w - rest_w) ** 2 for level_w in levels_w], weights))

    likeliest = scores.index(best)
    noise_w = 1.48 * median(abs(gap_w - levels_w[likeliest]) for gap_w in gaps_w[likeliest])
    independent = min(len(gaps_w[likeliest]), 1 + (samples[-1].at_s - samples[0].at_s) / interval_s)
    noise_error_w = 1.2 * math.hypot(noise_w, _LEAST_NOISE_W) / math.sqrt(independent)
    return Rest(rest_w, math.hypot(timing_error_w, noise_error_w), _follows(node_w, metered_w[likeliest]))


def _log_likelihood(node_w: Sequence[float], metered_w: Sequence[float]) -> float:
    """How well a constant gap explains the readings, under Laplace noise of unknown size."""
    gaps_w = [node - metered for node, metered in zip(node_w, metered_w, strict=True)]
    middle_w = median(gaps_w)
    misfit_w = sum(min(abs(gap_w - middle_w), _OUTLIER_W) for gap_w in gaps_w)
    return -(len(gaps_w) + 1) * math.log(misfit_w + 2 * _LEAST_NOISE_W)


def _working_gaps_w(node_w: Sequence[float], metered_w: Sequence[float]) -> list[float]:
    """The gaps while the job worked: fans and unmetered processors draw less during its start-up."""
    pairs = list(zip(node_w, metered_w, strict=True))
    least_w = _WORKING_SHARE * max(metered_w)
    working = [(node, metered) for node, metered in pairs if metered >= least_w]
    return [node - metered for node, metered in (working if len(working) >= _FEWEST_WORKING else pairs)]


def _midmean(values: Sequence[float]) -> float:
    """The mean of the middle half."""
    cut = (len(values) + 1) // 4
    return fmean(sorted(values)[cut : len(values) - cut])


def _follows(node_w: Sequence[float], metered_w: Sequence[float]) -> bool:
    """Whether the node's watts may rise by one for each metered watt, as far as the samples tell."""
    if len(node_w) < _FEWEST_FOR_SLOPE or (spread_w := pstdev(metered_w)) < 2 * _LEAST_NOISE_W:
        return True
    slope = linear_regression(metered_w, node_w).slope
    scatter_w = pstdev([node - slope * metered for node, metered in zip(node_w, metered_w, strict=True)])
    slope_error = math.hypot(scatter_w, _LEAST_NOISE_W) / spread_w / math.sqrt(len(node_w) - 2)
    return slope + 4 * slope_error >= _LEAST_SLOPE
