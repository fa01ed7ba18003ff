"""The algebra of the two estimators."""

from typing import NamedTuple

from torch import Tensor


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
        rows = (k_sums * l_sums).sum(-1)
        totals = k_sums.sum(-1) * l_sums.sum(-1)
        return self.scale * (products - 2 * self.row * rows + self.total * totals)

    def offsets(self, row_sums: Tensor) -> Tensor:
        return self.row * row_sums - self.total / 2 * row_sums.sum(-1, keepdim=True)

    def centre(self, matrix: Tensor) -> Tensor:
        """Centres a whole symmetric matrix, whose diagonal is zero if it does not count."""
        offsets = self.offsets(matrix.sum(-1))
        return matrix - offsets[..., :, None] - offsets[..., None, :]
