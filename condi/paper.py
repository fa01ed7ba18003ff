"""The loss as the paper formulates it, to time the fused one against."""

import torch
from torch import Tensor


def _centred_gram(x: Tensor, sigma: float) -> Tensor:
    products = torch.bmm(x, x.mT)
    norms = products.diagonal(dim1=1, dim2=2)
    distances = norms[:, :, None] + norms[:, None, :] - 2 * products
    k = torch.exp(distances * (-0.5 / sigma**2))
    return k - k.mean(2, keepdim=True)


def conditional_hsic(q: Tensor, bank: Tensor, sigma: float) -> Tensor:
    """For each class: two full Gaussian Gram matrices, the product KH · LH, and its trace."""
    kh = _centred_gram(q.expand(len(bank), -1, -1), sigma)
    lh = _centred_gram(bank, sigma)
    traces = torch.bmm(kh, lh).diagonal(dim1=1, dim2=2).sum(1)
    return traces.mean() / (len(q) - 1) ** 2
