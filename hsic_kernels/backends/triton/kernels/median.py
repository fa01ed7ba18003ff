"""The median rule, in float64 by direct differences, so that it finds the very pair.

`measure` lists the squared distances above the diagonal, with zeros as infinity. PyTorch sorts the
list. Each program of `select` then finds the median and its ties there by bisection, and adds up
dsigma/dx_i = sum over tied j of (x_i - x_j) / (ties sigma) for a strip of rows.
"""

import triton
import triton.language as tl

from hsic_kernels.backends.triton.kernels import exact, tiles
from hsic_kernels.backends.triton.kernels.arguments import Input, kernel, member_of
from hsic_kernels.core import accuracy, bandwidth

_TIE, _ROWS_PER_TIE = tl.constexpr(bandwidth.TIE), tl.constexpr(accuracy.ROWS_PER_TIE)


@triton.jit
def _places(rows: tl.tensor, cols: tl.tensor, n: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Where the pairs are in the list, and which of them exist."""
    i, j = tl.minimum(rows[:, None], cols[None, :]), tl.maximum(rows[:, None], cols[None, :])
    return j * (j - 1) // 2 + i, (i < j) & (j < n)


@kernel
def measure(
    x: Input,
    distances_at: tl.tensor,
    needs_float64_at: tl.tensor,
    clears: tl.int32,  # Whether to clear that flag, as the first launch of a pass does.
    first: tl.int32,  # The member that the list starts with.
    n: tl.int32,
    S: tl.constexpr,
) -> None:
    program = tl.program_id(0)
    tl.store(needs_float64_at, 0, (program == 0) & (clears != 0))
    strips, across = tl.cdiv(n, S.rows), tl.cdiv(n, S.cols)
    top, left = program // across % strips * S.rows, program % across * S.cols
    if top < left + S.cols:
        member = program // across // strips
        own = member_of(x, first + member, n, 0)
        rows, cols = top + tl.arange(0, S.rows), left + tl.arange(0, S.cols)
        tile = exact.distances(own, top, left, tl.full([], 1, tl.float64), S)
        places, exist = _places(rows, cols, n)
        list_at = distances_at + member.to(tl.int64) * (n * (n - 1) // 2)
        # NaN goes in as -1, because where a sort puts it may depend on its sign bit.
        tile = tl.where(tile == tile, tl.where(tile == 0, float("inf"), tile), -1)
        tl.store(list_at + places, tile, exist & (rows[:, None] < cols[None, :]))


@triton.jit
def _count_up_to(sorted_at: tl.tensor, length: tl.tensor, limit: tl.tensor) -> tl.tensor:
    low, high = length * 0, length
    while low < high:
        middle = (low + high) // 2
        within = tl.load(sorted_at + middle) <= limit
        low, high = tl.where(within, middle + 1, low), tl.where(within, high, middle)
    return low


@kernel
def select(
    x: Input,
    distances_at: tl.tensor,
    sorted_at: tl.tensor,
    slopes_at: tl.tensor,
    needs_float64_at: tl.tensor,
    first: tl.int32,
    n: tl.int32,
    strips: tl.int32,  # 0 if no slopes are wanted. Each member then has one program.
    S: tl.constexpr,
) -> None:
    program, programs, length = tl.program_id(0), tl.maximum(strips, 1), n * (n - 1) // 2
    member, strip = (program // programs).to(tl.int64), program % programs
    distances_at += member * length
    sorted_at += member * length
    found = _count_up_to(sorted_at, length, tl.full([], 1.7976931348623157e308, tl.float64))
    middle = tl.load(sorted_at + (found - 1) // 2, found > 0, other=1)
    sigma = tl.where(tl.load(sorted_at) < 0, float("nan"), tl.sqrt(middle))
    member += first
    tl.store(x.sigma_at + member, sigma, strip == 0)

    if strips > 0:
        below, above = middle - middle * _TIE, middle + middle * _TIE
        ties = _count_up_to(sorted_at, length, above) - _count_up_to(sorted_at, length, below)
        tl.store(needs_float64_at, 1, (ties * _ROWS_PER_TIE >= n) & (found > 0))
        own, top = member_of(x, member, n, 0), strip * S.rows
        to_at = slopes_at + (member * n + top) * own.d
        tiles.clear_strip(to_at, n - top, own.d, S)
        for left in range(0, n, S.cols):
            places, exist = _places(top + tl.arange(0, S.rows), left + tl.arange(0, S.cols), n)
            tile = tl.load(distances_at + places, exist, other=-1)
            tied = ((tile > below) & (tile <= above)).to(tl.int32)
            if tl.max(tied) != 0:
                w = tied.to(tl.float64) / ties
                exact.pull(own, w, top, left, -1 / sigma, False, 0, to_at, S)
