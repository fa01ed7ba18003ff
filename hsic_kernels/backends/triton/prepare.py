"""Records all that comes before a pass over tiles: packing, stored pairs and the median rule."""

from collections.abc import Sequence
from dataclasses import replace

import torch

from hsic_kernels.backends.triton import layout
from hsic_kernels.backends.triton.inputs import SIGMA, Context, Side, by_type, unused
from hsic_kernels.backends.triton.kernels import measure, median, ties
from hsic_kernels.backends.triton.kernels import pack as packing
from hsic_kernels.backends.triton.kernels.arguments import hide
from hsic_kernels.backends.triton.launch import Argument, Recording
from hsic_kernels.backends.triton.layout import divide_up
from hsic_kernels.backends.triton.settings import with_halves

_NO_SIGMAS = replace(unused(torch.float64), aligned=False)


def prepare(to: Recording, context: Context) -> list[Side]:
    """Returns the sides, with headers, records and stored pairs ready to be read."""
    for side in context.sides:
        if side.median and not side.is_sought:
            _search_apart(to, context, side)
    if context.problem.mode == "median":
        return context.sides
    sides = _pack_and_measure(to, context, context.sides, context.halves)
    _search(to, context, [side for side in sides if side.is_sought])
    return sides


def pack_again(to: Recording, context: Context) -> list[Side]:
    """For the backward pass, the records that were too large to keep, or were cut into slices."""
    sides, halves = list(context.sides), context.halves
    stale = [s for s in sides if halves and not s.records and context.needs_records_again(s)]
    for side in stale:
        sides[side.number] = side.with_records(halves, to.scratch)
    _pack(to, context, [sides[side.number] for side in stale], halves, surveys=False)
    return sides


def measure_again(to: Recording, context: Context, sides: Sequence[Side]) -> None:
    """Stores the pairs of wide rows in float64, if the device has asked for that."""
    if context.halves:
        _measure(to, context, [side for side in sides if side.slices > 1], 0, again=True)


def _centred(context: Context) -> int:
    return int(context.problem.mode != "gram")


def _pack_and_measure(
    to: Recording, context: Context, sides: Sequence[Side], halves: int
) -> list[Side]:
    def with_scratch(side: Side) -> Side:
        side, settings = side.with_records(halves, to.scratch), context.settings
        if not side.stored:
            return side
        members, tiles = side.operand.members, layout.tile_count(side.operand.n, settings)
        counters = to.scratch.take(torch.int64, members, layout.SEARCH_FIELDS + layout.BINS + tiles)
        size = members * tiles * side.slices * settings.side**2
        parts = to.scratch.take(torch.float64, size) if side.slices > 1 else None
        return replace(side, counters=counters, parts=parts)

    sides = [with_scratch(side) for side in sides]
    _pack(to, context, sides, halves, surveys=True)
    _measure(to, context, [side for side in sides if side.stored], halves, again=False)
    return sides


def _pack(
    to: Recording, context: Context, sides: Sequence[Side], halves: int, surveys: bool
) -> None:
    tiling = with_halves(context.settings.pack, halves)
    for some in by_type(sides):
        n, jobs, numbers = some[0].operand.n, [], []
        strips = divide_up(n, tiling.rows) * (halves > 0)
        for side in some:
            x = side.operand
            source = packing.TENSOR if side.sigmas else packing.NUMBER
            sizes = hide(
                (packing.SOUGHT if side.is_sought else source).value,
                x.bandwidth != "tensor" and x.members > 1,
                side.counters.shape[-1] if side.counters else 0,
            )
            counters = side.counters or unused(torch.int64)
            job = packing.Job(side.input(), side.sigmas or _NO_SIGMAS, counters, *sizes)
            jobs.append((job, x.members * side.slices * (strips + surveys)))
            numbers.append(Argument(SIGMA + side.number, None) if x.bandwidth == "number" else 1.0)
        # The first launch of a forward pass says whether float64 is needed from the start.
        flag = int(not context.halves) if surveys and not to.launches else -1
        to.launch_jobs(
            *(packing.pack, jobs, tiling, strips, int(surveys), n, _centred(context)),
            *(numbers[0], numbers[-1], context.summary.needs_float64, flag),
        )


def _job(side: Side) -> measure.Job:
    assert side.counters
    parts = side.parts or unused(torch.float64)
    return measure.Job(side.input(), side.counters, parts, *hide(side.is_sought))


def _tiles(context: Context, side: Side) -> int:
    return side.operand.members * layout.tile_count(side.operand.n, context.settings)


def _measure(
    to: Recording, context: Context, sides: Sequence[Side], halves: int, again: bool
) -> None:
    for some in by_type(sides):
        to.launch_tasks(
            measure.measure,
            [(_job(side), _tiles(context, side) * side.slices) for side in some],
            context.settings.products(halves).forward,
            None,
            *(context.summary.needs_float64, int(again), some[0].operand.n, _centred(context)),
        )


def _search(to: Recording, context: Context, sides: Sequence[Side]) -> None:
    tiling, used = context.settings.exact.forward, to.scratch.used
    for some in by_type(sides):
        n, searches, markings = some[0].operand.n, [], []
        # Each round leaves about a hundredth. Candidates cost most where rows are many or wide.
        rounds = 1 + (n > 128) + (n > 1024 or any(side.slices > 1 for side in some))
        for _ in range(rounds):
            jobs = [(_job(side), _tiles(context, side)) for side in some]
            to.launch_jobs(median.narrow, jobs, tiling, n)
        for side in some:
            assert side.median
            keys = to.scratch.take(torch.int64, side.operand.members, max(n * (n - 1) // 2, 1))
            search = median.Search(_job(side), keys, side.median.sigmas, side.median.tie_counts)
            searches.append((search, _tiles(context, side) * side.slices))
            if side.median.ties:
                markings.append((ties.Marking(search, side.median.ties), _tiles(context, side)))
        to.launch_jobs(median.select, searches, tiling, n, _centred(context))
        if markings:
            to.launch_jobs(ties.mark_ties, markings, tiling, context.summary.needs_float64, n)
        to.scratch.used = used


def _search_apart(to: Recording, context: Context, side: Side) -> None:
    """For an input whose pairs are not stored: on its sample, a batch of members at a time."""
    assert side.median
    settings, sample, used = context.settings, side.sample, to.scratch.used
    x, halves = sample.operand, 2 * (context.halves > 0)
    each = 16 * layout.stored_size(x.n, settings) + 4 * layout.record_size(x, 1, halves)
    most = max(2 * settings.budget // each, 1)
    for first in range(0, x.members, most):
        batch = x._replace(members=min(most, x.members - first))
        data = replace(sample.data, first=first, offset=first * x.strides[0] * x.dtype.itemsize)
        width, found = (
            layout.slice_width(batch, settings, True),
            side.median.part(first, batch.members),
        )
        some = Side.take(side.number, side.kind, batch, data, width, found, to.scratch)
        some = some.with_stored_pairs(settings, to.scratch)
        _search(to, context, _pack_and_measure(to, context, [some], halves))
        to.scratch.used = used
