"""Other ways to conditional_hsic(q, bank, kernel). With one class, that is also `hsic`."""

from functools import partial

import torch
from torch import Tensor

import condi.reporting.paper
from hsic_kernels import IMQ, Gaussian, Kernel, Linear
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
