"""Sums over all rows but one's own, in linear time and without subtracting that row's term.

The unbiased estimator leaves out each row's pair with itself. Taking those off a total cancels all
its digits if one row is wild. So the rows are cut into blocks. A row meets the others of its block
directly, and the other blocks through the sum of their covariances, to which its own block never
contributed. No shape depends on the data, and nothing is read back.
"""

from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

# Gives some rows of a matrix, as (members, rows, width) in float64.
Reader = Callable[[slice], Tensor]
BLOCK = (
    32  # The fewest rows in a block, and the most matrices that are added to each other at once.
)


def sum_over_others(
    queries: Reader, keys: Reader, values: Reader, spans: Sequence[slice]
) -> Iterator[Tensor]:
    """For each span, the rows i of the sum over all j != i of (queries[i] · keys[j]) values[j]."""
    outside = None
    if len(spans) > 1:
        outside = _others(torch.stack([keys(span).mT @ values(span) for span in spans], 1))
    for index, span in enumerate(spans):
        found = queries(span), keys(span), values(span)
        rows, width = found[0].shape[1], min(found[1].shape[2], found[2].shape[2])
        height = min(max(width // 2, BLOCK), rows)
        q, k, v = (_in_blocks(x, height) for x in found)
        covariances = _others(k.mT @ v)
        if outside is not None:
            covariances = covariances + outside[:, index, None]
        near = q @ k.mT
        near.diagonal(0, 2, 3).zero_()
        yield (q @ covariances + near @ v).flatten(1, 2)[:, :rows]


def _in_blocks(x: Tensor, height: int) -> Tensor:
    if missing := -x.shape[1] % height:
        x = torch.nn.functional.pad(x, (0, 0) * (x.dim() - 2) + (0, missing))
    return torch.unflatten(x, 1, (-1, height))


def _others(parts: Tensor) -> Tensor:
    """For (members, count, a, b): in place of each matrix, the sum of the others."""
    if (count := parts.shape[1]) <= BLOCK:
        chosen = 1 - torch.eye(count, dtype=parts.dtype, device=parts.device)
        return (chosen @ parts.flatten(2)).view(parts.shape)
    groups = _in_blocks(parts, BLOCK)
    inside = _others(groups.flatten(0, 1)).view(groups.shape)
    return (inside + _others(groups.sum(2))[:, :, None]).flatten(1, 2)[:, :count]
