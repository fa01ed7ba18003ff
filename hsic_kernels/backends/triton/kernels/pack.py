"""Packs rows for the tensor cores: (row - centre) / sigma = unit (high + low).

|a|² + |b|² - 2 a·b keeps its digits only if a and b are not much longer than a - b, so a centre is
taken off first. Each row is then scaled by a power of two into float16's range, and split into two
float16 halves that hold 22 bits between them. A program packs one strip of rows in two passes, and
the first program of each member also writes its header.
"""

import triton
import triton.language as tl

from hsic_kernels.backends.triton.kernels.arguments import (
    COLUMN_PAD,
    HEADER,
    LINEAR,
    ROW_PAD,
    Input,
    Member,
    halves_of,
    kernel,
    load_rows,
    member_of,
)
from hsic_kernels.backends.triton.kernels.functions import FAR, radial

# Every kernel has long since vanished at a row with this unit, and its norm does not overflow.
_LARGEST_UNIT = tl.constexpr(2.0**34)


@triton.jit
def _middle(a: tl.tensor, b: tl.tensor, c: tl.tensor) -> tl.tensor:
    return tl.maximum(tl.minimum(a, b), tl.minimum(tl.maximum(a, b), c))


@triton.jit
def _sample(i: tl.tensor, n: tl.tensor, PARTS: tl.constexpr) -> tl.tensor:
    """A row from part i, at an uneven place so that periodic data does not fool the sample."""
    return n.to(tl.int64) * (16 * i + (7 * i * i + 5 * i + 3) % 16) // (16 * PARTS)


@triton.jit
def _third(x: Member, columns: tl.tensor, i: tl.constexpr, EXACT: tl.constexpr) -> tl.tensor:
    a = load_rows(x, _sample(i, x.n, 9), columns, EXACT)
    b = load_rows(x, _sample(i + 3, x.n, 9), columns, EXACT)
    return _middle(a, b, load_rows(x, _sample(i + 6, x.n, 9), columns, EXACT))


@triton.jit
def centre_of(x: Member, columns: tl.tensor, EXACT: tl.constexpr) -> tl.tensor:
    """A median of nine rows. Unlike the mean it needs no pass over the data, wild rows cannot drag
    it away, and constant columns come out as exact zeros."""
    a, b = _third(x, columns, 0, EXACT), _third(x, columns, 1, EXACT)
    centre = _middle(a, b, _third(x, columns, 2, EXACT))
    return tl.where(centre == centre, centre, 0)


@triton.jit
def half_range(largest: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The power of two that takes `largest` to between 2^13 and 2^14, and its inverse."""
    exponent = tl.maximum(largest.to(tl.int32, bitcast=True) >> 23, 14)
    up = ((267 - exponent) << 23).to(tl.float32, bitcast=True)
    return up, ((exponent - 13) << 23).to(tl.float32, bitcast=True)


@triton.jit
def _halved(x: Member, rows: tl.tensor, columns: tl.tensor, shifted: tl.tensor) -> tl.tensor:
    """Half of row - centre, which cannot overflow."""
    centre = tl.where(shifted, centre_of(x, columns, False), 0)
    halved = (load_rows(x, rows, columns, False) * 0.5 - centre * 0.5).to(tl.float32)
    return tl.where(rows < x.n, halved, 0)


@triton.jit
def _write_record(x: Member, top: tl.tensor, shifted: tl.tensor, S: tl.constexpr) -> None:
    rows = top + tl.arange(0, S.rows)
    inside = rows < x.n
    largest = tl.zeros([S.rows], tl.float32)
    for start in range(0, x.width, S.chunk):
        halved = _halved(x, rows[:, None], start + tl.arange(0, S.chunk)[None, :], shifted)
        largest = tl.maximum(largest, tl.max(tl.abs(halved), 1))
    up, down = half_range(largest)

    squares = tl.zeros([S.rows], tl.float64)
    for start in range(0, x.width, S.chunk):
        columns = start + tl.arange(0, S.chunk)[None, :]
        scaled = _halved(x, rows[:, None], columns, shifted) * up[:, None]
        high_at, mask = halves_of(x, top, start, S.rows, S.chunk, S.halves)
        high = scaled.to(tl.float16)
        tl.store(high_at, high, mask)
        packed = high.to(tl.float32)
        if S.halves == 2:
            low = (scaled - packed).to(tl.float16)
            tl.store(high_at + COLUMN_PAD, low, mask)
            packed += low.to(tl.float32)
        squares += tl.sum(packed * packed, 1).to(tl.float64)

    # A row beyond the limit is drawn in. Two such rows may look close, and get measured directly.
    units = down.to(tl.float64) * 2 * x.inverse
    units = tl.where((units > _LARGEST_UNIT) & (x.kind != LINEAR), _LARGEST_UNIT, units)
    units = units.to(tl.float32)
    tl.store(x.units_at + rows, units, inside)
    tl.store(x.norms_at + rows, squares * units.to(tl.float64) * units.to(tl.float64), inside)


@triton.jit
def _write_header(x: Member, centred: tl.tensor, S: tl.constexpr) -> None:
    """Centring removes any constant. Taking a typical value off first, and 1 before that where the
    kernel is near 1, leaves the digits that centring would otherwise cancel."""
    parts = tl.arange(0, 16)
    rows, others = _sample(parts, x.n, 16)[:, None], _sample((parts + 7) % 16, x.n, 16)[:, None]
    s = tl.zeros([16], tl.float64)
    for start in range(0, x.d, S.chunk):
        columns = start + tl.arange(0, S.chunk)[None, :]
        gaps = (load_rows(x, rows, columns, True) - load_rows(x, others, columns, True)) * x.inverse
        s += tl.sum(gaps * gaps, 1)
    s = tl.where(s < FAR, s, FAR).to(tl.float32)
    smaller = tl.sum((s[None, :] < s[:, None]).to(tl.int32), 1)
    median = tl.max(tl.where(smaller < 8, s, 0))
    one = (radial(x.kind, median, 0.0)[0] > 0.5).to(tl.float32)
    places = tl.arange(0, HEADER)
    header = tl.where(places == 0, radial(x.kind, median, one)[0], one)
    tl.store(x.header_at + places, tl.where(centred & (x.kind != LINEAR), header, 0))


@triton.jit
def _pack(
    source: Input,
    sigma: tl.tensor,
    program: tl.tensor,
    strips: tl.tensor,
    n: tl.tensor,
    centred: tl.tensor,
    S: tl.constexpr,
) -> None:
    if sigma > 0:
        # Every program stores the same number, so none has to wait for another.
        tl.store(source.sigma_at, tl.full([], sigma, tl.float64))
    tl.debug_barrier()
    x, strip = member_of(source, program // strips, n, S.halves), program % strips
    if S.halves > 0:
        shifted = (centred != 0) | (x.kind != LINEAR)
        _write_record(x, strip * S.rows, shifted, S)
        if strip == 0:
            margin = n + tl.arange(0, ROW_PAD)
            within = margin < tl.cdiv(n, ROW_PAD) * ROW_PAD
            tl.store(x.norms_at + margin, 0, within)
            tl.store(x.units_at + margin, 0, within)
    if strip == 0:
        _write_header(x, centred != 0, S)


@kernel
def pack(
    first: Input,
    second: Input,
    first_programs: tl.int32,
    strips: tl.int32,
    n: tl.int32,
    centred: tl.int32,  # Otherwise the Gram matrix keeps its constant.
    first_sigma: tl.float64,  # If it is a number, it is stored for the later kernels. Otherwise 0.
    second_sigma: tl.float64,
    needs_float64_at: tl.tensor,
    flag: tl.int32,  # What to store there, unless it is negative.
    S: tl.constexpr,
) -> None:
    program = tl.program_id(0)
    tl.store(needs_float64_at, flag, (program == 0) & (flag >= 0))
    if second is None or program < first_programs:
        _pack(first, first_sigma, program, strips, n, centred, S)
    else:
        _pack(second, second_sigma, program - first_programs, strips, n, centred, S)
