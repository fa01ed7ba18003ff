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


def _gram(x: Tensor, kernel: Kernel) -> Tensor:
    if isinstance(kernel, Linear):
        return x @ x.mT
    if isinstance(kernel, Precomputed):
        return x
    if isinstance(kernel, Delta):
        return (x[:, :, None] == x[:, None, :]).float()
    if isinstance(kernel, Distance):
        return -_distances(x).clamp(min=1e-12).sqrt()
    if isinstance(kernel, Matern):
        t = _distances(x, 2 * kernel.nu / kernel.sigma**2).clamp(min=1e-12).sqrt()
        return (-t).exp() if kernel.nu == 0.5 else (1 + t) * (-t).exp()
    if len(kernel.scales) > 1:
        exponents = _distances(x, -0.5 / kernel.sigma**2)
        return sum((exponents / scale**2).exp() for scale in kernel.scales) / len(kernel.scales)
    if kernel.sigma is None:
        distances = _distances(x)
        sample = distances if x.shape[1] <= bandwidth.MOST_ROWS else _distances(bandwidth.sample(x))
        if isinstance(kernel, IMQ):
            return (1 + distances / _median(sample)).rsqrt()
        return (distances * (-0.5 / _median(sample))).exp()
    if isinstance(kernel, IMQ):
        return _distances(x, kernel.sigma**-2, 1).rsqrt()
    return _distances(x, -0.5 / kernel.sigma**2).exp()


def _centred(matrix: Tensor) -> Tensor:
    rows = matrix.mean(0)
    return matrix - (rows[:, None] + (rows - rows.mean()))


def paper(q: Tensor, bank: Tensor, kernel: Kernel) -> Tensor:
    """The paper has the Gaussian kernel with a given sigma. The others get the same cubic trace."""
    if isinstance(kernel, Gaussian) and kernel.sigma is not None:
        return condi.reporting.paper.conditional_hsic(q, bank, kernel.sigma)
    return condi.reporting.paper.mean_trace(q, bank, partial(_gram, kernel=kernel))


def expert(q: Tensor, bank: Tensor, kernel: Kernel) -> Tensor:
    """No cubic product, one Gram matrix of q, and the classes' matrices averaged first. The linear
    kernel takes covariances where they are fewer operations."""
    classes, n, d = bank.shape
    if isinstance(kernel, Linear) and 2 * classes * d < (classes + 3) * n:
        return ((q - q.mean(0)).T @ bank).square().sum() / (classes * (n - 1) ** 2)
    centred = _centred(_gram(bank, kernel).mean(0))
    return (_gram(q[None], kernel)[0] * centred).sum() / (n - 1) ** 2


def hsic(x: Tensor, y: Tensor, kernel: Kernel, kernel_y: Kernel) -> Tensor:
    centred = _centred(_gram(y[None], kernel_y)[0].to(x.dtype))
    return (_gram(x[None], kernel)[0] * centred).sum() / (len(x) - 1) ** 2


def mmd(x: Tensor, y: Tensor, kernel: Gaussian) -> Tensor:
    """Biased. With a given sigma it takes three blocks of the pooled matrix, and not all four."""
    if kernel.sigma is None:
        weights = torch.cat([x.new_full((len(x),), 1 / len(x)), y.new_full((len(y),), -1 / len(y))])
        return weights @ _gram(torch.cat([x, y])[None], kernel)[0] @ weights
    factor = -0.5 / kernel.sigma**2
    a, b = (factor * z.square().sum(1) for z in (x, y))
    between = torch.addmm(a[:, None] + b, x, y.T, alpha=-2 * factor).exp().mean()
    return _gram(x[None], kernel).mean() + _gram(y[None], kernel).mean() - 2 * between


def cka(q: Tensor, bank: Tensor, kernel: Kernel) -> Tensor:
    """Of q and a bank's one class."""
    k, m = (_centred(_gram(x, kernel)[0]).flatten() for x in (q[None], bank))
    return k @ m / (k.norm() * m.norm())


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
