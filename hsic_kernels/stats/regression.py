"""Ridge regression on z, which learns from the data how rough each part of the function is.

Its functions are a piecewise linear one for each column, and features of the Gaussian kernel on all
columns together. Each kind is cut into octaves, from smooth to rough, and each octave has its own
penalty: the one of greatest marginal likelihood, by the updates of MacKay (1992).
"""

import math
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from hsic_kernels.stats.features import Features
from hsic_kernels.stats.progress import Bar
from hsic_kernels.stats.table import Array
from hsic_kernels.stats.variable import Variable, row_codes

_ROWS_AT_ONCE = 4096
_KEPT_NUMBERS = 1 << 24  # A design matrix up to this size is computed once.
_UPDATES = 5
# Relative to a function's sum of squares. Beyond the upper one, a function is left out.
_PENALTIES = 1e-9, 1e2
_ROWS_FOR_A_STRATUM = 5


def _octaves(count: int) -> Tensor:
    """The octave of each of so many functions: 0, 0, 1, 1, 2, 2, 2, 2, 3..."""
    return torch.arange(count).clamp(min=1).log2().long()


class Spline:
    """The line itself, and cosines through knots at quantiles, which are closer in the tails."""

    def __init__(self, values: Tensor, knots: int) -> None:
        self._values = values.contiguous()
        shares = (1 - np.cos(np.linspace(0, np.pi, knots))) / 4 + np.linspace(0, 0.5, knots)
        ordered = np.sort(self._values.numpy())
        places = np.unique(ordered[(shares * (len(values) - 1)).round().astype(int)])
        if len(distinct := np.unique(ordered)) <= knots:
            places = distinct
        self._knots = torch.from_numpy(places if len(places) > 1 else np.append(places, np.inf))
        count = len(self._knots)
        steps = torch.arange(count, dtype=torch.float64)
        cosines = torch.cos(torch.outer(steps + 0.5, steps[1:]) * (math.pi / count))
        line = (self._knots - self._knots[count // 2]).nan_to_num(0, 0, 0)
        line /= line.abs().max().clamp(min=1e-300)
        self._table = torch.cat([line[:, None], cosines / steps[1:]], 1)
        self.octaves = torch.cat([torch.zeros(1).long(), 1 + _octaves(count - 1)])

    def __call__(self, rows: slice) -> Tensor:
        values, knots = self._values[rows], self._knots
        left = torch.bucketize(values, knots[1:-1], right=True)
        share = (values - knots[left]) / (knots[left + 1] - knots[left])
        low, high = (self._table.index_select(0, at) for at in (left, left + 1))
        return low.lerp_(high, share[:, None])


class _Joint:
    def __init__(self, z: Variable, random: np.random.Generator, width: int) -> None:
        self._features = Features(z, random, width, (1.0, 0.4), cutoff=1e-6)
        self._index = np.arange(z.n)
        self.octaves = torch.cat(
            [_octaves(count).clamp(min=1) + 16 * i for i, count in enumerate(self._features.widths)]
        )

    def __call__(self, rows: slice) -> Tensor:
        return self._features(self._index[rows]).double()


def strata_and_terms(
    z: Variable, random: np.random.Generator
) -> tuple[Array, list[Spline | _Joint]]:
    """Strata, each of which gets a mean of its own, and the functions for what varies in them."""
    n, parts = z.n, z.table.parts
    if z.codes.max() < n // (2 * _ROWS_FOR_A_STRATUM) or (len(parts) == 1 and parts[0].levels):
        return z.codes, []
    strata = np.zeros(n, np.int64)
    if categories := [part for part in parts if part.levels]:
        strata = row_codes(categories)
        if strata.max() >= n // _ROWS_FOR_A_STRATUM:
            strata = row_codes([max(categories, key=lambda part: part.levels)])
    size = round(min(7 * n**0.42, 2 * n / 3, 400))  # Of the splines together, and of the rest.
    columns = z.rows() if not categories else z.without_largest_category()
    knots = int(np.clip(size // max(columns.shape[1], 2), 2, 2.5 * n**0.4))
    terms: list[Spline | _Joint] = [Spline(column, max(knots, 2)) for column in columns.T]
    return strata, terms + ([_Joint(z, random, max(size // 2, 2))] if z.table.width > 1 else [])


class Regression:
    """On the strata and on the functions of the terms. Targets are (n, count) in float64."""

    def __init__(self, strata: Array, terms: list[Spline | _Joint], bar: Bar) -> None:
        self._strata, self._terms, self._bar = torch.from_numpy(strata).long(), terms, bar
        self.n, self._counts = len(strata), torch.from_numpy(np.bincount(strata)).double()[:, None]
        labels = [term.octaves + 64 * i for i, term in enumerate(terms)]
        self._octaves = torch.cat([torch.zeros(0).long(), *labels]).unique(return_inverse=True)[1]
        self.size = len(self._octaves)
        self._kept: list[Tensor] = []
        gram = torch.zeros(self.size, self.size, dtype=torch.float64)
        sums = gram.new_zeros(len(self._counts), self.size)
        for rows, design in self._designs():
            gram.addmm_(design.T, design)
            sums.index_add_(0, self._strata[rows], design)
        whole = gram.diagonal().clone()
        self._gram = gram.addmm_(sums.T, sums / self._counts, alpha=-1)
        # The functions of an octave share a prior, so their penalties are in one unit.
        sizes = torch.maximum(gram.diagonal(), 1e-4 * whole).clamp(min=1e-30)
        self.units = self._by_octave(sizes) / self._by_octave(torch.ones_like(sizes))

    def penalties(self, targets: Tensor, products: Tensor) -> Tensor:
        """For each function, in its unit. `products` is from `project`."""
        total, freedom = self.centred(targets).square().sum(), self.n - len(self._counts)
        penalties = torch.full_like(self.units, min(30 / self.n, 0.3))
        for _ in range(_UPDATES if total > 0 and self.size else 0):
            used, inverse = self._inverse(penalties)
            weights, shares = torch.zeros_like(products), torch.zeros_like(penalties)
            weights[used] = inverse @ products[used]
            # How far the data, and not the penalty, fix each weight.
            shares[used] = 1 - (penalties * self.units)[used] * inverse.diagonal()
            left = total - (weights * (2 * products - self._gram @ weights)).sum()
            noise = left.clamp(min=1e-14 * total) / (freedom - shares.sum()).clamp(min=1)
            squares = self._by_octave(weights.square().sum(1)) * self.units
            penalties = (self._by_octave(shares) * noise / squares).nan_to_num(math.inf, math.inf)
            penalties = penalties.clamp(min=_PENALTIES[0])
        return penalties

    def project(self, targets: Tensor) -> Tensor:
        """(functions, count)"""
        centred, products = self.centred(targets), targets.new_zeros(self.size, targets.shape[1])
        for rows, design in self._designs():
            products.addmm_(design.T, centred[rows])
        return products

    def weights(self, products: Tensor, penalties: Tensor) -> Tensor:
        used, inverse = self._inverse(penalties)
        return torch.zeros_like(products).index_copy_(0, used, inverse @ products[used])

    def residuals(self, targets: Tensor, weights: Tensor) -> Tensor:
        left = targets.clone()
        for rows, design in self._designs():
            left[rows].addmm_(design, weights, alpha=-1)
        return self.centred(left)

    def inflation(self, penalties: Tensor) -> float:
        """How much more a sum of products of residuals varies than their squares suggest.

        Residuals are R times the noise, so they are not independent. This is n tr(R⁴) / tr(R²)².
        """
        used, inverse = self._inverse(penalties)
        kept = inverse * (penalties * self.units)[used]  # R, on the span of the functions.
        twice, rest = kept @ kept, self.n - len(self._counts) - len(used)
        second, fourth = rest + twice.trace(), rest + (twice * twice.T).sum()
        rows = self.n - (self._counts == 1).sum()  # A row alone in its stratum has no residual.
        return float(rows * fourth / second.clamp(min=1e-9) ** 2)

    def centred(self, targets: Tensor) -> Tensor:
        if len(self._counts) == 1:
            return targets - targets.mean(0)
        sums = targets.new_zeros(len(self._counts), targets.shape[1])
        return targets - (sums.index_add_(0, self._strata, targets) / self._counts)[self._strata]

    def _inverse(self, penalties: Tensor) -> tuple[Tensor, Tensor]:
        """The functions that are used, and the inverse of their penalised Gram matrix."""
        (used,) = (penalties < _PENALTIES[1]).nonzero(as_tuple=True)
        matrix = self._gram.index_select(0, used).index_select(1, used)
        matrix.diagonal().add_((penalties.clamp(min=_PENALTIES[0]) * self.units)[used])
        return used, torch.cholesky_inverse(torch.linalg.cholesky(matrix))

    def _by_octave(self, values: Tensor) -> Tensor:
        """Gives each function the sum over its octave."""
        return torch.zeros_like(values).index_add_(0, self._octaves, values)[self._octaves]

    def _designs(self) -> Iterator[tuple[slice, Tensor]]:
        for number, top in enumerate(range(0, self.n if self.size else 0, _ROWS_AT_ONCE)):
            rows = slice(top, top + _ROWS_AT_ONCE)
            if number < len(self._kept):
                design = self._kept[number]
            else:
                design = torch.cat([term(rows) for term in self._terms], 1)
                if top * self.size < _KEPT_NUMBERS:
                    self._kept.append(design)
            yield rows, design
            self._bar.advance(len(design) / self.n)
