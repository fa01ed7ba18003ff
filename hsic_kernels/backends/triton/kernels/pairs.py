"""Tiles of a Gram matrix, less a typical value, and of the kernel's slope.

The tensor cores give a·b = high·high + high·low + low·high, and s = |a - b|² / sigma² comes from
|a|² + |b|² - 2 a·b. Where that has lost its digits the pair is "near". It is measured again by
direct differences and negated, so that the backward pass takes direct differences too.
"""

import triton
import triton.language as tl

from hsic_kernels.backends.triton.kernels import direct
from hsic_kernels.backends.triton.kernels.arguments import LINEAR, Member
from hsic_kernels.backends.triton.kernels.functions import radial
from hsic_kernels.backends.triton.kernels.pack import FAR

# A pair is near if s < _NEAR (|a|² + |b|²), which is where three bits are lost. But close to the
# centre, on the scale of sigma, the lost digits are below a kernel's own rounding.
_NEAR = tl.constexpr(0.125)
_HARMLESS = tl.constexpr(4.0)
_TINY = tl.constexpr(2.0**-120)
_EXACTLY_FAR = tl.constexpr(2.0**1000)


@triton.jit
def load_halves(
    x: Member, rows: tl.tensor, columns: tl.tensor, HALVES: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    places = rows.to(tl.int64)[:, None] * x.width + columns[None, :]
    inside = (rows[:, None] < x.n) & (columns[None, :] < x.width)
    high = tl.load(x.high_at + places, inside, other=0)
    low = tl.load(x.low_at + places, inside, other=0) if HALVES == 2 else high
    return high, low


@triton.jit
def split_product(
    a_high: tl.tensor, a_low: tl.tensor, b_high: tl.tensor, b_low: tl.tensor
) -> tl.tensor:
    """Tensor cores truncate their sums, an error that grows with each step and never averages out.
    So the small terms go first, and the caller adds these short sums outside of them."""
    return tl.dot(a_high, b_high, tl.dot(a_high, b_low, tl.dot(a_low, b_high)))


@triton.jit
def _products(x: Member, rows: tl.tensor, cols: tl.tensor, S: tl.constexpr) -> tl.tensor:
    total = tl.zeros([S.rows, S.cols], tl.float32)
    for start in range(0, x.width, S.depth):
        columns = start + tl.arange(0, S.depth)
        a_high, a_low = load_halves(x, rows, columns, S.halves)
        b_high, b_low = load_halves(x, cols, columns, S.halves)
        if S.halves == 2:
            total += split_product(a_high, a_low, tl.trans(b_high), tl.trans(b_low))
        else:
            total = tl.dot(a_high, tl.trans(b_high), total)
    row_units = tl.load(x.units_at + rows, rows < x.n, other=0)
    return total * row_units[:, None] * tl.load(x.units_at + cols, cols < x.n, other=0)[None, :]


@triton.jit
def single_inverse(x: Member) -> tl.tensor:
    return tl.where(x.inverse > 2.0**127, 2.0**127, x.inverse).to(tl.float32)


@triton.jit
def _distances(
    x: Member, products: tl.tensor, rows: tl.tensor, cols: tl.tensor, S: tl.constexpr
) -> tl.tensor:
    row_norms = tl.load(x.norms_at + rows, rows < x.n, other=0)
    norms = row_norms[:, None] + tl.load(x.norms_at + cols, cols < x.n, other=0)[None, :]
    norms = tl.where(rows[:, None] == cols[None, :], norms * 0, norms)
    s = tl.where(norms == 0, 0, tl.abs(norms - 2 * products))
    near = (s < norms * _NEAR) & (norms > _HARMLESS)
    if tl.max(near.to(tl.int32)) != 0:
        s = tl.where(near, -1, s)
        again = direct.distances(x, rows, cols, single_inverse(x), S)
        s = tl.where(s < 0, -(tl.where(again > FAR, FAR, again) + _TINY), s)
    return s


@triton.jit
def pairs(
    x: Member, rows: tl.tensor, cols: tl.tensor, centred: tl.tensor, S: tl.constexpr
) -> tl.tensor:
    """a·b for the linear kernel, and s for the others."""
    if S.halves > 0:
        tile = _products(x, rows, cols, S)
        if x.kind != LINEAR:
            tile = _distances(x, tile, rows, cols, S)
    elif x.kind == LINEAR:
        tile = direct.products(x, rows, cols, centred, S)
    else:
        tile = direct.distances(x, rows, cols, x.inverse, S)
        tile = tl.where(tile > _EXACTLY_FAR, _EXACTLY_FAR, tile)
    return tile


@triton.jit
def values(
    x: Member, rows: tl.tensor, cols: tl.tensor, centred: tl.tensor, S: tl.constexpr
) -> tl.tensor:
    """Entries outside the matrix mean nothing."""
    tile = pairs(x, rows, cols, centred, S)
    if x.kind != LINEAR:
        tile = radial(x.kind, tl.abs(tile), tl.load(x.note_at + 1))[0] - tl.load(x.note_at)
    return tile


@triton.jit
def tile_of(strip: tl.tensor, shift: tl.tensor, strips: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Symmetry without a triangle: strip i meets strip i + shift, wrapped around, for each shift
    up to strips / 2. Returns that strip, and whether the tile stands for its mirror image too."""
    return (strip + shift) % strips, (shift != 0) & (2 * shift != strips)
