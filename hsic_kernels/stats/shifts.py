"""An exact test in time linear in n, from features of x and of y.

The rows are dealt into groups of 8, and the groups into 32 blocks. A resampling turns the y of all
groups in a block round by 0 to 7 places, with a turn of its own for each block. These 8³²
permutations form a group, so the level is as exact as with all n! of them. But each block has only
8 cross-covariances, which are computed once, and a resampling merely picks one from each block.

Features are centred within their group, so that no turn is a rival that carries the dependence
too. That costs the power of one row in 8.
"""

import math
from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise, product

import numpy as np
import torch
from torch import Tensor

from hsic_kernels.stats import pvalues
from hsic_kernels.stats.features import Features
from hsic_kernels.stats.permutation import widest_scale
from hsic_kernels.stats.progress import Bar
from hsic_kernels.stats.table import Array
from hsic_kernels.stats.variable import Variable

# The columns of x's features and of y's that make one statistic.
Cell = tuple[slice, slice]
GROUP, _BLOCKS = 8, 32
_ROWS_AT_ONCE = 4096
_RESAMPLINGS_AT_ONCE = 4096
_TIED = 1e-5  # Relative to the mean of a statistic, whose sums are in float32.
_ROUNDING = 1e-7  # Relative to the mean of a statistic over all permutations.
# A side has as many features as keep n times their square within this, and within these limits.
_WORK, _WIDTHS = 1.2e10, (100, 320)


def slices(widths: Sequence[int]) -> list[slice]:
    return [slice(*ends) for ends in pairwise(accumulate(widths, initial=0))]


def test(
    x: Variable, y: Variable, count: int, random: np.random.Generator, bar: Bar
) -> tuple[float, float]:
    """An estimate of T = tr(KHLH), and the p-value of the best pair of bandwidths."""
    first, second = (_features(side, random) for side in (x, y))
    cells = list(product(slices(first.widths), slices(second.widths)))
    statistics = resample(first, second, cells, random.permutation(x.n), count, random, bar)
    size = min(GROUP, x.n)
    freedom = x.n // size * (size - 1)
    # The first cell has the median rule's bandwidths.
    trace = float(statistics[0, 0]) * first.unit * second.unit * ((x.n - 1) / freedom) ** 2
    return trace, pvalue(statistics)


def _features(variable: Variable, random: np.random.Generator) -> Features:
    total = int(np.clip(math.sqrt(_WORK / variable.n), *_WIDTHS))
    if not variable.is_scaled:
        return Features(variable, random, total, cutoff=1e-5)
    # The exact test's bandwidths, as far as each can have two features for a column.
    columns = variable.columns
    scales = [1.0, 0.5, 2.0, 0.25, 0.125 if widest_scale(columns) == 2 else 4.0]
    scales = scales[: max(total // (2 * columns), 1)]
    return Features(variable, random, total // len(scales), scales)


def resample(
    first: Callable[[Array], Tensor],
    second: Callable[[Array], Tensor],
    cells: list[Cell],
    order: Array,
    count: int,
    random: np.random.Generator,
    bar: Bar,
) -> Array:
    """(1 + count, cells): squared norms of cross-covariances. The first row is the observed one.

    Rows that are adjacent in `order` form a group, and up to 7 at its end are left out.
    """
    size = min(GROUP, len(order))
    groups = order[: len(order) // size * size].reshape(-1, size)
    blocks = min(_BLOCKS, len(groups))
    shape = max(cell[0].stop for cell in cells), max(cell[1].stop for cell in cells)
    covariances = torch.zeros(blocks, size, *shape, dtype=torch.float32)
    squares = [torch.zeros(width, dtype=torch.float64) for width in shape]
    for block, turned in enumerate(covariances):
        own, step = groups[block::blocks], _ROWS_AT_ONCE // size
        for top in range(0, len(own), step):
            some = own[top : top + step]
            a, b = (_centred(side, some) for side in (first, second))
            twice = torch.cat([b, b])
            for turn in range(size - 1):
                turned[turn].addmm_(a.T, twice[turn * len(some) :][: len(a)])
            for total, side in zip(squares, (a, b), strict=True):
                total += side.square_().sum(0)
            bar.advance(len(some) / len(groups))
        turned[-1] = -turned[:-1].sum(0)  # After centring, all turns add up to 0.

    flat = (covariances[:, :, rows, cols].reshape(blocks * size, -1) for rows, cols in cells)
    products = [(each @ each.T).double() for each in flat]
    if not all(each.isfinite().all() for each in products):
        raise ValueError("a few rows are so far from the rest that the kernel's features overflow")
    turns = torch.from_numpy(random.integers(size, size=(1 + count, blocks)))
    turns[0] = 0
    found = []
    for some in turns.split(_RESAMPLINGS_AT_ONCE):
        picks = torch.nn.functional.one_hot(some, size).flatten(1).double()
        found.append(torch.stack([(picks @ each).mul_(picks).sum(1) for each in products], 1))
    # Where rare rows of x and y share no group, all that is left is the features' rounding.
    usual = torch.stack([squares[0][rows].sum() * squares[1][cols].sum() for rows, cols in cells])
    statistics = torch.cat(found)
    return statistics.mul_(statistics > _ROUNDING * usual / len(order)).numpy()


def pvalue(statistics: Array) -> float:
    return pvalues.of_largest(statistics, _TIED * statistics.mean(0))


def _centred(features: Callable[[Array], Tensor], groups: Array) -> Tensor:
    """All groups' first rows come first, so that a turn is a shift of the whole matrix."""
    found = features(groups.T.ravel()).view(*groups.T.shape, -1)
    return (found - found.mean(0)).flatten(0, 1)
