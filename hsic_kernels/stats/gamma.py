"""A test from one fused pass, with the approximate null distribution of tails.py."""

import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from hsic_kernels.core.spec import PRECOMPUTED
from hsic_kernels.engine.blocks import GramBlocks
from hsic_kernels.stats import tails
from hsic_kernels.stats.permutation import TIED, centre
from hsic_kernels.stats.table import Array

# T's mean and variance are exact. Its shape comes from a sample of about n/16 rows, within these.
SAMPLE_ROWS = 192, 1024


class Gamma:
    """The observed `trace`, T, and its distribution over the permutations of y."""

    def __init__(self, x: GramBlocks, y: GramBlocks) -> None:
        n, (product, norms, offsets) = x.x.shape[1], centre(x, y, True)
        diagonals = torch.stack([side.diagonal() for side in (x, y)]) - 2 * offsets
        uneven = diagonals - diagonals.mean(1, keepdim=True)
        uneven *= uneven.norm(dim=1, keepdim=True) > TIED * diagonals.norm(dim=1, keepdim=True)
        uneven *= math.sqrt(1 - 2 / n)

        self._n, self.mean = n, (n - 1) * float(diagonals.mean(1).prod())
        self.trace, self.deviation = self.mean, 0.0
        self.moments: tails.Moments | None = None
        diagonal_norms = float(uneven.norm(dim=1).prod())
        if not (unit := max(norms, diagonal_norms)):
            return
        self.trace += product + float(uneven[0] @ uneven[1])
        variance = tails.variance(n, (norms / unit) ** 2, (diagonal_norms / unit) ** 2)
        self.deviation = unit * math.sqrt(variance)

        samples = zip(*map(_sample, (x, y), uneven), strict=True)
        grams, counts, levels, sampled = map(torch.stack, samples)
        centred = tails.centre_groups(grams, counts, n)
        # Fourth powers of a kernel in the user's units could overflow.
        sizes = torch.maximum(centred.abs().amax((1, 2)), sampled.abs().amax(1)).clamp(min=1e-300)
        centred /= sizes[:, None, None]
        sums = tails.moments(centred, counts, levels, sampled / sizes[:, None])
        seen = tails.variance(n, sums.squares.prod(), sums.diagonal_squares.prod())
        # If the sample's variance is far from the true one, a few pairs carry it.
        if 1 / 3 < seen * (float(sizes.prod()) / self.deviation) ** 2 < 3:
            self.moments = sums

    def pvalues(self, traces: Array, floor: float) -> Array:
        """NaN where the approximation does not hold. See `tails.tail`."""
        if not self.deviation:  # Every permutation gives the same T.
            return np.ones_like(traces)
        if self.moments is None:
            return np.full_like(traces, np.nan)
        scores = (traces - self.mean) / self.deviation
        return tails.tail(scores, self._n, self.moments.at(0), self.moments.at(1), floor)


def _sample(x: GramBlocks, uneven: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """What `summarise` gives, and those rows' part of `uneven`."""

    def gram_of(rows: Tensor) -> Tensor:
        some, span = x, slice(0, len(rows))
        if len(rows) < len(uneven):
            data = x.x[:, rows][:, :, rows] if x.kernel == PRECOMPUTED else x.x[:, rows]
            some = GramBlocks(data, x.kernel, x.sigma, x.backend_name)
        return some.block(span, span)

    size = max(SAMPLE_ROWS[0], min(len(uneven) // 16, SAMPLE_ROWS[1]))
    gram, counts, levels, rows = summarise(gram_of, uneven, size)
    return gram, counts, levels, uneven[rows]


def summarise(
    gram_of: Callable[[Tensor], Tensor], leverage: Tensor, size: int
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Takes up to `size` rows. Returns their Gram matrix, how many rows each stands for, how many
    of them differ, and their numbers.
    """
    rows, counts = torch.arange(len(leverage), device=leverage.device), torch.ones_like(leverage)
    if is_sample := size < len(leverage):
        rows, counts = _representatives(leverage, size)
    levels = tails.count_levels(gram := gram_of(rows))
    return _without_self_pairs(gram, counts) if is_sample else gram, counts, levels, rows


def _representatives(leverage: Tensor, size: int) -> tuple[Tensor, Tensor]:
    """`size` rows, and how many each stands for. Those of most leverage stand for themselves."""
    n, own = len(leverage), size // 4
    # Shuffled first, since ties would otherwise leave the rows in the user's order.
    shuffled = torch.from_numpy(np.random.default_rng(0).permutation(n)).to(leverage.device)
    order = shuffled[leverage[shuffled].argsort(descending=True, stable=True)]
    counts = leverage.new_ones(size)
    counts[own:] = (n - own) / (size - own)
    return order[(counts.cumsum(0) - counts / 2).long()], counts


def _without_self_pairs(gram: Tensor, counts: Tensor) -> Tensor:
    """Gives the diagonal the values that centring takes to 0.

    A sampled row stands for others, which are not as like each other as it is like itself.
    """
    gram.fill_diagonal_(0)
    means = gram @ counts / (counts.sum() - counts)
    gram.diagonal().copy_(2 * means - means @ counts / counts.sum())
    return gram
