"""The upper tail of T = tr(KHLH) over all permutations, and whether that approximation holds.

Centring as the unbiased estimator does leaves U and V off the diagonals, with rows that sum to 0,
and u and v on them. T is a constant plus two parts that are not correlated: <U, V>, which is the
unbiased statistic, and (1 - 2/n) u·v, for u and v less their means.

With many rows, none of which stands out, T is a weighted sum of chi-squares. Its tail is taken to
be that of a gamma variable plus a normal one, with T's own mean, variance and skewness, and with
the gamma's scale near the largest weight. Where a few rows or pairs carry T, as with sparse data,
its tail is like a Poisson's and far heavier. The terms of the skewness tell the two cases apart.
"""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from hsic_kernels.core.estimators import NOTHING_LEFT, Estimator
from hsic_kernels.stats.table import Array

_FEWEST_ROWS = 20
# The approximation holds while what it leaves out changes the logarithm of p by less than this,
_MOST_ERROR = 0.4
# and while single rows and pairs add less than this to T's skewness, and to its kurtosis.
_MOST_LUMPINESS = 0.6
_SMALL_TABLE = 6  # Degrees of freedom.


class Moments(NamedTuple):
    """Sums over one side's U and u. Each is (batch,), or broadcasts to that."""

    squares: Array  # The sum of U[i, j]².
    cubes: Array
    fourths: Array
    triangles: Array  # tr(U³)
    cycles: Array  # About tr(U⁴).
    diagonal_squares: Array  # The sum of u[i]².
    diagonal_cubes: Array
    squares_by_diagonal: Array  # The sum of U[i, j]² u[i].
    quadratic: Array  # uᵀUu
    levels: Array  # How many different rows there are.

    def at(self, index: int | Array) -> "Moments":
        return Moments(*(np.atleast_1d(field[index]) for field in self))


def centre_groups(gram: Tensor, counts: Tensor, n: int) -> Tensor:
    """U, for n rows that come in groups of equal ones.

    `gram` is (batch, groups, groups), with the kernel between two different rows of those groups.
    `counts` is (batch, groups), and may have zeros.
    """
    estimator, inside = Estimator.of(n, True), gram.diagonal(0, 1, 2)
    sums = (gram @ counts[:, :, None])[:, :, 0] - inside
    offsets = estimator.row * sums - estimator.total / 2 * (counts * sums).sum(1, keepdim=True)
    centred = (gram - offsets[:, :, None]).sub_(offsets[:, None])
    centred.diagonal(0, 1, 2).mul_(counts > 1)  # A group of one has no such pair.
    # What is left may be rounding alone, as it is of a single row that differs from the rest.
    left, whole = (torch.linalg.vector_norm(m, dim=2) for m in (centred, gram))
    real = left.masked_fill(counts == 0, 0).amax(1) > NOTHING_LEFT**0.5 * whole.amax(1)
    return centred if real.all() else centred.mul_(real[:, None, None])


def moments(
    centred: Tensor, counts: Tensor, levels: Tensor, diagonal: Tensor | None = None
) -> Moments:
    """Of U from `centre_groups`, and of u, (batch, groups), if the diagonal counts."""

    def rows(matrix: Tensor, weights: Tensor = counts) -> Tensor:
        """Each row's sum over all the other rows."""
        return (matrix @ weights[:, :, None])[:, :, 0]

    inside, squared = centred.diagonal(0, 1, 2), centred * centred
    paths = (centred * counts[:, None]) @ centred
    row_squares = rows(squared) - inside**2
    u = torch.zeros_like(counts) if diagonal is None else diagonal
    sums = torch.stack(
        [
            row_squares,
            rows(squared * centred) - inside**3,
            rows(squared.square_()) - inside**4,
            # Less the triangles that pass through a row twice.
            rows(paths * centred) - 3 * inside * row_squares - inside**3,
            rows(paths.square_()),
            u**2,
            u**3,
            row_squares * u,
            u * (rows(centred, counts * u) - inside * u),
        ]
    )
    return Moments._make([*(sums * counts).sum(2).cpu().numpy(), levels.cpu().numpy()])


def count_levels(gram: Tensor) -> Tensor:
    """How many different rows one Gram matrix has, but for rounding."""
    marks = (gram @ torch.arange(len(gram)).to(gram).square().sin()).sort().values
    return 1 + (marks.diff() > 1e-6 * (marks[-1] - marks[0])).sum()


def variance(n: int, squares: Array | float, diagonal_squares: Array | float) -> Array:
    """Of T, from the products of the two sides' sums."""
    return np.asarray(2 * squares / (n * (n - 3)) + diagonal_squares / (n - 1))


def third_moment(n: int, x: Moments, y: Moments) -> Array:
    """The third central moment of T, for n >= 6.

    It is a sum over the ways in which three pairs can share rows. Since the rows of U sum to 0,
    each way comes down to the sums in `Moments`, and it meets the same way in V with a chance of
    1 in n (n - 1) ... for as many rows as it has.
    """
    two, three, four, five, six = (1 / float(math.perm(n, rows)) for rows in range(2, 7))

    def both(cubes: int, triangles: int) -> Array:
        first, second = (cubes * side.cubes + triangles * side.triangles for side in (x, y))
        return np.asarray(first * second)

    pairs = (
        both(1, 0) * (4 * two + 24 * three + 56 * four)
        + both(0, 1) * 8 * three
        + both(1, -1) * 24 * four
        + both(2, -1) * (48 * five + 64 * six)
    )
    one_diagonal = 4 * two + 20 * three + 52 * four + 64 * five
    return np.asarray(
        pairs
        + 3 * x.squares_by_diagonal * y.squares_by_diagonal * one_diagonal
        + 3 * x.quadratic * y.quadratic * (2 * two + 4 * three + 4 * four)
        + x.diagonal_cubes * y.diagonal_cubes * n * n * three
    )


def tail(score: Array, n: int, x: Moments, y: Moments, floor: float) -> Array:
    """The p-value of each standardised T, or NaN where only permuting can tell.

    Beyond the range in which the approximation holds, it gives a cautious value if even that is
    below `floor`, the smallest p-value that permuting could give.
    """
    if n < _FEWEST_ROWS:
        return np.full_like(score, np.nan)
    with np.errstate(all="ignore"):
        deviation = np.sqrt(
            variance(n, x.squares * y.squares, x.diagonal_squares * y.diagonal_squares)
        )
        skewness = np.maximum(third_moment(n, x, y) / deviation**3, 1e-3)
        # How far the largest weight of the chi-squares is above their typical one.
        ratio = np.prod(np.broadcast_arrays(*(_top_ratio(side) for side in (x, y))), 0)
        share = 1 / ratio.clip(1.001, 2)  # The gamma variable's share of the variance.

        # The terms of the skewness that would vanish if no row or pair stood out.
        lumps = (
            4 * abs(x.cubes * y.cubes) / n**2
            + 12 * abs(x.squares_by_diagonal * y.squares_by_diagonal) / n**2
            + 6 * abs(x.quadratic * y.quadratic) / n**2
            + abs(x.diagonal_cubes * y.diagonal_cubes) / n
        ) / deviation**3
        kurtosis = 8 * x.fourths * y.fourths / n**2 / deviation**4
        # The next term of Edgeworth's series, for chi-squares of this weight.
        weight = (2 * x.triangles * y.triangles / n**3 / deviation**3).clip(0, 0.5**0.5)
        above = np.maximum(score, 0)
        error = lumps * above**3 / (6 * (1 + 4 * weight**2) * (1 + 8 * weight**2))
        error = error + _lattice_error(above, n, x, y)
        holds = (error < _MOST_ERROR) & (np.maximum(lumps, kurtosis) < _MOST_LUMPINESS)

        # Bennett's inequality says how much less a score counts if it comes in jumps of this size.
        jump = np.sqrt(np.maximum(lumps, kurtosis) * above) / (2 * np.maximum(weight**2, 0.25))
        jump = np.maximum(jump, 1e-4)
        discounted = above * 2 * ((1 + jump) * np.log1p(jump) - jump) / jump**2
        pvalue, _ = _gamma_plus_normal(score, skewness, share)
        _, cautious = _gamma_plus_normal(discounted, skewness, share)
    return np.where(holds, pvalue, np.where(cautious < floor, cautious, np.nan))


def _lattice_error(score: Array, n: int, x: Moments, y: Moments) -> Array:
    """A small table of counts gives T few values. A smooth tail misses half of each step."""
    # For a flag with a share p of ones, this is 1 / (p (1 - p)).
    first, second = (n * np.sqrt(side.fourths) / side.squares + 3 for side in (x, y))
    freedom = (x.levels - 1) * (y.levels - 1)
    slope = np.sqrt(1 + 2**0.5 * score) + 0.5  # Of the logarithm of a normal tail.
    error = slope * np.sqrt(first * second / n) / (2 * freedom)
    return np.where(freedom <= _SMALL_TABLE, np.nan_to_num(error, nan=np.inf), 0)


def _top_ratio(x: Moments) -> Array:
    return np.asarray(np.nan_to_num(x.cycles / x.triangles * x.squares / x.triangles, nan=1.0))


def _gamma_plus_normal(score: Array, skewness: Array, share: Array) -> tuple[Array, Array]:
    """Its tail by the saddlepoint method, and Chernoff's bound on it. The variance is 1."""
    from scipy.special import ndtr

    scale, rest = skewness / (2 * share), 1 - share
    score = np.where(abs(score) < 1e-3, 1e-3, score)  # The formula is 0/0 at the mean.
    # The tilt t solves share t / (1 - scale t) + rest t = score.
    middle = 1 + scale * score
    tilt = 2 * score / (middle + np.sqrt(middle**2 - 4 * rest * scale * score))
    gap = 1 - scale * tilt
    cumulant = share / scale**2 * (-np.log1p(-scale * tilt) - scale * tilt) + rest * tilt**2 / 2
    exponent = tilt * score - cumulant
    root = np.sign(score) * np.sqrt(2 * exponent)
    curvature = tilt * np.sqrt(share / gap**2 + rest)
    return ndtr(-root - np.log(curvature / root) / root), np.exp(-exponent)
