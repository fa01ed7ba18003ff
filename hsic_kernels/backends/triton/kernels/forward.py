"""HSIC = scale (sum of K∘L - 2 row k·l + total (sum of k)(sum of l)), with row sums k and l.

`sum_tiles` takes one tile of half the matrix from the tensor cores to its sums along rows and
columns. `collect` adds those in a fixed order, and its last program finishes the value. The sums
are float64, so the result is the exact HSIC of the rounded entries. If too much of them cancelled,
`sum_exactly` starts again in float64; otherwise its programs leave at once.

L may be a mean over classes. HSIC is linear in L, so groups of classes are summed apart. Without
a second input, L is the float64 matrix at `given_at`. For CKA, K∘K and L∘L give terms too.
"""

import triton
import triton.language as tl

from hsic_kernels.backends.triton import layout
from hsic_kernels.backends.triton.kernels import tiles
from hsic_kernels.backends.triton.kernels.arguments import Input, kernel, member_of, padded
from hsic_kernels.backends.triton.kernels.finish import (
    COLUMN_K,
    COLUMN_L,
    DIAGONAL_K,
    KK,
    KL,
    LL,
    ROW_K,
    ROW_L,
    SQUARED_KL,
    TOTALS,
    finish,
    finish_cka,
    is_last,
    judge,
)
from hsic_kernels.backends.triton.kernels.pairs import values

_FIELDS = tl.constexpr(layout.TILE_FIELDS)
# Each output has these flags. Two count the programs that are done, and one vouches for the value.
_FLAGS = tl.constexpr(layout.FLAGS)
_COLLECTED, _SUMMED, _TRUSTED = (tl.constexpr(place) for place in range(3))


@triton.jit
def _mean_values(
    y: Input,
    first: tl.tensor,
    classes: tl.tensor,
    group: tl.tensor,
    groups: tl.tensor,
    n: tl.tensor,
    top: tl.tensor,
    left: tl.tensor,
    S: tl.constexpr,
) -> tl.tensor:
    """A group's part of the mean over the classes from `first` on, times the number of groups."""
    total = tl.zeros([S.rows, S.cols], tl.float64)
    for index in tl.range(group, classes, groups, disable_licm=True):
        total += values(member_of(y, first + index, n, S.halves), top, left, 1, S).to(tl.float64)
    return total * (groups / classes.to(tl.float64))


@triton.jit
def _given_values(
    given_at: tl.tensor, n: tl.tensor, top: tl.tensor, left: tl.tensor, S: tl.constexpr
) -> tl.tensor:
    places_at = given_at + tiles.places(top, left, n.to(tl.int64), 1, S)
    return tl.load(places_at, tiles.inside(top, left, n, S), other=0)


@triton.jit
def _both_offsets(
    offsets_at: tl.tensor, top: tl.tensor, left: tl.tensor, n: tl.tensor, S: tl.constexpr
) -> tl.tensor:
    rows, cols = top + tl.arange(0, S.rows)[:, None], left + tl.arange(0, S.cols)[None, :]
    return tl.load(offsets_at + rows, rows < n, 0) + tl.load(offsets_at + cols, cols < n, 0)


@triton.jit
def _trim(
    tile: tl.tensor,
    to_at: tl.tensor,
    top: tl.tensor,
    left: tl.tensor,
    n: tl.tensor,
    mirrored: tl.tensor,
    CKA: tl.constexpr,
    S: tl.constexpr,
) -> tl.tensor:
    """Returns the tile without its margin and diagonal, and stores the row sums of its squares.
    A tile with no mirror image has no use for column sums, and puts its diagonal in their place."""
    tile, stride = tiles.clear_margin(tile, top, left, n, S), n.to(tl.int64)
    rows, cols = tl.arange(0, S.rows), tl.arange(0, S.cols)
    if not mirrored:
        diagonal = tiles.diagonal(top, left, S)
        cols_at = to_at + stride * (COLUMN_K - ROW_K) + left + cols
        tl.store(cols_at, tl.sum(tl.where(diagonal, tile, 0), 0), cols < n - left)
        tile = tl.where(diagonal, 0, tile)
    if CKA:
        tile = tile.to(tl.float64)  # Otherwise they only serve to judge.
    squares = tl.sum(tile * tile, 1) * tl.where(mirrored, 2, 1)
    tl.store(to_at + stride * (KK - ROW_K) + top + rows, squares, rows < n - top)
    return tile


@kernel
def sum_tiles(
    x: Input,
    y: Input,
    given_at: tl.tensor,
    sums_at: tl.tensor,  # (outputs, groups, shifts, fields, n)
    means_at: tl.tensor,  # (groups, padded(n), padded(n)), written if `keep`.
    flags_at: tl.tensor,
    n: tl.int32,
    outputs: tl.int32,
    shares: tl.int32,  # Of the outputs. One program's outputs all meet the same L.
    classes: tl.int32,
    groups: tl.int32,
    first_shift: tl.int32,
    shifts: tl.int32,
    keep: tl.int32,
    AVERAGE: tl.constexpr,
    CKA: tl.constexpr,
    S: tl.constexpr,
) -> None:
    # Neighbouring programs read the same rows, and find them in the cache.
    program, strips = tl.program_id(0), tl.cdiv(n, S.rows)
    turn, strip = program % shifts, program // shifts % strips
    group, share = program // shifts // strips % groups, program // shifts // strips // groups
    other, mirrored = tiles.partner(strip, first_shift + turn, strips)
    top, left, stride = strip * S.rows, other * S.cols, n.to(tl.int64)

    if AVERAGE:
        second = _mean_values(y, 0, classes, group, groups, n, top, left, S).to(tl.float32)
        if (keep != 0) & (share == 0):
            side = padded(n)  # The means fit the budget, so their offsets fit 32 bits.
            mean_at, inside = means_at + group * side * side, tiles.inside(top, left, side, S)
            tl.store(mean_at + tiles.places(top, left, side, 1, S), second, inside)
            tl.store(mean_at + tiles.places(top, left, 1, side, S), second, inside & mirrored)
    elif y is None:
        second = _given_values(given_at, n, top, left, S).to(tl.float32)
    else:
        second = values(member_of(y, share, n, S.halves), top, left, 1, S)

    end, step = (outputs, shares) if AVERAGE else (share + 1, 1)
    for output in tl.range(share, end, step, disable_licm=True):
        first = values(member_of(x, output, n, S.halves), top, left, 1, S)
        to_at = sums_at + ((output * groups + group) * shifts + turn) * stride * _FIELDS
        k = _trim(first, to_at + stride * ROW_K, top, left, n, mirrored, CKA, S)
        m = _trim(second, to_at + stride * ROW_L, top, left, n, mirrored, CKA, S)
        k, m = k.to(tl.float64), m.to(tl.float64)
        rows, cols = tl.arange(0, S.rows), tl.arange(0, S.cols)
        rows_at, down = to_at + top + rows, rows < n - top
        cols_at, across = to_at + left + cols, (cols < n - left) & mirrored
        products, copies = k * m, tl.where(mirrored, 2, 1)
        tl.store(rows_at + stride * KL, tl.sum(products, 1) * copies, down)
        tl.store(rows_at + stride * SQUARED_KL, tl.sum(products * products, 1) * copies, down)
        tl.store(rows_at + stride * ROW_K, tl.sum(k, 1), down)
        tl.store(cols_at + stride * COLUMN_K, tl.sum(k, 0), across)
        tl.store(rows_at + stride * ROW_L, tl.sum(m, 1), down)
        tl.store(cols_at + stride * COLUMN_L, tl.sum(m, 0), across)
        if (strip == 0) & (turn == 0) & (group == 0):
            tl.store(flags_at + output * _FLAGS + tl.arange(0, _FLAGS), 0)


@kernel
def collect(
    sums_at: tl.tensor,
    totals_at: tl.tensor,  # (outputs, TOTALS, n)
    flags_at: tl.tensor,
    needs_float64_at: tl.tensor,
    values_at: tl.tensor,
    terms_at: tl.tensor,
    offsets_at: tl.tensor,
    n: tl.int32,
    groups: tl.int32,
    first_shift: tl.int32,
    shifts: tl.int32,
    finishes: tl.int32,  # Whether these are the last shifts of the whole matrix.
    differentiated: tl.int32,  # Whether a backward pass may follow.
    roughness_x: tl.float64,
    roughness_y: tl.float64,
    diagonal: tl.int32,
    row: tl.float64,
    total: tl.float64,
    scale: tl.float64,
    CKA: tl.constexpr,
    S: tl.constexpr,
) -> None:
    strips, stride = tl.cdiv(n, S.rows), n.to(tl.int64)
    output, parts = tl.program_id(0) // strips, groups * shifts
    rows = tl.program_id(0) % strips * S.rows + tl.arange(0, S.rows)
    fields = tl.arange(0, 8)[:, None]
    inside = (fields < _FIELDS) & (rows[None, :] < n)
    sums_at += output * stride * parts * _FIELDS + fields * stride + rows[None, :]
    sums = tl.zeros([S.step, 8, S.rows], tl.float64)
    diagonals = tl.zeros([S.step, 8, S.rows], tl.float64)
    for start in range(0, parts, S.step):
        part = start + tl.arange(0, S.step)[:, None, None]
        found = tl.load(sums_at + part * stride * _FIELDS, inside & (part < parts), other=0)
        is_diagonal = (first_shift + part % shifts == 0) & (fields >= COLUMN_K)
        sums += tl.where(is_diagonal, 0, found)
        diagonals += tl.where(is_diagonal, found, 0)

    totals_at += output * stride * TOTALS
    to_at = totals_at + fields * stride + rows[None, :]
    before = tl.load(to_at, inside & (first_shift != 0), other=0)
    tl.store(to_at, before + tl.sum(sums, 0) / groups, inside)
    wanted = inside & (fields >= COLUMN_K) & (first_shift == 0)
    tl.store(to_at + stride * (DIAGONAL_K - COLUMN_K), tl.sum(diagonals, 0) / groups, wanted)

    flags_at += output * _FLAGS
    if finishes != 0:  # noqa: SIM102  Triton's `and` would count the program regardless.
        if is_last(flags_at + _COLLECTED, strips):
            offsets_at += output * stride * 2
            terms_at += output * 3
            cross = finish(totals_at, terms_at, offsets_at, True, n, diagonal, row, total, scale, S)
            value = cross
            if CKA:
                value = finish_cka(
                    totals_at, terms_at, cross, 0, 1, n, diagonal, row, total, scale, S
                )
            tl.store(values_at + output, value)
            value_holds, gradients_hold = judge(
                totals_at, cross, n, diagonal, row, total, scale, roughness_x, roughness_y, CKA, S
            )
            tl.store(flags_at + _TRUSTED, value_holds.to(tl.int32))
            tl.store(needs_float64_at, 1, mask=(not gradients_hold) & (differentiated != 0))


@kernel
def sum_exactly(
    x: Input,
    y: Input,
    given_at: tl.tensor,
    totals_at: tl.tensor,
    flags_at: tl.tensor,
    needs_float64_at: tl.tensor,
    values_at: tl.tensor,
    terms_at: tl.tensor,
    offsets_at: tl.tensor,
    n: tl.int32,
    begin: tl.int32,  # The range of columns that is summed.
    end: tl.int32,
    outputs: tl.int32,
    classes: tl.int32,  # 0 unless L is a mean.
    turn: tl.int32,  # Unbiased squares take two, and the second centres with the first's offsets.
    turns: tl.int32,  # With none, it writes the totals and does not finish them.
    diagonal: tl.int32,
    row: tl.float64,
    total: tl.float64,
    scale: tl.float64,
    CKA: tl.constexpr,
    S: tl.constexpr,
) -> None:
    strips, stride = tl.cdiv(n, S.rows), n.to(tl.int64)
    # Offsets must centre the very tiles that the backward pass will compute.
    everything = tl.load(needs_float64_at).to(tl.int32) != 0
    for task in tl.range(tl.program_id(0), outputs * strips, tl.num_programs(0), disable_licm=True):
        output = task // strips
        if everything | (tl.load(flags_at + output * _FLAGS + _TRUSTED) == 0):
            top, to_at = task % strips * S.rows, offsets_at + output * stride * 2
            first, count = tl.where(classes == 0, output, 0), tl.maximum(classes, 1)
            k_sums, l_sums = tl.zeros([S.rows], tl.float64), tl.zeros([S.rows], tl.float64)
            products = tl.zeros([S.rows], tl.float64)
            k_squares, l_squares = products, products
            for left in tl.range(begin, end, S.cols, disable_licm=True):
                counted = ~tiles.diagonal(top, left, S) | (diagonal != 0)
                counted &= tiles.inside(top, left, n, S)
                if y is None:
                    m = _given_values(given_at, n, top, left, S)
                else:
                    m = _mean_values(y, first, count, 0, 1, n, top, left, S)
                k = values(member_of(x, output, n, 0), top, left, 1, S)
                if CKA:
                    k -= _both_offsets(to_at, top, left, tl.where(turn > 0, n, 0), S)
                    m -= _both_offsets(to_at + stride, top, left, tl.where(turn > 0, n, 0), S)
                k, m = tl.where(counted, k, 0), tl.where(counted, m, 0)
                k_sums += tl.sum(k, 1)
                l_sums += tl.sum(m, 1)
                products += tl.sum(k * m, 1)
                if CKA:
                    k_squares += tl.sum(k * k, 1)
                    l_squares += tl.sum(m * m, 1)

            own_at, rows = totals_at + output * stride * TOTALS, top + tl.arange(0, S.rows)
            tl.store(own_at + stride * ROW_K + rows, k_sums, rows < n)
            tl.store(own_at + stride * ROW_L + rows, l_sums, rows < n)
            tl.store(own_at + stride * KL + rows, products, rows < n)
            tl.store(own_at + stride * KK + rows, k_squares, rows < n)
            tl.store(own_at + stride * LL + rows, l_squares, rows < n)
            for field in tl.static_range(SQUARED_KL, TOTALS):
                tl.store(own_at + stride * field + rows, 0, rows < n)
            if is_last(flags_at + output * _FLAGS + _SUMMED, strips * (turn + 1)) & (turns > 0):
                three_at, wanted = terms_at + output * 3, everything & (turn == 0)
                value = finish(own_at, three_at, to_at, wanted, n, 0, row, total, scale, S)
                if CKA:
                    value = finish_cka(
                        own_at, three_at, value, turn, turns, n, 0, row, total, scale, S
                    )
                tl.store(values_at + output, value)
