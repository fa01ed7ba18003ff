"""The Gaussian kernel's conditional_hsic in float64, in strips, for sizes beyond `reference`.

It shares no arithmetic with a back end.
"""

import torch
from torch import Tensor

from hsic_kernels.core import bandwidth

ENTRIES = 1 << 27  # Of a strip, over all classes.


def _median_square(x: Tensor) -> Tensor:
    """sigma² by the median rule, with its gradient."""
    x = bandwidth.sample(x[None])[0]
    squares = torch.pdist(x.detach()).square()
    middle = squares[squares > 0].median()
    tied = (squares - middle).abs() <= bandwidth.TIE * middle
    rows, cols = torch.triu_indices(len(x), len(x), 1, device=x.device)[:, tied]
    return (x[rows] - x[cols]).square().sum(1).mean()


def _scaled(x: Tensor, sigma: float | None) -> Tensor:
    """Rows of (members, n, d) whose kernel is exp(-|a - b|²)."""
    centred = x - x.detach().mean(1, keepdim=True)
    if sigma is not None:
        return centred / (2**0.5 * sigma)
    return centred / (2 * torch.stack([_median_square(rows) for rows in x])).sqrt()[:, None, None]


def _strip(x: Tensor, rows: slice) -> Tensor:
    """These rows of the members' mean Gram matrix, less 1."""
    norms = x.square().sum(2)
    squares = torch.baddbmm(norms[:, rows, None] + norms[:, None], x[:, rows], x.mT, alpha=-2)
    return (-squares).expm1().mean(0)


def conditional_hsic(q: Tensor, bank: Tensor, sigma: float | None) -> tuple[Tensor, Tensor]:
    """The value, and the gradient of q. With no sigma, it takes the median rule."""
    classes, n, _ = bank.shape
    q, bank = q.detach().double().requires_grad_(), _scaled(bank.detach().double(), sigma)
    scaled = _scaled(q[None], sigma)
    leaf, height = scaled.detach().requires_grad_(), max(ENTRIES // (classes * n), 1)
    strips = [slice(top, top + height) for top in range(0, n, height)]
    means, value = torch.cat([_strip(bank, rows).mean(1) for rows in strips]), q.new_zeros(())
    for rows in strips:
        centred = _strip(bank, rows) - means[rows, None] - (means - means.mean())
        part = (_strip(leaf, rows) * centred).sum() / (n - 1) ** 2
        part.backward()
        value += part.detach()
    return value, torch.autograd.grad(scaled, q, leaf.grad)[0]
