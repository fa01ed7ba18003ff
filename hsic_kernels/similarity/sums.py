"""Sums over the Gram matrices of many inputs, a block at a time.

The back end computes each block on or above the diagonal once for each input. Every sum then comes
from those blocks in float64, so it is exact for the rounded entries, whatever cancels later.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from hsic_kernels.backends import base
from hsic_kernels.core.estimators import LITTLE_LEFT, NOTHING_LEFT, Estimator
from hsic_kernels.engine.blocks import GramBlocks, spans

BLOCK_BYTES = 64 << 20  # For one block of every input.
_CACHE_BYTES = 2 << 20


class LayerSums(NamedTuple):
    """Of m matrices, of which the first a each meet the last b. Diagonals are summed apart."""

    products: Tensor  # (a, b)
    squares: Tensor  # (m,)
    rows: Tensor  # (m, n)
    diagonals: Tensor  # (m, n)
    noise: Tensor  # (m,): what rounding alone could leave of `squares` after centring.
    fourth_powers: Tensor  # (m,): only float32 entries need these, in order to be judged.

    def counted(self, estimator: Estimator) -> tuple[Tensor, Tensor, Tensor]:
        """The first three, over the entries that the estimator counts."""
        if not estimator.diagonal:
            return self.products, self.squares, self.rows
        own = self.diagonals
        return self.products + self.meet(own), self.squares + own.square().sum(1), self.rows + own

    def hsic(self, estimator: Estimator) -> tuple[Tensor, Tensor]:
        """Of each pair that meets, (a, b), and of each matrix with itself, (m,)."""
        products, squares, rows = self.counted(estimator)
        cross = estimator.combine(products, self.meet(rows), self.meet(rows.sum(1, keepdim=True)))
        squares = estimator.value(squares, rows, rows)
        return cross, squares.masked_fill(squares < estimator.scale * self.noise, 0)

    def meet(self, vectors: Tensor) -> Tensor:
        """The inner products of the first a with the last b."""
        a, b = self.products.shape
        return vectors[:a] @ vectors[-b:].T


def add_up(layers: Sequence[GramBlocks], a: int, b: int, unbiased: bool) -> LayerSums:
    """If they are to serve the `unbiased` estimator, they may be those of centred matrices."""
    sums = _one_pass(layers, a, b)
    if unbiased and layers[0].dtype == torch.float64:
        estimator = Estimator.of(sums.rows.shape[1], unbiased)
        if (sums.hsic(estimator)[1] < LITTLE_LEFT * estimator.scale * sums.squares).any():
            again = _one_pass(layers, a, b, estimator.offsets(sums.rows))
            return again._replace(noise=NOTHING_LEFT * sums.squares)
    return sums


def _one_pass(
    layers: Sequence[GramBlocks], a: int, b: int, offsets: Tensor | None = None
) -> LayerSums:
    like, m, dtype = layers[0].x, len(layers), layers[0].dtype
    n, side = like.shape[1], math.isqrt(BLOCK_BYTES // (m * dtype.itemsize))
    # On a CPU the entries should stay in the cache. Elsewhere they should be worth a launch.
    parts = spans(n, min(side, 512) if like.is_cpu else side)
    at_once = _CACHE_BYTES if like.is_cpu else BLOCK_BYTES
    room = base.allocate(like, (m * parts[0].stop ** 2,), dtype)
    shapes = (a, b), (m,), (m, n), (m, n), (m,), (m,)
    sums = LayerSums(*(like.new_zeros(shape, dtype=torch.float64) for shape in shapes))
    for index, rows in enumerate(parts):
        for cols in parts[index:]:
            height, width = rows.stop - rows.start, cols.stop - cols.start
            blocks = room[: m * height * width].view(m, height, width)
            for x, block in zip(layers, blocks, strict=True):
                x.write(rows, cols, block)
            if offsets is not None:
                blocks -= offsets[:, rows, None] + offsets[:, None, cols]
            _add(sums, blocks, rows, cols, max(at_once // (8 * m * width), 1))
    return sums


def _add(sums: LayerSums, blocks: Tensor, rows: slice, cols: slice, lines: int) -> None:
    copies = 1 if rows == cols else 2
    if rows == cols:
        sums.diagonals[:, rows] = blocks.diagonal(0, 1, 2)
        blocks.diagonal(0, 1, 2).zero_()
    for part, row_sums in zip(
        blocks.split(lines, 1), sums.rows[:, rows].split(lines, 1), strict=True
    ):
        entries = part.double()
        row_sums += entries.sum(2)
        if rows != cols:
            sums.rows[:, cols] += entries.sum(1)
        entries = entries.flatten(1)
        sums.products.add_(sums.meet(entries), alpha=copies)
        if blocks.dtype == torch.float64:
            sums.squares.add_(torch.linalg.vector_norm(entries, dim=1).square_(), alpha=copies)
            continue
        entries.square_()  # It is a copy.
        sums.squares.add_(entries.sum(1), alpha=copies)
        sums.fourth_powers.add_(torch.linalg.vector_norm(entries, dim=1).square_(), alpha=copies)
