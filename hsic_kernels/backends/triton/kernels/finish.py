"""From one output's sums along each row to its value, its offsets, and whether to trust them."""

import triton
import triton.language as tl

from hsic_kernels.backends.triton import layout

# The fields of the totals. A row's sum is its ROW plus its COLUMN, and leaves out the DIAGONAL.
ROW_K, ROW_L, KL, KK, LL, COLUMN_K, COLUMN_L, DIAGONAL_K, DIAGONAL_L = (
    tl.constexpr(field) for field in range(layout.TOTAL_FIELDS)
)
TOTALS = tl.constexpr(layout.TOTAL_FIELDS)


@triton.jit
def is_last(counter_at: tl.tensor, programs: tl.tensor) -> tl.tensor:
    """True in the one program that arrives last, which then sees what all the others stored."""
    tl.debug_barrier()
    return tl.atomic_add(counter_at, 1, sem="acq_rel", scope="gpu") == programs - 1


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
    n: tl.tensor,
    diagonal: tl.tensor,
    row: tl.tensor,
    total: tl.tensor,
    S: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Estimator.value before its scale, and the sums of all of K and of L."""
    crossed = tl.zeros([S.chunk], tl.float64)
    k_total, l_total = crossed, crossed
    for start in range(0, n, S.chunk):
        rows = start + tl.arange(0, S.chunk)
        k, k_own = _sums(totals_at, 0, rows, n)
        m, m_own = _sums(totals_at, 1, rows, n)
        k, m = k + k_own * diagonal, m + m_own * diagonal
        crossed += _field(totals_at, KL, rows, n) + k_own * m_own * diagonal - k * m * row * 2
        k_total += k
        l_total += m
    k_sum, l_sum = tl.sum(k_total), tl.sum(l_total)
    return tl.sum(crossed) + k_sum * l_sum * total, k_sum, l_sum


@triton.jit
def finish(
    totals_at: tl.tensor,
    offsets_at: tl.tensor,
    wanted: tl.tensor,
    n: tl.tensor,
    diagonal: tl.tensor,
    row: tl.tensor,
    total: tl.tensor,
    scale: tl.tensor,
    S: tl.constexpr,
) -> tl.tensor:
    """Returns the value, and writes Estimator.offsets if they are `wanted`."""
    estimate, k_sum, l_sum = _estimate(totals_at, n, diagonal, row, total, S)
    for start in range(0, n, S.chunk):
        rows = start + tl.arange(0, S.chunk)
        for side in tl.static_range(2):
            sums, own = _sums(totals_at, side, rows, n)
            offsets = (sums + own * diagonal) * row - (l_sum if side else k_sum) * total / 2
            tl.store(offsets_at + n.to(tl.int64) * side + rows, offsets, (rows < n) & wanted)
    return estimate * scale


@triton.jit
def _squares(
    totals_at: tl.tensor,
    side: tl.constexpr,
    n: tl.tensor,
    diagonal: tl.tensor,
    row: tl.tensor,
    total: tl.tensor,
    S: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The sum of the squared entries of K or L, before and after centring."""
    squares = tl.zeros([S.chunk], tl.float64)
    rows_squared, sum_of_rows = squares, squares
    for start in range(0, n, S.chunk):
        rows = start + tl.arange(0, S.chunk)
        sums, own = _sums(totals_at, side, rows, n)
        sums += own * diagonal
        squares += _field(totals_at, KK + side, rows, n) + own * own * diagonal
        rows_squared += sums * sums
        sum_of_rows += sums
    before, entries = tl.sum(squares), tl.sum(sum_of_rows)
    return before, before - tl.sum(rows_squared) * row * 2 + entries * entries * total


@triton.jit
def judge(
    totals_at: tl.tensor,
    value: tl.tensor,
    n: tl.tensor,
    diagonal: tl.tensor,
    row: tl.tensor,
    total: tl.tensor,
    scale: tl.tensor,
    S: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Whether the value and the gradients meet the contract. A NaN passes no limit.

    With two halves, each entry is off by a few parts in 1e7, at random, and the limits are those
    of csrc/cpu/forward.h. One half leaves less room, even under the contract for 16 bits.
    """
    VALUE: tl.constexpr = 6 if S.halves == 2 else 2
    GRADIENT: tl.constexpr = 1000 if S.halves == 2 else 30
    CENTRING: tl.constexpr = 200**2 if S.halves == 2 else 20**2
    size = tl.abs(value)
    if diagonal == 0:
        inverse = 1 / n.to(tl.float64)
        biased = _estimate(totals_at, n, 1, inverse, inverse * inverse, S)[0] * inverse * inverse
        size = tl.maximum(size, biased)
    kk, kk_centred = _squares(totals_at, 0, n, diagonal, row, total, S)
    ll, ll_centred = _squares(totals_at, 1, n, diagonal, row, total, S)
    terms = tl.sqrt(kk) * tl.sqrt(ll) / n * scale
    # Near a zero, a value shrinks as the square of its gradient. And a gradient is made from a
    # centred matrix, of which centring may have left little.
    centring_holds = (kk <= kk_centred * CENTRING) & (ll <= ll_centred * CENTRING)
    finite = kk + ll + size < float("inf")
    return terms <= size * VALUE, (terms <= size * GRADIENT) & centring_holds & finite
