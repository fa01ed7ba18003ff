"""Tiles of a Gram matrix, less a typical value.

The tensor cores give a·b = high·high + high·low + low·high, and s = |a - b|² / sigma² comes from
|a|² + |b|² - 2 a·b. Where that has lost its digits the pair is "near", and is measured again.
"""

import triton
import triton.language as tl

from hsic_kernels.backends.triton.kernels import exact, near, tiles
from hsic_kernels.backends.triton.kernels.arguments import COLUMN_PAD, LINEAR, Member, halves_of
from hsic_kernels.backends.triton.kernels.functions import FAR_IN_FLOAT64, radial

# A pair is near if s < _NEAR (|a|² + |b|²), which is where three bits are lost. But close to the
# centre, on the scale of sigma, the lost digits are below a kernel's own rounding.
_NEAR = tl.constexpr(0.125)
_HARMLESS = tl.constexpr(4.0)


@triton.jit
def load_halves(
    x: Member,
    first: tl.tensor,
    start: tl.tensor,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    HALVES: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Packed rows from row `first` and column `start` on."""
    high_at, inside = halves_of(x, first, start, HEIGHT, WIDTH, HALVES)
    high = tl.load(high_at, inside, other=0)
    low = tl.load(high_at + COLUMN_PAD, inside, other=0) if HALVES == 2 else high
    return high, low


@triton.jit
def split_product(
    a_high: tl.tensor, a_low: tl.tensor, b_high: tl.tensor, b_low: tl.tensor
) -> tl.tensor:
    """Tensor cores truncate their sums, an error that grows with each step and never averages out.
    So the small terms go first, and the caller adds these short sums outside of them."""
    return tl.dot(a_high, b_high, tl.dot(a_high, b_low, tl.dot(a_low, b_high)))


@triton.jit
def _products(x: Member, top: tl.tensor, left: tl.tensor, S: tl.constexpr) -> tl.tensor:
    total = tl.zeros([S.rows, S.cols], tl.float32)
    for start in range(0, x.width, S.depth):
        a_high, a_low = load_halves(x, top, start, S.rows, S.depth, S.halves)
        b_high, b_low = load_halves(x, left, start, S.cols, S.depth, S.halves)
        if S.halves == 2:
            total += split_product(a_high, a_low, tl.trans(b_high), tl.trans(b_low))
        else:
            total = tl.dot(a_high, tl.trans(b_high), total)
    total *= tl.load(x.units_at + top + tl.arange(0, S.rows))[:, None]
    return total * tl.load(x.units_at + left + tl.arange(0, S.cols))[None, :]


@triton.jit
def _distances(
    x: Member, products: tl.tensor, top: tl.tensor, left: tl.tensor, S: tl.constexpr
) -> tl.tensor:
    row_norms = tl.load(x.norms_at + top + tl.arange(0, S.rows))[:, None]
    norms = row_norms + tl.load(x.norms_at + left + tl.arange(0, S.cols))[None, :]
    s = tl.abs(norms - 2 * products)
    s = tl.where((s < norms * _NEAR) & (norms > _HARMLESS), -1, s)
    if tiles.meets_diagonal(top, left, S):
        s = tl.where(tiles.diagonal(top, left, S), row_norms * 0, s)
    if near.any_marked(s):
        s = near.measure(x, s, top, left, S)
    return s


@triton.jit
def pairs(
    x: Member, top: tl.tensor, left: tl.tensor, centred: tl.tensor, S: tl.constexpr
) -> tl.tensor:
    """a·b for the linear kernel, and s for the others."""
    if S.halves > 0:
        tile = _products(x, top, left, S)
        if x.kind != LINEAR:
            tile = _distances(x, tile, top, left, S)
    elif x.kind == LINEAR:
        tile = exact.products(x, top, left, centred, S)
    else:
        tile = exact.distances(x, top, left, x.inverse, S)
        tile = tl.where(tile > FAR_IN_FLOAT64, FAR_IN_FLOAT64, tile)
    return tile


@triton.jit
def values(
    x: Member, top: tl.tensor, left: tl.tensor, centred: tl.tensor, S: tl.constexpr
) -> tl.tensor:
    """Entries outside the matrix mean nothing."""
    tile = pairs(x, top, left, centred, S)
    if x.kind != LINEAR:
        tile = radial(x.kind, tl.abs(tile), tl.load(x.header_at + 1))[0] - tl.load(x.header_at)
    return tile
