"""A member's header: what follows from its bandwidth, worked out once for all its tiles.

Centring removes any constant from a kernel. Taking a typical value off first, and 1 before that
where the kernel is near 1, leaves the digits that centring would otherwise cancel.
"""

import triton
import triton.language as tl

from hsic_kernels.backends.triton import layout
from hsic_kernels.backends.triton.kernels.arguments import (
    HEADER_FIELDS,
    LINEAR,
    PRECOMPUTED,
    Member,
)
from hsic_kernels.backends.triton.kernels.functions import FAR, radial, scales_near_one

(
    TYPICAL,  # The value that is taken off the kernel.
    ONES,  # How many of the kernel's scales have 1 taken off too.
    INVERSE,  # 1 / sigma. It is NaN for a bad bandwidth, and 1 for the linear kernel.
    POWER,  # A power of two near the inverse. Scaling by it changes no digit of a float32.
    POWER_TO_S,  # What turns a squared distance at that scale into s.
    SCALE,  # That of the stored pairs: the inverse, or 1 if they came before sigma.
    SCALE_TO_S,
) = (tl.constexpr(field) for field in range(7))
_MOST_SLICES = tl.constexpr(layout.MOST_SLICES)
_LARGEST = tl.constexpr(2.0**1023)


@triton.jit
def read(x: Member, FIELD: tl.constexpr, S: tl.constexpr) -> tl.tensor:
    """In the type that this tiling computes in."""
    return tl.load(x.header_at + FIELD).to(tl.float32 if S.halves > 0 else tl.float64)


@triton.jit
def inverse_of(sigma: tl.tensor) -> tl.tensor:
    return tl.where(sigma > 0, 1 / sigma + sigma * 0, float("nan"))


@triton.jit
def typical_distance_at(x: Member, part: tl.tensor) -> tl.tensor:
    return x.header_at + HEADER_FIELDS + part


@triton.jit
def typical_distance(x: Member) -> tl.tensor:
    """Squared, over all the slices, and at the scale of the stored pairs."""
    parts = tl.arange(0, _MOST_SLICES)
    return tl.sum(tl.load(typical_distance_at(x, parts), parts < x.slices, other=0))


@triton.jit
def _typical_entry(x: Member) -> tl.tensor:
    """Of a precomputed matrix: the median of 16 entries, off its diagonal."""
    parts = tl.arange(0, 16)
    rows, cols = x.n.to(tl.int64) * parts // 16, x.n.to(tl.int64) * ((parts + 8) % 16) // 16
    entries = tl.load(x.data_at + rows * x.row_stride + cols).to(tl.float64)
    smaller = tl.sum((entries[None, :] < entries[:, None]).to(tl.int32), 1)
    return tl.max(tl.where(smaller < 8, entries, float("-inf")))


@triton.jit
def complete(x: Member, inverse: tl.tensor, centred: tl.tensor, S: tl.constexpr) -> None:
    """Writes the other fields, once SCALE and the typical distances are there."""
    ratio = inverse / tl.load(x.header_at + SCALE)
    to_s = tl.where(ratio * ratio > _LARGEST, _LARGEST, ratio * ratio)
    exponent = tl.minimum(tl.maximum(inverse.to(tl.int64, bitcast=True) >> 52, 897), 1149)
    power = (exponent << 52).to(tl.float64, bitcast=True)  # From 2^-126 to 2^126.
    rest = tl.where(inverse > 2 * power, 2, inverse / power)
    s = typical_distance(x) * to_s
    s = tl.where(s < FAR, s, FAR).to(tl.float32)
    shifts = (centred != 0) & (x.kind > LINEAR)
    ones = tl.where(shifts, scales_near_one(x.kind, s, S), 0)
    typical = radial(x.kind, s, ones, S)[0].to(tl.float64)
    typical = tl.where(shifts & (typical == typical), typical, 0)
    if S.reads_matrices:  # noqa: SIM102  The first test is made by the compiler.
        if (centred != 0) & (x.kind == PRECOMPUTED):
            typical = _typical_entry(x)
    tl.store(x.header_at + TYPICAL, typical)
    tl.store(x.header_at + ONES, ones)
    tl.store(x.header_at + INVERSE, inverse)
    tl.store(x.header_at + POWER, power)
    tl.store(x.header_at + POWER_TO_S, rest * rest)
    tl.store(x.header_at + SCALE_TO_S, to_s)
