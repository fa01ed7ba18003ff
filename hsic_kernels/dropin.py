"""The HSIC classes of Conditional-i and HOOD, with their names and arguments, on the fused kernels.

ReBias, where they come from, has the same classes but defaults to algorithm="unbiased".
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from hsic_kernels.core import checks
from hsic_kernels.functional import hsic
from hsic_kernels.kernels import Gaussian, Kernel, Linear

__all__ = ["LinearHSIC", "RbfHSIC", "RbfHSICB"]

Bandwidth = float | Tensor | None


class _HSIC(nn.Module):
    """`sigma_y` defaults to `sigma_x`, and None is the median rule. `reduction` is ignored."""

    def __init__(
        self,
        sigma_x: Bandwidth = None,
        sigma_y: Bandwidth = None,
        algorithm: str = "biased",
        reduction: object = None,
    ) -> None:
        super().__init__()
        if algorithm not in ("biased", "unbiased"):
            raise ValueError(f"algorithm must be 'biased' or 'unbiased', got {algorithm!r}")
        self.sigma_x, self.sigma_y = sigma_x, sigma_x if sigma_y is None else sigma_y
        self._algorithm = algorithm

    @property
    def estimator(self) -> Callable[[Tensor, Tensor], Tensor]:
        """The method that `algorithm` chose."""
        return self.biased_estimator if self._algorithm == "biased" else self.unbiased_estimator

    def biased_estimator(self, input1: Tensor, input2: Tensor) -> Tensor:
        """tr(KHLH) / (n - 1)²"""
        return self._estimate(input1, input2, unbiased=False)

    def unbiased_estimator(self, input1: Tensor, input2: Tensor) -> Tensor:
        """That of Song et al. (2012)."""
        return self._estimate(input1, input2, unbiased=True)

    def forward(self, input1: Tensor, input2: Tensor, **kwargs: Any) -> Tensor:
        return self.estimator(input1, input2)

    def extra_repr(self) -> str:
        return f"sigma_x={self.sigma_x}, sigma_y={self.sigma_y}, algorithm={self._algorithm!r}"

    def _estimate(self, input1: Tensor, input2: Tensor, unbiased: bool) -> Tensor:
        x, y = self._rows("input1", input1), self._rows("input2", input2)
        return hsic(x, y, self._choose(self.sigma_x), self._choose(self.sigma_y), unbiased=unbiased)

    def _rows(self, argument: str, x: Tensor) -> Tensor:
        return checks.as_rows(argument, x)

    def _choose(self, sigma: Bandwidth) -> Kernel:
        return Gaussian(sigma)


class RbfHSIC(_HSIC):
    """Gaussian HSIC of two (n, ...) tensors, as a scalar.

    Args:
        sigma_x: A number, a tensor, or None for the median rule.
        sigma_y: The same for the second input. By default it is `sigma_x`.
        algorithm: "biased" or "unbiased".
        reduction: Ignored, as in the original.

    Example:
        >>> import torch
        >>> RbfHSIC(5.0)(torch.randn(16, 3, 4), torch.randn(16, 2)).shape
        torch.Size([])
    """


class LinearHSIC(_HSIC):
    """Linear HSIC of two (n, ...) tensors, as a scalar.

    Args:
        sigma_x: Ignored.
        sigma_y: Ignored.
        algorithm: "biased" or "unbiased".
        reduction: Ignored, as in the original.

    Example:
        >>> import torch
        >>> LinearHSIC()(torch.randn(16, 3, 4), torch.randn(16, 2)).shape
        torch.Size([])
    """

    def _choose(self, sigma: Bandwidth) -> Kernel:
        return Linear()


class RbfHSICB(_HSIC):
    """Gaussian HSIC of each entry of two (batch, n, d) tensors, as (batch,).

    Args:
        sigma_x: A number, a tensor, or None for the median rule.
        sigma_y: The same for the second input. By default it is `sigma_x`.
        algorithm: "biased" or "unbiased".
        reduction: Ignored, as in the original.

    Example:
        >>> import torch
        >>> RbfHSICB(5.0)(torch.randn(10, 16, 4), torch.randn(10, 16, 4)).shape
        torch.Size([10])
    """

    def _rows(self, argument: str, x: Tensor) -> Tensor:
        x = checks.as_tensor(argument, x)
        if x.dim() != 3:
            raise ValueError(f"{argument} must have shape (batch, n, d), got {tuple(x.shape)}")
        return x
