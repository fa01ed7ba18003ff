"""`hsic_scores`: each of many columns against one target, whose work is done once."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from hsic_kernels.core import checks
from hsic_kernels.core.estimators import Estimator
from hsic_kernels.core.spec import DELTA, PRECOMPUTED
from hsic_kernels.kernels import Gaussian, Kernel
from hsic_kernels.stats import bins, gamma, tails
from hsic_kernels.stats.features import Features
from hsic_kernels.stats.modes import plain_arithmetic
from hsic_kernels.stats.progress import Bar
from hsic_kernels.stats.sequential import Queue
from hsic_kernels.stats.table import Array, Table
from hsic_kernels.stats.variable import Variable, check_kernel_fits

_MOST_FEATURES = 256  # Of the target.
_TARGET_SAMPLE = 1024
_ROWS_FOR_A_CLASS = 5


@plain_arithmetic
def hsic_scores(
    X: Any,
    y: Any,
    kernel: Kernel | None = None,
    kernel_y: Kernel | None = None,
    *,
    permutations: int = 9999,
    seed: int | None = 0,
    progress: bool = True,
) -> tuple[Array, Array]:
    """How much y depends on each column of X, as a `score_func` for scikit-learn's selectors.

    Args:
        X: (n, columns): an array, a tensor, a sparse matrix or a data frame, with no missing value.
            Strings and a data frame's categorical columns are categories.
        y: (n,) or (n, d), in the same forms. One column of integers holds classes, if each
            value has 5 rows or more on average. Pass floats for quantities.
        kernel: The kernel for each column, and for y unless `kernel_y` is given. With None it is
            `Gaussian()` for numbers and `Delta()` for categories.
        kernel_y: The kernel for y.
        permutations: The most for a column whose p-value cannot be approximated.
        seed: Fixes the random choices. No global generator is used or changed.
        progress: Whether a long run shows a bar, if standard error is a terminal.

    Returns:
        The scores and the p-values, each (columns,) in float64. A score is the unbiased CKA, which
        is near 0 for an independent column and at most 1. A constant column gets 0 and p = 1.

    Example:
        >>> X = np.random.default_rng(0).normal(size=(300, 20))
        >>> scores, pvalues = hsic_scores(X, X[:, 7] ** 2)
        >>> int(scores.argmax()), bool(pvalues[7] < 1e-6)
        (7, True)
    """
    checks.check_count("permutations", permutations, 1)
    if seed is not None:
        checks.check_count("seed", seed, 0)
    table, labels = Table("X", X), Table("y", y)
    table.check_same_rows(labels)
    table.check_rows(4, "hsic_scores")
    if kernel is not None:
        if checks.kernel_spec("kernel", kernel) == PRECOMPUTED:
            raise ValueError(
                "a column of X is no Gram matrix; give Precomputed() as kernel_y alone"
            )
        check_kernel_fits(table, kernel, "kernel")
    if kernel is None and kernel_y is None:
        labels.read_integers_as_classes(table.n // _ROWS_FOR_A_CLASS)
    random = np.random.default_rng(seed)
    target = _Target(Variable(labels, kernel if kernel_y is None else kernel_y, "kernel_y"), random)

    scores, pvalues = np.zeros(table.width), np.ones(table.width)
    if not target.squares:
        return scores, pvalues
    most, kernel = (bins.BINS, Gaussian()) if kernel is None else (bins.FINE_BINS, kernel)
    with Bar("Scoring", table.width, progress) as bar:
        queue = Queue(target.table, permutations, random, pvalues, bar)
        for lot in bins.binned(table, most, kernel.spec == DELTA):
            gram = lot.gram(kernel)
            scores[lot.columns], found = target.compare(lot, gram, 1 / (1 + permutations))
            pvalues[lot.columns] = found
            bar.advance(np.isfinite(found).sum())
            queue.add(lot, gram, np.flatnonzero(np.isnan(found)))
        queue.flush()
    return scores, pvalues


class _Target:
    """y's centred features F. Its Gram matrix is FFᵀ, whose diagonal q the statistic leaves out."""

    def __init__(self, y: Variable, random: np.random.Generator) -> None:
        n = self.n = y.n
        width = min(32 * y.columns, _MOST_FEATURES) if y.is_scaled else _MOST_FEATURES
        features = Features(y, random, width, cutoff=1e-4)(np.arange(n)).double()
        features -= features.mean(0)
        own = features.square().sum(1)
        # F and q, and then the two rows of zeros that `Binned.sums` needs.
        self.table = torch.nn.functional.pad(torch.column_stack([features, own]), (0, 0, 0, 2))
        whole = (features.T @ features).square().sum()
        estimator = Estimator.of(n, True)
        left = float(estimator.value(whole - own @ own, -own, -own)) / estimator.scale
        self.squares = left if left > 1e-10 * whole else 0.0  # Of its U, as in tails.py.

        gram, counts, levels, _ = (
            each[None]
            for each in gamma.summarise(
                lambda rows: features[rows] @ features[rows].T, own, _TARGET_SAMPLE
            )
        )
        self.moments = tails.moments(tails.centre_groups(gram, counts, n), counts, levels)

    def compare(self, lot: bins.Binned, gram: Tensor, floor: float) -> tuple[Array, Array]:
        """The scores, and the p-values with NaN for those that have to be permuted."""
        counts = torch.from_numpy(lot.counts)
        centred = tails.centre_groups(gram, counts, self.n)
        sums = torch.from_numpy(lot.sums(self.table.numpy()))
        features, own = sums[:, :, :-1], sums[:, :, -1]
        product = (centred @ features).mul_(features).sum((1, 2))
        product -= (centred.diagonal(0, 1, 2) * own).sum(1)
        moments = tails.moments(centred, counts, (counts > 0).sum(1))
        if not np.isfinite(moments.squares).all():
            raise ValueError("the kernel's values overflow float64; scale X down")
        varies = moments.squares > 0
        squares = np.where(varies, moments.squares, 1) * self.squares
        standardised = product.numpy() / np.sqrt(tails.variance(self.n, squares, 0))
        pvalues = tails.tail(standardised, self.n, moments, self.moments, floor)
        return (product.numpy() / np.sqrt(squares)).clip(-1, 1), np.where(varies, pvalues, 1)
