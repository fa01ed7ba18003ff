"""A test of x against y given z, in time linear in n.

If they are independent given z, any function of (x, z) is uncorrelated with any function of (y, z),
once both have lost their means given z (Daudin, 1980). The functions are kernel features, the means
come from a regression, and the statistics are squared norms of the residuals' cross-covariances.

A bias in those is the product of the errors of two regressions. So x first loses its own fitted
mean and spread, which changes nothing about the question. If z sets only those, the features have
nothing left to be predicted by. Otherwise, functions of the fitted mean help the second regression.
"""

import math
from itertools import product
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from hsic_kernels.stats import ridges, shifts
from hsic_kernels.stats.features import Features
from hsic_kernels.stats.progress import Bar
from hsic_kernels.stats.regression import Regression, Spline, Term, most_knots, strata_and_terms
from hsic_kernels.stats.shifts import Cell, slices
from hsic_kernels.stats.table import Array, Table
from hsic_kernels.stats.variable import Variable

PASSES = 6  # The usual number over the rows, each of which advances the bar by 1.
_SCALES = 4.0, 1.0, 0.4
_MOST_FEATURES = 32  # For each scale.
_FAR = 10.0  # Where outliers begin, in units of a column's spread.
_BETTER = 0.9  # The share of the typical residual that drawing them in has to get below.
_MOST_TIED = 0.2  # A column with a larger share of equal values keeps its mean.
_UNDERSMOOTHING = 0.1  # Of the best penalty. A test suffers more from bias than from variance.
_NOTHING_LEFT = 1e-10  # Of a sum of squares.
_SIGN_BLOCKS = 512
_MOST_LUMPINESS = 0.1  # The product of the two sides' kurtoses, over n.


class _Side(NamedTuple):
    """What is left of one side's features."""

    residuals: Tensor  # (n, features)
    columns: list[slice]  # Those of each scale, the widest first.


def test(
    x: Variable, y: Variable, z: Variable, count: int, random: np.random.Generator, bar: Bar
) -> tuple[float, float]:
    """T = tr(KL) for the residual kernels at the median rule, and the p-value."""
    n, everything = x.n, np.arange(x.n)
    strata, terms = strata_and_terms(z, random)
    regression = Regression(strata, terms, bar)
    means = _Means.fit(regression, [_own_columns(side, random) for side in (x, y)])
    if terms and (more := _ridges(z, means, random)):
        means = _Means.fit(regression := regression.with_terms(more), means.targets)
    noises = _evenly_spread(regression, means.left)
    variables = list(map(_as_noise, (x, y), means.targets, noises))

    maps = [Features(side, random, _width(side), _SCALES, cutoff=0.02) for side in variables]
    targets = [each(everything).double() for each in maps]
    if terms:
        fitted = map(_leading, map(torch.sub, means.targets, means.left))
        knots = round(min(1.5 * n**0.33, 40))
        regression = regression.with_terms([Spline(each, knots) for each in fitted])
    both = torch.cat(targets, 1)
    products = regression.project(both)
    halves = slices([each.shape[1] for each in targets])
    # One smoother serves all features, so that the dependence between residuals is known.
    penalties = regression.penalties(both, products)
    penalties[: len(means.penalties)].clamp_(max=means.penalties)
    penalties *= _UNDERSMOOTHING
    left = _residuals(regression, both, regression.weights(products, penalties))
    first, second = (
        _Side(left[:, half], slices(each.widths)) for half, each in zip(halves, maps, strict=True)
    )

    a, cells = _with_modulation(first, second, z, random)
    b = second.residuals.float()
    statistics = _flip_signs(a, b, cells, count, random)
    statistics[1:] *= regression.inflation(penalties)
    pvalue = shifts.pvalue(statistics)
    if _kurtosis(first) * _kurtosis(second) > _MOST_LUMPINESS * n:
        # Signs cannot show how often rare values would coincide. Exchanging y between rows that
        # expect the same y can.
        expected = _leading(targets[1] - second.residuals).numpy()
        order = np.lexsort((random.random(n), expected.astype(np.float32)))
        quiet = Bar("", 1, False)
        turned = shifts.resample(a.__getitem__, b.__getitem__, cells, order, count, random, quiet)
        pvalue = max(pvalue, shifts.pvalue(turned))
    a, b = (
        side.residuals[:, side.columns[each.scales.index(1)]] * each.unit**0.5
        for side, each in zip((first, second), maps, strict=True)
    )
    return float((a.T @ b).square().sum()), pvalue


def _width(variable: Variable) -> int:
    return min(4 + 4 * variable.columns, _MOST_FEATURES) if variable.is_scaled else _MOST_FEATURES


class _Means(NamedTuple):
    """The first regression, of each side's own columns."""

    targets: list[Tensor]
    left: list[Tensor]  # Their residuals.
    penalties: Tensor  # The smaller of the two sides'.

    @classmethod
    def fit(cls, regression: Regression, targets: list[Tensor]) -> "_Means":
        """Least squares chases outliers, unless z explains them. So a side that has any is fitted
        with them drawn in as well, and the better fit of the typical row is kept.
        """
        tries = [(side, each) for side, each in enumerate(targets)]
        tries += [
            (side, each.clamp(-_FAR, _FAR)) for side, each in tries if each.abs().max() > _FAR
        ]
        whole = torch.cat([each for _, each in tries], 1)
        parts, products = slices([each.shape[1] for _, each in tries]), regression.project(whole)
        penalties = [regression.penalties(whole[:, part], products[:, part]) for part in parts]
        weights = map(regression.weights, (products[:, part] for part in parts), penalties)
        left = _residuals(regression, whole, torch.cat(list(weights), 1))
        best = [0, 1]
        for number, (side, _) in list(enumerate(tries))[2:]:
            drawn_in, plain = (left[:, parts[i]].abs().median() for i in (number, side))
            best[side] = number if drawn_in < _BETTER * plain else side
        return cls(
            [tries[i][1] for i in best],
            [left[:, parts[i]] for i in best],
            torch.minimum(*(penalties[i] for i in best)),
        )


def _residuals(regression: Regression, targets: Tensor, weights: Tensor) -> Tensor:
    left = regression.residuals(targets, weights)
    return left.mul_(left.square().sum(0) > _NOTHING_LEFT * targets.square().sum(0))


def _own_columns(side: Variable, random: np.random.Generator) -> Tensor:
    if side.is_scaled:
        return side.rows()
    return Features(side, random, _MOST_FEATURES, cutoff=0.1)(np.arange(side.n)).double()


def _evenly_spread(regression: Regression, residuals: list[Tensor]) -> list[Tensor]:
    """Each over its fitted size given z, so that the noisiest rows do not drown the rest."""
    sizes = (both := torch.cat(residuals, 1)).abs()
    logs = (sizes + sizes.median(0).values.clamp(min=1e-150) / 2).log()
    products = regression.project(logs)
    weights = regression.weights(products, regression.penalties(logs, products))
    fitted = regression.centred(logs) - regression.residuals(logs, weights)
    even = both / fitted.clamp(-3, 3).exp()
    return list(even.split([each.shape[1] for each in residuals], 1))


def _as_noise(side: Variable, target: Tensor, left: Tensor) -> Variable:
    # A discrete column less a smooth mean would be harder to predict, and not easier.
    if side.is_scaled and (smooth := _is_smooth(target)).any():
        return Variable(Table(side.table.name, torch.where(smooth, left, target)), None)
    return side


def _ridges(z: Variable, means: _Means, random: np.random.Generator) -> list[Term]:
    """A function along a direction of z for each side whose residuals still show one."""
    numbers = z.numbers()
    if not 2 <= numbers.shape[1] <= ridges.MOST_COLUMNS:
        return []
    found = [ridges.ridge(numbers, _leading(left), random) for left in means.left]
    return [Spline(each, min(most_knots(z.n), 64)) for each in found if each is not None]


def _is_smooth(columns: Tensor) -> Tensor:
    ordered, run = np.sort(columns.numpy(), axis=0), math.ceil(_MOST_TIED * len(columns))
    return torch.from_numpy(~(ordered[run:] == ordered[:-run]).any(0))


def _leading(values: Tensor) -> Tensor:
    """(n,): the first principal component."""
    centred = values - values.mean(0)
    return centred.mv(torch.linalg.eigh(centred.T @ centred)[1][:, -1])


def _with_modulation(
    first: _Side, second: _Side, z: Variable, random: np.random.Generator
) -> tuple[Tensor, list[Cell]]:
    """x's residuals in float32, and the cells.

    The last cell has x's widest features times features of z. It finds a dependence whose sign
    changes with z, and so averages out.
    """
    weights = Features(z, random, min(4 + 4 * z.columns, 16), cutoff=0.05)(np.arange(z.n))
    weights -= weights.mean(0)
    a = first.residuals.float()
    modulated = (a[:, first.columns[0], None][:, :8] * weights[:, None]).flatten(1)
    cells = list(product(first.columns, second.columns))
    if len(first.columns) == len(second.columns) == len(_SCALES):
        # Each cell costs the others power, so the narrowest kernels meet only each other.
        cells = [*product(first.columns[:-1], second.columns[:-1]), cells[-1]]
    cells.append((slice(a.shape[1], a.shape[1] + modulated.shape[1]), second.columns[0]))
    return torch.cat([a, modulated], 1), cells


def _flip_signs(
    a: Tensor, b: Tensor, cells: list[Cell], count: int, random: np.random.Generator
) -> Array:
    """(1 + count, cells), by the wild bootstrap: each block of rows gets a random sign."""
    n, blocks = len(a), min(len(a), _SIGN_BLOCKS)
    order = torch.from_numpy(random.permutation(n))
    a, b = (
        torch.nn.functional.pad(side[order], (0, 0, 0, -n % blocks)).view(-1, blocks, side.shape[1])
        for side in (a, b)
    )
    sums = [
        (a[:, :, rows].permute(1, 2, 0) @ b[:, :, cols].transpose(0, 1)).flatten(1)
        for rows, cols in cells
    ]
    found = []
    for done in range(0, 1 + count, 4096):
        bits = random.integers(2, size=(min(4096, 1 + count - done), blocks), dtype=np.int8)
        bits[: done == 0] = 1
        signs = torch.from_numpy(2 * bits - 1).float()
        found.append(torch.stack([(signs @ each).square_().sum(1) for each in sums], 1))
    return torch.cat(found).double().numpy()


def _kurtosis(side: _Side) -> float:
    """Of the widest features. It is about 1 over the share of rows that matter."""
    squares = side.residuals[:, side.columns[0]].square().sum(1)
    return float(squares.square().mean() / squares.mean().square().clamp(min=1e-300))
