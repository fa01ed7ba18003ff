"""The textbook formulas in float64, to check the back ends against. They take O(n² d) memory.

Each function takes the arguments of the public function of its name, except `backend`.
"""

import torch
from torch import Tensor

from hsic_kernels.core import bandwidth, checks
from hsic_kernels.core.arrays import Data
from hsic_kernels.core.estimators import NOTHING_LEFT
from hsic_kernels.kernels import (
    Delta,
    Distance,
    Gaussian,
    Kernel,
    Linear,
    Matern,
    Precomputed,
    Radial,
)


def squared_distances(x: Tensor) -> Tensor:
    """|a - b|² for all pairs of rows of (..., n, d), by direct differences."""
    total = x.new_zeros(())
    for column in x.unbind(-1):
        total = total + (column[..., :, None] - column[..., None, :]) ** 2
    return total


def median_sigma(x: Tensor) -> Tensor:
    """The median rule for (n, d)."""
    distances = squared_distances(bandwidth.sample(x.double()[None])[0])
    distances = distances[distances != 0]
    if len(distances) == 0:
        return distances.new_ones(())
    middle = distances.median().detach()
    return distances[(distances - middle).abs() <= bandwidth.TIE * middle].mean().sqrt()


def _rows(x: Data) -> Tensor:
    rows = checks.as_tensor("x", x).double()
    return rows[:, None] if rows.dim() == 1 else rows


def _matrix(x: Data, kernel: Kernel, for_centring: bool) -> Tensor:
    """K. For centring, it is K up to what that removes, in the form that keeps the most digits."""
    if isinstance(kernel, Delta):
        labels = checks.as_tensor("x", x)
        labels = labels[:, None] if labels.dim() == 1 else labels
        equal = (labels[..., :, None, :] == labels[..., None, :, :]).all(-1)
        return equal + 0 * _rows(x).sum(-1, keepdim=True)
    x = _rows(x)
    if isinstance(kernel, Precomputed):
        k = (x + x.mT) / 2
        return k - k.detach().flatten(-2).median(-1).values[..., None, None] * for_centring
    if isinstance(kernel, Distance):
        return -_root(squared_distances(x))
    if isinstance(kernel, Linear):
        if for_centring:  # Products of large IDs or time stamps would round their differences away.
            x = x - x.detach().sort(-2).values[..., x.shape[-2] // 2, None, :]
        return x @ x.mT
    sigma = kernel.sigma
    if sigma is None:
        sigma = torch.stack([median_sigma(rows) for rows in x.reshape(-1, *x.shape[-2:])])
    sigma = torch.as_tensor(sigma, dtype=torch.float64, device=x.device)
    s = squared_distances(x) / sigma.reshape((-1, 1, 1) if x.dim() == 3 else ()) ** 2
    terms = []
    for scale in kernel.scales:
        k, less_one = _function(kernel, s / scale**2)
        # A wide kernel is 1 minus very little, and centring removes the 1.
        wide = k.detach().mean((-1, -2), keepdim=True) > 0.75
        terms.append(torch.where(wide, less_one, k) if for_centring else k)
    return torch.stack(terms).mean(0)


def _root(s: Tensor) -> Tensor:
    """Its gradient at 0 is 0."""
    return s.masked_fill(s == 0, 1).sqrt() * (s != 0)


def _function(kernel: Radial, s: Tensor) -> tuple[Tensor, Tensor]:
    """f(s) and f(s) - 1."""
    name = kernel.spec.function
    if name in ("gaussian", "imq"):
        log = -s / 2 if name == "gaussian" else -torch.log1p(s) / 2
        return torch.exp(log), torch.expm1(log)
    if isinstance(kernel, Matern) and name == "matern":
        t = _root(2 * kernel.nu * s)
        rest = {0.5: 0 * t, 1.5: t, 2.5: t + t * t / 3}[kernel.nu]
        return (1 + rest) * torch.exp(-t), torch.expm1(-t) + rest * torch.exp(-t)
    s = torch.where(s == 0, s.detach(), s)  # The function may be steep there.
    return kernel.value(s), kernel.value_less_one(s)


def gram(x: Data, kernel: Kernel = Gaussian(), *, centered: bool = False) -> Tensor:
    """K, or HKH with H = I - 11ᵀ/n."""
    k = _matrix(x, kernel, centered)
    if centered:
        k = k - k.mean(-1, keepdim=True) - k.mean(-2, keepdim=True) + k.mean((-1, -2), keepdim=True)
    return k


def u_centered(k: Tensor) -> Tensor:
    """Centring that leaves the diagonal out."""
    n = k.shape[-1]
    off_diagonal = 1 - torch.eye(n, dtype=k.dtype, device=k.device)
    sums = (k * off_diagonal).sum(-1, keepdim=True)
    total = sums.sum(-2, keepdim=True)
    return (k - sums / (n - 2) - sums.mT / (n - 2) + total / ((n - 1) * (n - 2))) * off_diagonal


def hsic(
    x: Data,
    y: Data,
    kernel: Kernel = Gaussian(),
    kernel_y: Kernel | None = None,
    *,
    unbiased: bool = False,
) -> Tensor:
    """tr(KHLH) / (n - 1)², or the unbiased estimator of Song et al. (2012).

    The latter is written as a product of centred matrices. Multiplied out, it is their formula,
    which cancels too many digits to judge a float32 result by.
    """
    kernel_y = kernel if kernel_y is None else kernel_y
    if unbiased:
        products = u_centered(_matrix(x, kernel, True)) * u_centered(_matrix(y, kernel_y, True))
    else:
        products = gram(x, kernel, centered=True) * gram(y, kernel_y, centered=True)
    n = products.shape[-1]
    return products.sum((-1, -2)) / (n * (n - 3) if unbiased else (n - 1) ** 2)


def cka(
    x: Data,
    y: Data,
    kernel: Kernel = Linear(),
    kernel_y: Kernel | None = None,
    *,
    unbiased: bool = False,
) -> Tensor:
    """hsic(x, y) / sqrt(hsic(x, x) hsic(y, y)), or 0 where either square is only rounding."""
    kernel_y = kernel if kernel_y is None else kernel_y
    value = hsic(x, y, kernel, kernel_y, unbiased=unbiased)
    for rows, own in (x, kernel), (y, kernel_y):
        square = hsic(rows, rows, own, unbiased=unbiased)
        k = _matrix(rows, own, True).detach()
        counted = k - torch.diag_embed(k.diagonal(0, -2, -1)) if unbiased else k
        empty = square <= NOTHING_LEFT * counted.square().mean((-1, -2))
        value = value * ~empty / square.masked_fill(empty, 1).sqrt()
    return value


def mmd(x: Data, y: Data, kernel: Kernel = Gaussian(), *, unbiased: bool = False) -> Tensor:
    """The mean of the kernel within x, plus that within y, less twice that between them."""
    x, y = _rows(x), _rows(y)
    batch, n = torch.broadcast_shapes(x.shape[:-2], y.shape[:-2]), x.shape[-2]
    k = _matrix(torch.cat([t.expand(*batch, -1, -1) for t in (x, y)], -2), kernel, True)

    def within(block: Tensor) -> Tensor:
        size = block.shape[-1]
        if not unbiased:
            return block.mean((-1, -2))
        hollow = block - torch.diag_embed(block.diagonal(0, -2, -1))
        return hollow.sum((-1, -2)) / (size * (size - 1))

    return within(k[..., :n, :n]) + within(k[..., n:, n:]) - 2 * k[..., :n, n:].mean((-1, -2))


def conditional_hsic(q: Data, bank: Data, kernel: Kernel = Gaussian()) -> Tensor:
    """The mean over classes c of hsic(q, bank[c])."""
    return torch.stack([hsic(q, queue, kernel) for queue in bank]).mean(0)
