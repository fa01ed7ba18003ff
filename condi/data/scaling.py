"""Finds the centre and the scale of each column of features, unmoved by wild values.

A wild value is one far beyond the rest of its column, such as -9999 for a failed measurement.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from condi.data import arrays
from condi.data.arrays import Array
from condi.models import USUAL_LIMIT

_SAMPLE_VALUES, _SAMPLE_ROWS = 1 << 22, 1000  # Quantiles are taken on a sample of this size.
# Wild rows may be flagged while they are at most this share of the inliers. More of them would use
# up the false alarms, and the threshold would rise to their own scores.
_RARE = 0.025


class Scales(NamedTuple):
    """What `models.StandardiseAndTame` needs, for d columns. The arrays are in float64."""

    mean: Array  # (d,)
    spread: Array  # (d,)
    codes: Array  # (2, d): a common wild value below and one above the rest, or infinity for none.
    often_wild: bool  # Whether so many inliers are wild that scoring must tame them too.


def fit(array: Array, held_out: Sequence[int]) -> Scales:
    """Measures the columns of an array (n, d). `held_out` is the rows that set the threshold."""
    count = min(max(_SAMPLE_VALUES // array.shape[1], _SAMPLE_ROWS), len(array))
    rows = np.sort(np.random.default_rng(0).choice(len(array), count, replace=False))
    sample = np.asarray(array[rows], np.float64)
    columns = np.sort(np.ascontiguousarray(sample.T))
    median, reach = columns[:, count // 2], np.array([_reach(column) for column in columns])

    shift, deviation, low, high = _moments(array, held_out, median, reach)
    # A column that is nearly always the same has a tiny standard deviation, and dividing by that
    # would blow up its rare values. So the largest deviation sets a lower limit.
    spread = np.maximum(deviation, np.maximum(high - shift, shift - low) / USUAL_LIMIT)
    constant = np.array(list(map(_is_constant, columns, reach, high - low)))
    spread[constant] = _spread_of_constants(sample, median, (high - low)[~constant])[constant]
    return Scales(median + shift, spread, *_codes(sample, array[list(held_out)], median, reach))


def _reach(column: Array) -> float:
    """How far a value may be from the median of this sorted column without being wild."""
    median = column[len(column) // 2]
    # The lowest and the highest value get no say, however often they occur, as they may be codes.
    # Nor does the median, which is most of a sparse column.
    others = column[(column > column[0]) & (column < column[-1]) & (column != median)]
    far = max(abs(median), 1)
    if len(others):
        distances = np.sort(abs(others - median))
        # Among many distinct values, further codes lose their say if each value counts once.
        distinct = np.unique(distances)
        far = min(
            distances[math.floor(0.95 * (len(distances) - 1))],
            distinct[math.ceil(0.95 * (len(distinct) - 1))],
        )
    # For a normal distribution this is 10 standard deviations. A few values say little about how
    # far the next may lie, so they allow much more.
    return float(far * (5 + 500 / (len(others) + 1) ** 2))


def _moments(
    array: Array, held_out: Sequence[int], median: Array, reach: Array
) -> tuple[Array, Array, Array, Array]:
    """The mean, standard deviation, least and most of each column's differences from its median.

    Wild values are left out. So are the held-out rows, which must be as new as later inliers are.
    """
    is_training = ~np.isin(np.arange(len(array)), held_out)

    def differences() -> Iterator[Array]:
        start = 0
        for chunk in arrays.chunks(array):
            found = chunk[is_training[start : start + len(chunk)]].astype(np.float64) - median
            start += len(chunk)
            yield np.where(abs(found) <= reach, found, np.nan)

    count, total, low, high = np.zeros((4, len(median)))
    for x in differences():
        count, total = count + np.isfinite(x).sum(0), total + np.nansum(x, 0)
        low = np.minimum(low, np.nanmin(x, 0, initial=0))
        high = np.maximum(high, np.nanmax(x, 0, initial=0))
    count = np.maximum(count, 1)
    squares = sum(np.nansum((x - total / count) ** 2, 0) for x in differences())
    return total / count, np.sqrt(squares / count), low, high


def _is_constant(column: Array, reach: float, span: float) -> bool:
    """Whether a sorted column, whose usual values are within `span`, varies only by rounding."""
    median = column[len(column) // 2]
    if span == 0 or span > 1.5e-6 * abs(median):  # That is a dozen steps of float32.
        return span == 0
    values = np.unique(column[abs(column - median) <= reach])
    if (values == values.round()).all() and span >= 1:  # Dates and serial numbers are exact.
        return False
    # Rounding to float32 leaves a few values. Many are a measurement with a large offset, unless
    # they are so close that rounding to float64 explains them.
    return bool(len(values) <= min(16, len(column) // 2) or span <= 1e-13 * abs(median))


def _spread_of_constants(sample: Array, median: Array, other_spans: Array) -> Array:
    """Scales for constant columns, on which a real change is large and rounding is not.

    A real change is one of 1, or of the value's own size if that is less. Zero has no size, so it
    takes that of the columns that vary.
    """
    size = np.where(median == 0, np.median(other_spans) if len(other_spans) else 1, abs(median))
    # To stand out, the change must outweigh the rest of its row, whose length is about √d.
    large = 4 * max(len(median), 16) ** 0.5
    # In sparse data, new inliers fill an empty column about as often as a row is alone in one (the
    # Good-Turing estimate). The more often that is, the less it says.
    is_filled = (sample != 0) & (median == 0)
    alone = is_filled[:, is_filled.sum(0) == 1].any(1).mean()
    large_for_zero = max(large * 0.005 / max(alone, 0.005), 2 * USUAL_LIMIT)
    spread = np.minimum(size, 1) / np.where(median == 0, large_for_zero, large)
    return np.maximum(spread, 1e-4 * abs(median))


def _codes(sample: Array, held_out: Array, median: Array, reach: Array) -> tuple[Array, bool]:
    """The wild values that must count as usual ones, and whether other wild values are common."""
    commonest, repeats = np.array(list(map(_commonest_wild, sample.T, median, reach))).T
    codes = np.where(repeats > max(_RARE * len(sample), 1), commonest, np.inf)

    def wild_share(x: Array) -> float:
        is_wild = (abs(x - median) > reach) & (x != codes[0]) & (x != codes[1])
        return float(is_wild.any(1).sum() / max(len(x), 1))

    if max(wild_share(sample), wild_share(held_out)) <= _RARE:
        return codes, False
    # Values that are rare in each column can be common in all, or among a few held-out rows.
    is_held_out = (held_out[:, None] == commonest).any(0)
    return np.where((repeats > 1) | is_held_out, commonest, np.inf), True


def _commonest_wild(column: Array, median: float, reach: float) -> list[tuple[float, int]]:
    """The commonest wild value and its count, below the median and above it."""
    found = []
    for wild in column[median - column > reach], column[column - median > reach]:
        values, counts = np.unique(wild, return_counts=True)
        found.append((values[counts.argmax()], counts.max()) if len(wild) else (np.inf, 0))
    return found
