"""The median rule of core/bandwidth.py, for several members at once, from tiles of distances."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from hsic_kernels.backends.torch.distances import part
from hsic_kernels.core.bandwidth import TIE

Span = tuple[slice, slice]


def select(
    tile: Callable[[Span], Tensor], spans: Sequence[Span], has_zeros: bool, looks: bool
) -> Tensor:
    """(members, 1, 1): the lower median of the squared distances, or NaN if there are none.

    The spans cover the pairs on and above the diagonal. If it `has_zeros`, those are left out.
    Unless it `looks` at the data, nothing is
    read back.
    """
    sizes = [_count(rows, cols) for rows, cols in spans]
    pairs, start = None, 0
    for (rows, cols), size in zip(spans, sizes, strict=True):
        distances = tile((rows, cols))
        if pairs is None:
            pairs = distances.new_empty(distances.shape[0], sum(sizes))
        _gather(distances, rows == cols, part(pairs, slice(start, start + size)))
        start += size
    assert pairs is not None
    if has_zeros:
        pairs.masked_fill_(pairs == 0, torch.nan)
    if not pairs.shape[1]:
        return pairs.new_full((len(pairs), 1, 1), torch.nan)
    if looks:  # On a GPU, nanmedian waits for its count or refuses deterministic mode.
        return pairs.nanmedian(1).values.view(-1, 1, 1)
    # A NaN whose sign bit is set might sort first, so none is left to the sort.
    counted = ~pairs.isnan()
    rank = (counted.sum(1, keepdim=True) - 1) // 2
    middle = torch.where(counted, pairs, torch.inf).sort(1).values.gather(1, rank.clamp(min=0))
    return torch.where(rank < 0, torch.nan, middle)[..., None]


def tied(distances: Tensor, median: Tensor) -> Tensor:
    return (distances - median).abs_() <= TIE * median


def _count(rows: slice, cols: slice) -> int:
    height, width = int(rows.stop - rows.start), int(cols.stop - cols.start)
    return (height - 1) * ((height + 1) // 2) if rows == cols else height * width


def _gather(tile: Tensor, on_diagonal: bool, pairs: Tensor) -> None:
    """Writes each pair of the tile once. Any place that is left over gets NaN."""
    members, n, _ = tile.shape
    if not on_diagonal:
        pairs.view(tile.shape).copy_(tile)
    elif n > 1:
        # With rows of n + 1, column k holds the pairs that are k + 1 apart, and then those that are
        # n - k apart. So the first half of the columns has all, and a middle column has its twice.
        shape, tile = (members, n - 1, (n + 1) // 2), tile.contiguous()
        skewed = tile.as_strided(shape, (n * n, n + 1, 1), tile.storage_offset() + 1)
        half = pairs.view(shape).copy_(skewed)
        if n % 2:
            half[:, n // 2 :, -1] = torch.nan
