"""Where tiles lie."""

import triton
import triton.language as tl


@triton.jit
def triangle(strips: tl.tensor) -> tl.tensor:
    return strips * (strips + 1) // 2


@triton.jit
def upper(index: tl.tensor, S: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The top and left of a tile on or above the diagonal. They are numbered down each column."""
    col = tl.sqrt((2 * index).to(tl.float32)).to(tl.int32)  # The column, or one past it.
    col -= (triangle(col) > index).to(tl.int32)
    return (index - triangle(col)) * S.rows, col * S.cols


@triton.jit
def partner(strip: tl.tensor, shift: tl.tensor, strips: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Symmetry without a triangle: strip i meets strip i + shift, wrapped around, for each shift
    up to strips / 2. Returns that strip, and whether the tile stands for its mirror image too."""
    return (strip + shift) % strips, (shift != 0) & (2 * shift != strips)


@triton.jit
def inside(top: tl.tensor, left: tl.tensor, n: tl.tensor, S: tl.constexpr) -> tl.tensor:
    return (tl.arange(0, S.rows)[:, None] < n - top) & (tl.arange(0, S.cols)[None, :] < n - left)


@triton.jit
def diagonal(top: tl.tensor, left: tl.tensor, S: tl.constexpr) -> tl.tensor:
    return tl.arange(0, S.rows)[:, None] + (top - left) == tl.arange(0, S.cols)[None, :]


@triton.jit
def clear_margin(
    tile: tl.tensor, top: tl.tensor, left: tl.tensor, n: tl.tensor, S: tl.constexpr
) -> tl.tensor:
    if (top + S.rows > n) | (left + S.cols > n):
        tile = tl.where(inside(top, left, n, S), tile, 0)
    return tile


@triton.jit
def meets_diagonal(top: tl.tensor, left: tl.tensor, S: tl.constexpr) -> tl.tensor:
    return (top < left + S.cols) & (left < top + S.rows)


@triton.jit
def places(
    top: tl.tensor, left: tl.tensor, down: tl.tensor, across: tl.tensor, S: tl.constexpr
) -> tl.tensor:
    """The tile's offsets in a matrix with these strides."""
    within = tl.arange(0, S.rows)[:, None] * down + tl.arange(0, S.cols)[None, :] * across
    return top * down + left * across + within


@triton.jit
def entries(S: tl.constexpr) -> tl.tensor:
    """The offsets in a tile that lies by itself."""
    return tl.arange(0, S.rows)[:, None] * S.cols + tl.arange(0, S.cols)[None, :]


@triton.jit
def is_last(counter_at: tl.tensor, programs: tl.tensor) -> tl.tensor:
    """True in the one program that arrives last, which then sees what all the others stored. The
    counter starts at 0, and is left so."""
    tl.debug_barrier()
    last = tl.atomic_add(counter_at, 1, sem="acq_rel", scope="gpu") == programs - 1
    tl.store(counter_at, 0, last)
    return last
