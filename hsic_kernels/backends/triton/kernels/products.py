"""Tiles of inner products of centred rows, on tensor cores.

In float16, a·b = high·high + high·low + low·high from the packed rows. In float64, the rows are
read from the input itself.
"""

import triton
import triton.language as tl

from hsic_kernels.backends.triton.kernels.arguments import (
    COLUMN_PAD,
    LINEAR,
    Member,
    halves_of,
    load_rows,
)

# Every kernel has long since vanished at a row with this unit, and its norm does not overflow.
_LARGEST_UNIT = tl.constexpr(2.0**34)
_RUN = tl.constexpr(1024)  # Columns that are added in float32, for a result in float64.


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
def units_of(x: Member, rows: tl.tensor, scale: tl.tensor) -> tl.tensor:
    """Of packed rows times `scale`, in its type."""
    units = tl.load(x.units_at + rows).to(scale.dtype) * scale
    if scale.dtype == tl.float32:
        # A row beyond the limit is drawn in. Two such may look near, and get measured directly.
        units = tl.where((units > _LARGEST_UNIT) & (x.kind != LINEAR), _LARGEST_UNIT, units)
    return units


@triton.jit
def split_product(
    a_high: tl.tensor, a_low: tl.tensor, b_high: tl.tensor, b_low: tl.tensor
) -> tl.tensor:
    """Tensor cores truncate their sums, an error that grows with each step and never averages out.
    So the small terms go first, and the caller adds these short sums outside of them."""
    return tl.dot(a_high, b_high, tl.dot(a_high, b_low, tl.dot(a_low, b_high)))


@triton.jit
def centred_rows(x: Member, rows: tl.tensor, columns: tl.tensor) -> tl.tensor:
    """In float64, with zeros beyond the input."""
    centre = tl.load(x.centre_at + columns, columns < x.d, other=0)
    centred = tl.where(rows < x.n, load_rows(x, rows, columns, True) - centre, 0)
    if x.data_at.dtype.element_ty.primitive_bitwidth == 16:
        # Triton cannot compile a float64 product that it can trace back to 16-bit loads. It does
        # not look behind a sum, even one of a single term.
        centred = tl.sum(centred[:, :, None], 2)
    return centred


@triton.jit
def _of_halves(
    x: Member, top: tl.tensor, left: tl.tensor, begin: tl.tensor, end: tl.tensor, S: tl.constexpr
) -> tl.tensor:
    total = tl.zeros([S.rows, S.cols], tl.float32)
    for start in range(begin, end, S.depth):
        a_high, a_low = load_halves(x, top, start, S.rows, S.depth, S.halves)
        b_high, b_low = load_halves(x, left, start, S.cols, S.depth, S.halves)
        if S.halves == 2:
            total += split_product(a_high, a_low, tl.trans(b_high), tl.trans(b_low))
        else:
            total = tl.dot(a_high, tl.trans(b_high), total)
    return total


@triton.jit
def inner_products(
    x: Member, top: tl.tensor, left: tl.tensor, scale: tl.tensor, S: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Of the centred rows times `scale`, in its type. Also the squared norms of the tile's rows,
    and of its columns."""
    rows, cols = top + tl.arange(0, S.rows), left + tl.arange(0, S.cols)
    total = tl.zeros([S.rows, S.cols], scale.dtype)
    if S.halves == 0:
        a_squares = tl.zeros([S.rows, S.depth], tl.float64)
        b_squares = tl.zeros([S.cols, S.depth], tl.float64)
        for start in range(0, x.d, S.depth):
            columns = start + tl.arange(0, S.depth)[None, :]
            a = centred_rows(x, rows[:, None], columns) * scale
            b = centred_rows(x, cols[:, None], columns) * scale
            a_squares += a * a
            b_squares += b * b
            total = tl.dot(a, tl.trans(b), total, out_dtype=tl.float64)
        row_norms, col_norms = tl.sum(a_squares, 1), tl.sum(b_squares, 1)
    else:
        if scale.dtype == tl.float32:
            total = _of_halves(x, top, left, 0, x.width, S)
        else:
            for begin in tl.range(0, x.width, _RUN, disable_licm=True):
                total += _of_halves(x, top, left, begin, tl.minimum(begin + _RUN, x.width), S)
        row_units, col_units = units_of(x, rows, scale), units_of(x, cols, scale)
        total = total * row_units[:, None] * col_units[None, :]
        row_norms = tl.load(x.squares_at + rows) * row_units * row_units
        col_norms = tl.load(x.squares_at + cols) * col_units * col_units
    return total, row_norms, col_norms
