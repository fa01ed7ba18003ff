"""The median rule, on the distances that kernels/measure.py stored.

The gradient flows through the median pair, so a neighbour that rounding put in its place would be a
gross error. The stored distances therefore only narrow the search:

1. Each launch of `narrow` counts them into bins, and keeps the bin that holds their median.
2. `select` widens that range by all that rounding can do. The pairs in it are the candidates. It
   measures them in float64 and lists them, and its last program finds the median in the list.

The counts are integers and the list's order is of no matter, so the result is repeatable.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from hsic_kernels.backends.triton.kernels import header, measure, near, tiles
from hsic_kernels.backends.triton.kernels.arguments import count, job_for, kernel
from hsic_kernels.backends.triton.kernels.functions import harmless
from hsic_kernels.backends.triton.kernels.measure import BINS, FIRST_BIN, LARGEST_KEY, Task
from hsic_kernels.backends.triton.kernels.pairs import stored_norms, stored_tile_at, to_distances
from hsic_kernels.backends.triton.kernels.products import inner_products

_INFINITE_KEY = tl.constexpr(0x7FF << 52)
_BIN_BITS = tl.constexpr(BINS.value.bit_length() - 1)
# Keys this close are within 6e-5 of each other, which is about what the range is widened by anyway.
_NARROW_ENOUGH = tl.constexpr(1 << 38)
_DENSE = tl.constexpr(16)  # With one pair in so many to measure, a product of the tile is quicker.


class Search(NamedTuple):
    """The search in one input."""

    job: measure.Job
    candidates_at: Any  # (members, pairs): their keys.
    sigmas_at: Any
    tie_counts_at: Any  # They are set to 0 for kernels/ties.py.


@triton.jit
def _read(counters_at: tl.tensor, FIELD: tl.constexpr) -> tl.tensor:
    return tl.load(counters_at + FIELD, cache_modifier=".cg")


@triton.jit
def _range(counters_at: tl.tensor, LEAST: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    return _read(counters_at, LEAST) ^ LARGEST_KEY, _read(counters_at, LEAST + 1)


@triton.jit
def _rank(counters_at: tl.tensor, BEFORE: tl.constexpr) -> tl.tensor:
    """Of the lower median, among the distances that are still in question."""
    return (_read(counters_at, measure.DISTANCES) - 1) // 2 - _read(counters_at, BEFORE)


@triton.jit
def _shift(least: tl.tensor, greatest: tl.tensor) -> tl.tensor:
    """A bin holds two to this power of keys."""
    exponent = ((greatest - least).to(tl.float64).to(tl.int64, bitcast=True) >> 52) - 1023
    return tl.maximum(exponent + 1 - _BIN_BITS, 0)


@triton.jit
def _histogram(keys: tl.tensor, least: tl.tensor, greatest: tl.tensor) -> tl.tensor:
    """Keys outside the range are left out."""
    inside = (keys >= least) & (keys <= greatest)
    bins = tl.where(inside, (keys - least) >> _shift(least, greatest), 0).to(tl.int32)
    outside = keys.numel - tl.sum(inside.to(tl.int32))
    return tl.histogram(bins, BINS) - tl.where(tl.arange(0, BINS) == 0, outside, 0)


@triton.jit
def _choose_bin(
    counts: tl.tensor, rank: tl.tensor, least: tl.tensor, greatest: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The range of the bin that holds the key of this rank, and how many keys come before it."""
    earlier, shift = tl.cumsum(counts) <= rank, _shift(least, greatest)
    start = least + (tl.sum(earlier.to(tl.int32)).to(tl.int64) << shift)
    width = tl.minimum((tl.full([], 1, tl.int64) << shift) - 1, greatest - start)
    return start, start + width, tl.sum(tl.where(earlier, counts, 0))


@kernel
def narrow(
    first: measure.Job, second: measure.Job, first_tasks: tl.int32, n: tl.int32, S: tl.constexpr
) -> None:
    job, number = job_for(first, second, first_tasks, tl.program_id(0))
    task = measure.task_of(job, number, 1, n, S)
    counters_at = task.counters_at
    least, greatest = _range(counters_at, measure.LEAST)
    if greatest - least > _NARROW_ENOUGH:
        tile = tl.load(stored_tile_at(task.x, task.top, task.left, S))
        keys = tl.where(measure.counted(task, tile, S), measure.key_of(tile), 0)
        counts = _histogram(tl.reshape(keys, [S.rows * S.cols]), least, greatest).to(tl.int64)
        bins_at = counters_at + FIRST_BIN + tl.arange(0, BINS)
        tl.atomic_add(bins_at, counts, counts > 0, sem="relaxed")
        if tiles.is_last(counters_at + measure.ARRIVED, task.tiles):
            counts = tl.load(bins_at, cache_modifier=".cg")
            before, rank = _read(counters_at, measure.BEFORE), _rank(counters_at, measure.BEFORE)
            least, greatest, more = _choose_bin(counts, rank, least, greatest)
            tl.debug_barrier()  # Every thread has read what is now overwritten.
            tl.store(bins_at, 0)
            tl.store(counters_at + measure.LEAST, least ^ LARGEST_KEY)
            tl.store(counters_at + measure.GREATEST, greatest)
            tl.store(counters_at + measure.BEFORE, before + more)


@triton.jit
def _window(task: Task, guess: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """A pair that is stored outside these bounds is on that side of the true median, and not tied.

    A distance that was not measured directly is not near, or its norms were below the `guess`. That
    bounds its error, and the median of the stored distances is off by no more.
    """
    least, greatest = _range(task.counters_at, measure.LEAST)
    low, high = least.to(tl.float64, bitcast=True), greatest.to(tl.float64, bitcast=True)
    longest = _read(task.counters_at, measure.NORM).to(tl.float64, bitcast=True)
    margin = tl.minimum(2 * longest, high / near.SHARE + guess) * 2 * measure.ERROR
    return tl.where(margin < low, low - margin, 0), high + margin


@triton.jit
def _measure_exactly(task: Task, wanted: tl.tensor, many: tl.tensor, S: tl.constexpr) -> tl.tensor:
    """One slice of the wanted pairs, to the last few bits of float64."""
    x, top, left, one = task.x, task.top, task.left, tl.full([], 1, tl.float64)
    tile = tl.zeros([S.rows, S.cols], tl.float64)
    if many:  # As with labels, which are tied in most pairs.
        products, row_norms, col_norms = inner_products(x, top, left, one, S)
        tile, norms = to_distances(products, row_norms, col_norms)
        wanted &= (tile < norms * near.SHARE) | near.is_near(tile, norms, 0, S)
    return near.measure(x, tile, wanted, top, left, one, S)


@triton.jit
def _list(task: Task, keys: tl.tensor, chosen: tl.tensor, candidates_at: tl.tensor) -> None:
    ones = chosen.to(tl.int32)
    each = tl.sum(ones, 1)
    start = tl.atomic_add(
        task.counters_at + measure.LISTED, tl.sum(each).to(tl.int64), sem="relaxed"
    )
    places = (tl.cumsum(each) - each)[:, None] + tl.cumsum(ones, 1) - 1
    tl.store(candidates_at + start + places, keys, chosen)
    measure.widen_range(task.counters_at + measure.LEAST_LISTED, keys, chosen)


@triton.jit
def _median_of_list(counters_at: tl.tensor, candidates_at: tl.tensor, S: tl.constexpr) -> tl.tensor:
    """By the same bins as `narrow`, until one key is left. If all are equal, it reads none."""
    least, greatest = _range(counters_at, measure.LEAST_LISTED)
    rank, listed = _rank(counters_at, measure.BEFORE_LISTED), _read(counters_at, measure.LISTED)
    while least < greatest:
        counts, lowest, highest = tl.zeros([BINS], tl.int32), greatest, least
        for start in range(0, listed, 32 * S.chunk):
            places = start + tl.arange(0, 32 * S.chunk)
            keys = tl.load(candidates_at + places, places < listed, other=-1, cache_modifier=".cg")
            counts += _histogram(keys, least, greatest)
            lowest = tl.minimum(lowest, tl.min(tl.where(keys >= least, keys, greatest)))
            highest = tl.maximum(highest, tl.max(tl.where(keys <= greatest, keys, least)))
        least, greatest, before = _choose_bin(counts, rank, least, greatest)
        least, greatest, rank = (
            tl.maximum(least, lowest),
            tl.minimum(greatest, highest),
            rank - before,
        )
    return greatest.to(tl.float64, bitcast=True)


@kernel
def select(
    first: Search,
    second: Search,
    first_tasks: tl.int32,
    n: tl.int32,
    centred: tl.int32,
    S: tl.constexpr,
) -> None:
    search, number = job_for(first, second, first_tasks, tl.program_id(0))
    task = measure.task_of(search.job, number, count(search.job.x.slices), n, S)
    x, top, left, counters_at = task.x, task.top, task.left, task.counters_at
    candidates_at = search.candidates_at + task.member * (n * (n - 1) // 2)
    guess = header.typical_distance(x) * measure.HARMLESS_GUESS
    low, high = _window(task, guess)

    tile_at = stored_tile_at(x, top, left, S)
    tile = tl.load(tile_at)
    counted = measure.counted(task, tile, S)
    candidates = counted & (tile >= low) & (tile <= high)
    before, wanted = tl.sum((counted & (tile < low)).to(tl.int32)), candidates
    harmless_norms = low * harmless(x.kind, S)
    if guess > harmless_norms:  # More pairs are near than was guessed.
        norms = stored_norms(x, top, S)[:, None] + stored_norms(x, left, S)[None, :]
        wanted |= (tile > 0) & (tile < norms * near.SHARE) & (norms > harmless_norms)
    work, last = tl.sum(wanted.to(tl.int32)), task.part == 0
    if work > 0:
        exact = _measure_exactly(task, wanted, work * _DENSE > S.rows * S.cols, S)
        exact, last = measure.add_slices(task, exact, S)
        if last:
            tl.store(tile_at, exact, wanted)
            _list(task, measure.key_of(exact), candidates, candidates_at)
    if last:
        tl.atomic_add(counters_at + measure.BEFORE_LISTED, before.to(tl.int64), sem="relaxed")
        if tiles.is_last(counters_at + measure.ARRIVED, task.tiles):
            median = _median_of_list(counters_at, candidates_at, S)
            # Any bandwidth gives equal rows the same matrix.
            sigma = tl.where(median > 0, tl.sqrt(median), 1)
            sigma = tl.where(_read(counters_at, measure.NORM) > _INFINITE_KEY, float("nan"), sigma)
            tl.store(search.sigmas_at + task.member, sigma)
            tl.store(search.tie_counts_at + task.member, 0)
            header.complete(x, header.inverse_of(sigma), centred, S)
