"""Records the median rule."""

import torch
from torch import Tensor

from hsic_kernels.backends.triton.inputs import LEAVE_FLAG, SIGMA, Context, Side
from hsic_kernels.backends.triton.kernels import median as kernels
from hsic_kernels.backends.triton.kernels.arguments import Input, hide
from hsic_kernels.backends.triton.launch import Argument, Recording
from hsic_kernels.backends.triton.layout import KINDS, divide_up
from hsic_kernels.core.bandwidth import MOST_ROWS
from hsic_kernels.core.spec import LINEAR


def find_all(to: Recording, context: Context) -> int:
    """Writes the sigmas and the slopes. Returns the flag for the packing that follows."""
    flag = 0
    for side in context.sides:
        if side.operand.bandwidth != "median":
            continue
        if side.operand.n == 1:
            to.call(_fill_for_one_row, side.sigmas, side.slopes or side.headers)
            continue
        used = to.scratch.used
        _find(to, context, side, flag)
        to.scratch.used, flag = used, LEAVE_FLAG  # Later launches may have the same scratch.
    return flag if context.halves else 1


def _fill_for_one_row(sigmas: Tensor, slopes: Tensor) -> None:
    sigmas.fill_(1)
    slopes.zero_()


def _rows(side: Side) -> Input:
    """The rows that the rule looks at. Plain distances need no bandwidth."""
    x, rows = side.operand, side.input
    if x.n > MOST_ROWS:
        row_stride, data_stride = hide(x.d, MOST_ROWS * x.d)
        sample = Argument(SIGMA + side.number, x.dtype, aligned=False)
        rows = rows._replace(data_at=sample, row_stride=row_stride, data_stride=data_stride)
    return rows._replace(kind=hide(KINDS[LINEAR])[0])


def _sort(distances: Tensor, ordered: Tensor, places: Tensor) -> None:
    torch.sort(distances, out=(ordered, places))


def _find(to: Recording, context: Context, side: Side, flag: int) -> None:
    members, n, tiling = (
        side.operand.members,
        min(side.operand.n, MOST_ROWS),
        context.settings.square,
    )
    rows, pairs, strips = _rows(side), n * (n - 1) // 2, divide_up(n, tiling.rows)
    most, used = max(context.settings.budget // (8 * pairs), 1), to.scratch.used
    needs_float64, programs = context.summary.needs_float64, strips * (side.slopes is not None)
    for first in range(0, members, most):
        count, to.scratch.used = min(most, members - first), used
        types = torch.float64, torch.float64, torch.int64
        distances, ordered, places = (to.scratch.take(dtype, count, pairs) for dtype in types)
        clears = int(flag == 0 and first == 0)
        to.launch(
            *(kernels.measure, count * strips * strips, tiling),
            *(rows, distances, needs_float64, clears, first, n),
        )
        to.call(_sort, distances, ordered, places)
        to.launch(
            *(kernels.select, count * max(programs, 1), tiling),
            *(rows, distances, ordered, side.slopes or side.sigmas, needs_float64),
            *(first, n, programs),
        )
