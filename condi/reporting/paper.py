"""The loss as the paper formulates it, to time the fused one against."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor


def _gaussian(x: Tensor, sigma: float) -> Tensor:
    products = torch.bmm(x, x.mT)
    norms = products.diagonal(dim1=1, dim2=2)
    distances = norms[:, :, None] + norms[:, None, :] - 2 * products
    return torch.exp(distances * (-0.5 / sigma**2))


def mean_trace(q: Tensor, bank: Tensor, gram: Callable[[Tensor], Tensor]) -> Tensor:
    """The mean over classes of tr(KH · LH) / (n - 1)², for q (n, d) and a bank (classes, n, d).

    For each class it forms both Gram matrices with `gram`, and their full product.
    """
    kh, lh = (k - k.mean(2, keepdim=True) for k in map(gram, (q.expand(len(bank), -1, -1), bank)))
    traces = torch.bmm(kh, lh).diagonal(dim1=1, dim2=2).sum(1)
    return traces.mean() / (len(q) - 1) ** 2


def conditional_hsic(q: Tensor, bank: Tensor, sigma: float) -> Tensor:
    """The mean over classes c of the biased HSIC(q, bank[c]), with a Gaussian kernel."""
    return mean_trace(q, bank, partial(_gaussian, sigma=sigma))
