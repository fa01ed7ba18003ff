"""The biased estimator with linear kernels, on a global batch whose rows stay where they are.

It is made of XᵀY for centred X and Y, which is a sum over rows. So each process takes the products
of its own rows, in float64, and only those and the means are exchanged.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from hsic_kernels import backends
from hsic_kernels.core import checks
from hsic_kernels.core.estimators import Estimator, alignment
from hsic_kernels.core.spec import Spec, as_batch, result_shape, result_type
from hsic_kernels.sharing import collectives
from hsic_kernels.sharing.rows import Rows

_PAIRS = (0, 1), (0, 0), (1, 1)  # The inputs of CKA's three terms. HSIC is the first.
_BLOCK_ROWS = 1024  # On a CPU, a float64 copy of so many stays in the cache.


def evaluate(spec: Spec, rows: Rows) -> Tensor:
    rows.check_promise()
    n, name = sum(rows.shares[0]), rows.peers.name
    x, y = map(as_batch, rows.own)
    checks.check_batches(len(x), len(y))
    backends.check_name(spec.backend)
    totals = _add_up([t.detach().sum(1, keepdim=True, dtype=torch.float64) for t in (x, y)], name)
    pairs = _PAIRS[: 3 if spec.mode == "cka" else 1]
    sum_x, sum_y, *products = _add_up(
        _Products.apply(len(pairs), x, y, totals[0] / n, totals[1] / n), name
    )
    # The centres are constants to autograd, and are the means only up to rounding. This takes the
    # rest off, which makes a constant column exactly zero.
    sums, scale = (sum_x, sum_y), Estimator.of(n).scale
    terms = [
        scale * (product - sums[a].mT @ (sums[b] / n)).square().sum((1, 2))
        for (a, b), product in zip(pairs, products, strict=True)
    ]
    value = alignment(*terms) if spec.mode == "cka" else terms[0]
    return value.reshape(result_shape(spec.mode, *rows.own)).to(result_type(spec, *rows.own))


class _Products(torch.autograd.Function):
    """The column sums of x and of y less their centres, and the products of `count` pairs.

    Autograd alone would keep float64 copies of both, and take three times as long on a CPU.
    """

    @staticmethod
    def forward(ctx: Any, count: int, *inputs: Tensor) -> tuple[Tensor, ...]:
        ctx.save_for_backward(*inputs)
        totals: list[Tensor] = []
        for both in _blocks(*inputs):
            parts = [t.sum(1, keepdim=True) for t in both]
            parts += [both[a].mT @ both[b] for a, b in _PAIRS[:count]]
            totals = [a.add_(b) for a, b in zip(totals, parts, strict=True)] if totals else parts
        return tuple(totals)

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor) -> tuple[Tensor | None, ...]:
        inputs, by_cross = ctx.saved_tensors, grad_outputs[2]
        by_squares = [weights + weights.mT for weights in grad_outputs[3:]]
        found: list[list[Tensor]] = [[], []]
        for both in _blocks(*inputs):
            for side, own in enumerate(both):
                if not ctx.needs_input_grad[1 + side]:
                    continue
                total = both[1 - side] @ (by_cross if side else by_cross.mT)
                total = total.sum_to_size(own.shape).add_(grad_outputs[side])
                if by_squares:
                    total = total.baddbmm_(own, by_squares[side])
                found[side].append(total.to(inputs[side].dtype))
        to_x, to_y = (torch.cat(blocks, 1) if blocks else None for blocks in found)
        return None, to_x, to_y, None, None


def _blocks(x: Tensor, y: Tensor, centre_x: Tensor, centre_y: Tensor) -> Iterator[list[Tensor]]:
    is_cut = x.is_cpu and not torch.compiler.is_compiling()
    parts = (
        zip(x.split(_BLOCK_ROWS, 1), y.split(_BLOCK_ROWS, 1), strict=True) if is_cut else [(x, y)]
    )
    for first, second in parts:
        yield [first.double() - centre_x, second.double() - centre_y]


def _add_up(parts: Sequence[Tensor], name: str) -> list[Tensor]:
    """Over the processes, in one collective."""
    totals = collectives.add_up(torch.cat([part.flatten() for part in parts]), name)
    sizes = [part.numel() for part in parts]
    return [total.view(part.shape) for total, part in zip(totals.split(sizes), parts, strict=True)]
