"""One side of a test: its rows as the kernel sees them, and that kernel."""

from functools import cached_property
from itertools import compress

import numpy as np
import torch
from torch import Tensor

from hsic_kernels.core import bandwidth, checks, labels
from hsic_kernels.core.spec import DELTA, PRECOMPUTED
from hsic_kernels.engine.blocks import GramBlocks, fixed_sigma
from hsic_kernels.kernels import Delta, Gaussian, Kernel
from hsic_kernels.stats.table import Array, Part, Table, is_sparse

ALL = slice(None)
# A column with more categories than this is not one-hot. Each gets so many random signs, which
# keep all of them about equally far apart.
_MOST_ONE_HOT = 64
_FARTHEST = 1e15  # In units of a column's spread. It keeps squared distances finite in float32.
_SPREAD_QUANTILE = 0.8
_AT_ONCE = 1 << 20  # Numbers.


class Variable:
    """With a kernel, the rows are the data as it is. With None, units do not matter.

    Then a lone column of categories takes `Delta`, and anything else the Gaussian kernel. Each
    column of numbers is divided by its spread, and two different categories are 1 apart.
    """

    def __init__(self, table: Table, kernel: Kernel | None, argument: str = "kernel") -> None:
        self.table, self.n, self.argument = table, table.n, argument
        self.is_default = kernel is None
        if kernel is None:
            kernel = Delta() if table.width == 1 and table.has_categories else Gaussian()
        self.kernel, self.spec = kernel, checks.kernel_spec(argument, kernel)
        self.is_scaled = self.is_default and self.spec != DELTA
        if not self.is_default:
            check_kernel_fits(table, kernel, argument)
        if table.n > bandwidth.MOST_ROWS:  # Rows will be taken in any order.
            table.parts = [
                part._replace(values=part.values.tocsr()) if is_sparse(part.values) else part
                for part in table.parts
            ]

    def rows(self, index: slice | Array = ALL) -> Tensor:
        """(rows, columns) in float64, on the CPU."""
        if self.spec == DELTA:
            return torch.from_numpy(self.codes[index, None].astype(np.float64))
        if not self.is_scaled:
            return torch.from_numpy(self.table.take(index))
        scaled = [scaling.apply(index) for scaling in self._scalings]
        return torch.from_numpy(scaled[0] if len(scaled) == 1 else np.hstack(scaled))

    @property
    def columns(self) -> int:
        """The width of the default's rows."""
        return sum(min(p.levels, _MOST_ONE_HOT) or p.values.shape[1] for p in self.table.parts)

    def numbers(self) -> Tensor:
        """The default's rows, less all categories."""
        return self._some_parts([not part.levels for part in self.table.parts])

    def without_largest_category(self) -> Tensor:
        """The default's rows, less the column with the most categories."""
        largest = np.argmax([part.levels for part in self.table.parts])
        return self._some_parts([i != largest for i in range(len(self.table.parts))])

    def _some_parts(self, wanted: list[bool]) -> Tensor:
        found = [scaling.apply(ALL) for scaling in compress(self._scalings, wanted)]
        return torch.from_numpy(np.hstack([np.empty((self.n, 0)), *found]))

    def blocks(self, device: torch.device, backend: str) -> GramBlocks:
        sigma = fixed_sigma(self.argument, self.kernel, device)
        return GramBlocks(self.rows()[None].to(device), self.spec, sigma, backend)

    @cached_property
    def codes(self) -> Array:
        """(n,), from 0 on. Equal rows share theirs."""
        return row_codes(self.table.parts)

    @cached_property
    def _scalings(self) -> list["_Scaling"]:
        return [_Scaling(part) for part in self.table.parts]


def check_kernel_fits(table: Table, kernel: Kernel, argument: str) -> None:
    spec = checks.kernel_spec(argument, kernel)
    if table.has_categories and spec != DELTA:
        raise TypeError(
            f"{table.name} holds text or categories, which {type(kernel).__name__} cannot take; "
            f"give no kernel, or Delta() as its kernel, or encode them as numbers"
        )
    if spec == PRECOMPUTED and table.width != table.n:
        raise ValueError(
            f"under Precomputed(), {table.name} must have shape (n, n), got {table.n, table.width}"
        )
    fixed_sigma(argument, kernel, torch.device("cpu"))


def row_codes(parts: list[Part]) -> Array:
    """(n,), from 0 on, such that just the rows that are equal in all parts share theirs."""
    if len(parts) == 1 and parts[0].levels:
        return np.asarray(parts[0].values[:, 0])

    def keys(part: Part, rows: slice) -> Tensor:
        whole = part.values.dtype.kind in "iu" and not is_sparse(part.values)
        # In float64, large ids would run together.
        values = part.values[rows].astype(np.int64) if whole else part.take(rows)
        return labels.keys(torch.from_numpy(values)[None])

    step = max(_AT_ONCE // sum(part.values.shape[1] for part in parts), 1)
    found = [
        labels.keys(torch.cat([keys(part, slice(top, top + step)) for part in parts], 2))
        for top in range(0, parts[0].values.shape[0], step)
    ]
    return np.unique(torch.cat(found, 1).flatten().numpy(), return_inverse=True)[1]


def category_vectors(levels: int, most: int) -> Array:
    """(levels, at most `most`) unit vectors: one-hot if they fit, and else nearly orthogonal."""
    if levels <= most:
        return np.eye(levels, dtype=np.float32)
    signs = np.random.default_rng(0).integers(2, size=(levels, most), dtype=np.int8) * 2 - 1
    return np.asarray(signs * np.float32(most**-0.5))


class _Scaling:
    """Takes the units out of one part of a table.

    A column's spread is a high quantile of the distances from its median that are not zero. Unlike
    a standard deviation, outliers do not stretch it, and it does not shrink as a flag gets rarer.
    """

    def __init__(self, part: Part) -> None:
        self._part, n = part, part.values.shape[0]
        if part.levels:
            self._vectors = category_vectors(part.levels, _MOST_ONE_HOT)
            return
        rows = ALL if n <= bandwidth.MOST_ROWS else bandwidth.spread_rows(n).numpy()
        sample, step = part.values[rows], max(_AT_ONCE // min(n, bandwidth.MOST_ROWS), 1)
        found = [
            _centre_and_spread(Part(sample[:, left : left + step]).take(ALL))
            for left in range(0, sample.shape[1], step)
        ]
        self._centre, spread = np.hstack(found)
        if rows is not ALL and not spread.all():  # The sample may have missed a rare value.
            ends = [part.values.min(0), part.values.max(0)]
            low, high = (np.ravel(e.toarray() if is_sparse(e) else e) / 2 for e in ends)
            spread = np.where(spread > 0, spread, high - low)
        self._spread = np.where(spread > 0, spread, 1)

    def apply(self, index: slice | Array) -> Array:
        if self._part.levels:
            return np.asarray(self._vectors[self._part.values[index, 0]] * 0.5**0.5, np.float64)
        values = self._part.take(index)
        values /= 2
        values -= self._centre
        with np.errstate(over="ignore"):
            values /= self._spread
        return values.clip(-_FARTHEST, _FARTHEST, out=values)


def _centre_and_spread(values: Array) -> Array:
    """(2, columns). They are those of half the values, whose differences cannot overflow."""
    ordered = np.sort(np.ascontiguousarray(values.T) / 2)
    centre = ordered[:, len(values) // 2]
    gaps = np.sort(np.abs(ordered - centre[:, None]))
    place = len(values) - 1 - ((gaps > 0).sum(1) * (1 - _SPREAD_QUANTILE)).astype(int)
    return np.stack([centre, gaps[np.arange(len(gaps)), place]])
