"""Kernel functions of s = |a - b|² / sigma², which is finite and not negative, or NaN.

Each gives its value less `one` (0 or 1) to full relative accuracy, and its slope, -2 df/ds.
"""

import math

import triton
import triton.language as tl

from hsic_kernels.backends.triton.kernels.arguments import GAUSSIAN, IMQ

# Where s is cut off, in float32 and in float64. Every kernel has long since vanished there, and no
# sum of squares overflows.
FAR, FAR_IN_FLOAT64 = tl.constexpr(2.0**100), tl.constexpr(2.0**1000)
_TAYLOR = tl.constexpr(tuple(math.log(2) ** k / math.factorial(k) for k in range(14)))
_TO_LOG2 = tl.constexpr(-0.5 / math.log(2))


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
def radial(kind: tl.tensor, s: tl.tensor, one: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    if kind == GAUSSIAN:
        value, slope = gaussian(s, one)
    elif kind == IMQ:
        value, slope = imq(s, one)
    else:  # A function that has no branch here is not taken for another.
        value, slope = s * float("nan"), s * float("nan")
    return value, slope
