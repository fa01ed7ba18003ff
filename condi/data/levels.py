"""Maps pixels of more than 8 bits, whole or floating-point, to the 256 levels that models take."""

from functools import partial

import numpy as np

from condi.data.arrays import Array

Range = tuple[float, float]
_MARGIN = 24  # The levels at each end that are kept for values beyond the range.
_INSIDE = 255 - 2 * _MARGIN


def usual_range(values: Array) -> Range:
    """The range of some finite values, without hot pixels or a value that stands for no data."""
    low, high = float(values.min()), float(values.max())
    inner = values[(values > low) & (values < high)]
    if len(inner):
        first, last = np.quantile(inner, [0.01, 0.99], method="nearest")
        inner = inner[(inner >= first - 2 * (last - first)) & (inner <= last + 2 * (last - first))]
        first, last = np.quantile(inner, [0.001, 0.999])
        if first < last:
            return float(first), float(last)
    return low, high


def from_range(values: Array, usual: Range) -> Array:
    """Spreads the usual range evenly over the middle levels, and the rest over the margins.

    The margins fill ever more slowly, so a value beyond the range still differs from its end.
    """
    low, high = usual
    width = high - low or abs(low) or 1
    level = np.clip((values - low) * (_INSIDE / width), -1e9, 1e9)
    inside = level.clip(0, _INSIDE)
    beyond = level - inside
    return _rounded(_MARGIN + inside + _MARGIN * beyond / (_MARGIN + abs(beyond)))


def from_scale(values: Array, white: float) -> Array:
    """Maps 0 to black and `white` to white."""
    return _rounded(values * (255 / white))


def guess(values: Array) -> "partial[Array]":
    """The mapping for an image of unknown units, from some of its finite values.

    White is 1, 255 or 65535. An image that fills under an eighth of that scale, or lies outside it,
    is spread over its own range.
    """
    low, high = usual = usual_range(values)
    white = 1 if high <= 1 else 255 if high <= 255 else 65535
    if low >= 0 and high <= white and not 0 < high - low < white / 8:
        return partial(from_scale, white=white)
    return partial(from_range, usual=usual)


def _rounded(levels: Array) -> Array:
    """Rounds to uint8. NaN, which stands for no data, becomes black."""
    return np.asarray(np.rint(np.nan_to_num(levels.clip(0, 255))), np.uint8)
