"""The last step to the gradients.

It adds the buffers of pull.py in a fixed order, takes off each row's own term, and scales. If the
forward pass asked for float64, those buffers are empty and it does the whole walk itself.
`add_through_sigma` follows if a bandwidth has a gradient.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from hsic_kernels.backends.triton.kernels import exact, tiles
from hsic_kernels.backends.triton.kernels.arguments import LINEAR, Member, count, kernel, member_of
from hsic_kernels.backends.triton.kernels.pairs import load_halves
from hsic_kernels.backends.triton.kernels.pull import Job
from hsic_kernels.backends.triton.kernels.weights import weights


class Result(NamedTuple):
    """Where a job's gradients go."""

    job: Job
    rows_at: Any  # (members, n, d)
    sigma_at: Any  # (members, n): each row's part.
    exact_at: Any  # (exact_programs, S.rows, d): float64 scratch.
    exact_programs: (
        Any  # Through `hide`. In float64 only so many programs work, one for each scratch.
    )


@triton.jit
def _add_splits(
    job: Job,
    x: Member,
    member: tl.tensor,
    top: tl.tensor,
    rows_at: tl.tensor,
    factor: tl.tensor,
    HALVES: tl.constexpr,
    S: tl.constexpr,
) -> tl.tensor:
    """Writes the rows' gradients, and returns the row sums of W∘s."""
    splits, height = count(job.walks) * count(job.shares), x.n.to(tl.int64)
    place, step = member * height, count(job.members) * height
    rows = top + tl.arange(0, S.rows)
    row_sums, sigma_sums = tl.zeros([S.rows], tl.float64), tl.zeros([S.rows], tl.float64)
    for split in range(splits):
        sums_at = job.sums_at + 2 * (place + split * step) + rows
        row_sums += tl.load(sums_at, rows < x.n, other=0)
        sigma_sums += tl.load(sums_at + x.n, rows < x.n, other=0)
    units = tl.load(x.units_at + rows, rows < x.n, other=0)
    own = tl.where(x.kind == LINEAR, 0, row_sums * units).to(tl.float32)[:, None]

    for start in range(0, x.width * count(job.wants_rows), S.chunk):
        columns = start + tl.arange(0, S.chunk)
        inside = (rows[:, None] < x.n) & (columns[None, :] < x.width)
        high, low = load_halves(x, top, start, S.rows, S.chunk, HALVES)
        packed = high.to(tl.float32) + low.to(tl.float32) if HALVES == 2 else high.to(tl.float32)
        pulled = -own * packed
        for split in range(splits):
            pulled_at = job.pulled_at + (place + split * step + rows[:, None]) * x.width
            pulled += tl.load(pulled_at + columns[None, :], inside, other=0)
        inside &= columns[None, :] < x.d
        tl.store(
            rows_at + (tl.arange(0, S.rows)[:, None] * x.d + columns[None, :]),
            pulled * factor,
            inside,
        )
    return sigma_sums


@triton.jit
def _walk_exactly(
    job: Job,
    x: Member,
    member: tl.tensor,
    top: tl.tensor,
    rows_at: tl.tensor,
    exact_at: tl.tensor,
    factor: tl.tensor,
    span: tl.tuple,
    diagonal: tl.tensor,
    centred: tl.tensor,
    S: tl.constexpr,
) -> tl.tensor:
    """As `_add_splits`, but from the inputs themselves, in float64."""
    wanted = x.d * count(job.wants_rows)
    tiles.clear_strip(exact_at, x.n - top, wanted, S)
    sigma_sums = tl.zeros([S.rows], tl.float64)
    begin, end = tiles.ends(span, x.n)
    for left in tl.range(begin, end, S.cols, disable_licm=True):
        w, s = weights(x, job.own, job.terms, member, 0, 1, top, left, diagonal, centred, S)
        sigma_sums += tl.sum(w * s, 1)
        if wanted > 0:
            exact.pull(x, w, top, left, x.inverse, x.kind == LINEAR, centred, exact_at, S)
    tl.debug_barrier()
    for start in range(0, wanted, S.chunk):
        rows, columns = tl.arange(0, S.rows)[:, None], start + tl.arange(0, S.chunk)[None, :]
        places, inside = rows * x.d + columns, (rows < x.n - top) & (columns < x.d)
        tl.store(rows_at + places, tl.load(exact_at + places, inside) * factor, inside)
    return sigma_sums


@triton.jit
def _gather(
    to: Result,
    program: tl.tensor,
    programs: tl.tensor,
    needs_float64_at: tl.tensor,
    n: tl.tensor,
    span: tl.tuple,
    diagonal: tl.tensor,
    centred: tl.tensor,
    scale: tl.tensor,
    HALVES: tl.constexpr,
    S: tl.constexpr,
) -> None:
    job = to.job
    strips = tl.cdiv(n, S.rows)
    trusted, tasks = tl.load(needs_float64_at) == 0, count(job.members) * strips
    programs = tl.where(trusted, programs, count(to.exact_programs))
    for task in tl.range(
        program, tl.where(program < programs, tasks, 0), programs, disable_licm=True
    ):
        member, top = task // strips, task % strips * S.rows
        x = member_of(job.own, member, n, HALVES)
        place, factor = member * n.to(tl.int64) + top, x.inverse * scale
        rows_at = to.rows_at + place * x.d
        if HALVES > 0 and trusted:
            sums = _add_splits(job, x, member, top, rows_at, 2 * factor, HALVES, S)
        else:
            exact_at = to.exact_at + program.to(tl.int64) * S.rows * x.d
            sums = _walk_exactly(
                job, x, member, top, rows_at, exact_at, 2 * factor, span, diagonal, centred, S
            )
        rows = tl.arange(0, S.rows)
        wanted = (rows < n - top) & (count(job.wants_sigma) != 0)
        tl.store(to.sigma_at + place + rows, sums * factor, wanted)


@kernel
def gather(
    first: Result,
    second: Result,
    first_programs: tl.int32,
    needs_float64_at: tl.tensor,
    n: tl.int32,
    span: tl.tuple,  # The columns that are walked along, as tiles.ends reads them.
    diagonal: tl.int32,
    centred: tl.int32,
    scale: tl.float64,
    HALVES: tl.constexpr,  # Of the records. Without any, it takes the exact route.
    S: tl.constexpr,
) -> None:
    program = tl.program_id(0)
    if second is None or program < first_programs:
        _gather(
            first,
            program,
            first_programs,
            needs_float64_at,
            n,
            span,
            diagonal,
            centred,
            scale,
            HALVES,
            S,
        )
    else:
        program, programs = program - first_programs, tl.num_programs(0) - first_programs
        _gather(
            second,
            program,
            programs,
            needs_float64_at,
            n,
            span,
            diagonal,
            centred,
            scale,
            HALVES,
            S,
        )


@kernel
def add_through_sigma(
    parts_at: tl.tensor,  # (members, count): what adds up to dloss/dsigma.
    rest_at: tl.tensor,  # (members, n, d) in float64: the gradient at a fixed sigma. May be None.
    slopes_at: tl.tensor,  # (members, sampled, d): dsigma/dx. If None, it stores dloss/dsigma.
    slots_at: tl.tensor,  # (members, n): each row's place among the sampled. None if that is all.
    gradient_at: tl.tensor,
    count: tl.int32,
    shares: tl.int32,  # The programs for each member.
    n: tl.int32,
    sampled: tl.int32,
    d: tl.int32,
    S: tl.constexpr,
) -> None:
    member, share = (tl.program_id(0) // shares).to(tl.int64), tl.program_id(0) % shares
    sums = tl.zeros([8 * S.chunk], tl.float64)
    for start in range(0, count, 8 * S.chunk):
        parts = start + tl.arange(0, 8 * S.chunk)
        sums += tl.load(parts_at + member * count + parts, parts < count, other=0)
    to_sigma = tl.sum(sums)
    if slopes_at is None:
        tl.store(gradient_at + member, to_sigma)
    else:
        for top in range(share * S.rows, n, shares * S.rows):
            rows = top + tl.arange(0, S.rows)[:, None]
            slots = (
                rows if slots_at is None else tl.load(slots_at + member * n + rows, rows < n, -1)
            )
            for start in range(0, d, S.chunk):
                columns = start + tl.arange(0, S.chunk)[None, :]
                places, inside = (member * n + rows) * d + columns, (rows < n) & (columns < d)
                own_at = slopes_at + (member * sampled + slots) * d + columns
                total = to_sigma * tl.load(own_at, inside & (slots >= 0), other=0)
                if rest_at is not None:
                    total += tl.load(rest_at + places, inside, other=0)
                tl.store(gradient_at + places, total, inside)
