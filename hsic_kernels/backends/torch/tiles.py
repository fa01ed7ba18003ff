"""Tiles of a Gram matrix in plain, differentiable float64 PyTorch."""

import torch
from torch import Tensor

from hsic_kernels.core.spec import GIVEN, KernelSpec
from hsic_kernels.kernels import FUNCTIONS

# |a|² + |b|² - 2 a·b is trusted down to this share of |a|² + |b|²: about 13 digits are left.
_TRUSTED = 1e-3


def _middle(values: Tensor) -> Tensor:
    """A median along dimension 1. Tensor.median would refuse to run in deterministic mode."""
    return values.sort(1).values[:, values.shape[1] // 2, None]


class Tiles:
    """For x of shape (members, n, d). Rows and columns are given as slices, which are equal or
    do not overlap.

    If the matrix is to be `centred`, its values come less a typical one, which centring would
    remove anyway, along with the digits that it hides.
    """

    def __init__(
        self, x: Tensor, kernel: KernelSpec, sigma: Tensor | None, centred: bool = True
    ) -> None:
        self._data, self._given = x, kernel == GIVEN
        self._centred = centred
        self.radial = FUNCTIONS[kernel.function] if kernel.metric == "distance" else None
        # A median of a few rows, unlike the mean, is not dragged away by wild rows.
        sample = x.detach()[:, :: (x.shape[1] // 16) | 1].double()
        self._origin = _middle(sample).nan_to_num(0, 0, 0) * bool(centred or self.radial)
        sigma = sample.new_ones(1) if sigma is None else sigma
        self.sigma = torch.where((sigma > 0) & sigma.isfinite(), sigma, torch.nan)[:, None, None]
        if self.radial and centred:
            distances = (sample - sample.roll(sample.shape[1] // 2, 1)).square().sum(-1)
            s = _middle(distances)[:, None] / self.sigma.detach().square()
            self._near_one = self.radial.value(s) > 0.5
            self._typical = self._less_one_or_zero(s)

    def rows(self, span: slice) -> Tensor:
        """The rows, less a typical row. An infinity becomes NaN, not a row that is far away."""
        rows = self._data[:, span].double() - self._origin
        return rows + rows.detach() * 0

    def pairs(self, rows: slice, cols: slice) -> Tensor:
        """a·b for the linear kernel, and s = |a - b|² / sigma² for the others."""
        if self._given:
            return self._data[:, rows, cols]
        a, b = self.rows(rows), self.rows(cols)
        if not self.radial:
            return a @ b.mT
        norms = a.square().sum(-1)[:, :, None] + b.square().sum(-1)[:, None, :]
        distances = torch.baddbmm(norms, a, b.mT, alpha=-2)
        if rows == cols:
            distances, norms = without_diagonal(distances), without_diagonal(norms)
        # Only on the CPU is it free to look whether any digits were lost.
        if not a.is_cpu or (distances < _TRUSTED * norms).any():
            raw_a, raw_b = (self._data.detach()[:, span].double() for span in (rows, cols))
            direct = torch.cdist(raw_a, raw_b, compute_mode="donot_use_mm_for_euclid_dist")
            distances = direct.square() + (distances - distances.detach())
        return distances / self.sigma.square()

    def values(self, pairs: Tensor) -> Tensor:
        if not self.radial:
            return pairs
        if not self._centred:
            return self.radial.value(pairs)
        return self._less_one_or_zero(pairs) - self._typical

    def _less_one_or_zero(self, s: Tensor) -> Tensor:
        assert self.radial
        if s.is_cpu and self._near_one.all():
            return self.radial.value_less_one(s)
        if s.is_cpu and not self._near_one.any():
            return self.radial.value(s)
        return torch.where(self._near_one, self.radial.value_less_one(s), self.radial.value(s))


def without_diagonal(square: Tensor) -> Tensor:
    return square * (1 - torch.eye(square.shape[-1], dtype=square.dtype, device=square.device))
