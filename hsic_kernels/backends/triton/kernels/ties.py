"""The gradient through the median rule:

    dsigma/dx_i = sum over the pairs (i, j) that are tied with it of (x_i - x_j) / (ties sigma).

The forward pass leaves a bit for each pair. There is usually one tied pair, and the backward pass
then touches two rows of the gradient.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from hsic_kernels.backends.triton import layout
from hsic_kernels.backends.triton.kernels import measure, near
from hsic_kernels.backends.triton.kernels.arguments import Input, count, job_for, kernel, member_of
from hsic_kernels.backends.triton.kernels.median import Search
from hsic_kernels.backends.triton.kernels.pairs import stored_tile_at
from hsic_kernels.core import accuracy, bandwidth

_TIE, _ROWS_PER_TIE = tl.constexpr(bandwidth.TIE), tl.constexpr(accuracy.ROWS_PER_TIE)
_WORD = tl.constexpr(layout.WORD)


class Marking(NamedTuple):
    search: Search
    words_at: Any  # (members, side, side / WORD), where side is n in whole tiles.


@triton.jit
def _store_bits(
    words_at: tl.tensor,
    bits: tl.tensor,
    top: tl.tensor,
    left: tl.tensor,
    across: tl.tensor,
    S: tl.constexpr,
) -> None:
    bits = tl.reshape(bits, [S.rows, S.cols // _WORD, _WORD])
    words = tl.sum(bits << tl.arange(0, _WORD)[None, None, :], 2)
    rows, cols = top + tl.arange(0, S.rows), left // _WORD + tl.arange(0, S.cols // _WORD)
    tl.store(words_at + rows[:, None] * across + cols[None, :], words.to(tl.int16))


@kernel
def mark_ties(
    first: Marking,
    second: Marking,
    first_tasks: tl.int32,
    needs_float64_at: tl.tensor,
    n: tl.int32,
    S: tl.constexpr,
) -> None:
    marking, number = job_for(first, second, first_tasks, tl.program_id(0))
    search = marking.search
    task = measure.task_of(search.job, number, 1, n, S)
    top, left, side = task.top, task.left, tl.cdiv(n, S.rows) * S.rows
    tile, sigma = (
        tl.load(stored_tile_at(task.x, top, left, S)),
        tl.load(search.sigmas_at + task.member),
    )
    median = sigma * sigma
    tied = (measure.counted(task, tile, S) & (tl.abs(tile - median) <= median * _TIE)).to(tl.int32)
    found = tl.sum(tied)
    if found > 0:
        ties = found + tl.atomic_add(search.tie_counts_at + task.member, found, sem="relaxed")
        tl.store(needs_float64_at, 1, ties * _ROWS_PER_TIE >= n)
    words_at = marking.words_at + task.member * side * (side // _WORD)
    if top == left:
        tied |= tl.trans(tied)
    else:
        _store_bits(words_at, tl.trans(tied), left, top, side // _WORD, S)
    _store_bits(words_at, tied, top, left, side // _WORD, S)


class Job(NamedTuple):
    """One input's gradient, which lacks only this part. Its integers have been through `hide`."""

    sample: Input  # The rows that the rule looked at.
    slots_at: Any  # (members, n): each row's place among them, unless they are all the rows.
    words_at: Any
    tie_counts_at: Any
    sigmas_at: Any
    to_sigmas_at: Any  # dloss/dsigma.
    gradient_at: Any
    low_at: Any  # What rounding the gradient to float32 left over, if float64 computed it.
    has_low: Any
    shares: Any  # The programs for each strip, which share out the columns.


@kernel
def add_through_sigma(
    first: Job,
    second: Job,
    first_tasks: tl.int32,
    needs_float64_at: tl.tensor,
    n: tl.int32,
    sampled: tl.int32,
    side: tl.int32,
    S: tl.constexpr,
) -> None:
    job, task = job_for(first, second, first_tasks, tl.program_id(0))
    shares, strips, across = count(job.shares), tl.cdiv(n, S.rows), side // _WORD
    share, member = task % shares, (task // shares // strips).to(tl.int64)
    rows = task // shares % strips * S.rows + tl.arange(0, S.rows)
    own_places = tl.where(rows < n, rows, -1)
    slots = tl.load(job.slots_at + member * n + rows, (rows < n) & (n > sampled), own_places)
    words_at = (job.words_at + (member * side + slots) * across)[:, None]
    cols = tl.arange(0, S.cols)[None, :]

    # The first and the last word in which any of these rows has a tie.
    begin, end = across, 0 * across
    for start in range(0, across, S.cols):
        words = tl.load(words_at + start + cols, (slots >= 0)[:, None] & (cols < across - start), 0)
        begin = tl.minimum(begin, tl.min(tl.where(words != 0, start + cols, across)))
        end = tl.maximum(end, tl.max(tl.where(words != 0, start + cols + 1, 0)))
    if begin < end:
        x, one = member_of(job.sample, member, sampled), tl.full([], 1, tl.float64)
        ties, sigma = tl.load(job.tie_counts_at + member), tl.load(job.sigmas_at + member)
        factor = tl.load(job.to_sigmas_at + member) / ties / sigma
        has_low = (count(job.has_low) != 0) & (tl.load(needs_float64_at) != 0)
        for start in tl.range(share * S.chunk, x.d, shares * S.chunk, disable_licm=True):
            columns = start + tl.arange(0, S.chunk)
            own = near.load_runs(x, tl.maximum(slots, 0), start, True, S)
            total = tl.zeros_like(own)
            for word in tl.range(begin, end, S.cols // _WORD, disable_licm=True):
                exist = (slots >= 0)[:, None] & (cols // _WORD < end - word)
                words = tl.load(words_at + word + cols // _WORD, exist, other=0).to(tl.int32)
                w = ((words >> (cols % _WORD)) & 1).to(tl.float32)
                total = near.pull(
                    x, total, own, w, tl.maximum(slots, 0), word * _WORD, start, one, S
                )
            places = (member * n + rows[:, None]) * x.d + columns[None, :]
            inside = (slots >= 0)[:, None] & (columns < x.d)[None, :]
            rest = tl.load(job.gradient_at + places, inside, other=0).to(tl.float64)
            rest += tl.load(job.low_at + places, inside & has_low, other=0)
            tl.store(job.gradient_at + places, rest - near.from_runs(total, S) * factor, inside)
