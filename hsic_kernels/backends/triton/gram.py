"""Records Gram matrices, their gradients, and blocks of them."""

import torch

from hsic_kernels.backends.triton import gradients, prepare
from hsic_kernels.backends.triton.inputs import GRAD, OUTPUT, Context
from hsic_kernels.backends.triton.kernels import gram as kernels
from hsic_kernels.backends.triton.kernels import weights
from hsic_kernels.backends.triton.kernels.arguments import hide_named
from hsic_kernels.backends.triton.launch import Argument, Pointer, Recording
from hsic_kernels.backends.triton.layout import divide_up
from hsic_kernels.backends.triton.settings import Settings
from hsic_kernels.backends.workspace import Region


def _offsets(
    to: Recording, matrices: Pointer | None, members: int, n: int, settings: Settings
) -> tuple[Region, Region]:
    """What centres each matrix, or zeros if there are none. And a weight of 1 for them."""
    offsets, one = to.scratch.take(torch.float64, members * n), to.scratch.take(torch.float32, 1)
    if matrices is not None:
        programs = members * divide_up(n, settings.square.rows)
        to.launch(kernels.sum_rows, programs, settings.square, matrices, offsets, n)
    to.launch(
        kernels.to_offsets, members, settings.collect, offsets, one, n, int(matrices is not None)
    )
    return offsets, one


def centre(to: Recording, matrices: Pointer, members: int, n: int, settings: Settings) -> None:
    offsets, _ = _offsets(to, matrices, members, n, settings)
    programs = members * divide_up(n, settings.square.rows)
    to.launch(kernels.centre, programs, settings.square, matrices, offsets, n)


def block(to: Recording, context: Context, top: int, left: int, height: int, width: int) -> None:
    (x,) = prepare.prepare(to, context)
    tiling = context.settings.products(context.halves).forward
    side = tiling.rows  # The block need not start where a tile does.
    programs = divide_up(top % side + height, side) * divide_up(left % side + width, side)
    out = Argument(OUTPUT, context.problem.dtype, aligned=False)
    corner = context.problem.n, top, left
    to.launch(kernels.store_block, programs, tiling, x.input(), out, *corner, height, width)


def forward(to: Recording, context: Context) -> None:
    problem, (side,) = context.problem, prepare.prepare(to, context)
    members, n, _ = problem.x.shape
    if problem.mode == "median":
        assert side.median
        output = Argument(OUTPUT, torch.float64)
        return to.call(lambda out, sigmas: out.view(-1).copy_(sigmas), output, side.median.sigmas)
    tiling = context.settings.products(context.halves).forward
    strips, matrices = divide_up(n, tiling.rows), Argument(OUTPUT, problem.dtype)
    programs = members * strips * (strips // 2 + 1)
    to.launch(kernels.store_tiles, programs, tiling, side.input(), matrices, n)
    if problem.mode == "centered_gram":
        centre(to, matrices, members, n, context.settings)
    if side.median and side.median.ties:  # Only many ties take its gradient to float64.
        prepare.measure_again(to, context, [side])


def backward(to: Recording, context: Context) -> None:
    problem, matrices = context.problem, Argument(OUTPUT, context.problem.dtype)
    members, n, _ = problem.x.shape
    if problem.mode == "median":
        rows, to_sigmas = Argument(GRAD, problem.dtype), Argument(OUTPUT, torch.float64)
        to.call(torch.Tensor.zero_, rows)
        target = gradients.Target(context.sides[0], rows, to_sigmas)
        return gradients.through_sigma(to, context, [target])
    centred = problem.mode == "centered_gram"
    offsets, one = _offsets(to, matrices if centred else None, members, n, context.settings)
    # G is the mean of the output's gradient and its transpose.
    sizes = hide_named(
        source=weights.PARTNER.value,
        each=2,
        outputs=1,
        own_output=True,
        divisor=2,
        offsets_start=0,
        offsets_stride=n,
        grad_output_stride=0,
        matrix_stride=n * n,
        row_stride=n,
        column_stride=1,
    )
    terms = weights.Terms(None, matrices, offsets, one, **sizes)
    gradients.compute(to, context, lambda *_: (terms, 1))
