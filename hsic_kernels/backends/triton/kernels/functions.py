"""Kernel functions of s = |a - b|² / sigma², which is finite and not negative, or NaN.

Each gives its value less `one` (0 or 1) to full relative accuracy, and its slope, -2 df/ds.
"""

import math

import triton
import triton.language as tl

from hsic_kernels.backends.triton.kernels.arguments import FIRST_MIXTURE, GAUSSIAN, IMQ
from hsic_kernels.core import functions

# Where s is cut off, in float32 and in float64. Every kernel has long since vanished there, and no
# sum of squares overflows.
FAR, FAR_IN_FLOAT64 = tl.constexpr(2.0**100), tl.constexpr(2.0**1000)
_TAYLOR = tl.constexpr(tuple(math.log(2) ** k / math.factorial(k) for k in range(14)))
_TO_LOG2 = tl.constexpr(-0.5 / math.log(2))
_INVERSE_FACTORIALS = tl.constexpr(tuple(1 / math.factorial(k) for k in range(19)))
_MOST_SCALES = tl.constexpr(functions.MOST_SCALES)
_, _, _MATERN_1, _MATERN_3, _MATERN_5, _ROOT, _STEP = (
    tl.constexpr(known.number) for known in functions.BUILT_IN.values()
)
_HARMLESS = tl.constexpr(functions.BUILT_IN["gaussian", ()].harmless)


@triton.jit
def gaussian(s: tl.tensor, one: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """exp(-s/2) = 2^k (1 + p), with k whole and p = 2^r - 1 for |r| <= 1/2. Near s = 0, k is 0 and
    p is expm1 itself, so one polynomial serves exp and expm1."""
    DOUBLE: tl.constexpr = s.dtype == tl.float64
    MANTISSA: tl.constexpr = 52 if DOUBLE else 23
    BIAS: tl.constexpr = 1023 if DOUBLE else 127
    DEGREE: tl.constexpr = 13 if DOUBLE else 7
    # Adding this rounds to a whole number and leaves the exponent field of 2^k in the low bits.
    ROUNDER: tl.constexpr = 3.0 * (1 << (MANTISSA - 1)) + BIAS

    t = s * _TO_LOG2
    t = tl.where(t < -BIAS, -BIAS, t)  # There the field is 0, and so is the result.
    rounded = t + ROUNDER
    r = t - (rounded - ROUNDER)
    bits = rounded.to(tl.int64 if DOUBLE else tl.int32, bitcast=True)
    power = (bits << MANTISSA).to(s.dtype, bitcast=True)
    p = r * _TAYLOR[DEGREE]
    for k in tl.static_range(DEGREE - 1, 0, -1):
        p = (p + _TAYLOR[k]) * r
    return power * p + (power - one), power * p + power


@triton.jit
def imq(s: tl.tensor, one: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """With v = 1 / sqrt(1 + s): v - 1 = -s v² / (1 + v)."""
    v = tl.rsqrt(1 + s)
    v += v * (0.5 - 0.5 * (1 + s) * v * v)  # The hardware's root is an approximation.
    return tl.where(one == 0, v, -s * v * v / (1 + v)), v * v * v


@triton.jit
def _root(s: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Also its inverse, which is 0 at 0: equal rows do not pull on each other."""
    LEAST: tl.constexpr = 2.0**-1022 if s.dtype == tl.float64 else 2.0**-126
    inverse = tl.where(s < tl.full([], LEAST, s.dtype), 0, tl.rsqrt(s))
    inverse += inverse * (0.5 - 0.5 * (s * inverse) * inverse)
    return s * inverse, inverse


@triton.jit
def _matern(s: tl.tensor, one: tl.tensor, SMOOTHER: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """p(t) exp(-t) with t = sqrt(2 nu s), where p is 1 + t, or 1 + t + t²/3 if SMOOTHER."""
    DEGREE: tl.constexpr = 18 if s.dtype == tl.float64 else 10
    THIRD: tl.constexpr = 1 / 3
    t = _root(s * (5 if SMOOTHER else 3))[0]
    t = tl.where(t > 1e4, 1e4, t)
    e = gaussian(t + t, 0.0)[1]
    if SMOOTHER:
        value, slope = ((t * THIRD + 1) * t + 1) * e, (t + 1) * e * (5 * THIRD)
    else:
        value, slope = (t + 1) * e, 3 * e
    # Near 0, the value less 1 is exp(-t) (p - exp(t)), and the first terms of that series cancel.
    rest = t * _INVERSE_FACTORIALS[DEGREE]
    for k in tl.static_range(DEGREE - 1, 2, -1):
        rest = (rest + _INVERSE_FACTORIALS[k]) * t
    rest += _INVERSE_FACTORIALS[3 if SMOOTHER else 2]
    return tl.where(t < one, -rest * (t * t) * e, value - one), slope


@triton.jit
def _negative_root(s: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """It has no bandwidth to bring it into range. Where s may have been cut off it is NaN, which
    sends a call in float32 to float64."""
    r, inverse = _root(s)
    if s.dtype == tl.float64:
        in_range = s < 2.0**900
    else:
        in_range = (s < 2.0**78) & ((s >= 2.0**-78) | (s == 0))
    return tl.where(in_range, -r, float("nan")), inverse


@triton.jit
def _at_one_scale(
    s: tl.tensor, one: tl.tensor, FUNCTION: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    if FUNCTION == GAUSSIAN:
        value, slope = gaussian(s, one)
    elif FUNCTION == IMQ:
        value, slope = imq(s, one)
    elif FUNCTION == _MATERN_1:
        r, inverse = _root(s)
        value, slope = gaussian(r + r, one)
        slope *= inverse
    elif FUNCTION == _ROOT:
        value, slope = _negative_root(s)
    elif FUNCTION == _STEP:
        value, slope = tl.where(s < 0.5, 1 - one, -one) + s * 0, s * 0  # They hand on a NaN.
    else:
        tl.static_assert((FUNCTION == _MATERN_3) | (FUNCTION == _MATERN_5))
        value, slope = _matern(s, one, FUNCTION == _MATERN_5)
    return value, slope


@triton.jit
def cut_off(s: tl.tensor) -> tl.tensor:
    FARTHEST: tl.constexpr = FAR if s.dtype == tl.float32 else FAR_IN_FLOAT64
    return tl.where(s > FARTHEST, FARTHEST, s)


@triton.jit
def _mixture(
    s: tl.tensor, ones: tl.tensor, WHICH: tl.constexpr, S: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    value, slope = tl.zeros(s.shape, s.dtype), tl.zeros(s.shape, s.dtype)
    for k in tl.range(0, S.scales[WHICH], disable_licm=True):
        factor = tl.full([], 0, s.dtype)
        for known in tl.static_range(tl.constexpr(S.scales[WHICH])):
            own = tl.full([], S.factors[WHICH * _MOST_SCALES + known], s.dtype)
            factor = tl.where(k == known, own, factor)
        one = tl.where(k < ones, 1, 0).to(s.dtype)
        more, steeper = _at_one_scale(cut_off(s * factor), one, S.functions[WHICH])
        value, slope = value + more, slope + steeper * factor
    return value * (1 / S.scales[WHICH]), slope * (1 / S.scales[WHICH])


@triton.jit
def radial(
    kind: tl.tensor, s: tl.tensor, ones: tl.tensor, S: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The mean over a kernel's scales, of which the widest `ones` are taken less 1."""
    if kind == GAUSSIAN:
        value, slope = gaussian(s, ones)
    elif kind == IMQ:
        value, slope = imq(s, ones)
    elif S.mixtures == 0:  # A function that has no branch here is not taken for another.
        value, slope = s * float("nan"), s * float("nan")
    elif S.mixtures == 1 or kind == FIRST_MIXTURE:
        value, slope = _mixture(s, ones, 0, S)
    else:
        value, slope = _mixture(s, ones, 1, S)
    return value, slope


@triton.jit
def scales_near_one(kind: tl.tensor, s: tl.tensor, S: tl.constexpr) -> tl.tensor:
    """How many of a kernel's scales, from the widest on, are above one half at this s."""
    ones = tl.where(kind < FIRST_MIXTURE, radial(kind, s, 0.0, S)[0] > 0.5, 0).to(s.dtype)
    for which in tl.static_range(S.mixtures):
        for k in tl.static_range(tl.constexpr(S.scales[which])):
            above = s * S.factors[which * _MOST_SCALES + k] < S.halfway[which]
            ones += (above & (kind == FIRST_MIXTURE + which)).to(s.dtype)
    return ones


@triton.jit
def harmless(kind: tl.tensor, S: tl.constexpr) -> tl.tensor:
    """With |a|² + |b|² below this many sigma², what a product loses of a distance is below the
    kernel's own rounding."""
    found = tl.full([], _HARMLESS, tl.float32)
    for which in tl.static_range(S.mixtures):
        found = tl.where(kind == FIRST_MIXTURE + which, S.harmless[which], found)
    return found
