"""Whole Gram matrices: half the tiles, each stored twice, and then centred in place."""

import triton.language as tl

from hsic_kernels.backends.triton.kernels.arguments import Input, kernel, member_of
from hsic_kernels.backends.triton.kernels.pairs import tile_of, values


@kernel
def store_tiles(
    x: Input, matrices_at: tl.tensor, n: tl.int32, centred: tl.int32, S: tl.constexpr
) -> None:
    program, strips = tl.program_id(0), (n + (S.rows - 1)) // S.rows
    shifts, stride = strips // 2 + 1, n.to(tl.int64)
    strip, member = program // shifts % strips, program // shifts // strips
    other, mirrored = tile_of(strip, program % shifts, strips)
    rows, cols = strip * S.rows + tl.arange(0, S.rows), other * S.cols + tl.arange(0, S.cols)
    tile = values(member_of(x, member, n, S.halves), rows, cols, centred, S)
    # Each pair is taken from one place, so that the matrix is symmetric to the bit.
    down, across = rows[:, None], cols[None, :]
    inside = (down < n) & (across < n) & (mirrored | (down <= across))
    matrix_at = matrices_at + member * stride * stride
    tl.store(matrix_at + down * stride + across, tile, inside)
    tl.store(matrix_at + across * stride + down, tile, inside & (down != across))


@kernel
def sum_rows(
    matrices_at: tl.tensor,
    sums_at: tl.tensor,
    n: tl.int32,
    matrix_stride: tl.int64,
    row_stride: tl.int64,
    column_stride: tl.int64,
    S: tl.constexpr,
) -> None:
    """The row sums of (M + Mᵀ) / 2, in float64."""
    strips = (n + (S.rows - 1)) // S.rows
    member = (tl.program_id(0) // strips).to(tl.int64)
    rows = (tl.program_id(0) % strips * S.rows + tl.arange(0, S.rows)).to(tl.int64)
    matrix_at = matrices_at + member * matrix_stride
    sums = tl.zeros([S.rows, S.cols], tl.float64)
    for start in range(0, n, S.cols):
        down, across = rows[:, None], (start + tl.arange(0, S.cols)).to(tl.int64)[None, :]
        inside = (down < n) & (across < n)
        sums += tl.load(matrix_at + down * row_stride + across * column_stride, inside, other=0)
        sums += tl.load(matrix_at + across * row_stride + down * column_stride, inside, other=0)
    tl.store(sums_at + member * n + rows, tl.sum(sums, 1) / 2, rows < n)


@kernel
def centre(matrices_at: tl.tensor, offsets_at: tl.tensor, n: tl.int32, S: tl.constexpr) -> None:
    strips = (n + (S.rows - 1)) // S.rows
    first = (tl.program_id(0) // strips).to(tl.int64) * n
    rows = tl.program_id(0) % strips * S.rows + tl.arange(0, S.rows)
    down = tl.load(offsets_at + first + rows, rows < n)
    for start in range(0, n, S.cols):
        cols = start + tl.arange(0, S.cols)
        offsets = down[:, None] + tl.load(offsets_at + first + cols, cols < n)[None, :]
        inside = (rows[:, None] < n) & (cols[None, :] < n)
        places_at = matrices_at + (first + rows[:, None]) * n + cols[None, :]
        tl.store(places_at, tl.load(places_at, inside) - offsets, inside)
