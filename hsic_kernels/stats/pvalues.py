"""One p-value from several statistics, each of which has been computed for every resampling."""

import numpy as np

from hsic_kernels.stats.table import Array

_SKEWNESS = 0.05, 3.0  # The range within which an estimate is believed.
_LEAST_SPREAD = 0.25  # Of the deviation of all values. Those but the largest may be equal.


def of_largest(statistics: Array, tolerance: Array | float) -> float:
    """The share of the rows whose largest standardised statistic reaches that of the first row.

    `statistics` is (1 + resamplings, kinds), and its first row is the observed one. Every row is
    treated alike, so if the rows are exchangeable the level is exact. Values that are within
    `tolerance` of each other count as tied, so that the order of a sum does not break a tie.
    """
    statistics = np.where(abs(statistics - statistics[0]) <= tolerance, statistics[0], statistics)
    statistics = statistics[:, np.ptp(statistics, axis=0) > tolerance]
    if not statistics.size:
        return 1.0
    largest = statistics[:, 0] if statistics.shape[1] == 1 else _as_normal(statistics).max(1)
    return float((largest >= largest[0]).mean())


def _as_normal(statistics: Array) -> Array:
    """The cube root of Wilson and Hilferty, so that the most skewed kind does not always win."""
    # The moments leave out each kind's largest value, which under dependence is far from the rest.
    rest = np.sort(statistics, axis=0)[:-1]
    mean, deviation = rest.mean(0), np.maximum(rest.std(0), _LEAST_SPREAD * statistics.std(0))
    scores, rest = (statistics - mean) / deviation, (rest - mean) / deviation
    squares = (rest * rest).mean(0).clip(min=1e-12)
    skewness = ((rest * rest * rest).mean(0) / squares**1.5).clip(*_SKEWNESS)
    return np.asarray(6 / skewness * (np.cbrt(1 + scores * skewness / 2) - 1) + skewness / 6)
