"""Permutation p-values for many columns, each of which stops once its p-value is known well enough.

That is the rule of Besag and Clifford (1991), whose level is exact. A sparse column costs only its
rows that are not zero, and columns of one size share their draws, in a matrix product.
"""

from collections import defaultdict
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from hsic_kernels.stats.bins import Binned
from hsic_kernels.stats.progress import Bar
from hsic_kernels.stats.table import Array

_ENOUGH = 25  # Permutations that reach the statistic. They leave an error of a fifth of p.
_CUTOFF = (
    0.02  # Of a column's second eigenvalue, since the first may only tell zeros from the rest.
)
_NUMBERS_AT_ONCE = 1 << 20
_MOST_WAITING = 1 << 23  # Numbers in the features of the columns that are yet to be permuted.
_TIED = 1e-5  # Relative to the size of a statistic's terms, which are in float32.


class _Columns(NamedTuple):
    """Columns as their rows outside one bin, about which the kernel is taken. Zeros fill them up.

    With y's F and q at those rows, the unbiased statistic is |features F|² + linear·q + a constant.
    """

    places: Tensor  # (columns,)
    rows: Tensor  # (columns, size)
    features: Tensor  # (columns, rank, size)
    linear: Tensor  # (columns, size)


class Queue:
    """Writes into `pvalues`. `target` is y's features F and their squared norms q, side by side,
    with two more rows of zeros.
    """

    def __init__(
        self, target: Tensor, count: int, random: np.random.Generator, pvalues: Array, bar: Bar
    ) -> None:
        self._n, self._count = len(target) - 2, count
        self._features, self._own = target[:, :-1].float().contiguous(), target[:, -1].float()
        self._random, self._pvalues, self._bar = random, pvalues, bar
        self._waiting: dict[tuple[int, int], list[_Columns]] = defaultdict(list)
        self._numbers = 0

    def add(self, lot: Binned, gram: Tensor, chosen: Array) -> None:
        if not len(chosen):
            return
        n, (anchor, bins, outside) = self._n, lot.background(chosen, self._n)
        by_bin = _features_of_bins(gram[chosen], torch.from_numpy(lot.counts[chosen]), anchor)
        ranks = (by_bin != 0).any(2).sum(1).numpy()
        shapes = np.minimum(_round_up(outside.sum(1)), n), _round_up(ranks)
        for size, rank in np.unique(np.stack(shapes, 1), axis=0):
            (some,) = np.nonzero((shapes[0] == size) & (shapes[1] == rank))
            column, entry = np.nonzero(outside[some])
            slot = np.arange(len(column)) - np.searchsorted(column, column)
            rows = np.full((len(some), size), n + 1)
            rows[column, slot] = lot.rows[chosen[some[column]], entry]
            features = torch.zeros(len(some), rank, size, dtype=torch.float32)
            found = by_bin[some[column], :rank, bins[some[column], entry]].float()
            features[column, :, slot] = pad(found, (0, rank - found.shape[1]))
            own = features.square().sum(1)
            others = (features * features.sum(2, keepdim=True)).sum(1) - own
            places = torch.from_numpy(lot.columns[chosen[some]])
            self._waiting[size, rank].append(
                _Columns(places, torch.from_numpy(rows), features, others * 2 / (n - 2) - own)
            )
            self._numbers += features.numel()
        if self._numbers > _MOST_WAITING:
            self.flush()

    def flush(self) -> None:
        for size in sorted({size for size, _ in self._waiting}):
            alike = [lots for (own, _), lots in self._waiting.items() if own == size]
            runs = [
                self._start(_Columns(*map(torch.cat, zip(*lots, strict=True)))) for lots in alike
            ]
            self._permute(runs, size)
        self._waiting.clear()
        self._numbers = 0

    def _start(self, columns: _Columns) -> "_Run":
        observed = []
        step = max(_NUMBERS_AT_ONCE // (columns.rows.shape[1] * self._features.shape[1]), 1)
        for rows, features, linear in zip(*(each.split(step) for each in columns[1:]), strict=True):
            square = (features @ self._features[rows]).square_().sum((1, 2))
            terms = linear * self._own[rows]
            observed.append(square + terms.sum(1) - _TIED * (square + terms.abs().sum(1)))
        return _Run(columns, torch.cat(observed), torch.zeros_like(columns.places))

    def _permute(self, runs: list["_Run"], size: int) -> None:
        done, most = 0, max(4 * _NUMBERS_AT_ONCE // (size * self._features.shape[1]), 1)
        while runs and done < self._count:
            count = min(max(done // 2, 2 * _ENOUGH), self._count - done, most, 1024)
            rows = torch.from_numpy(_draws(self._random, self._n, size, count))
            rows = rows.T.flatten()
            met = [
                each.index_select(0, rows).view(size, -1) for each in (self._features, self._own)
            ]
            runs = [self._step(run, met, done) for run in runs]
            runs, done = [run for run in runs if len(run.reached)], done + count
        for run in runs:
            self._finish(run.columns.places, (1 + run.reached.double()) / (1 + done))

    def _step(self, run: "_Run", met: list[Tensor], done: int) -> "_Run":
        """Takes some more permutations, and returns the columns that go on."""
        features, own = met
        columns, count = run.columns, own.shape[1]
        step = max(_NUMBERS_AT_ONCE // (columns.features.shape[1] * features.shape[1]), 1)
        ones = features.new_ones(self._features.shape[1])  # Faster than a sum over short rows.
        squares = [
            (some @ features).square_().sum(1).view(len(some), count, -1) @ ones
            for some in columns.features.split(step)
        ]
        statistics = torch.cat(squares).addmm_(columns.linear, own)
        reached = (statistics >= run.observed[:, None]).cumsum(1).add_(run.reached[:, None])
        if (ended := reached[:, -1] >= _ENOUGH).any():
            taken = done + 1 + (reached[ended] < _ENOUGH).sum(1)
            self._finish(columns.places[ended], _ENOUGH / taken.double())
            columns = _Columns(*(each[~ended] for each in columns))
        return _Run(columns, run.observed[~ended], reached[~ended, -1])

    def _finish(self, places: Tensor, pvalues: Tensor) -> None:
        self._pvalues[places.numpy()] = pvalues.numpy()
        self._bar.advance(len(places))


class _Run(NamedTuple):
    columns: _Columns
    observed: Tensor  # Each statistic, less what counts as a tie.
    reached: Tensor  # How many permutations have reached it so far.


def _round_up(counts: Array) -> Array:
    """To a power of two."""
    return np.asarray(1 << np.ceil(np.log2(counts.clip(min=1))).astype(int))


def _features_of_bins(gram: Tensor, counts: Tensor, anchor: Array) -> Tensor:
    """(columns, rank, bins), the strongest first, of the kernel that is 0 for the anchor's rows."""
    each = np.arange(len(anchor))
    gram = gram - gram[each, anchor][:, None]
    gram = gram - gram[each, :, anchor][:, :, None]
    roots = counts.sqrt()
    values, vectors = torch.linalg.eigh(gram * roots[:, None] * roots[:, :, None])
    values = values / values[:, -1:].clamp(min=1e-300)
    kept = values > (_CUTOFF * values[:, -2:-1]).clamp(min=1e-9)
    features: Tensor = vectors * (values * kept).sqrt()[:, None] / roots.clamp(min=1)[:, :, None]
    return features.flip(2).mT


def _draws(random: np.random.Generator, n: int, size: int, count: int) -> Array:
    """(count, size): the first rows of so many permutations."""
    if 4 * size > n:
        return random.permuted(np.tile(np.arange(n), (count, 1)), axis=1)[:, :size]
    rows, pending = random.integers(n, size=(count, size)), np.arange(count)
    while len(pending):  # Each repeat is drawn again, which favours no row.
        keys = np.sort(rows[pending] * size + np.arange(size))
        draw, place = np.nonzero(keys[:, 1:] // size == keys[:, :-1] // size)
        rows[pending[draw], keys[draw, place + 1] % size] = random.integers(n, size=len(draw))
        pending = pending[np.unique(draw)]
    return rows
