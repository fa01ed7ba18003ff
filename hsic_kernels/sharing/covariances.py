"""Linear kernels on a global batch, whose rows stay where they are.

XᵀY is a sum over rows. So each process takes the products of its own, in float64, and only those
and the means are exchanged. engine/linear.py has the formulas. Autograd does the backward pass.
"""

import torch
from torch import Tensor

from hsic_kernels import backends
from hsic_kernels.core import checks
from hsic_kernels.core.estimators import Estimator, alignment
from hsic_kernels.core.spec import Spec, as_batch, result_shape, result_type
from hsic_kernels.sharing import collectives
from hsic_kernels.sharing.rows import Rows


def evaluate(spec: Spec, rows: Rows) -> Tensor:
    """Either estimator of HSIC, or biased CKA."""
    n, name = sum(rows.shares[0]), rows.peers.name
    # Taking a row off first makes constant columns exactly zero.
    moved = [
        as_batch(t).double() - as_batch(rows.first_row(side)).double()
        for side, t in enumerate(rows.own)
    ]
    checks.check_batches(len(moved[0]), len(moved[1]))
    backends.check_name(spec.backend)
    sums = _add_up([t.sum(1, keepdim=True) for t in moved], name)
    x, y = (t - total / n for t, total in zip(moved, sums, strict=True))
    estimator = Estimator.of(n, spec.unbiased)
    if spec.unbiased:
        # Without the diagonal, each row of K sums to minus its diagonal entry.
        own_x, own_y = x.square().sum(2), y.square().sum(2)
        covariance, diagonal, total_x, total_y = _add_up(
            [x.mT @ y, (own_x * own_y).sum(1), own_x.sum(1), own_y.sum(1)], name
        )
        products = covariance.square().sum((1, 2)) - diagonal
        value = estimator.combine(products, diagonal, total_x * total_y)
    else:
        pairs = [(x, y), (x, x), (y, y)] if spec.mode == "cka" else [(x, y)]
        covariances = _add_up([a.mT @ b for a, b in pairs], name)
        terms = [estimator.scale * each.square().sum((1, 2)) for each in covariances]
        value = alignment(*terms) if spec.mode == "cka" else terms[0]
    return value.reshape(result_shape(spec.mode, *rows.own)).to(result_type(spec, *rows.own))


def _add_up(parts: list[Tensor], name: str) -> list[Tensor]:
    """Over the processes, in one collective. A part that needs no gradient still needs none."""
    totals = collectives.add_up(torch.cat([part.flatten() for part in parts]), name)
    return [
        (total if part.requires_grad else total.detach()).view(part.shape)
        for total, part in zip(totals.split([part.numel() for part in parts]), parts, strict=True)
    ]
