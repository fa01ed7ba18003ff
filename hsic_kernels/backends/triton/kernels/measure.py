"""Stores an input's pairs: squared distances, or inner products for the linear kernel.

A program takes one slice of one tile, and the last one to finish a tile adds up its slices. If the
median rule is still to find sigma among the distances, they are those of the rows as they are, and
their range is noted for kernels/median.py.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from hsic_kernels.backends.triton import layout
from hsic_kernels.backends.triton.kernels import header, near, tiles
from hsic_kernels.backends.triton.kernels.arguments import (
    LINEAR,
    Input,
    Member,
    count,
    job_for,
    kernel,
    own_tasks,
    slice_of,
)
from hsic_kernels.backends.triton.kernels.functions import harmless
from hsic_kernels.backends.triton.kernels.pairs import (
    stored_tile_at,
    to_distances,
    with_exact_diagonal,
)
from hsic_kernels.backends.triton.kernels.products import inner_products

# A member's counters are int64, and start at 0. A distance is kept as its bits, its "key", which
# sorts as it does. The least key is kept with its bits flipped, so that both ends are maxima.
(
    DISTANCES,  # How many are not zero.
    LEAST,  # The range of keys that the median lies in.
    GREATEST,
    BEFORE,  # How many distances come before that range.
    NORM,  # The key of the greatest squared norm. A NaN's is greater than any number's.
    ARRIVED,  # Programs that are done.
    LISTED,  # Candidates.
    LEAST_LISTED,
    GREATEST_LISTED,
    BEFORE_LISTED,
) = (tl.constexpr(field) for field in range(10))
FIRST_BIN, BINS = tl.constexpr(layout.SEARCH_FIELDS), tl.constexpr(layout.BINS)
LARGEST_KEY = tl.constexpr((1 << 63) - 1)

# The most that a distance from two halves is off by, as a share of |a|² + |b|². It allows 1.5e-6
# for packing, 5e-6 for tensor cores that cut off every term of a step of 32 columns, and 2.5e-6 for
# the sums in float32.
ERROR = tl.constexpr(1e-5)
# Before sigma is known, a squared norm is harmless up to so many typical squared distances.
HARMLESS_GUESS = tl.constexpr(2.0)
_TOO_SHORT = tl.constexpr(
    2.0**-200
)  # Rows with a smaller squared norm have lost digits in packing.


class Job(NamedTuple):
    """The work on one input's stored pairs. Its integers have been through `hide`."""

    x: Input
    counters_at: Any
    parts_at: Any  # (members, tiles, slices, side, side), if there is more than one slice.
    is_sought: Any  # Whether the median rule is to search these pairs.


class Task(NamedTuple):
    x: Member  # The slice.
    member: Any
    part: Any
    top: Any
    left: Any
    tiles: Any  # Of the member.
    counters_at: Any
    tile_counter_at: Any
    parts_at: Any


@triton.jit
def task_of(job: Job, task: tl.tensor, slices: tl.tensor, n: tl.tensor, S: tl.constexpr) -> Task:
    """Neighbouring programs take the same slice, and find its rows in the cache."""
    each = tiles.triangle(tl.cdiv(n, S.rows))
    tile, part, member = task % each, task // each % slices, (task // each // slices).to(tl.int64)
    top, left = tiles.upper(tile, S)
    counters_at = job.counters_at + member * (each + FIRST_BIN + BINS)
    return Task(
        slice_of(job.x, member, part, n, S.halves),
        member,
        part,
        top,
        left,
        each,
        counters_at,
        counters_at + FIRST_BIN + BINS + tile,
        job.parts_at + (member * each + tile) * slices * (S.rows * S.cols),
    )


@triton.jit
def add_slices(task: Task, tile: tl.tensor, S: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Returns the sum of all the slices' tiles, and whether this is the program that has it."""
    last = task.x.slices == 1
    if not last:
        places_at = task.parts_at + tiles.entries(S)
        tl.store(places_at + task.part * (S.rows * S.cols), tile)
        last = tiles.is_last(task.tile_counter_at, task.x.slices)
        tile = tl.zeros_like(tile)
        for part in range(tl.where(last, task.x.slices, 0)):
            tile += tl.load(places_at + part * (S.rows * S.cols), cache_modifier=".cg")
    return tile, last


@triton.jit
def counted(task: Task, tile: tl.tensor, S: tl.constexpr) -> tl.tensor:
    """Which distances the median rule counts: each pair's once, unless it is zero."""
    rows, cols = task.top + tl.arange(0, S.rows)[:, None], task.left + tl.arange(0, S.cols)[None, :]
    return (rows < cols) & (cols < task.x.n) & (tile > 0)


@triton.jit
def key_of(distances: tl.tensor) -> tl.tensor:
    return distances.to(tl.int64, bitcast=True) & LARGEST_KEY


@triton.jit
def widen_range(least_at: tl.tensor, keys: tl.tensor, chosen: tl.tensor) -> None:
    """The greatest key follows the least in memory."""
    tl.atomic_max(least_at, tl.max(tl.where(chosen, keys ^ LARGEST_KEY, 0)), sem="relaxed")
    tl.atomic_max(least_at + 1, tl.max(tl.where(chosen, keys, 0)), sem="relaxed")


@triton.jit
def _slice(task: Task, is_sought: tl.tensor, S: tl.constexpr) -> tl.tensor:
    """The diagonal holds the squared norms, which add up over the slices too."""
    x, top, left = task.x, task.top, task.left
    scale = tl.load(x.header_at + header.SCALE)
    tile, row_norms, col_norms = inner_products(x, top, left, scale, S)
    if x.kind != LINEAR:
        tile, norms = to_distances(tile, row_norms, col_norms)
        guess = tl.load(header.typical_distance_at(x, task.part)) * HARMLESS_GUESS
        marked = near.is_near(
            tile, norms, tl.where(is_sought, guess, harmless(x.kind, S) / x.slices), S
        )
        if S.halves > 0:
            # The median rule has to know which distances are zero.
            unsure = (tile < norms * (4 * ERROR)) | ((norms > 0) & (norms < _TOO_SHORT))
            marked |= unsure & is_sought
        tile = near.measure(x, tile, marked, top, left, scale, S)
        tile = tl.where(tiles.diagonal(top, left, S), row_norms[:, None], tile)
    return tile


@kernel
def measure(
    first: Job,
    second: Job,
    first_tasks: tl.int32,
    tasks: tl.int32,
    needs_float64_at: tl.tensor,
    again: tl.int32,  # If so, it runs only if that flag is raised, and leaves all else as it is.
    n: tl.int32,
    centred: tl.int32,
    S: tl.constexpr,
) -> None:
    end, step = own_tasks(tasks, S)
    if (again == 0) | (tl.load(needs_float64_at) != 0):
        for ahead in tl.range(0, end, step, disable_licm=True):
            job, own_number = job_for(first, second, first_tasks, tl.program_id(0) + ahead)
            task = task_of(job, own_number, count(job.x.slices), n, S)
            x, top, left, is_sought = task.x, task.top, task.left, count(job.is_sought) != 0
            tile, last = add_slices(task, _slice(task, is_sought, S), S)
            if last:
                if top == left:
                    norms = tl.sum(tl.where(tiles.diagonal(top, left, S), tile, 0), 1)
                    tl.store(x.stored_at + top + tl.arange(0, S.rows), norms)
                    if x.kind != LINEAR:
                        tile = with_exact_diagonal(tile, norms, top, left, S)
                    if is_sought & (again == 0):
                        tl.atomic_max(task.counters_at + NORM, tl.max(key_of(norms)), sem="relaxed")
                tl.store(stored_tile_at(x, top, left, S), tile)
                if is_sought & (again == 0):
                    chosen = counted(task, tile, S)
                    found = tl.sum(chosen.to(tl.int32)).to(tl.int64)
                    tl.atomic_add(task.counters_at + DISTANCES, found, sem="relaxed")
                    widen_range(task.counters_at + LEAST, key_of(tile), chosen)
                elif (left == 0) & (x.slices > 1) & (again == 0):
                    header.complete(x, tl.load(x.header_at + header.SCALE), centred, S)
