"""Records HSIC: pack, sum_tiles, collect and sum_exactly forward, then pull and gather."""

import torch
from torch import Tensor

from hsic_kernels.backends.triton import gradients, layout, median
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


def _inputs(sides: list[Side]) -> tuple[Input, Input | None]:
    return sides[0].input, sides[1].input if sides[1:] else None


def forward(to: Recording, context: Context) -> None:
    problem, settings, halves = context.problem, context.settings, context.halves
    n, outputs, cka = problem.n, problem.outputs, problem.mode == "cka"
    x, y = _inputs(context.pack(to, context.sides, median.find_all(to, context)))
    totals = to.scratch.take(torch.float64, outputs, layout.TOTAL_FIELDS, n)
    flags = to.scratch.take(torch.int32, outputs * layout.FLAGS)
    needs_float64, terms, offsets = context.summary
    # Of a range, the totals themselves are the result, and no value is written.
    values = to.scratch.take(problem.dtype, 1) if problem.tiles else Argument(OUTPUT, problem.dtype)
    estimator = Estimator.of(n, problem.unbiased)
    finishing = int(estimator.diagonal), *estimator[1:], cka
    classes = problem.y.members * layout.averages(problem)
    given = _GIVEN if y is None else None
    if problem.tiles or not halves:
        to.call(torch.Tensor.zero_, totals if halves else flags)
    if halves:
        grid = ForwardGrid.of(problem, halves, settings)
        shifts = share_of(problem, grid.strips // 2 + 1, 1)
        each = outputs * grid.groups * layout.TILE_FIELDS * n
        most = max(min(len(shifts), max(settings.budget // (8 * each), _LEAST_SHIFTS)), 1)
        sums = to.scratch.take(torch.float64, most * each)
        for first in shifts[::most]:
            count = min(most, shifts.stop - first)
            to.launch(
                kernels.sum_tiles,
                grid.shares * grid.groups * grid.strips * count,
                grid.tiling,
                *(x, y, given, sums, context.means or needs_float64, flags),
                *(n, outputs, grid.shares, classes, grid.groups, first, count),
                *(int(context.means is not None), classes > 0, cka),
            )
            to.launch(
                kernels.collect,
                outputs * divide_up(n, settings.collect.rows),
                with_halves(settings.collect, halves),
                *(sums, totals, flags, needs_float64, values, terms, offsets),
                *(n, grid.groups, first, count),
                int(first + count == shifts.stop and not problem.tiles),
                int(problem.is_differentiated),
                *(roughness(operand.kernel, operand.d) for operand in problem.operands),
                *finishing,
            )
    columns = share_of(problem, n, settings.exact.cols)
    turns = 0 if problem.tiles else 2 if cka and problem.unbiased else 1
    for turn in range(turns or not halves):
        to.launch(
            kernels.sum_exactly,
            min(outputs * divide_up(n, settings.exact.rows), 8 * settings.programs),
            settings.exact,
            *(x, y, given, totals, flags, needs_float64, values, terms, offsets),
            *(n, columns.start, columns.stop, outputs, classes, turn, turns, *finishing),
        )
    if problem.tiles:
        to.call(_write_sums, totals, Argument(OUTPUT, torch.float64))


def _write_sums(totals: Tensor, packed: Tensor) -> None:
    def fields(first: int, count: int) -> Tensor:
        return totals[:, first : first + count]

    sums = Sums.of(packed)
    sums.rows.copy_(fields(finish.ROW_K.value, 2) + fields(finish.COLUMN_K.value, 2))
    sums.diagonals.copy_(fields(finish.DIAGONAL_K.value, 2))
    sums.products.copy_(fields(finish.KL.value, 4).sum(2))


def backward(to: Recording, context: Context) -> None:
    problem, sides, means = context.problem, list(context.sides), context.means
    n, outputs, classes = problem.n, problem.outputs, problem.y.members
    averages, cka = layout.averages(problem), problem.mode == "cka"
    # What was too large to keep is packed again, unless the kept mean stands in for it.
    stale = [
        side
        for side in sides
        if context.halves
        and side.records is None
        and not (side.number and means and not side.operand.is_differentiated)
    ]
    for side in context.pack(to, stale) if stale else ():
        sides[side.number] = side
    grad_output: Pointer = Argument(OUTPUT, problem.dtype)
    if cka:
        by_term, tiling = to.scratch.take(torch.float64, outputs * 3), context.settings.collect
        to.launch(finish.weigh_terms, outputs, tiling, grad_output, context.summary.terms, by_term)
        grad_output = by_term

    def request(own: int) -> gradients.Request:
        averaged = averages and own == 1
        alone = not averaged and sides[own].operand.members == outputs
        partners = 1 if alone else outputs

        def terms(source: int, each: int) -> weights.Terms:
            other = _inputs(sides)[1 - own]
            matrices = _GIVEN if other is None else means or context.summary.needs_float64
            sizes = hide_named(
                source=source,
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
            return weights.Terms(other, matrices, context.summary.offsets, grad_output, **sizes)

        if not averages or averaged:
            partner = terms(weights.PARTNER.value, 2 if cka else 1)
            return gradients.Request(sides[own], partner, partner, partners)
        again = terms(weights.CLASSES.value, classes)
        if means is None:
            return gradients.Request(sides[own], again, again, classes)
        kept = terms(weights.KEPT.value, means.shape[0] // layout.padded(n) ** 2)
        return gradients.Request(sides[own], kept, again, 1)

    wanted = [side.number for side in sides if side.operand.is_differentiated]
    gradients.compute(to, context, [request(own) for own in wanted])
