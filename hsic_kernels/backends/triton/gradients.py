"""Records the backward pass, which HSIC and Gram matrices share.

Block by block, `weigh` writes the weights and `pull` multiplies them into the gradient. Both are
launched in each type, and the flag that the forward pass left lets one of them run.
"""

from collections.abc import Callable, Sequence
from itertools import zip_longest
from typing import Any, NamedTuple

import torch

from hsic_kernels.backends.triton import layout, prepare
from hsic_kernels.backends.triton.inputs import (
    GRAD,
    GRAD_SIGMA,
    SLOTS,
    Context,
    Side,
    by_type,
    unused,
)
from hsic_kernels.backends.triton.kernels import pull, ties, weights
from hsic_kernels.backends.triton.kernels.arguments import hide
from hsic_kernels.backends.triton.launch import Argument, Pointer, Recording
from hsic_kernels.backends.triton.layout import Partition, divide_up
from hsic_kernels.backends.triton.settings import for_gradient, with_tile
from hsic_kernels.backends.workspace import Region
from hsic_kernels.core.bandwidth import MOST_ROWS
from hsic_kernels.core.estimators import Estimator
from hsic_kernels.core.spec import PRECOMPUTED

_MOST_SHARES = 16  # One program of `pull` walks through them all.

# From the sides, the number of one of them and a number of halves: that one's terms, and how many
# of them take a product of rows, which makes them worth sharing out.
TermsOf = Callable[[Sequence[Side], int, int], tuple[weights.Terms, int]]


class Target(NamedTuple):
    """Where one input's gradients go."""

    side: Side
    rows: Pointer | None
    sigmas: Pointer | None
    low: Region | None = None  # What rounding to float32 left over, if more is to be added.

    @property
    def is_matrix(self) -> bool:
        """The weights of a precomputed matrix are its gradient, so nothing is pulled."""
        return self.side.operand.kernel == PRECOMPUTED

    @classmethod
    def of(cls, to: Recording, context: Context, side: Side) -> "Target":
        x = side.operand
        rows = Argument(GRAD + side.number, context.problem.dtype) if x.needs_grad else None
        if x.needs_sigma_grad:
            return cls(side, rows, Argument(GRAD_SIGMA + side.number, torch.float64))
        return cls(side, rows, to.scratch.take(torch.float64, x.members) if side.median else None)


class _Batch(NamedTuple):
    """The jobs for some members of one input."""

    weighing: weights.Job
    pulling: pull.Job
    target: Target
    members: int
    shares: int


def compute(to: Recording, context: Context, terms_of: TermsOf) -> None:
    problem, settings = context.problem, context.settings
    targets = [Target.of(to, context, s) for s in context.sides if s.operand.is_differentiated]
    for target in targets if problem.tiles else ():  # A range leaves some rows untouched.
        for pointer in filter(None, (target.rows, target.sigmas)):
            to.call(torch.Tensor.zero_, pointer)
    # Choosing between two jobs takes registers that CKA's weights do not leave.
    together = settings.together and len(by_type(context.sides)) == 1 and problem.mode != "cka"
    together &= not any(target.is_matrix for target in targets)
    partition = Partition.of(problem, settings)
    before_records, sides = to.scratch.used, prepare.pack_again(to, context)
    for halves in context.precisions:
        start = to.scratch.used if halves else before_records  # Float64 has no use for records.
        for some in [targets] if together else [[target] for target in targets]:
            to.scratch.used = start
            if context.halves and not halves:
                some = [_with_low(to, target, partition) for target in some]
            batches = [_batches(to, context, t, sides, terms_of, partition, halves) for t in some]
            for both in zip_longest(*batches):
                _blocks(to, context, list(filter(None, both)), partition, halves)
            if not halves:
                through_sigma(to, context, [t for t in some if t.side.median and t.rows])


def _with_low(to: Recording, target: Target, partition: Partition) -> Target:
    adds_more = target.side.median or partition.side < partition.problem.n
    if not target.rows or target.is_matrix or not adds_more:
        return target
    low = to.scratch.take(torch.float32, *target.side.operand.shape)
    if partition.problem.tiles:
        to.call(torch.Tensor.zero_, low)
    return target._replace(low=low)


def _batches(
    to: Recording,
    context: Context,
    target: Target,
    sides: Sequence[Side],
    terms_of: TermsOf,
    partition: Partition,
    halves: int,
) -> list[_Batch]:
    side, settings = sides[target.side.number], context.settings
    (terms, computed), members = terms_of(sides, side.number, halves), side.operand.members
    tiles = partition.images * (partition.side // partition.tile) ** 2
    fit = max(partition.room // (tiles * partition.tile**2), 1)
    room = min(2 * settings.programs // tiles, fit) // members
    most, shares = min(fit, members), max(min(room, computed, _MOST_SHARES), 1)
    size = most * shares * partition.images * partition.image_size
    images: Pointer
    if target.rows and target.is_matrix:
        shares, images = 1, target.rows
    else:
        images = to.scratch.take(torch.float64, size if target.rows else 1)
    sigma_parts = to.scratch.take(torch.float64, most * shares * tiles)
    wants = bool(target.rows), bool(target.sigmas)
    both = context.input(side, halves), images, sigma_parts
    outputs = (
        target.rows or unused(context.problem.dtype),
        target.low or unused(torch.float32),
        target.sigmas or unused(torch.float64),
    )
    return [
        _Batch(
            weights.Job(terms, *both, *hide(first, shares, *wants)),
            pull.Job(*both, *outputs, *hide(first, shares, *wants, bool(target.low))),
            target,
            min(most, members - first),
            shares,
        )
        for first in range(0, members, most)
    ]


def _blocks(
    to: Recording, context: Context, batches: list[_Batch], partition: Partition, halves: int
) -> None:
    problem, settings, tile = context.problem, context.settings, context.settings.side
    _, _, weighing, pulling = settings.products(halves)
    pulling = with_tile(pulling, tile)
    weighing = for_gradient(weighing, problem.mode == "cka", batches[0].target.is_matrix)
    estimator = Estimator.of(problem.n, problem.unbiased)
    # A launch that will most likely leave at once should have few programs to start.
    most = 2 * settings.programs if context.halves and not halves else None
    images = partition.side // tile, partition.images
    factor = estimator.scale if problem.is_hsic else 1.0
    for block in partition.blocks():
        shared = context.summary.needs_float64, problem.n, *block, *images
        tiles, strips = block.tiles(tile), block.strips(pulling)
        jobs: list[tuple[Any, int]] = [(b.weighing, b.members * b.shares * tiles) for b in batches]
        to.launch_tasks(
            weights.weigh, jobs, weighing, most, *shared, int(estimator.diagonal), factor
        )
        if weighing.writes_matrix:
            continue
        jobs = []
        for _, job, (side, rows, sigmas, _), members, _ in batches:
            chunks = divide_up(side.operand.d, pulling.chunk) * bool(rows)
            jobs.append((job, members * (strips * chunks + bool(sigmas))))
        fresh = block.top == 0 and not problem.tiles
        to.launch_tasks(pull.pull, jobs, pulling, most, *shared, int(fresh), factor)


def through_sigma(to: Recording, context: Context, targets: Sequence[Target]) -> None:
    """Adds the part of each gradient that flows through the median rule."""
    if not targets:
        return
    n, tiling, jobs = context.problem.n, context.settings.ties, []
    for side, rows, to_sigmas, low in targets:
        x, median = side.operand, side.median
        assert median
        strips = x.members * divide_up(n, tiling.rows)
        shares = min(divide_up(x.d, tiling.chunk), divide_up(4 * context.settings.programs, strips))
        job = ties.Job(
            side.sample.input(),
            Argument(SLOTS + side.number, torch.int32) if n > MOST_ROWS else unused(torch.int32),
            *(median.ties, median.tie_counts, median.sigmas, to_sigmas, rows),
            *(low or unused(torch.float32), *hide(bool(low), shares)),
        )
        jobs.append((job, strips * shares))
    sampled = min(n, MOST_ROWS)
    sizes = n, sampled, layout.round_up(sampled, context.settings.side)
    to.launch_jobs(ties.add_through_sigma, jobs, tiling, context.summary.needs_float64, *sizes)
