"""The best that plain PyTorch does for conditional_hsic. The paper's own way is in condi.paper."""

import torch
from torch import Tensor


def _gram(x: Tensor, sigma: float) -> Tensor:
    norms = x.square().sum(-1) * (-0.5 / sigma**2)
    return torch.baddbmm(norms[:, :, None] + norms[:, None, :], x, x.mT, alpha=sigma**-2).exp()


def expert(q: Tensor, bank: Tensor, sigma: float) -> Tensor:
    """No cubic product, one Gram matrix of q, and the classes' matrices averaged first."""
    mean = _gram(bank, sigma).mean(0)
    rows = mean.mean(0)
    centred = mean - (rows[:, None] + (rows - rows.mean()))
    return (_gram(q[None], sigma)[0] * centred).sum() / (len(q) - 1) ** 2
