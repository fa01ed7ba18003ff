"""Ridge regression on z, which learns from the data how rough each part of the function is.

Its functions are a spline for each column, and features of the Gaussian kernel on all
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

_ROWS_AT_ONCE = 2048
_KEPT_NUMBERS = 1 << 24  # A design matrix up to this size is computed once.
_BAND = 128  # Functions.
_FINER = 16  # Entries of a spline's table from one knot to the next.
_UPDATES = 4
# Relative to a function's sum of squares. Beyond the upper one, a function is left out.
_PENALTIES = 1e-9, 20.0
_ROWS_FOR_A_STRATUM = 5


def _octaves(count: int) -> Tensor:
    """The octave of each of so many functions: 0, 0, 1, 1, 2, 2, 2, 2, 3..."""
    return torch.arange(count).clamp(min=1).log2().long()


class Spline:
    """The line itself, and cubic splines through cosines at the knots.

    The knots lie between even quantiles and even steps. The splines are read from a table.
    """

    def __init__(self, values: Tensor, knots: int) -> None:
        from scipy.interpolate import CubicSpline

        distinct = np.unique(values.numpy())
        middle = distinct[len(distinct) // 2]
        spread = float(np.median(abs(distinct - middle))) or 1.0
        self._values = ((values - middle) / spread).contiguous()
        # Drawing in the tails keeps a cubic from swinging between far knots.
        places = np.arcsinh((distinct - middle) / spread / 2)
        if len(places) > knots:
            blend = np.linspace(0, 1, len(places)) + (places - places[0]) / np.ptp(places)
            places = places[np.searchsorted(blend[:-1], np.linspace(0, 2, knots))]
        places = places[np.diff(places, prepend=-np.inf) > 1e-9]
        places = places if len(places) > 1 else np.append(places, places + 1)
        count, steps = len(places), np.arange(len(places))
        cosines = np.cos(np.outer(steps + 0.5, steps[1:]) * (np.pi / count)) / steps[1:]
        grid = np.interp(np.arange((count - 1) * _FINER + 1) / _FINER, steps, places)
        self._knots = torch.from_numpy(line := 2 * np.sinh(grid))
        table = np.column_stack([line / abs(line).max(), CubicSpline(places, cosines)(grid)])
        self._table = torch.from_numpy(table)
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


Term = Spline | _Joint


def strata_and_terms(z: Variable, random: np.random.Generator) -> tuple[Array, list[Term]]:
    """Strata, each of which gets a mean of its own, and the functions for what varies in them."""
    n, parts = z.n, z.table.parts
    if z.codes.max() < n // (2 * _ROWS_FOR_A_STRATUM) or (len(parts) == 1 and parts[0].levels):
        return z.codes, []
    strata = np.zeros(n, np.int64)
    if categories := [part for part in parts if part.levels]:
        strata = row_codes(categories)
        if strata.max() >= n // _ROWS_FOR_A_STRATUM:
            strata = row_codes([max(categories, key=lambda part: part.levels)])
    columns = z.rows() if not categories else z.without_largest_category()
    knots = min(most_knots(n), round(min(n / 2, 10 * n**0.42, 400)) // columns.shape[1])
    terms: list[Term] = [Spline(column, max(knots, 2)) for column in columns.T]
    if z.table.width > 1:
        terms.append(_Joint(z, random, round(min(3 * n**0.42, n / 4, 150))))
    return strata, terms


def most_knots(n: int) -> int:
    return round(min(3 * n**0.4, n / 3, 200))


class Regression:
    """On the strata and on the functions of the terms. Targets are (n, count) in float64."""

    def __init__(
        self, strata: Array, terms: list[Term], bar: Bar, earlier: "Regression | None" = None
    ) -> None:
        self._strata, self._terms, self._bar = torch.from_numpy(strata).long(), terms, bar
        self.n, self._counts = len(strata), torch.from_numpy(np.bincount(strata)).double()[:, None]
        labels = [term.octaves + 64 * i for i, term in enumerate(terms)]
        self._octaves = torch.cat([torch.zeros(0).long(), *labels]).unique(return_inverse=True)[1]
        self.size, known = len(self._octaves), earlier.size if earlier else 0
        # For the first pieces of rows: the design matrix, and how many terms it has.
        self._kept: list[tuple[Tensor, int]] = earlier._kept if earlier else []
        self._products = torch.zeros(self.size, self.size, dtype=torch.float64)
        sums = self._products.new_zeros(len(self._counts), self.size)
        for rows, design in self._designs():
            for top in range(known, self.size, _BAND):  # Only the lower triangle, and what is new.
                band = slice(top, top + _BAND)
                self._products[band, : band.stop] += design[:, band].T @ design[:, : band.stop]
            if len(sums) == 1:
                sums += design.sum(0)
            else:
                sums.index_add_(0, self._strata[rows], design)
        if earlier:
            self._products[:known, :known] = earlier._products
        whole = self._products.tril() + self._products.tril(-1).T
        self._gram = whole.addmm(sums.T, sums / self._counts, alpha=-1)
        self._roots: dict[bytes, tuple[Tensor, Tensor]] = {}
        # The functions of an octave share a prior, so their penalties are in one unit.
        sizes = torch.maximum(self._gram.diagonal(), 1e-4 * whole.diagonal()).clamp(min=1e-30)
        self.units = self._by_octave(sizes) / self._by_octave(torch.ones_like(sizes))

    def with_terms(self, more: list[Term]) -> "Regression":
        """A regression on these too, after which this one may not be used."""
        return Regression(self._strata.numpy(), self._terms + more, self._bar, self)

    def penalties(self, targets: Tensor, products: Tensor) -> Tensor:
        """For each function, in its unit. `products` is from `project`."""
        total, freedom = self.centred(targets).square().sum(), self.n - len(self._counts)
        penalties = torch.full_like(self.units, min(30 / self.n, 0.3))
        for _ in range(_UPDATES if total > 0 and self.size else 0):
            used, root = self._inverse_root(penalties)
            weights, shares = torch.zeros_like(products), torch.zeros_like(penalties)
            weights[used] = root.T @ (root @ products[used])
            # How far the data, and not the penalty, fix each weight.
            shares[used] = 1 - (penalties * self.units)[used] * root.square().sum(0)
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
        used, root = self._inverse_root(penalties)
        return torch.zeros_like(products).index_copy_(0, used, root.T @ (root @ products[used]))

    def residuals(self, targets: Tensor, weights: Tensor) -> Tensor:
        left = targets.clone()
        for rows, design in self._designs():
            left[rows].addmm_(design, weights, alpha=-1)
        return self.centred(left)

    def inflation(self, penalties: Tensor) -> float:
        """How much more a sum of products of residuals varies than their squares suggest.

        Residuals are R times the noise, so they are not independent. This is n tr(R⁴) / tr(R²)².
        """
        used, root = self._inverse_root(penalties)
        kept = root * (penalties * self.units)[used] @ root.T  # R, on the span of the functions.
        twice, rest = kept @ kept, self.n - len(self._counts) - len(used)
        second, fourth = rest + twice.trace(), rest + (twice * twice.T).sum()
        rows = self.n - (self._counts == 1).sum()  # A row alone in its stratum has no residual.
        return float(rows * fourth / second.clamp(min=1e-9) ** 2)

    def centred(self, targets: Tensor) -> Tensor:
        if len(self._counts) == 1:
            return targets - targets.mean(0)
        sums = targets.new_zeros(len(self._counts), targets.shape[1])
        return targets - (sums.index_add_(0, self._strata, targets) / self._counts)[self._strata]

    def _inverse_root(self, penalties: Tensor) -> tuple[Tensor, Tensor]:
        """The functions that are used, and W such that WᵀW inverts their penalised Gram matrix."""
        if (key := penalties.numpy().tobytes()) not in self._roots:
            (used,) = (penalties < _PENALTIES[1]).nonzero(as_tuple=True)
            matrix = torch.from_numpy(self._gram.numpy().take(used, 0).take(used, 1))
            matrix.diagonal().add_((penalties.clamp(min=_PENALTIES[0]) * self.units)[used])
            lower, identity = (
                torch.linalg.cholesky(matrix),
                torch.eye(len(used), dtype=matrix.dtype),
            )
            self._roots[key] = used, torch.linalg.solve_triangular(lower, identity, upper=False)
        return self._roots[key]

    def _by_octave(self, values: Tensor) -> Tensor:
        """Gives each function the sum over its octave."""
        return torch.zeros_like(values).index_add_(0, self._octaves, values)[self._octaves]

    def _designs(self) -> Iterator[tuple[slice, Tensor]]:
        for number, top in enumerate(range(0, self.n if self.size else 0, _ROWS_AT_ONCE)):
            rows = slice(top, top + _ROWS_AT_ONCE)
            is_kept = number < len(self._kept)
            design, count = self._kept[number] if is_kept else (self._counts.new_empty(0), 0)
            if count < len(self._terms):
                design = torch.cat([design, *(term(rows) for term in self._terms[count:])], 1)
                if is_kept or (number == len(self._kept) and top * self.size < _KEPT_NUMBERS):
                    self._kept[number : number + 1] = [(design, len(self._terms))]
            yield rows, design
            self._bar.advance(len(design) / self.n)
