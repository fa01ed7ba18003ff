"""Other ways to conditional_hsic(q, bank, kernel). With one class, that is also `hsic`."""

from functools import partial

import torch
from torch import Tensor

import condi.reporting.paper
from hsic_kernels import IMQ, Delta, Distance, Gaussian, Kernel, Linear, Matern, Precomputed
from hsic_kernels.core import bandwidth


def _distances(x: Tensor, factor: float = 1, plus: float = 0) -> Tensor:
    """plus + factor |a - b|², with both folded into the product."""
    norms = x.square().sum(-1) * factor
    rows = norms + plus if plus else norms
    return torch.baddbmm(rows[:, :, None] + norms[:, None, :], x, x.mT, alpha=-2 * factor)


def _sorting_is_faster(pairs: Tensor) -> bool:
    """On a GPU, `median` gives each member a single block, so a few members leave the chip idle."""
    return pairs.is_cuda and len(pairs) < 32


def _median(distances: Tensor) -> Tensor:
    n = distances.shape[1]
    rows, cols = torch.triu_indices(n, n, 1, device=distances.device)
    pairs = distances.flatten(1).index_select(1, rows * n + cols)
    if _sorting_is_faster(pairs):
        middle = pairs.detach().argsort(1)[:, (pairs.shape[1] - 1) // 2, None]
        return pairs.gather(1, middle)[:, None]
    return pairs.median(1).values[:, None, None]


def median_bandwidth(x: Tensor) -> Tensor:
    return _median(_distances(x)).sqrt()


def gram(x: Tensor, kernel: Kernel) -> Tensor:
    """Of (members, n, d)."""
    if isinstance(kernel, Linear):
        return x @ x.mT
    if isinstance(kernel, Precomputed):
        return x
    if isinstance(kernel, Delta):
        return (x.flatten(1)[:, :, None] == x.flatten(1)[:, None, :]).float()  # Of one column.
    if isinstance(kernel, Distance):
        return -_distances(x).clamp(min=1e-12).sqrt()
    if isinstance(kernel, Matern):
        t = _distances(x, 2 * kernel.nu / kernel.sigma**2).clamp(min=1e-12).sqrt()
        return (-t).exp() if kernel.nu == 0.5 else (1 + t) * (-t).exp()
    if len(kernel.scales) > 1:
        exponents = _distances(x, -0.5 / kernel.sigma**2)
        return sum((exponents / scale**2).exp() for scale in kernel.scales) / len(kernel.scales)
    if not isinstance(kernel, (Gaussian, IMQ)):
        return kernel.value(_distances(x, kernel.sigma**-2))
    if isinstance(kernel.sigma, Tensor):
        return (_distances(x) * (-0.5 / kernel.sigma**2)).exp()
    if kernel.sigma is None:
        distances = _distances(x)
        sample = distances if x.shape[1] <= bandwidth.MOST_ROWS else _distances(bandwidth.sample(x))
        if isinstance(kernel, IMQ):
            return (1 + distances / _median(sample)).rsqrt()
        return (distances * (-0.5 / _median(sample))).exp()
    if isinstance(kernel, IMQ):
        return _distances(x, kernel.sigma**-2, 1).rsqrt()
    return _distances(x, -0.5 / kernel.sigma**2).exp()


def centred(matrix: Tensor) -> Tensor:
    rows = matrix.mean(-2, keepdim=True)
    return matrix - (rows.mT + (rows - rows.mean(-1, keepdim=True)))


def paper(q: Tensor, bank: Tensor, kernel: Kernel) -> Tensor:
    """The paper has the Gaussian kernel with a given sigma. The others get the same cubic trace."""
    if isinstance(kernel, Gaussian) and kernel.sigma is not None:
        return condi.reporting.paper.conditional_hsic(q, bank, kernel.sigma)
    return condi.reporting.paper.mean_trace(q, bank, partial(gram, kernel=kernel))


def expert(q: Tensor, bank: Tensor, kernel: Kernel) -> Tensor:
    """No cubic product, one Gram matrix of q, and the classes' matrices averaged first. The linear
    kernel takes covariances where they are fewer operations."""
    classes, n, d = bank.shape
    if isinstance(kernel, Linear) and 2 * classes * d < (classes + 3) * n:
        return ((q - q.mean(0)).T @ bank).square().sum() / (classes * (n - 1) ** 2)
    other = centred(gram(bank, kernel).mean(0))
    return (gram(q[None], kernel)[0] * other).sum() / (n - 1) ** 2


def hsic(
    x: Tensor, y: Tensor, kernel: Kernel, kernel_y: Kernel | None = None, unbiased: bool = False
) -> Tensor:
    """Of two inputs, or of two batches."""
    if x.dim() == 2:
        return hsic(x[None], y[None], kernel, kernel_y, unbiased)[0]
    n, k, m = x.shape[1], gram(x, kernel), gram(y, kernel_y or kernel).to(x.dtype)
    if not unbiased:
        return (k * centred(m)).sum((1, 2)) / (n - 1) ** 2
    hollow = 1 - torch.eye(n, dtype=x.dtype, device=x.device)
    m = m * hollow
    rows = m.sum(1, keepdim=True) / (n - 2)
    m = (m - (rows.mT + (rows - rows.sum(2, keepdim=True) / (n - 1)))) * hollow
    return (k * m).sum((1, 2)) / (n * (n - 3))


def mmd(x: Tensor, y: Tensor, kernel: Gaussian) -> Tensor:
    """Biased. With a given sigma it takes three blocks of the pooled matrix, and not all four."""
    if kernel.sigma is None:
        weights = torch.cat([x.new_full((len(x),), 1 / len(x)), y.new_full((len(y),), -1 / len(y))])
        return weights @ gram(torch.cat([x, y])[None], kernel)[0] @ weights
    factor = -0.5 / kernel.sigma**2
    a, b = (factor * z.square().sum(1) for z in (x, y))
    between = torch.addmm(a[:, None] + b, x, y.T, alpha=-2 * factor).exp().mean()
    return gram(x[None], kernel).mean() + gram(y[None], kernel).mean() - 2 * between


def cka(q: Tensor, bank: Tensor, kernel: Kernel) -> Tensor:
    """Of q and a bank's one class."""
    k, m = (centred(gram(x, kernel)[0]).flatten() for x in (q[None], bank))
    return k @ m / (k.norm() * m.norm())


def permutation_test(x: Tensor, y: Tensor, permutations: int = 999) -> tuple[Tensor, Tensor]:
    """The statistic and the p-value, under the median rule."""
    k, m = (centred(gram(z[None], Gaussian())[0]) for z in (x, y))
    k, orders = k.flatten(), (torch.randperm(len(x), device=x.device) for _ in range(permutations))
    null = torch.stack([k @ m.index_select(0, p).index_select(1, p).flatten() for p in orders])
    observed = k @ m.flatten()
    return observed / (len(x) - 1) ** 2, (1 + (null >= observed).sum()) / (1 + permutations)


def gamma_test(x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    """The same from a gamma distribution with the null's mean and variance."""
    n, (k, m) = len(x), (centred(gram(z[None], Gaussian())[0]) for z in (x, y))
    observed, mean = k.flatten() @ m.flatten(), k.trace() * m.trace() / n
    variance = 2 * (k.norm() * m.norm() / n) ** 2
    pvalue = torch.special.gammaincc(mean**2 / variance, observed * mean / variance)
    return observed / (n - 1) ** 2, pvalue


def keops(q: Tensor, bank: Tensor, kernel: Gaussian) -> Tensor:
    """The three sums as PyKeOps reductions, which store no matrix. It needs a given sigma."""
    from pykeops.torch import LazyTensor

    def lazy(x: Tensor) -> LazyTensor:
        x = x * (0.5**0.5 / kernel.sigma)
        return (-LazyTensor(x.unsqueeze(-2)).sqdist(LazyTensor(x.unsqueeze(-3)))).exp()

    classes, n, _ = bank.shape
    first, second = (lazy(q), lazy(bank[0])) if classes == 1 else (lazy(q[None]), lazy(bank))
    products, k, m = (
        matrix.sum(dim=first.nbatchdims + 1).view(-1, n).double()
        for matrix in (first * second, first, second)
    )
    traces = products.sum(1) - 2 / n * (k * m).sum(1) + k.sum(1) * m.sum(1) / n**2
    return traces.mean() / (n - 1) ** 2
