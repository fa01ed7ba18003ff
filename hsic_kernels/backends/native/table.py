"""Fits a user's kernel function with polynomials, which the CPU kernels evaluate in its place.

Each octave of s is cut into equal segments, as many as it takes for the function and its slope to
be matched to their own rounding at 33 points of each, in float32 and in float64. A function that
cannot be matched has no table. csrc/cpu/table.h reads the format.
"""

from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.polynomial import chebyshev
from numpy.typing import NDArray
from torch import Tensor

from hsic_kernels.core.functions import Function, function_of
from hsic_kernels.core.spec import KernelSpec
from hsic_kernels.core.unseen import in_a_new_thread

Array = NDArray[Any]

_POINTS = np.sin(np.linspace(-np.pi / 2, np.pi / 2, 33))  # Chebyshev's, with both ends.
_FIELDS = np.arange(7, 254)  # The exponent fields of float32, for s from 2⁻¹²⁰ to 2¹²⁷.
_LEVELS = range(2, 10)  # An octave has 2 to this power segments.
_MOST_SEGMENTS = 2048  # At one level. Only a function that keeps oscillating needs more.
_NOISE = 32 * np.finfo(np.float64).eps  # Of the function itself.


class _Precision(NamedTuple):
    dtype: torch.dtype
    terms: int  # Of the slope's polynomial. The value's has one more.
    value: float  # The error allowed, over the value's change within a segment.
    slope: float  # The same, over the slope's size there.
    least: float  # Smaller errors are lost to underflow.
    farthest: float  # From this s on, the kernels may cut distances off.


_PRECISIONS = (
    _Precision(torch.float32, 6, 3e-8, 1e-6, 1e-38, 2.0**90),
    _Precision(torch.float64, 14, 1e-13, 1e-12, 1e-300, 2.0**127),
)


class Table(NamedTuple):
    octaves: Tensor  # (256, 2) int32. The bits of s in float32, shifted and added to, give a row.
    singles: Tensor  # (segments, 16) in float32.
    doubles: Tensor  # (segments, 32) in float64.
    harmless: float  # As in core.functions.BuiltIn.


@lru_cache(64)
def table_of(kernel: KernelSpec) -> Table | None:
    return in_a_new_thread(lambda: _tabulate(function_of(kernel)))


class _Samples(NamedTuple):
    """A function at the points of some segments. Each has a row."""

    s: Array
    base: Array  # 1 where the function is near 1, and else 0.
    values: Array  # Less the base.
    slopes: Array

    @classmethod
    def of(cls, function: Function, s: Array) -> "_Samples":
        methods = function.value, function.value_less_one, function.slope
        values, less_one, slopes = (f(torch.tensor(s)).double().numpy() for f in methods)
        near_one = abs(less_one).max(1, keepdims=True) < 0.5
        return cls(s, near_one.astype(float), np.where(near_one, less_one, values), slopes)


@np.errstate(all="ignore")  # What is not finite passes no comparison.
def _tabulate(function: Function) -> Table | None:
    ends = _Samples.of(function, np.array([[0.0], [2.0**1000]]))
    farthest = _Samples.of(function, np.array([[p.farthest] for p in _PRECISIONS]))
    at_zero, limit = (ends.base + ends.values)[:, 0]
    fall = abs(at_zero - limit)
    left = abs((farthest.base + farthest.values)[:, 0] - limit)
    if not (function.has_usual_scales and (left < [p.value * fall for p in _PRECISIONS]).all()):
        return None

    # The first segment reaches from 0 to the first octave. There the function is its tangent.
    slope, rows = 0.0 if function.is_steep else ends.slopes[0, 0], []
    for precision in _PRECISIONS:
        values, slopes = np.zeros((1, precision.terms + 1)), np.zeros((1, precision.terms))
        values[0, :2], slopes[0, 0] = (ends.values[0, 0], -slope / 2), slope
        rows.append([_rows(precision, np.zeros(1), np.ones(1), ends.base[0], values, slopes)])
    octaves, fields, steepest = np.tile([31, 0], (256, 1)), _FIELDS, 0.0
    for level in _LEVELS:
        count = 1 << level
        if not 0 < count * len(fields) <= _MOST_SEGMENTS:
            break
        starts = 2.0 ** (fields[:, None] - 127)
        centres = (starts * (1 + (np.arange(count) + 0.5) / count)).ravel()
        radii = np.repeat(starts / count / 2, count)
        samples = _Samples.of(function, centres[:, None] + radii[:, None] * _POINTS)
        steepest = max(steepest, abs(samples.slopes).max())
        fits = [_fit(samples, centres, radii, precision) for precision in _PRECISIONS]
        done = np.all([good for _, good in fits], 0).reshape(-1, count).all(1)
        firsts = sum(map(len, rows[0])) + count * np.arange(done.sum())
        octaves[fields[done], 0] = 23 - level
        octaves[fields[done], 1] = firsts - count * fields[done]
        for own, (found, _) in zip(rows, fits, strict=True):
            own.append(found[np.repeat(done, count)])
        fields = fields[~done]
    if len(fields):
        return None
    singles, doubles = (
        torch.tensor(np.concatenate(own), dtype=precision.dtype)
        for own, precision in zip(rows, _PRECISIONS, strict=True)
    )
    if not singles.isfinite().all():
        return None
    harmless = 0.0 if function.is_steep else 2 * fall / steepest
    return Table(torch.tensor(octaves, dtype=torch.int32), singles, doubles, float(harmless))


def _fit(
    samples: _Samples, centres: Array, radii: Array, precision: _Precision
) -> tuple[Array, Array]:
    """Returns a row of the table for each segment, and whether it is good enough."""
    values, value_errors = _polynomials(samples.values, precision.terms + 1)
    slopes, slope_errors = _polynomials(samples.slopes, precision.terms)
    size, steepest = abs(samples.base + samples.values).max(1), abs(samples.slopes).max(1)
    # A slope from autograd may cancel near 0. What counts of it is the pull: slope times distance.
    noise = _NOISE * (size + centres * steepest) + precision.least
    good = value_errors <= precision.value * np.ptp(samples.values, axis=1) + noise
    good &= slope_errors <= precision.slope * steepest + noise / np.sqrt(centres)
    return _rows(precision, centres, radii, samples.base[:, 0], values, slopes), good


def _polynomials(values: Array, terms: int) -> tuple[Array, Array]:
    """The least-squares coefficients of 1, t, t² and so on, and the largest errors."""
    to_series, to_values, to_powers = _bases(terms)
    middle = values[:, len(_POINTS) // 2, None]
    # Chebyshev's polynomials first, since a fit of powers would lose digits.
    series = torch.from_numpy(values - middle) @ to_series
    errors = abs((series @ to_values).numpy() - (values - middle)).max(1)
    powers = (series @ to_powers).numpy()
    powers[:, :1] += middle
    return powers, errors


@lru_cache
def _bases(terms: int) -> list[Tensor]:
    to_values = chebyshev.chebvander(_POINTS, terms - 1).T
    to_powers = np.zeros((terms, terms))
    for degree, series in enumerate(np.eye(terms)):
        to_powers[degree, : degree + 1] = chebyshev.cheb2poly(series)
    return [torch.tensor(matrix) for matrix in (np.linalg.pinv(to_values), to_values, to_powers)]


def _rows(
    precision: _Precision, centres: Array, radii: Array, base: Array, values: Array, slopes: Array
) -> Array:
    """The value at the centre is split in two, so that no digit goes when a typical one is taken
    off it."""
    high = torch.from_numpy(base + values[:, 0]).to(precision.dtype).double().numpy()
    low = (base - high) + values[:, 0]
    return np.column_stack([centres, 1 / radii, high, low, values[:, 1:], slopes])
