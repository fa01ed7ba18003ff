"""T = tr(KHLH), and its p-value from the distribution of T over the permutations of y."""

import math

import numpy as np
import torch
from torch import Tensor

from hsic_kernels.backends import base
from hsic_kernels.backends.base import Strip
from hsic_kernels.backends.workspace import Summary
from hsic_kernels.core.estimators import Estimator
from hsic_kernels.core.spec import NO_GRADIENTS, Inputs, Spec
from hsic_kernels.engine import blocks
from hsic_kernels.engine.blocks import GramBlocks
from hsic_kernels.engine.plan import Plan

STRIP_BYTES = 128 << 20  # For each of a strip of K, a strip of L and the permutations.
# Relative to the largest that T could be. Ties are common with discrete data, and the order of a
# sum must not break them.
_TIED = 1e-12
_MOST_SHAPE = 1e12  # Such a gamma distribution is as good as normal.


def _centred(x: GramBlocks, y: GramBlocks, unbiased: bool) -> tuple[float, float, Tensor]:
    """The inner product of the centred matrices, the product of their norms, and their offsets."""
    spec = Spec("cka", x.kernel, y.kernel, unbiased, x.backend_name)
    inputs = Inputs(x.x, y.x, x.sigma, y.sigma)
    plan = Plan(spec, inputs, NO_GRADIENTS, by_tiles=True)
    x.follow(plan)
    y.follow(plan)
    plan.forward(
        inputs, workspace := base.allocate(x.x, (plan.program.workspace_bytes,), torch.uint8)
    )
    _, terms, offsets = (region.view(workspace) for region in Summary.of(plan.problem))
    three = (terms[0] / Estimator.of(x.x.shape[1], unbiased).scale).tolist()
    if not all(map(math.isfinite, three)):
        raise ValueError("the kernel's values overflow float64; scale x and y down")
    norms = math.sqrt(three[1]) * math.sqrt(three[2])
    return three[0] if norms else 0.0, norms, offsets[0]


def permutation(
    x: GramBlocks, y: GramBlocks, count: int, random: np.random.Generator
) -> tuple[float, float]:
    """Every permutation at hand uses each strip of HKH and HLH while it is in memory."""
    n, (trace, largest, offsets) = x.x.shape[1], _centred(x, y, False)
    spans = blocks.spans(n, STRIP_BYTES // (8 * n))

    def strip(side: int, rows: slice) -> Strip:
        entries = (x, y)[side].strip(rows, spans)
        return Strip(entries.sub_(offsets[side, rows, None]).sub_(offsets[side]), rows.start)

    def half_traces(orders: Tensor) -> Tensor:
        totals = offsets.new_zeros(len(orders))
        for rows in spans:
            first = strip(0, rows)
            first.rows.diagonal(rows.start).div_(2)  # The other entries stand for their mirror too.
            for others in spans:
                x.backend.add_permuted_products(first, strip(1, others), orders, totals)
        return totals

    reached, most = 0, max(STRIP_BYTES // (4 * n) - 1, 1)
    for done in range(0, count, most):
        # The first row stays in order, so that T is rounded as its rivals are.
        orders = np.tile(np.arange(n, dtype=np.int32), (1 + min(most, count - done), 1))
        random.permuted(orders[1:], axis=1, out=orders[1:])
        totals = half_traces(torch.from_numpy(orders).to(offsets.device))
        reached += int((totals[1:] >= totals[0] - _TIED * largest).sum())
    return trace, (1 + reached) / (1 + count)


def gamma(x: GramBlocks, y: GramBlocks) -> tuple[float, float]:
    """The tail of a gamma distribution with T's mean and variance, as in Gretton et al. (2008).

    Their moments hold as n grows. These are exact over all permutations, and tend to theirs.
    Centring for the unbiased estimator leaves U and V off the diagonals, and u and v on them. T is
    its mean, (n - 1) mean(u) mean(v), plus two parts that are not correlated:

        <U, V>, of variance 2 |U|² |V|² / (n (n - 3)),
        (1 - 2/n) u·v for u and v less their means, where u·v has variance |u|² |v|² / (n - 1).
    """
    n, (product, norms, offsets) = x.x.shape[1], _centred(x, y, True)
    diagonals = torch.stack([side.diagonal() for side in (x, y)]) - 2 * offsets
    uneven = diagonals - diagonals.mean(1, keepdim=True)
    uneven *= uneven.norm(dim=1, keepdim=True) > _TIED * diagonals.norm(dim=1, keepdim=True)
    uneven *= math.sqrt(1 - 2 / n)

    mean = (n - 1) * float(diagonals.mean(1).prod())
    excess = product + float(uneven[0] @ uneven[1])
    deviation = math.hypot(
        norms * math.sqrt(2 / (n * (n - 3))), float(uneven.norm(dim=1).prod()) / math.sqrt(n - 1)
    )
    if deviation == 0:  # Every permutation gives the same T.
        return mean, 1.0
    root = min(mean / deviation, math.sqrt(_MOST_SHAPE))
    shape, place = torch.tensor([root**2, root * (root + excess / deviation)], dtype=torch.float64)
    return mean + excess, float(torch.special.gammaincc(shape, place.clamp(min=0)))
