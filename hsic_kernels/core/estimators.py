"""The algebra of the two estimators."""

from typing import NamedTuple

import torch
from torch import Tensor

# A square is HSIC of a matrix with itself, and centring for the unbiased estimator can take nearly
# all of it, as it does of one wild row. If less than this share is left, even float64 sums have
# lost too much, and a second pass takes the first one's offsets off each entry before it sums.
LITTLE_LEFT = 1e-5
# What is less than this share after that is the entries' own rounding, and counts as 0.
NOTHING_LEFT = 1e-24


class Estimator(NamedTuple):
    """HSIC = scale (sum of K∘L - 2 row k·l + total (sum of k)(sum of l)), with row sums k and l.

    The unbiased estimator takes these sums without the diagonal. Either equals scale times the sum
    of K∘C, where C is L centred: C_ij = L_ij - u_i - u_j with the `offsets` u. So dHSIC/dK is
    scale C, and a constant added to K or L changes nothing.
    """

    diagonal: bool
    row: float
    total: float
    scale: float

    @classmethod
    def of(cls, n: int, unbiased: bool = False) -> "Estimator":
        if unbiased:
            return cls(False, 1 / (n - 2), 1 / (n - 1) / (n - 2), 1 / n / (n - 3))
        # One row has no HSIC, but its Gram matrix can be centred.
        return cls(True, 1 / n, 1 / n / n, 1 / max(n - 1, 1) ** 2)

    def value(self, products: Tensor, k_sums: Tensor, l_sums: Tensor) -> Tensor:
        return self.combine(products, (k_sums * l_sums).sum(-1), k_sums.sum(-1) * l_sums.sum(-1))

    def combine(self, products: Tensor, rows: Tensor, totals: Tensor) -> Tensor:
        return self.scale * (products - 2 * self.row * rows + self.total * totals)

    def offsets(self, row_sums: Tensor) -> Tensor:
        return self.row * row_sums - self.total / 2 * row_sums.sum(-1, keepdim=True)

    def centre(self, matrix: Tensor) -> Tensor:
        """Centres a whole symmetric matrix, whose diagonal is zero if it does not count."""
        offsets = self.offsets(matrix.sum(-1))
        return matrix - offsets[..., :, None] - offsets[..., None, :]


class Sums(NamedTuple):
    """What a pass over tiles adds up, for each output. Sums of different tiles may be added.

    The three are views of one float64 tensor, (outputs, 4 n + 4), so that one all-reduce takes all.
    If the estimator counts the diagonal, a back end may add it in with the rest.
    """

    rows: Tensor  # (outputs, 2, n): the row sums of K and of L, without the diagonal.
    diagonals: Tensor  # (outputs, 2, n)
    products: Tensor  # (outputs, 4): the sums of K∘L, K∘K, L∘L and (K∘L)², without the diagonal.

    @staticmethod
    def width(n: int) -> int:
        return 4 * n + 4

    @classmethod
    def of(cls, packed: Tensor) -> "Sums":
        lines = packed[:, :-4].unflatten(1, (2, 2, -1))
        return cls(lines[:, 0], lines[:, 1], packed[:, -4:])

    def counted(self, estimator: Estimator) -> tuple[Tensor, Tensor]:
        """The row sums and the products, over the entries that the estimator counts."""
        if not estimator.diagonal:
            return self.rows, self.products
        k, m = self.diagonals.unbind(1)
        own = torch.stack([k * m, k * k, m * m, (k * m).square()], 1).sum(2)
        return self.rows + self.diagonals, self.products + own

    def finish(self, estimator: Estimator) -> tuple[Tensor, Tensor]:
        """Returns HSIC of x with y, x with x and y with y, (outputs, 3), and the offsets."""
        rows, products = self.counted(estimator)
        k, m = rows.unbind(1)
        terms = estimator.value(
            products[:, :3], torch.stack([k, k, m], 1), torch.stack([m, k, m], 1)
        )
        return terms, estimator.offsets(rows)


def alignment(cross: Tensor, square_x: Tensor, square_y: Tensor) -> Tensor:
    """CKA from its three values of HSIC. Where a square is 0, it is 0 and so is its gradient."""
    for square in square_x, square_y:
        empty = square == 0
        cross = cross * ~empty / square.masked_fill(empty, 1).sqrt()
    # Rounding must not take it past 1, where an arc cosine would be NaN.
    return cross + (cross.clamp(-1, 1) - cross).detach()


def alignment_slopes(terms: Tensor) -> Tensor:
    """The derivatives of CKA by its three values of HSIC, which lie along the last dimension."""
    cross, squares = terms[..., :1], terms[..., 1:]
    empty = (squares == 0).any(-1, keepdim=True)
    squares = squares.masked_fill(empty, 1)
    slope = ~empty / squares.sqrt().prod(-1, keepdim=True)
    return torch.cat([slope, cross * slope / squares / -2], -1)
