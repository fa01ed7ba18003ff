"""Records HSIC: the sums of tiles forward, and the terms of the gradient's weights backward."""

from collections.abc import Sequence

import torch
from torch import Tensor

from hsic_kernels.backends.triton import gradients, layout, prepare
from hsic_kernels.backends.triton.inputs import DATA, OUTPUT, Context, Side
from hsic_kernels.backends.triton.kernels import finish, weights
from hsic_kernels.backends.triton.kernels import forward as kernels
from hsic_kernels.backends.triton.kernels.arguments import Input, hide_named
from hsic_kernels.backends.triton.launch import Argument, Pointer, Recording
from hsic_kernels.backends.triton.layout import ForwardGrid, divide_up, share_of
from hsic_kernels.backends.triton.settings import with_halves
from hsic_kernels.core.accuracy import roughness
from hsic_kernels.core.estimators import Estimator, Sums

# Fewer shifts in a launch would read the rows from memory faster than the tensor cores use them.
_LEAST_SHIFTS = 4
_GIVEN = Argument(DATA + 1, torch.float64, aligned=False)


def _inputs(context: Context, sides: Sequence[Side], halves: int) -> tuple[Input, Input | None]:
    return context.input(sides[0], halves), context.input(sides[1], halves) if sides[1:] else None


def forward(to: Recording, context: Context) -> None:
    problem, settings, sides = context.problem, context.settings, prepare.prepare(to, context)
    n, outputs, cka = problem.n, problem.outputs, problem.mode == "cka"
    totals = to.scratch.take(torch.float64, outputs, layout.TOTAL_FIELDS, n)
    flags = to.scratch.take(torch.int32, outputs * layout.FLAGS)
    needs_float64, terms, offsets = context.summary
    # Of a range, the totals themselves are the result, and no value is written.
    values = to.scratch.take(problem.dtype, 1) if problem.tiles else Argument(OUTPUT, problem.dtype)
    estimator, averages = Estimator.of(n, problem.unbiased), layout.averages(problem)
    grid = ForwardGrid.of(problem, settings)
    shifts = share_of(problem, grid.strips // 2 + 1)
    each = outputs * grid.groups * layout.TILE_FIELDS * n
    most = max(min(len(shifts), max(settings.budget // (8 * each), _LEAST_SHIFTS)), 1)
    sums = to.scratch.take(torch.float64, most * each)

    def sum_up(halves: int, turn: int = 0, turns: int = 1) -> None:
        (x, y), tilings = _inputs(context, sides, halves), settings.products(halves)
        gated = halves != context.halves
        for first in shifts[::most]:
            count = min(most, shifts.stop - first)
            tasks = grid.shares * grid.groups * grid.strips * count
            to.launch(
                kernels.sum_tiles,
                min(tasks, 2 * settings.programs) if gated else tasks,
                tilings.mean if averages else tilings.forward,
                *(x, y, None if y else _GIVEN, sums, context.means_in(halves), flags),
                *(needs_float64, offsets, n, outputs, grid.shares, problem.y.members, grid.groups),
                *(first, count, int(bool(context.means)), int(gated), turn, averages, cka),
            )
            to.launch(
                kernels.collect,
                outputs * divide_up(n, settings.collect.rows),
                with_halves(settings.collect, halves),
                *(sums, totals, flags, needs_float64, values, terms, offsets),
                *(n, grid.groups, first, count),
                int(first + count == shifts.stop and not problem.tiles),
                *(int(gated), turn, turns, int(averages), int(problem.is_differentiated)),
                # Wide rows have their pairs stored again, which the first offsets do not centre.
                int(any(side.slices > 1 for side in sides)),
                *(roughness(operand.kernel, operand.d) for operand in problem.operands),
                *(int(estimator.diagonal), *estimator[1:], cka),
            )

    if problem.tiles:
        to.call(torch.Tensor.zero_, totals)
        sum_up(context.halves)
        return to.call(_write_sums, totals, Argument(OUTPUT, torch.float64))
    if context.halves:
        sum_up(context.halves)
        prepare.measure_again(to, context, sides)
    turns = 2 if cka and problem.unbiased else 1
    for turn in range(turns):
        sum_up(0, turn, turns)


def _write_sums(totals: Tensor, packed: Tensor) -> None:
    def fields(first: int, count: int) -> Tensor:
        return totals[:, first : first + count]

    sums = Sums.of(packed)
    sums.rows.copy_(fields(finish.ROW_K.value, 2) + fields(finish.COLUMN_K.value, 2))
    sums.diagonals.copy_(fields(finish.DIAGONAL_K.value, 2))
    sums.products.copy_(fields(finish.KL.value, 4).sum(2))


def backward(to: Recording, context: Context) -> None:
    problem, means = context.problem, context.means
    n, outputs, classes = problem.n, problem.outputs, problem.y.members
    averages, cka = layout.averages(problem), problem.mode == "cka"
    grad_output: Pointer = Argument(OUTPUT, problem.dtype)
    if cka:
        by_term, tiling = to.scratch.take(torch.float64, outputs * 3), context.settings.collect
        to.launch(finish.weigh_terms, outputs, tiling, grad_output, context.summary.terms, by_term)
        grad_output = by_term

    def terms_of(sides: Sequence[Side], own: int, halves: int) -> tuple[weights.Terms, int]:
        averaged = averages and own == 1
        alone = not averaged and sides[own].operand.members == outputs
        partners = 1 if alone else outputs
        if not averages or averaged:
            source, each, computed = weights.PARTNER, 2 if cka else 1, partners
        elif means:
            source, each, computed = weights.KEPT, means.shape[0], 1
        else:
            source, each, computed = weights.CLASSES, classes, classes
        sizes = hide_named(
            source=source.value,
            each=each,
            outputs=partners,
            own_output=alone,
            divisor=classes if averaged else each,
            offsets_start=(1 - own) * n,
            offsets_stride=2 * n,
            grad_output_stride=3 if cka else 1,
            matrix_stride=0,
            row_stride=n,
            column_stride=1,
        )
        other = _inputs(context, sides, halves)[1 - own]
        matrices = context.means_in(halves) if other else _GIVEN
        return weights.Terms(
            other, matrices, context.summary.offsets, grad_output, **sizes
        ), computed

    gradients.compute(to, context, terms_of)
