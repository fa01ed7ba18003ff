"""W X and the row sums of W, from the tiles of weights.py.

As in FlashAttention, a program owns a strip of rows, walks along it, computes each tile again and
multiplies it into W X at once. It adds to its own rows in memory, chunk by chunk, so no tile is
computed twice however large d is. With few strips, several programs split the walk, each into a
buffer of its own.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from hsic_kernels.backends.triton.kernels import near, tiles
from hsic_kernels.backends.triton.kernels.arguments import (
    Input,
    Member,
    count,
    kernel,
    member_of,
)
from hsic_kernels.backends.triton.kernels.pack import half_range
from hsic_kernels.backends.triton.kernels.pairs import load_halves, split_product
from hsic_kernels.backends.triton.kernels.weights import Terms, weights


class Job(NamedTuple):
    """The work on one input's gradients. Its integers have been through `hide`."""

    own: Input
    terms: Terms
    pulled_at: Any  # (splits, members, n, width): W X.
    sums_at: Any  # (splits, members, 2, n): the row sums of W and of W∘s.
    members: Any
    walks: Any  # The splits are the parts of a walk, times the shares of the terms.
    shares: Any
    wants_rows: Any
    wants_sigma: Any


@triton.jit
def _split(
    x: Member, w: tl.tensor, left: tl.tensor, S: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """W, times the units of the packed rows, as high + low in float16 and a unit for each row."""
    w *= tl.load(x.units_at + left + tl.arange(0, S.cols))[None, :]
    up, down = half_range(tl.max(tl.abs(w), 1))
    w *= up[:, None]
    high = w.to(tl.float16)
    return high, (w - high.to(tl.float32)).to(tl.float16), down[:, None]


@triton.jit
def _times_rows(
    x: Member,
    high: tl.tensor,
    low: tl.tensor,
    left: tl.tensor,
    start: tl.tensor,
    S: tl.constexpr,
) -> tl.tensor:
    b_high, b_low = load_halves(x, left, start, S.cols, S.chunk, S.halves)
    return split_product(high, low, b_high, b_low) if S.halves == 2 else tl.dot(high, b_high)


@triton.jit
def _walk(
    job: Job,
    program: tl.tensor,
    n: tl.tensor,
    span: tl.tuple,
    diagonal: tl.tensor,
    centred: tl.tensor,
    S: tl.constexpr,
) -> None:
    strips, members = tl.cdiv(n, S.rows), count(job.members)
    walks, shares = count(job.walks), count(job.shares)
    member, split = program // strips % members, program // strips // members
    wants_rows = count(job.wants_rows) != 0
    x = member_of(job.own, member, n, S.halves)
    top, place = program % strips * S.rows, (program // strips).to(tl.int64) * n
    pulled_at = job.pulled_at + (place + top) * x.width

    written = False  # Whether the rows in memory hold anything yet.
    row_sums, sigma_sums = tl.zeros([S.rows], tl.float64), tl.zeros([S.rows], tl.float64)
    begin, end = tiles.ends(span, n)
    for left in tl.range(begin + split % walks * S.cols, end, walks * S.cols, disable_licm=True):
        w, s = weights(
            x, job.own, job.terms, member, split // walks, shares, top, left, diagonal, centred, S
        )
        if count(job.wants_sigma) != 0:
            sigma_sums += tl.sum((w * tl.abs(s)).to(tl.float64), 1)
        if wants_rows:
            if near.any_marked(s):
                if not written:
                    tiles.clear_strip(pulled_at, n - top, x.width, S)
                w, near_w = tl.where(s < 0, 0, w), tl.where(s < 0, w, 0)
                near.pull(x, near_w, top, left, pulled_at, S)
                written = True
            row_sums += tl.sum(w, 1).to(tl.float64)
            high, low, units = _split(x, w, left, S)
            tl.debug_barrier()  # Other threads of this program wrote these rows.
            for start in range(0, x.width, S.chunk):
                part = _times_rows(x, high, low, left, start, S) * units
                _add_chunk(x, top, start, pulled_at, part, written, S)
            written = True
    rows = top + tl.arange(0, S.rows)
    tl.store(job.sums_at + 2 * place + rows, row_sums, rows < n)
    tl.store(job.sums_at + 2 * place + n + rows, sigma_sums, rows < n)


@triton.jit
def _add_chunk(
    x: Member,
    top: tl.tensor,
    start: tl.tensor,
    pulled_at: tl.tensor,
    part: tl.tensor,
    written: tl.tensor,
    S: tl.constexpr,
) -> None:
    rows, columns = tl.arange(0, S.rows)[:, None], tl.arange(0, S.chunk)[None, :]
    inside = (rows < x.n - top) & (columns < x.width - start)
    places_at = pulled_at + start + (rows * x.width + columns)
    tl.store(places_at, tl.load(places_at, inside & written, other=0) + part, inside)


@kernel
def pull(
    first: Job,
    second: Job,
    first_programs: tl.int32,
    needs_float64_at: tl.tensor,
    n: tl.int32,
    span: tl.tuple,  # The columns that are walked along, as tiles.ends reads them.
    diagonal: tl.int32,
    centred: tl.int32,
    S: tl.constexpr,
) -> None:
    program = tl.program_id(0)
    if tl.load(needs_float64_at) == 0:
        if second is None or program < first_programs:
            _walk(first, program, n, span, diagonal, centred, S)
        else:
            _walk(second, program - first_programs, n, span, diagonal, centred, S)
