"""HSIC = scale (sum of K∘L - 2 row k·l + total (sum of k)(sum of l)), with row sums k and l.

`sum_tiles` takes one tile of half the matrix from the tensor cores to its sums along rows and
columns. `collect` adds those in a fixed order, and its last program finishes the value. The sums
are float64, so the result is the exact HSIC of the rounded entries. Both are launched again for
float64 entries, and leave at once unless too much cancelled. Unbiased squares take a third pass,
which takes the earlier offsets off each entry.

L may be a mean over classes. HSIC is linear in L, so groups of classes are summed apart. Without
a second input, L is the float64 matrix at `given_at`. For CKA, K∘K and L∘L give terms too.
"""

import triton
import triton.language as tl

from hsic_kernels.backends.triton import layout
from hsic_kernels.backends.triton.kernels import tiles
from hsic_kernels.backends.triton.kernels.arguments import (
    Input,
    kernel,
    member_of,
    own_tasks,
    padded,
)
from hsic_kernels.backends.triton.kernels.finish import (
    COLUMN_K,
    DIAGONAL_K,
    KK,
    KL,
    ROW_K,
    ROW_L,
    SQUARED_KL,
    TOTALS,
    finish,
    finish_cka,
    judge,
)
from hsic_kernels.backends.triton.kernels.pairs import values

_FIELDS = tl.constexpr(layout.TILE_FIELDS)
# Each output has a count of the programs that are done, and a flag that doubts its value. Outputs
# that meet one mean over classes share the first one's flag.
_FLAGS = tl.constexpr(layout.FLAGS)
_COLLECTED, _DOUBTED = (tl.constexpr(place) for place in range(layout.FLAGS))


@triton.jit
def _is_needed(
    flags_at: tl.tensor,
    needs_float64_at: tl.tensor,
    output: tl.tensor,
    gated: tl.tensor,
    S: tl.constexpr,
) -> tl.tensor:
    """A pass that is `gated` follows one in float32, and does only what that left in doubt."""
    needed = True
    if S.halves == 0:
        doubted = tl.load(flags_at + output * _FLAGS + _DOUBTED, gated != 0, 1)
        needed = (doubted != 0) | (tl.load(needs_float64_at) != 0)
    return needed


@triton.jit
def _mean_values(
    y: Input,
    classes: tl.tensor,
    group: tl.tensor,
    groups: tl.tensor,
    n: tl.tensor,
    top: tl.tensor,
    left: tl.tensor,
    S: tl.constexpr,
) -> tl.tensor:
    """A group's part of the mean over the classes, times the number of groups."""
    total = tl.zeros([S.rows, S.cols], tl.float64)
    for index in tl.range(group, classes, groups, disable_licm=True):
        total += values(member_of(y, index, n), top, left, S).to(tl.float64)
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
def _sum_lines(
    tile: tl.tensor,
    to_at: tl.tensor,
    top: tl.tensor,
    left: tl.tensor,
    n: tl.tensor,
    mirrored: tl.tensor,
    CKA: tl.constexpr,
    S: tl.constexpr,
) -> tl.tensor:
    """Stores the sums of the tile's rows, of its columns and of its rows' squares, and returns it
    in float64. All are without its margin and diagonal. A tile with no mirror image has no use for
    column sums, and puts its diagonal in their place."""
    tile, stride = tiles.clear_margin(tile, top, left, n, S), n.to(tl.int64)
    rows, cols = tl.arange(0, S.rows), tl.arange(0, S.cols)
    cols_at = to_at + stride * (COLUMN_K - ROW_K) + left + cols
    if not mirrored:
        diagonal = tiles.diagonal(top, left, S)
        tl.store(cols_at, tl.sum(tl.where(diagonal, tile, 0), 0), cols < n - left)
        tile = tl.where(diagonal, 0, tile)
    if CKA:
        tile = tile.to(tl.float64)  # Otherwise they only serve to judge.
    squares = tl.sum(tile * tile, 1) * tl.where(mirrored, 2, 1)
    tl.store(to_at + stride * (KK - ROW_K) + top + rows, squares, rows < n - top)
    tile = tile.to(tl.float64)
    tl.store(to_at + top + rows, tl.sum(tile, 1), rows < n - top)
    tl.store(cols_at, tl.sum(tile, 0), (cols < n - left) & mirrored)
    return tile


@triton.jit
def _store_sums(
    k: tl.tensor,
    m: tl.tensor,
    to_at: tl.tensor,
    top: tl.tensor,
    left: tl.tensor,
    n: tl.tensor,
    mirrored: tl.tensor,
    CKA: tl.constexpr,
    S: tl.constexpr,
) -> None:
    stride = n.to(tl.int64)
    rows = tl.arange(0, S.rows)
    k = _sum_lines(k, to_at + stride * ROW_K, top, left, n, mirrored, CKA, S)
    products = k * _sum_lines(m, to_at + stride * ROW_L, top, left, n, mirrored, CKA, S)
    rows_at, down, copies = to_at + top + rows, rows < n - top, tl.where(mirrored, 2, 1)
    tl.store(rows_at + stride * KL, tl.sum(products, 1) * copies, down)
    tl.store(rows_at + stride * SQUARED_KL, tl.sum(products * products, 1) * copies, down)


@kernel
def sum_tiles(
    x: Input,
    y: Input,
    given_at: tl.tensor,
    sums_at: tl.tensor,  # (outputs, groups, shifts, fields, n)
    means_at: tl.tensor,  # (groups, padded(n), padded(n)), written if `keep`.
    flags_at: tl.tensor,
    needs_float64_at: tl.tensor,
    offsets_at: tl.tensor,
    n: tl.int32,
    outputs: tl.int32,
    shares: tl.int32,  # Of the outputs. One program's outputs all meet the same L.
    classes: tl.int32,
    groups: tl.int32,
    first_shift: tl.int32,
    shifts: tl.int32,
    keep: tl.int32,
    gated: tl.int32,
    turn: tl.int32,  # Of the passes in float64.
    AVERAGE: tl.constexpr,
    CKA: tl.constexpr,
    S: tl.constexpr,
) -> None:
    TYPE: tl.constexpr = tl.float32 if S.halves > 0 else tl.float64
    strips = tl.cdiv(n, S.rows)
    beyond, jump = own_tasks(shares * groups * strips * shifts, S)
    for ahead in tl.range(0, beyond, jump, disable_licm=True):
        task = tl.program_id(0) + ahead
        # Neighbouring programs read the same rows, and find them in the cache.
        shift, strip = task % shifts, task // shifts % strips
        group, share = task // shifts // strips % groups, task // shifts // strips // groups
        other, mirrored = tiles.partner(strip, first_shift + shift, strips)
        top, left, stride = strip * S.rows, other * S.cols, n.to(tl.int64)
        if _is_needed(flags_at, needs_float64_at, 0 if AVERAGE else share, gated, S):
            if AVERAGE:
                m = _mean_values(y, classes, group, groups, n, top, left, S).to(TYPE)
                # The means are kept in the type that the backward pass will take.
                in_its_type = (tl.load(needs_float64_at) != 0) == (S.halves == 0)
                if (keep != 0) & (share == 0) & in_its_type:
                    side = padded(n)  # The means fit the budget, so their offsets fit 32 bits.
                    mean_at, inside = (
                        means_at + group * side * side,
                        tiles.inside(top, left, side, S),
                    )
                    tl.store(mean_at + tiles.places(top, left, side, 1, S), m, inside)
                    tl.store(mean_at + tiles.places(top, left, 1, side, S), m, inside & mirrored)
            elif y is None:
                m = _given_values(given_at, n, top, left, S).to(TYPE)
            else:
                m = values(member_of(y, share, n), top, left, S)
            if CKA and S.halves == 0:
                earlier_at, known = offsets_at + share * stride * 2, tl.where(turn > 0, n, 0)
                m -= _both_offsets(earlier_at + stride, top, left, known, S)

            end, step = (outputs, shares) if AVERAGE else (share + 1, 1)
            for output in tl.range(share, end, step, disable_licm=True):
                k = values(member_of(x, output, n), top, left, S)
                if CKA and S.halves == 0:
                    k -= _both_offsets(earlier_at, top, left, known, S)
                to_at = sums_at + ((output * groups + group) * shifts + shift) * stride * _FIELDS
                _store_sums(k, m, to_at, top, left, n, mirrored, CKA, S)
                if (strip == 0) & (shift == 0) & (group == 0) & (gated == 0):
                    tl.store(flags_at + output * _FLAGS + tl.arange(0, _FLAGS), 0)


@triton.jit
def _add_parts(
    sums_at: tl.tensor,
    totals_at: tl.tensor,
    top: tl.tensor,
    n: tl.tensor,
    groups: tl.tensor,
    first_shift: tl.tensor,
    shifts: tl.tensor,
    S: tl.constexpr,
) -> None:
    """Adds one output's sums of tiles to its totals, for a strip of rows."""
    stride, parts = n.to(tl.int64), groups * shifts
    rows, fields = top + tl.arange(0, S.rows), tl.arange(0, 8)[:, None]
    inside = (fields < _FIELDS) & (rows[None, :] < n)
    sums_at += fields * stride + rows[None, :]
    sums = tl.zeros([S.step, 8, S.rows], tl.float64)
    diagonals = tl.zeros([S.step, 8, S.rows], tl.float64)
    for start in range(0, parts, S.step):
        part = start + tl.arange(0, S.step)[:, None, None]
        found = tl.load(sums_at + part * stride * _FIELDS, inside & (part < parts), other=0)
        is_diagonal = (first_shift + part % shifts == 0) & (fields >= COLUMN_K)
        sums += tl.where(is_diagonal, 0, found)
        diagonals += tl.where(is_diagonal, found, 0)

    to_at = totals_at + fields * stride + rows[None, :]
    before = tl.load(to_at, inside & (first_shift != 0), other=0)
    tl.store(to_at, before + tl.sum(sums, 0) / groups, inside)
    wanted = inside & (fields >= COLUMN_K) & (first_shift == 0)
    tl.store(to_at + stride * (DIAGONAL_K - COLUMN_K), tl.sum(diagonals, 0) / groups, wanted)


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
    gated: tl.int32,
    turn: tl.int32,
    turns: tl.int32,
    averages: tl.int32,
    differentiated: tl.int32,  # Whether a backward pass may follow.
    all_or_none: tl.int32,  # Whether a doubted value takes the gradients to float64 with it.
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
    output, top = tl.program_id(0) // strips, tl.program_id(0) % strips * S.rows
    flagged = tl.where(averages != 0, 0, output)
    if _is_needed(flags_at, needs_float64_at, flagged, gated, S):
        sums_at += output * stride * groups * shifts * _FIELDS
        totals_at += output * stride * TOTALS
        _add_parts(sums_at, totals_at, top, n, groups, first_shift, shifts, S)
        if finishes != 0:  # noqa: SIM102  Triton's `and` would count the program regardless.
            if tiles.is_last(flags_at + output * _FLAGS + _COLLECTED, strips):
                offsets_at += output * stride * 2
                terms_at += output * 3
                # Offsets must centre the very tiles of the backward pass, or of the second turn.
                is_read = (S.halves > 0) | (turns > 1) | (tl.load(needs_float64_at) != 0)
                kept = is_read & (turn == 0)
                cross = finish(
                    totals_at, terms_at, offsets_at, kept, n, diagonal, row, total, scale, S
                )
                value = cross
                if CKA:
                    value = finish_cka(
                        totals_at, terms_at, cross, turn, turns, n, diagonal, row, total, scale, S
                    )
                tl.store(values_at + output, value)
                if S.halves > 0:
                    value_holds, gradients_hold = judge(
                        totals_at,
                        cross,
                        n,
                        diagonal,
                        row,
                        total,
                        scale,
                        roughness_x,
                        roughness_y,
                        CKA,
                        S,
                    )
                    tl.store(flags_at + flagged * _FLAGS + _DOUBTED, 1, not value_holds)
                    tl.store(needs_float64_at, 1, (not value_holds) & (all_or_none != 0))
                    tl.store(needs_float64_at, 1, (not gradients_hold) & (differentiated != 0))
