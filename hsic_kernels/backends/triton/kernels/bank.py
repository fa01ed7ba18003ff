"""First-in-first-out queues, one for each class, whose fixed-point sum is kept current.

`screen` drops rows that are not finite, and `place` gives the others their slots. In
`replace_terms` a program takes one replaced row and a strip of the other slots of its class: one
pass takes the old row's terms out of the sum and puts the new row's in. Programs meet there in
atomic additions of integers, whose order is of no matter. Only then does `write` change the queues.

hsic_kernels/core/fixed_point.py describes the format.
"""

import triton
import triton.language as tl

from hsic_kernels.backends.triton import layout
from hsic_kernels.backends.triton.kernels import tiles
from hsic_kernels.backends.triton.kernels.arguments import FIRST_MIXTURE, LINEAR, kernel, widen
from hsic_kernels.backends.triton.kernels.functions import cut_off, radial
from hsic_kernels.core import fixed_point, functions

_MOST_SCALES = tl.constexpr(functions.MOST_SCALES)
_DIGIT_BITS = tl.constexpr(fixed_point.DIGIT_BITS)
# The fields of the places, each with an entry for each row. The rows of its class that stay are
# `count` from `start` on in ORDER, and take the slots from `first` on. It has a `rank` among them.
_LABEL, _RANK, _COUNT, _START, _FIRST, _ORDER = (
    tl.constexpr(field) for field in range(layout.PLACE_FIELDS)
)
_SKIPPED, _REFUSED = tl.constexpr(-1), tl.constexpr(-2)  # In place of a label.


@kernel
def screen(
    rows_at: tl.tensor,
    labels_at: tl.tensor,
    places_at: tl.tensor,
    rows: tl.int64,
    classes: tl.int64,
    d: tl.int64,
    S: tl.constexpr,
) -> None:
    own = tl.program_id(0).to(tl.int64) * S.rows + tl.arange(0, S.rows)
    not_finite = tl.zeros([S.rows], tl.int32)
    for start in range(0, d, S.chunk):
        columns = start + tl.arange(0, S.chunk)[None, :]
        inside = (own[:, None] < rows) & (columns < d)
        numbers = widen(tl.load(rows_at + own[:, None] * d + columns, inside, other=0), False)
        not_finite += tl.sum(tl.where(numbers * 0 == 0, 0, 1), 1)
    labels = tl.load(labels_at + own, own < rows, other=0)
    screened = tl.where(not_finite == 0, labels, _SKIPPED)
    screened = tl.where((labels < 0) | (labels >= classes), _REFUSED, screened)
    tl.store(places_at + _LABEL * rows + own, screened, own < rows)


@kernel
def place(
    places_at: tl.tensor, cursor_at: tl.tensor, rows: tl.int64, n: tl.int64, S: tl.constexpr
) -> None:
    """A stable sort by label, in which each row counts those before it."""
    own = tl.program_id(0).to(tl.int64) * S.rows + tl.arange(0, S.rows)
    inside = own < rows
    label = tl.load(places_at + _LABEL * rows + own, inside, other=_SKIPPED)
    lower, same = tl.zeros([S.rows], tl.int64), tl.zeros([S.rows], tl.int64)
    earlier, refused = tl.zeros([S.rows], tl.int64), tl.zeros([S.chunk], tl.int32)
    for start in range(0, rows, S.chunk):
        others = start + tl.arange(0, S.chunk)
        labels = tl.load(places_at + _LABEL * rows + others, others < rows, other=_SKIPPED)
        refused |= (labels == _REFUSED).to(tl.int32)
        alike = labels[None, :] == label[:, None]
        lower += tl.sum(
            ((labels[None, :] >= 0) & (labels[None, :] < label[:, None])).to(tl.int32), 1
        )
        same += tl.sum(alike.to(tl.int32), 1)
        earlier += tl.sum((alike & (others[None, :] < own[:, None])).to(tl.int32), 1)
    valid, lost = (label >= 0) & (tl.max(refused) == 0), tl.maximum(same - n, 0)
    cursor = tl.load(cursor_at + label, valid, other=0)
    tl.store(places_at + _RANK * rows + own, tl.where(valid, earlier - lost, -1), inside)
    tl.store(places_at + _COUNT * rows + own, same - lost, inside)
    tl.store(places_at + _START * rows + own, lower + lost, inside)
    tl.store(places_at + _FIRST * rows + own, (cursor % n + n + lost) % n, inside)
    tl.store(places_at + _ORDER * rows + lower + earlier, own, valid)


@triton.jit
def _power_of_two(exponent: tl.tensor) -> tl.tensor:
    return ((exponent + 1023).to(tl.int64) << 52).to(tl.float64, bitcast=True)


@triton.jit
def _fold(sums: tl.tensor, S: tl.constexpr) -> tl.tensor:
    """Adds along rows two at a time, so that the order does not depend on the compiler's layout."""
    for level in tl.static_range(1, 8):
        if S.chunk >> level > 0:
            sums = tl.sum(tl.reshape(sums, [S.cols, S.chunk >> level, 2]), 2)
    return tl.reshape(sums, [S.cols])


@triton.jit
def _add_terms(
    entries_at: tl.tensor,
    distances: tl.tensor,
    counted: tl.tensor,
    sign: tl.constexpr,
    kind: tl.tensor,
    inverse: tl.tensor,
    digits: tl.tensor,
    lowest: tl.tensor,
    S: tl.constexpr,
) -> None:
    if kind == LINEAR:
        g = distances * 0.5
    else:
        ones = tl.where(kind < FIRST_MIXTURE, 1, _MOST_SCALES).to(tl.float64)
        g = distances * 0 - radial(kind, cut_off(distances * inverse * inverse), ones, S)[0]
    g, ceiling = g * _power_of_two(-lowest), _power_of_two(digits * _DIGIT_BITS)
    g = tl.where(g < ceiling, tl.abs(g), ceiling)
    exponent = (g.to(tl.int64, bitcast=True) >> 52).to(tl.int32) - 1023
    top = tl.minimum(tl.maximum(exponent // _DIGIT_BITS, 1), digits - 1)
    scaled = g * _power_of_two(-top * _DIGIT_BITS)
    high = scaled.to(tl.int64)
    low = ((scaled - high.to(tl.float64)) * (2.0**_DIGIT_BITS)).to(tl.int64)
    tl.atomic_add(entries_at + top, high * sign, counted, sem="relaxed")
    tl.atomic_add(entries_at + top - 1, low * sign, counted, sem="relaxed")


@triton.jit
def _add_squares(
    sums: tl.tensor, own_at: tl.tensor, others: tl.tensor, columns: tl.tensor, d: tl.tensor
) -> tl.tensor:
    gaps = others - widen(tl.load(own_at + columns, columns < d, other=0), True)
    return tl.fma(gaps, gaps, sums)


@kernel
def replace_terms(
    queue_at: tl.tensor,
    gram_sum_at: tl.tensor,
    rows_at: tl.tensor,
    places_at: tl.tensor,
    rows: tl.int64,
    afresh: tl.int32,  # The rows are the whole queue, with no places, and nothing is taken out.
    n: tl.int64,
    d: tl.int64,
    kind: tl.int32,
    inverse: tl.float64,
    digits: tl.int32,
    lowest: tl.int32,
    S: tl.constexpr,
) -> None:
    strips, placed = tl.cdiv(n, S.cols), afresh == 0
    for task in tl.range(tl.program_id(0), rows * strips, tl.num_programs(0), disable_licm=True):
        row, left = task // strips, task % strips * S.cols
        rank = tl.load(places_at + _RANK * rows + row, placed, other=row % n)
        count = tl.load(places_at + _COUNT * rows + row, placed, other=n)
        first = tl.load(places_at + _FIRST * rows + row, placed, other=0)
        slot, slots = (first + rank) % n, left + tl.arange(0, S.cols)
        if (rank >= 0) & ((count < n) | (left < slot)):
            label = tl.load(places_at + _LABEL * rows + row, placed, other=row // n)
            start = tl.load(places_at + _START * rows + row, placed, other=0)
            ranks = slots - first + tl.where(slots < first, n, 0)
            replaced = (ranks < count) & (slots < n)
            sources = tl.load(places_at + _ORDER * rows + start + ranks, replaced & placed, other=0)
            # A pair of two replaced slots belongs to the later one.
            counted = (slots < n) & (~replaced | (slots < slot))
            arrives, class_at = (counted & replaced & placed)[:, None], queue_at + label * n * d
            before = tl.zeros([S.cols, S.chunk], tl.float64)
            after = tl.zeros([S.cols, S.chunk], tl.float64)
            for column in range(0, d, S.chunk):
                columns = column + tl.arange(0, S.chunk)[None, :]
                inside = counted[:, None] & (columns < d)
                old = tl.load(class_at + slots[:, None] * d + columns, inside, other=0)
                new = tl.load(rows_at + sources[:, None] * d + columns, inside & arrives, other=old)
                before = _add_squares(before, class_at + slot * d, widen(old, True), columns, d)
                after = _add_squares(after, rows_at + row * d, widen(new, True), columns, d)
            to_at = gram_sum_at + (slot * n + slots) * digits
            _add_terms(
                to_at, _fold(before, S), counted & placed, -1, kind, inverse, digits, lowest, S
            )
            _add_terms(to_at, _fold(after, S), counted, 1, kind, inverse, digits, lowest, S)


@kernel
def write(
    queue_at: tl.tensor,
    cursor_at: tl.tensor,
    rows_at: tl.tensor,
    places_at: tl.tensor,
    rows: tl.int64,
    n: tl.int64,
    d: tl.int64,
    S: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    rank = tl.load(places_at + _RANK * rows + row)
    if rank >= 0:
        label = tl.load(places_at + _LABEL * rows + row)
        slot = (tl.load(places_at + _FIRST * rows + row) + rank) % n
        for start in range(0, d, S.chunk):
            columns = start + tl.arange(0, S.chunk)
            numbers = tl.load(rows_at + row * d + columns, columns < d)
            tl.store(queue_at + (label * n + slot) * d + columns, numbers, columns < d)
        if rank + 1 == tl.load(places_at + _COUNT * rows + row):
            tl.store(cursor_at + label, (slot + 1) % n)


@kernel
def read(
    gram_sum_at: tl.tensor,
    matrix_at: tl.tensor,
    size: tl.int32,
    n: tl.int64,
    digits: tl.int32,
    factor: tl.float64,
    S: tl.constexpr,
) -> None:
    """The sums for the first `size` slots, times `factor`."""
    strips, stride = tl.cdiv(size, S.rows), n.to(tl.int64)
    top, left = tl.program_id(0) // strips * S.rows, tl.program_id(0) % strips * S.cols
    inside, total = tiles.inside(top, left, size, S), tl.zeros([S.rows, S.cols], tl.float64)
    for step in range(digits):
        digit_at = gram_sum_at + (digits - 1 - step)
        one = tl.load(digit_at + tiles.places(top, left, stride, 1, S) * digits, inside, other=0)
        other = tl.load(digit_at + tiles.places(top, left, 1, stride, S) * digits, inside, other=0)
        total = total * (2.0**_DIGIT_BITS) + (one + other).to(tl.float64)
    total = tl.where(total < _power_of_two(digits * _DIGIT_BITS), total * factor, float("nan"))
    tl.store(matrix_at + tiles.places(top, left, size.to(tl.int64), 1, S), total, inside)
