"""Where tiles lie."""

import triton
import triton.language as tl

from hsic_kernels.backends.triton.kernels.arguments import count


@triton.jit
def ends(span: tl.tuple, n: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """A span is its two ends, through `hide`. None is all n, and takes no registers."""
    if span is None:
        begin, end = 0, n
    else:
        begin, end = count(span[0]), count(span[1])
    return begin, end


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
def clear_strip(to_at: tl.tensor, height: tl.tensor, width: tl.tensor, S: tl.constexpr) -> None:
    """Zeroes the first `height` rows of a strip."""
    tl.debug_barrier()  # Other threads of this program may still read them.
    rows, columns = tl.arange(0, S.rows)[:, None], tl.arange(0, 16)[None, :]
    for start in range(0, width, 16):
        mask = (rows < height) & (columns < width - start)
        tl.store(to_at + start + (rows * width + columns), 0, mask)
