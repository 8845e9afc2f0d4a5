"""Statistics of a series of steps: its period, the error of its mean, and where it shifts."""

import math
from typing import NamedTuple

import numpy as np
from numpy.fft import irfft, rfft  # not on first use: a slow import in another thread would hold that up
from numpy.typing import NDArray

Series = NDArray[np.float64]
_FEWEST_COMPARISONS = 6
_CLEAR_PERIOD = 0.25  # of the differences between neighbours, what may be left between values a period apart
_CLEAR_SHIFT = 6.0  # standard errors


def period_of(values: Series) -> int:
    """Find after how many values the series repeats itself; 1 if it does not. It must hold two periods."""
    count = len(values)
    lags = np.arange(1, min(count // 2, count - _FEWEST_COMPARISONS) + 1)
    if len(lags) < 2:
        return 1
    centred = values - values.mean()
    products = irfft(np.abs(rfft(centred, 2 * count)) ** 2)[lags]
    squares = np.cumsum(centred**2)
    unlike = (squares[count - lags - 1] + squares[-1] - squares[lags - 1] - 2 * products) / (count - lags)
    unlike = np.maximum(unlike, 0) + 1e-6 * unlike[0]
    clear = np.flatnonzero((unlike < _CLEAR_PERIOD * unlike[0]) & (unlike <= 4 * unlike.min()))
    return int(lags[clear[0]]) if len(clear) else 1


def error_of_sum(misses: Series, batch: int) -> float:
    """Estimate the standard error of the sum, by overlapping batches: what cancels within a batch is no error."""
    totals = np.concatenate([[0], np.cumsum(misses)])
    sums = totals[batch:] - totals[:-batch]
    return math.sqrt(float(np.mean(sums**2)) * len(misses) / batch / (1 - batch / len(misses)))


class Shift(NamedTuple):
    """A change of level in a series."""

    first: int
    """The index of the first value at the new level."""
    size: float
    """Relative to the mean."""


def shift_in(values: Series) -> Shift | None:
    """Find the place where the level changes, if noise cannot explain it."""
    count = len(values)
    if count < 5 or not values.mean():
        return None
    before = np.arange(1, count)
    after = count - before
    centred = values - values.mean()
    differences = np.cumsum(centred)[:-1] * count / (before * after)
    explained = differences**2 * before * after / count
    best = int(explained.argmax())
    noise = (float(centred @ centred) - explained[best]) / (count - 2)
    if explained[best] <= _CLEAR_SHIFT**2 * noise:
        return None
    return Shift(best + 1, abs(float(differences[best] / values.mean())))
