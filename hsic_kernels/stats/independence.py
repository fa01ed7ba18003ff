"""Tests of independence, on the biased HSIC in float64."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from hsic_kernels.core import checks
from hsic_kernels.core.estimators import Estimator
from hsic_kernels.core.spec import as_batch, with_float64
from hsic_kernels.engine.blocks import GramBlocks, fixed_sigma
from hsic_kernels.engine.fallback import retrying
from hsic_kernels.kernels import Gaussian, Kernel
from hsic_kernels.stats import null


class IndependenceResult(NamedTuple):
    statistic: float  # The biased hsic(x, y).
    pvalue: float


@retrying
@torch.no_grad()
def independence_test(
    x: Any,
    y: Any,
    kernel: Kernel = Gaussian(),
    kernel_y: Kernel | None = None,
    *,
    method: str = "permutation",
    permutations: int = 999,
    seed: int | None = None,
    backend: str = "auto",
) -> IndependenceResult:
    """Tests whether the rows of x are independent of the rows of y.

    Args:
        x: A tensor or anything array-like, of shape (n,) or (n, d), with no missing value.
        y: The same, with the same n.
        kernel: The kernel for x, and for y unless `kernel_y` is given.
        kernel_y: The kernel for y.
        method: "permutation", whose level is exact, or "gamma", a quick approximation.
        permutations: The p-value is (1 + those that reach the statistic) / (1 + permutations).
        seed: Fixes the permutations, on any device. No global generator is used or changed.
        backend: "auto", "cpp", "triton", "cuda" or "torch".

    Returns:
        A named tuple of the `statistic`, which is the biased hsic(x, y), and the `pvalue`.

    Example:
        >>> x = np.linspace(-1, 1, 100)
        >>> independence_test(x, x**2, seed=0).pvalue
        0.001
    """
    if method not in ("permutation", "gamma"):
        raise ValueError(f"method must be 'permutation' or 'gamma', got {method!r}")
    checks.check_count("permutations", permutations, 1)
    if seed is not None:
        checks.check_count("seed", seed, 0)
    x, y = (with_float64(t) if isinstance(t, Tensor) else t for t in (x, y))
    device = next((t.device for t in (x, y) if isinstance(t, Tensor)), None)
    xs, ys = _samples("x", x, device), _samples("y", y, device)
    checks.check_pair(("x", "y"), xs, ys, unbiased=False)
    if method == "gamma":
        checks.check_rows("x", xs, 4, "the gamma test")
    kernel_y = kernel if kernel_y is None else kernel_y
    first, second = [
        GramBlocks(data, checks.kernel_spec(name, own), fixed_sigma(name, own, xs.device), backend)
        for name, own, data in (("kernel", kernel, xs), ("kernel_y", kernel_y, ys))
    ]
    if method == "gamma":
        trace, pvalue = null.gamma(first, second)
    else:
        random = np.random.default_rng(seed)
        trace, pvalue = null.permutation(first, second, permutations, random)
    return IndependenceResult(Estimator.of(xs.shape[1]).scale * trace, pvalue)


def _samples(argument: str, x: Any, device: torch.device | None) -> Tensor:
    """Returns (1, n, d) in float64. What is not a tensor yet goes to `device`."""
    if not isinstance(x, Tensor):
        x = torch.as_tensor(_numbers(argument, x), device=device)
    checks.check_tensor(argument, x)
    if x.dim() not in (1, 2):
        hint = "; flatten each sample to one row" if x.dim() > 2 else ""
        raise ValueError(f"{argument} must have shape (n,) or (n, d), got {tuple(x.shape)}{hint}")
    checks.check_features(argument, x)
    samples = as_batch(x).detach().double()
    if bad := (~samples[0].isfinite().all(1)).nonzero()[:, 0].tolist():
        raise ValueError(
            f"{argument} has a missing or infinite value in {len(bad)} of its rows, first in row "
            f"{bad[0]}; drop those rows from both inputs, or fill them in"
        )
    return samples


def _numbers(argument: str, x: Any) -> np.ndarray[Any, Any]:
    """A float64 copy, with NaN for None and for what is masked."""
    try:
        array = np.ma.asarray(x)
        if array.dtype.kind not in "biufO":
            raise TypeError(f"it holds {array.dtype}")
        if array.dtype.kind == "O" and any(isinstance(v, (str, bytes)) for v in array.flat):
            raise TypeError("it holds text")  # Which numpy would read, if it is made of digits.
        return np.asarray(np.ma.filled(array.astype(np.float64), np.nan), order="C")
    except (TypeError, ValueError) as error:
        raise TypeError(
            f"{argument} must be an array of real numbers with no missing value, and categories "
            f"must be encoded as numbers: {error}"
        ) from None
