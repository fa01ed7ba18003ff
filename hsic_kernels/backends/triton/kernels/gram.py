"""Whole Gram matrices: half the tiles, each stored twice, and then centred in place. And blocks."""

import triton.language as tl

from hsic_kernels.backends.triton.kernels import tiles
from hsic_kernels.backends.triton.kernels.arguments import Input, kernel, member_of
from hsic_kernels.backends.triton.kernels.pairs import values


@kernel
def store_tiles(x: Input, matrices_at: tl.tensor, n: tl.int32, S: tl.constexpr) -> None:
    program, strips = tl.program_id(0), tl.cdiv(n, S.rows)
    shifts, stride = strips // 2 + 1, n.to(tl.int64)
    strip, member = program // shifts % strips, program // shifts // strips
    other, mirrored = tiles.partner(strip, program % shifts, strips)
    top, left, matrix_at = strip * S.rows, other * S.cols, matrices_at + member * stride * stride
    tile = values(member_of(x, member, n), top, left, S)
    # Each pair is taken from one place, so that the matrix is symmetric to the bit.
    right = (left - top) + tl.arange(0, S.cols)[None, :] - tl.arange(0, S.rows)[:, None]
    inside = tiles.inside(top, left, n, S) & (mirrored | (right >= 0))
    tl.store(matrix_at + tiles.places(top, left, stride, 1, S), tile, inside)
    tl.store(matrix_at + tiles.places(top, left, 1, stride, S), tile, inside & (right != 0))


@kernel
def store_block(
    x: Input,
    block_at: tl.tensor,
    n: tl.int32,
    first_row: tl.int32,
    first_col: tl.int32,
    height: tl.int32,
    width: tl.int32,
    S: tl.constexpr,
) -> None:
    across = tl.cdiv(first_col % S.cols + width, S.cols)
    top = (first_row // S.rows + tl.program_id(0) // across) * S.rows
    left = (first_col // S.cols + tl.program_id(0) % across) * S.cols
    tile = values(member_of(x, 0, n), top, left, S)
    rows = top - first_row + tl.arange(0, S.rows)[:, None]
    cols = left - first_col + tl.arange(0, S.cols)[None, :]
    inside = (rows >= 0) & (rows < height) & (cols >= 0) & (cols < width)
    tl.store(block_at + rows.to(tl.int64) * width + cols, tile, inside)


@kernel
def sum_rows(matrices_at: tl.tensor, sums_at: tl.tensor, n: tl.int32, S: tl.constexpr) -> None:
    """The row sums of (M + Mᵀ) / 2, in float64."""
    strips = tl.cdiv(n, S.rows)
    member, top = (tl.program_id(0) // strips).to(tl.int64), tl.program_id(0) % strips * S.rows
    stride = n.to(tl.int64)
    matrix_at = matrices_at + member * stride * stride
    sums = tl.zeros([S.rows, S.cols], tl.float64)
    for left in range(0, n, S.cols):
        inside = tiles.inside(top, left, n, S)
        sums += tl.load(matrix_at + tiles.places(top, left, stride, 1, S), inside, other=0)
        sums += tl.load(matrix_at + tiles.places(top, left, 1, stride, S), inside, other=0)
    rows = top + tl.arange(0, S.rows)
    tl.store(sums_at + member * n + rows, tl.sum(sums, 1) / 2, rows < n)


@kernel
def to_offsets(
    sums_at: tl.tensor, one_at: tl.tensor, n: tl.int32, centred: tl.int32, S: tl.constexpr
) -> None:
    """Turns a member's row sums into the offsets that centre its matrix, or into zeros."""
    sums_at += tl.program_id(0).to(tl.int64) * n
    tl.store(one_at, 1, tl.program_id(0) == 0)
    total, size = tl.zeros([S.chunk], tl.float64), n.to(tl.float64)
    for start in range(0, n * centred, S.chunk):
        rows = start + tl.arange(0, S.chunk)
        total += tl.load(sums_at + rows, rows < n, other=0)
    half_mean = tl.sum(total) / size / 2
    for start in range(0, n, S.chunk):
        rows = start + tl.arange(0, S.chunk)
        sums = tl.load(sums_at + rows, (rows < n) & (centred != 0), other=0)
        tl.debug_barrier()  # With more threads than numbers, several read what one overwrites.
        tl.store(sums_at + rows, (sums - half_mean) / size, rows < n)


@kernel
def centre(matrices_at: tl.tensor, offsets_at: tl.tensor, n: tl.int32, S: tl.constexpr) -> None:
    strips, stride = tl.cdiv(n, S.rows), n.to(tl.int64)
    member, top = tl.program_id(0) // strips, tl.program_id(0) % strips * S.rows
    offsets_at += member * stride
    rows = top + tl.arange(0, S.rows)
    down = tl.load(offsets_at + rows, rows < n)
    for left in range(0, n, S.cols):
        cols, inside = left + tl.arange(0, S.cols), tiles.inside(top, left, n, S)
        offsets = down[:, None] + tl.load(offsets_at + cols, cols < n)[None, :]
        places_at = matrices_at + member * stride * stride + tiles.places(top, left, stride, 1, S)
        tl.store(places_at, tl.load(places_at, inside) - offsets, inside)
