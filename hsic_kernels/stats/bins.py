"""Sorts each of many columns into a few bins, so that its Gram matrix is one between bins."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from hsic_kernels.core.functions import as_function, function_of
from hsic_kernels.core.spec import LINEAR
from hsic_kernels.kernels import Kernel
from hsic_kernels.stats.table import Array, Part, Table, is_sparse

_ENTRIES_AT_ONCE = 1 << 18
_PAIRS_AT_ONCE = 1 << 17  # Of bins.
# The most bins: for the default kernel on numbers, and for categories or the user's kernel.
BINS, FINE_BINS = 32, 256
_PLACE_BITS = FINE_BINS**2 - 1


class Binned(NamedTuple):
    """Some columns, each as entries in order of value. Bin b has the entries from ends[b - 1] on.

    A sparse column lists its zeros as one entry, and may be filled up with entries that are none.
    """

    columns: Array  # (columns,): their places in the table.
    rows: (
        Array  # (columns, entries): a row, n for the zeros that are not listed, or n + 1 for none.
    )
    ends: Array  # (columns, bins)
    counts: Array  # (columns, bins): the rows in each. Some may be empty.
    centres: Array  # (columns, bins): their mean value, less a constant.
    is_wide: Array  # (columns, bins): whether those values differ.
    has_categories: bool = False

    def sums(self, features: Array) -> Array:
        """(columns, bins, width): over each bin's rows, of (n + 2, width) with two rows of 0."""
        from scipy.sparse import csr_array

        (columns, entries), n = self.rows.shape, len(features) - 2
        starts = np.append(0, self.ends + entries * np.arange(columns)[:, None])
        members = csr_array(
            (np.ones(self.rows.size), self.rows.ravel(), starts), (self.ends.size, n + 2)
        )
        sums = np.asarray(members @ features).reshape(*self.ends.shape, -1)
        column, entry = np.divmod(np.flatnonzero(self.rows == n), entries)
        if len(column):
            with_zeros = (self.ends[column] <= entry[:, None]).sum(1)
            sums[column, with_zeros] += features.sum(0) - sums[column].sum(1)
        return sums

    def background(self, chosen: Array, n: int) -> tuple[Array, Array, Array]:
        """For some columns: the bin with the unlisted zeros, or else the fullest; each entry's bin;
        and whether each entry is a row outside the former.
        """
        rows, sizes = self.rows[chosen], np.diff(self.ends[chosen], prepend=0)
        bins = np.repeat(np.indices(sizes.shape)[1].ravel(), sizes.ravel()).reshape(rows.shape)
        anchor = bins[rows == n] if (rows == n).any() else self.counts[chosen].argmax(1)
        return anchor, bins, (bins != anchor[:, None]) & (rows < n)

    def gram(self, kernel: Kernel) -> Tensor:
        """(columns, bins, bins), up to what centring removes and to a factor for each column."""
        count, size = self.counts.shape
        centres = torch.from_numpy(self.centres)
        if self.has_categories:
            return torch.eye(size, dtype=torch.float64).expand(count, -1, -1)
        if kernel.sigma is not None:
            centres = centres / float(kernel.sigma)
        elif kernel.spec.metric == "distance":
            centres = (centres / torch.from_numpy(self._median())[:, None]).clamp_(-1e150, 1e150)
        else:
            centres = centres / centres.abs().amax(1, keepdim=True).clamp(min=1e-300)
        if kernel.spec == LINEAR:
            return centres[:, :, None] * centres[:, None]
        s = (centres[:, :, None] - centres[:, None]).square_()
        return function_of(as_function(kernel.spec)).value_less_one(s)

    def _median(self) -> Array:
        """The median rule, with the distances between bins' centres."""
        first, second = np.triu_indices(self.counts.shape[1], 1)
        gaps = abs(self.centres.take(second, 1) - self.centres.take(first, 1))
        # A gap's last bits give way to its place, since sorting is much faster than argsort.
        keys = gaps.view(np.int64) & ~_PLACE_BITS | np.arange(len(first))
        keys.sort()
        order = (keys & _PLACE_BITS) + len(first) * np.arange(len(gaps))[:, None]
        below = (self.counts.take(first, 1) * self.counts.take(second, 1)).take(order).cumsum(1)
        inside = (self.counts * (self.counts - 1) * self.is_wide).sum(1, keepdims=True) / 2
        place = (below < np.maximum((below[:, -1:] - inside) / 2, 0.5)).sum(1)
        median = gaps.take(order[np.arange(len(gaps)), place.clip(max=len(first) - 1)])
        return np.where(median > 0, median, 1)


def binned(table: Table, most: int, equality: bool) -> Iterator[Binned]:
    """All columns, in lots that have equally many bins. With `equality`, all are categories."""
    n, places = table.n, np.cumsum([0] + [part.values.shape[1] for part in table.parts])
    for categorical in False, True:
        chosen = [
            (np.arange(start, start + part.values.shape[1]), part)
            for start, part in zip(places, table.parts, strict=False)
            if (equality or part.levels > 0) == categorical
        ]
        for columns, values, rows, zeros in _lots(chosen, n):
            if categorical:
                values = _by_frequency(values, zeros)
            for lot in _bin(columns, values, rows, zeros, n, FINE_BINS if categorical else most):
                yield lot._replace(has_categories=categorical)


# Places in the table; values (columns, entries); and, if sparse, their rows and the unlisted zeros.
_Lot = tuple[Array, Array, Array | None, Array | None]


def _lots(parts: list[tuple[Array, Part]], n: int) -> Iterator[_Lot]:
    step = max(_ENTRIES_AT_ONCE // n, 1)
    if parts and is_sparse(parts[0][1].values):
        yield from _sparse_lots(parts[0][1].values)
        return
    waiting: list[tuple[Array, Array]] = []
    pieces = [
        (places[left : left + step], part.values[:, left : left + step].T)
        for places, part in parts
        for left in range(0, len(places), step)
    ]
    for number, piece in enumerate(pieces, 1):
        waiting.append(piece)
        if len(waiting) * len(piece[0]) >= step or number == len(pieces):
            places, values = zip(*waiting, strict=True)
            joined = np.ascontiguousarray(np.concatenate(values, dtype=np.float64))
            yield np.concatenate(places), joined, None, None
            waiting = []


def _sparse_lots(matrix: Any) -> Iterator[_Lot]:
    """Columns with about equally many entries go together, and are filled up with zeros."""
    n, matrix = matrix.shape[0], matrix.tocsc(copy=True)
    matrix.sum_duplicates()
    matrix.eliminate_zeros()
    listed = np.diff(matrix.indptr)
    data, indices = np.append(matrix.data, 0).astype(np.float64), np.append(matrix.indices, n + 1)
    sizes = 1 << np.ceil(np.log2(listed + 1)).astype(int)
    for size in np.unique(sizes):
        (alike,), step = np.nonzero(sizes == size), max(_ENTRIES_AT_ONCE // size, 1)
        for columns in np.split(alike, range(step, len(alike), step)):
            places = matrix.indptr[columns, None] + np.arange(size)
            places[places >= matrix.indptr[columns + 1, None]] = -1
            rows = indices[places]
            rows[:, -1] = n
            yield columns, data[places], rows, n - listed[columns]


def _by_frequency(values: Array, zeros: Array | None) -> Array:
    """Numbers each column's values from the commonest on. Those beyond the bins become one."""
    numbers = np.empty_like(values)
    for i, column in enumerate(values):
        _, codes, counts = np.unique(column, return_inverse=True, return_counts=True)
        if zeros is not None:
            counts[codes[-1]] = zeros[i]
        numbers[i] = np.minimum((-counts).argsort(kind="stable").argsort(), FINE_BINS - 1)[codes]
    return numbers


def _bin(
    columns: Array, values: Array, rows: Array | None, zeros: Array | None, n: int, most: int
) -> Iterator[Binned]:
    order, (count, entries) = values.argsort(1), values.shape
    offsets = entries * np.arange(count)[:, None]
    values = values.take(order + offsets)
    rows = order if rows is None else rows.take(order + offsets)
    weights = None if zeros is None else (rows < n) + (rows == n) * zeros[:, None]
    is_first = np.ones((count, entries), bool)
    np.not_equal(values[:, 1:], values[:, :-1], out=is_first[:, 1:])
    firsts = np.append(np.flatnonzero(is_first), values.size)  # Where each distinct value begins.
    distinct = is_first.sum(1)
    earlier = distinct.cumsum() - distinct
    shifted = (values - values[:, entries // 2, None]).ravel()  # So that sums keep their digits.
    if weights is not None:
        shifted *= weights.ravel()

    ranks = _ranks(distinct, most)
    edges = firsts[earlier[:, None] + ranks]  # (columns, most + 1), among all entries.
    sizes = np.diff(edges)
    filled = sizes > 0
    counts, centres = sizes.astype(np.float64), np.zeros(sizes.shape)
    if weights is not None:
        counts[filled] = np.add.reduceat(weights.ravel(), edges[:, :-1][filled])
    centres[filled] = np.add.reduceat(shifted, edges[:, :-1][filled]) / counts[filled].clip(min=1)
    fields = edges[:, 1:] - offsets, counts, centres, np.diff(ranks) > 1

    needed = np.minimum(2 << np.log2(np.maximum(distinct - 1, 1)).astype(int), most)
    for size in np.unique(needed):
        (alike,), step = np.nonzero(needed == size), max(_PAIRS_AT_ONCE // size**2, 1)
        for some in np.split(alike, range(step, len(alike), step)):
            ends, counts, centres, is_wide = (field[some, :size] for field in fields)
            yield Binned(columns[some], rows[some], ends, counts, centres, is_wide)


def _ranks(distinct: Array, most: int) -> Array:
    """(columns, most + 1): how many of its distinct values come before each bin, and in all.

    Each bin has one value of its own, and the rest are shared out with fewer for the tails, where
    they are farther apart.
    """
    shares = (1 - np.cos(np.linspace(0, np.pi, most + 1))) / 2
    rest = np.maximum(distinct - most, 0)[:, None]
    own = np.minimum(np.arange(most + 1), distinct[:, None])
    return np.asarray(own + np.round(rest * shares), int)
