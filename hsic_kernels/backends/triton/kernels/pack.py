"""Packs rows for the tensor cores: row - centre = unit (high + low).

|a|² + |b|² - 2 a·b keeps its digits only if a and b are not much longer than a - b, so a centre is
taken off first. Each row is then scaled by a power of two into float16's range, and split into two
float16 halves that hold 22 bits between them. None of that depends on sigma.

A program packs one strip of one slice, in two passes. One more for each slice surveys it, which is
to find its centre and a typical distance. For the backward pass, all slices of a row need the same
unit. That follows from the row's stored norm, which saves the first pass.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from hsic_kernels.backends.triton.kernels import header
from hsic_kernels.backends.triton.kernels.arguments import (
    COLUMN_PAD,
    LINEAR,
    ROW_PAD,
    Input,
    Member,
    count,
    halves_of,
    job_for,
    kernel,
    load_rows,
    slice_of,
    stride,
)
from hsic_kernels.backends.triton.kernels.functions import FAR_IN_FLOAT64

# Where sigma comes from. With SOUGHT, the median rule is to find it among the stored pairs.
NUMBER, TENSOR, SOUGHT = (tl.constexpr(source) for source in range(3))
_LARGEST = tl.constexpr(2.0**127)


class Job(NamedTuple):
    """Its integers have been through `hide`."""

    x: Input
    sigmas_at: Any
    counters_at: Any  # They are set to 0 for kernels/measure.py.
    source: Any
    sigma_stride: Any
    counters: Any  # For each member.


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
def _centre(x: Member, columns: tl.tensor, EXACT: tl.constexpr) -> tl.tensor:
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
    """Half of row - centre, which cannot overflow. It is 0 only where they are equal."""
    centre = tl.where(shifted, _centre(x, columns, False), 0)
    raw = load_rows(x, rows, columns, False)
    halved = raw * 0.5 - centre * 0.5
    return tl.where(rows < x.n, tl.where(halved == 0, raw - centre, halved).to(tl.float32), 0)


@triton.jit
def _write_record(
    x: Member, top: tl.tensor, shifted: tl.tensor, by_norms: tl.tensor, S: tl.constexpr
) -> None:
    rows = top + tl.arange(0, S.rows)
    inside = rows < x.n
    largest = tl.zeros([S.rows], tl.float32)
    if by_norms:
        norms = tl.load(x.stored_at + rows, inside, other=0)
        bound = tl.sqrt(norms) / tl.load(x.header_at + header.SCALE) / 2
        largest = tl.where(bound < _LARGEST, bound, _LARGEST).to(tl.float32)
    else:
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

    tl.store(x.units_at + rows, down * 2, inside)
    tl.store(x.squares_at + rows, squares, inside)
    if top == 0:
        margin = x.n + tl.arange(0, ROW_PAD)
        within = margin < tl.cdiv(x.n, ROW_PAD) * ROW_PAD
        tl.store(x.squares_at + margin, 0, within)
        tl.store(x.units_at + margin, 0, within)


@triton.jit
def _survey(x: Member, shifted: tl.tensor, scale: tl.tensor, S: tl.constexpr) -> tl.tensor:
    """Writes the centre, and returns the median of 16 squared distances, of rows times `scale`."""
    parts = tl.arange(0, 16)
    rows, others = _sample(parts, x.n, 16)[:, None], _sample((parts + 7) % 16, x.n, 16)[:, None]
    s = tl.zeros([16], tl.float64)
    for start in range(0, x.d, S.chunk):
        columns = start + tl.arange(0, S.chunk)[None, :]
        centre = tl.where(shifted, _centre(x, columns, False), 0)
        tl.store(x.centre_at + columns, centre, columns < x.d)
        gaps = (load_rows(x, rows, columns, True) - load_rows(x, others, columns, True)) * scale
        s += tl.sum(gaps * gaps, 1)
    s = tl.where(s < FAR_IN_FLOAT64, s, FAR_IN_FLOAT64)
    smaller = tl.sum((s[None, :] < s[:, None]).to(tl.int32), 1)
    return tl.max(tl.where(smaller < 8, s, 0))


@kernel
def pack(
    first: Job,
    second: Job,
    first_programs: tl.int32,
    strips: tl.int32,
    surveys: tl.int32,  # 0 if the headers have been written before, and 1 if not.
    n: tl.int32,
    centred: tl.int32,  # Otherwise the Gram matrix keeps its constant.
    first_sigma: tl.float64,  # If it is a number.
    second_sigma: tl.float64,
    needs_float64_at: tl.tensor,
    flag: tl.int32,  # What to store there, unless it is negative.
    S: tl.constexpr,
) -> None:
    tl.store(needs_float64_at, flag, (tl.program_id(0) == 0) & (flag >= 0))
    job, program = job_for(first, second, first_programs, tl.program_id(0))
    strip, program = program % (strips + surveys), program // (strips + surveys)
    part, member = program % count(job.x.slices), program // count(job.x.slices)
    x = slice_of(job.x, member, part, n, S.halves)
    shifted = (centred != 0) | (x.kind != LINEAR)
    if strip < strips:
        if S.halves > 0:
            _write_record(x, strip * S.rows, shifted, (surveys == 0) & (x.slices > 1), S)
    else:
        source, in_first = count(job.source), tl.program_id(0) < first_programs
        numbers = tl.full([], first_sigma, tl.float64), tl.full([], second_sigma, tl.float64)
        sigma_at = job.sigmas_at + stride(job.sigma_stride) * member
        sigma = tl.load(sigma_at, source == TENSOR, tl.where(in_first, numbers[0], numbers[1]))
        scale = header.inverse_of(sigma)
        tl.store(header.typical_distance_at(x, part), _survey(x, shifted, scale, S))
        if part == 0:
            tl.store(x.header_at + header.SCALE, scale)
            counters = count(job.counters)
            for start in range(0, counters, S.chunk):
                places = start + tl.arange(0, S.chunk)
                tl.store(
                    job.counters_at + member.to(tl.int64) * counters + places, 0, places < counters
                )
            if (x.slices == 1) & (source != SOUGHT):
                tl.debug_barrier()  # One thread stored what all now read.
                header.complete(x, scale, centred, S)
