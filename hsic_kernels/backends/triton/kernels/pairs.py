"""Tiles of a Gram matrix, less a typical value.

They come from stored pairs, or else from inner products: s = |a - b|² / sigma² is |a|² + |b|² -
2 a·b, except for near pairs.
"""

import triton
import triton.language as tl

from hsic_kernels.backends.triton.kernels import header, near, tiles
from hsic_kernels.backends.triton.kernels.arguments import LINEAR, PRECOMPUTED, Member
from hsic_kernels.backends.triton.kernels.functions import cut_off, harmless, radial
from hsic_kernels.backends.triton.kernels.products import inner_products


@triton.jit
def stored_tile_at(x: Member, top: tl.tensor, left: tl.tensor, S: tl.constexpr) -> tl.tensor:
    """Pointers to a tile on or above the diagonal."""
    index = tiles.triangle(left // S.cols) + top // S.rows
    return x.stored_at + (tl.cdiv(x.n, S.rows) + index * S.cols) * S.rows + tiles.entries(S)


@triton.jit
def stored_norms(x: Member, first: tl.tensor, S: tl.constexpr) -> tl.tensor:
    return tl.load(x.stored_at + first + tl.arange(0, S.rows))


@triton.jit
def to_distances(
    products: tl.tensor, row_norms: tl.tensor, col_norms: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Also returns |a|² + |b|²."""
    norms = row_norms[:, None] + col_norms[None, :]
    return tl.abs(norms - 2 * products), norms


@triton.jit
def with_exact_diagonal(
    tile: tl.tensor, row_norms: tl.tensor, top: tl.tensor, left: tl.tensor, S: tl.constexpr
) -> tl.tensor:
    """A row is at 0 from itself, unless it is not finite."""
    if tiles.meets_diagonal(top, left, S):
        own = tl.where(row_norms == row_norms, 0, row_norms)
        tile = tl.where(tiles.diagonal(top, left, S), own[:, None], tile)
    return tile


@triton.jit
def pairs(
    x: Member, top: tl.tensor, left: tl.tensor, S: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """a·b for the linear kernel. For the others s, and |a|² / sigma² for the rows and columns."""
    TYPE: tl.constexpr = tl.float32 if S.halves > 0 else tl.float64
    if x.is_stored:
        to_s = tl.load(x.header_at + header.SCALE_TO_S)
        tile_at = stored_tile_at(x, tl.minimum(top, left), tl.maximum(top, left), S)
        tile = (tl.load(tile_at) * to_s).to(TYPE)
        if x.kind != LINEAR:
            tile = cut_off(tile)
        if top > left:
            tile = tl.trans(tile)
        row_norms = (stored_norms(x, top, S) * to_s).to(TYPE)
        col_norms = (stored_norms(x, left, S) * to_s).to(TYPE)
    else:
        scale = header.read(x, header.POWER if S.halves > 0 else header.INVERSE, S)
        tile, row_norms, col_norms = inner_products(x, top, left, scale, S)
        if x.kind != LINEAR:
            rest = header.read(x, header.POWER_TO_S, S) if S.halves > 0 else 1.0
            tile, norms = to_distances(tile, row_norms, col_norms)
            marked = near.is_near(tile, norms, harmless(x.kind, S) / rest, S)
            tile = near.measure(x, tile, marked, top, left, scale, S)
            tile = with_exact_diagonal(tile, row_norms, top, left, S) * rest
            if S.halves == 0:  # In float32, no s can have overflowed.
                tile = cut_off(tile)
            row_norms, col_norms = row_norms * rest, col_norms * rest
    return tile, row_norms, col_norms


@triton.jit
def _from_rows(x: Member, top: tl.tensor, left: tl.tensor, S: tl.constexpr) -> tl.tensor:
    tile = pairs(x, top, left, S)[0]
    if x.kind != LINEAR:
        tile = radial(x.kind, tile, header.read(x, header.ONES, S), S)[0]
        tile -= header.read(x, header.TYPICAL, S)
    return tile


@triton.jit
def _from_matrix(x: Member, top: tl.tensor, left: tl.tensor, S: tl.constexpr) -> tl.tensor:
    """Of the mean of a precomputed matrix and its transpose."""
    typical = header.read(x, header.TYPICAL, S)
    rows, cols = top + tl.arange(0, S.rows), left + tl.arange(0, S.cols)
    inside = tiles.inside(top, left, x.n, S)
    own = tl.load((x.data_at + rows * x.row_stride)[:, None] + cols[None, :], inside, other=0)
    mirror = tl.load((x.data_at + cols * x.row_stride)[None, :] + rows[:, None], inside, other=0)
    return (own.to(typical.dtype) - typical) * 0.5 + (mirror.to(typical.dtype) - typical) * 0.5


@triton.jit
def values(x: Member, top: tl.tensor, left: tl.tensor, S: tl.constexpr) -> tl.tensor:
    """Entries outside the matrix mean nothing."""
    if not S.reads_matrices:
        tile = _from_rows(x, top, left, S)
    elif x.kind == PRECOMPUTED:
        tile = _from_matrix(x, top, left, S)
    else:
        tile = _from_rows(x, top, left, S)
    return tile
