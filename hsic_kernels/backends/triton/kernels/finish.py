"""From one output's sums along each row to its value, its offsets, and whether to trust them."""

from functools import update_wrapper
from types import FunctionType

import triton
import triton.language as tl

from hsic_kernels.backends.triton import layout
from hsic_kernels.backends.triton.kernels.arguments import kernel
from hsic_kernels.core import accuracy
from hsic_kernels.core.accuracy import Limits, Moments
from hsic_kernels.core.estimators import NOTHING_LEFT

# The fields of the totals. A row's sum is its ROW plus its COLUMN, and leaves out the DIAGONAL.
ROW_K, ROW_L, KL, KK, LL, SQUARED_KL, COLUMN_K, COLUMN_L, DIAGONAL_K, DIAGONAL_L = (
    tl.constexpr(field) for field in range(layout.TOTAL_FIELDS)
)
TOTALS = tl.constexpr(layout.TOTAL_FIELDS)
_NOTHING_LEFT = tl.constexpr(NOTHING_LEFT)
# Two halves are as good as float32.
_ONE_HALF, _TWO_HALVES = (
    tl.constexpr(tuple(accuracy.FLOAT16)),
    tl.constexpr(tuple(accuracy.FLOAT32)),
)
# Among a function's globals, the interpreter has to find Triton's language, and the compiler types
# that it knows.
_rule = FunctionType(accuracy.judge.__code__, vars(accuracy) | {"tl": tl, "Any": tl.tensor})
_rule = triton.jit(update_wrapper(_rule, accuracy.judge))


@triton.jit
def _field(totals_at: tl.tensor, field: tl.constexpr, rows: tl.tensor, n: tl.tensor) -> tl.tensor:
    places_at = totals_at + n.to(tl.int64) * field + rows
    return tl.load(places_at, rows < n, other=0, cache_modifier=".cg")


@triton.jit
def _sums(
    totals_at: tl.tensor, side: tl.constexpr, rows: tl.tensor, n: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """The row sums of K or L, and its diagonal."""
    sums = _field(totals_at, ROW_K + side, rows, n) + _field(totals_at, COLUMN_K + side, rows, n)
    return sums, _field(totals_at, DIAGONAL_K + side, rows, n)


@triton.jit
def _estimate(
    totals_at: tl.tensor,
    A: tl.constexpr,
    B: tl.constexpr,
    n: tl.tensor,
    diagonal: tl.tensor,
    row: tl.tensor,
    total: tl.tensor,
    S: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """The sum of the products of sides A and B, after and before centring, and the sum of each."""
    products = tl.zeros([S.chunk], tl.float64)
    crossed, a_total, b_total = products, products, products
    for start in range(0, n, S.chunk):
        rows = start + tl.arange(0, S.chunk)
        a, a_own = _sums(totals_at, A, rows, n)
        b, b_own = _sums(totals_at, B, rows, n)
        a, b = a + a_own * diagonal, b + b_own * diagonal
        products += _field(totals_at, KK + A if A == B else KL, rows, n) + a_own * b_own * diagonal
        crossed += a * b
        a_total += a
        b_total += b
    before, a_sum, b_sum = tl.sum(products), tl.sum(a_total), tl.sum(b_total)
    return before - tl.sum(crossed) * row * 2 + a_sum * b_sum * total, before, a_sum, b_sum


@triton.jit
def finish(
    totals_at: tl.tensor,
    terms_at: tl.tensor,
    offsets_at: tl.tensor,
    wanted: tl.tensor,
    n: tl.tensor,
    diagonal: tl.tensor,
    row: tl.tensor,
    total: tl.tensor,
    scale: tl.tensor,
    S: tl.constexpr,
) -> tl.tensor:
    """Writes HSIC, which it returns, and Estimator.offsets if they are `wanted`."""
    estimate, _, k_sum, l_sum = _estimate(totals_at, 0, 1, n, diagonal, row, total, S)
    tl.store(terms_at, estimate * scale)
    for start in range(0, n, S.chunk):
        rows = start + tl.arange(0, S.chunk)
        for side in tl.static_range(2):
            sums, own = _sums(totals_at, side, rows, n)
            offsets = (sums + own * diagonal) * row - (l_sum if side else k_sum) * total / 2
            tl.store(offsets_at + n.to(tl.int64) * side + rows, offsets, (rows < n) & wanted)
    return estimate * scale


@triton.jit
def _square(
    totals_at: tl.tensor,
    terms_at: tl.tensor,
    SIDE: tl.constexpr,
    turn: tl.tensor,
    turns: tl.tensor,
    n: tl.tensor,
    diagonal: tl.tensor,
    row: tl.tensor,
    total: tl.tensor,
    scale: tl.tensor,
    S: tl.constexpr,
) -> tl.tensor:
    """Writes and returns HSIC of one side with itself. The first of two passes leaves in its place,
    for the second, the least that is more than rounding."""
    after, before, _, _ = _estimate(totals_at, SIDE, SIDE, n, diagonal, row, total, S)
    least = tl.load(terms_at + 1 + SIDE, turn > 0, other=0)
    square = tl.where(after * scale < least, 0, after * scale)
    tl.debug_barrier()  # Every thread has read what one of them now overwrites.
    tl.store(
        terms_at + 1 + SIDE, tl.where(turn + 1 < turns, before * scale * _NOTHING_LEFT, square)
    )
    return square


@triton.jit
def _cross_slope(square_x: tl.tensor, square_y: tl.tensor) -> tl.tensor:
    """The derivative of CKA by HSIC of x with y. Where a square is 0, so is that."""
    empty = (square_x == 0) | (square_y == 0)
    return tl.where(empty, 0, 1 / (tl.sqrt(square_x) * tl.sqrt(square_y)))


@triton.jit
def finish_cka(
    totals_at: tl.tensor,
    terms_at: tl.tensor,
    cross: tl.tensor,
    turn: tl.tensor,
    turns: tl.tensor,
    n: tl.tensor,
    diagonal: tl.tensor,
    row: tl.tensor,
    total: tl.tensor,
    scale: tl.tensor,
    S: tl.constexpr,
) -> tl.tensor:
    """Writes the other two terms, and returns CKA, as estimators.alignment does."""
    square_x = _square(totals_at, terms_at, 0, turn, turns, n, diagonal, row, total, scale, S)
    square_y = _square(totals_at, terms_at, 1, turn, turns, n, diagonal, row, total, scale, S)
    value = cross * _cross_slope(square_x, square_y)
    return tl.where(value > 1, 1, tl.where(value < -1, -1, value))


@kernel
def weigh_terms(
    grad_output_at: tl.tensor, terms_at: tl.tensor, weights_at: tl.tensor, S: tl.constexpr
) -> None:
    """The derivatives of the loss by one output's three terms, as estimators.alignment_slopes."""
    output, which = tl.program_id(0).to(tl.int64), tl.arange(0, 4)
    terms_at += 3 * output
    slope = _cross_slope(tl.load(terms_at + 1), tl.load(terms_at + 2))
    terms = tl.load(terms_at + which, which < 3, other=1)
    by_squares = tl.load(terms_at) * slope / tl.where(terms == 0, 1, terms) / -2
    slopes = tl.where(which == 0, slope, by_squares)
    tl.store(weights_at + 3 * output + which, slopes * tl.load(grad_output_at + output), which < 3)


@triton.jit
def judge(
    totals_at: tl.tensor,
    cross: tl.tensor,
    n: tl.tensor,
    diagonal: tl.tensor,
    row: tl.tensor,
    total: tl.tensor,
    scale: tl.tensor,
    roughness_x: tl.tensor,
    roughness_y: tl.tensor,
    CKA: tl.constexpr,
    S: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Whether the value and the gradients meet the contract, by accuracy.judge."""
    size, rows = tl.abs(cross), n.to(tl.float64)
    if diagonal == 0:
        biased = _estimate(totals_at, 0, 1, n, 1, 1 / rows, 1 / rows / rows, S)[0]
        size = tl.maximum(size, biased / (rows - 1) / (rows - 1))
    centred_x, whole_x, _, _ = _estimate(totals_at, 0, 0, n, diagonal, row, total, S)
    centred_y, whole_y, _, _ = _estimate(totals_at, 1, 1, n, diagonal, row, total, S)
    squared = tl.zeros([S.chunk], tl.float64)
    for start in range(0, n, S.chunk):
        some = start + tl.arange(0, S.chunk)
        own = _field(totals_at, DIAGONAL_K, some, n) * _field(totals_at, DIAGONAL_L, some, n)
        squared += _field(totals_at, SQUARED_KL, some, n) + own * own * diagonal
    L: tl.constexpr = _TWO_HALVES if S.halves == 2 else _ONE_HALF
    value_holds, gradients_hold = _rule(
        Moments(
            rows,
            size,
            cross,
            centred_x * scale,
            centred_y * scale,
            whole_x * scale,
            whole_y * scale,
            tl.sum(squared) * scale * scale,
            roughness_x,
            roughness_y,
        ),
        Limits(L[0], L[1], L[2], L[3], L[4], L[5]),
        CKA,
    )
    return value_holds, gradients_hold
