"""MMD as HSIC between the pooled rows of two samples and a column that marks the first sample.

MMD weighs the pooled Gram matrix by one number within x, one within y and one between them, and the
weights of each row add up to 0. The centred linear kernel of the marks has that form too, with the
diagonal or without it, and such matrices differ only by a factor.
"""

import torch
from torch import Tensor

from hsic_kernels.core import checks
from hsic_kernels.core.arrays import Data
from hsic_kernels.core.spec import batch_shape


def pool(x: Data, y: Data, unbiased: bool) -> tuple[Tensor, Tensor, int, int]:
    """Checks two samples. Returns the pooled rows, their marks, and the size of each sample."""
    x, y = checks.as_tensor("x", x, y), checks.as_tensor("y", y, x)
    for argument, sample in ("x", x), ("y", y):
        checks.check_features(argument, sample)
        checks.check_rows(argument, sample, 1 + unbiased, "unbiased MMD" if unbiased else "MMD")
    (members_x, n, d), (members_y, m, width) = batch_shape(x), batch_shape(y)
    checks.check_devices(("x", "y"), x, y)
    checks.check_batches(members_x, members_y)
    if d != width:
        raise ValueError(f"x and y must have the same number of columns, got {d} and {width}")
    if x.dim() != y.dim() or members_x != members_y:
        batch = (members_y if members_x == 1 else members_x,) * (3 in (x.dim(), y.dim()))
        x, y = ((t[:, None] if t.dim() == 1 else t).expand(*batch, -1, -1) for t in (x, y))
    pooled = torch.cat([x, y], max(x.dim() - 2, 0))
    marks = pooled.new_zeros(
        n + m, dtype=pooled.dtype if pooled.is_floating_point() else torch.bool
    )
    marks[:n] = 1
    return pooled, marks, n, m


def mmd_over_hsic(n: int, m: int, unbiased: bool) -> float:
    """The factor, for samples of n and m rows."""
    rows = n + m
    ratio = rows / n * ((rows - 1) / m)
    return ratio * ((rows - 2) / (n - 1) * ((rows - 3) / (m - 1)) if unbiased else ratio)
