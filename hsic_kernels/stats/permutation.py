"""Exact tests: T = tr(KHLH) for each permutation of y, in time n² for each."""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from hsic_kernels.backends import BACKENDS, base, choose
from hsic_kernels.backends.base import GRID, Strip, narrower_kernels
from hsic_kernels.backends.workspace import Summary
from hsic_kernels.core.estimators import Estimator
from hsic_kernels.core.spec import DELTA, NO_GRADIENTS, Inputs, Spec
from hsic_kernels.engine import blocks
from hsic_kernels.engine.blocks import GramBlocks
from hsic_kernels.engine.plan import Plan
from hsic_kernels.stats import pvalues
from hsic_kernels.stats.progress import Bar
from hsic_kernels.stats.table import Array

STRIP_BYTES = 128 << 20  # For each of a strip of K, a strip of L and the permutations.
# Relative to the largest that T could be, in float64 and in float32. Ties are common with discrete
# data, and the order of a sum must not break them.
TIED, _TIED_IN_FLOAT32 = 1e-12, 2e-7
_PAIRS_BETWEEN_REPORTS = 1 << 31
_CACHED = 1 << 17  # Numbers that several operators in a row find in the cache.


class Centred(NamedTuple):
    product: float  # The inner product of the two centred matrices.
    norms: float  # The product of their norms.
    offsets: Tensor  # (2, n): entry (i, j) of each is centred by taking off offsets i and j.


def centre(x: GramBlocks, y: GramBlocks, unbiased: bool) -> Centred:
    """From one fused pass."""
    spec = Spec("cka", x.kernel, y.kernel, unbiased, x.backend_name)
    inputs = Inputs(x.x, y.x, x.sigma, y.sigma)
    plan = Plan(spec, inputs, NO_GRADIENTS, by_tiles=True)
    x.follow(plan)
    y.follow(plan)
    plan.forward(
        inputs, workspace := base.allocate(x.x, (plan.program.workspace_bytes,), torch.uint8)
    )
    _, terms, offsets = (region.view(workspace) for region in Summary.of(plan.problem))
    three = (terms[0] / Estimator.of(x.x.shape[1], unbiased).scale).tolist()
    if not all(map(math.isfinite, three)):
        raise ValueError("the kernel's values overflow float64; scale x and y down")
    norms = math.sqrt(max(three[1], 0)) * math.sqrt(max(three[2], 0))
    return Centred(three[0] if norms else 0.0, norms, offsets[0])


def widest_scale(columns: int) -> float:
    """The multiple of the median rule's sigma at which the default's bandwidths start.

    Distances in many columns are all much alike, so narrow kernels see less there.
    """
    return 2.0 if columns <= 2 else 4.0


class Permutations:
    """`count` permutations of n rows. Each of a lot uses a pair of strips while it is in memory."""

    def __init__(self, x: GramBlocks, count: int, random: np.random.Generator, bar: Bar) -> None:
        self._n, self._device = x.x.shape[1], x.x.device
        self._count, self._random, self._bar = count, random, bar
        self.spans = blocks.spans(self._n, STRIP_BYTES // (8 * self._n))
        # Any back end can sum products, even one that does not have the kernels.
        self.backend = BACKENDS[choose(x.backend_name, self._device)]

    def lots(self) -> Iterator[Tensor]:
        """(permutations, n) in int32. The very first leaves the rows in order."""
        most = max(STRIP_BYTES // (4 * self._n), 1)
        for done in range(0, 1 + self._count, most):
            size = min(most, 1 + self._count - done)
            orders = np.tile(np.arange(self._n, dtype=np.int32), (size, 1))
            shuffled = orders[done == 0 :]
            self._random.permuted(shuffled, axis=1, out=shuffled)
            yield torch.from_numpy(orders).to(self._device)

    def add_up(
        self,
        strip: Callable[[int, slice], Tensor],
        add: Callable[[Strip, Strip, Tensor, Tensor], None],
        orders: Tensor,
        totals: Tensor,
    ) -> Tensor:
        """Calls add(strip of K, strip of L, some orders, their totals) until all have met."""
        pairs = self.spans[0].stop ** 2
        step = max(_PAIRS_BETWEEN_REPORTS // pairs, 32 * torch.get_num_threads())
        for rows in self.spans:
            first = Strip(strip(0, rows), rows.start)
            for others in self.spans:
                second = Strip(strip(1, others), others.start)
                share = len(first.rows) * len(second.rows) / self._n**2 / (1 + self._count)
                for some, sums in zip(orders.split(step), totals.split(step), strict=True):
                    add(first, second, some, sums)
                    self._bar.advance(share * len(some))
        return totals


def one_kernel(x: GramBlocks, y: GramBlocks, permutations: Permutations) -> tuple[float, float]:
    """T and its p-value."""
    trace, largest, offsets = centre(x, y, False)
    traces = permuted_traces(x, y, offsets, permutations)
    return trace, pvalues.of_largest(traces[:, None], 2 * TIED * largest)


def permuted_traces(
    x: GramBlocks, y: GramBlocks, offsets: Tensor, permutations: Permutations
) -> Array:
    """T for each. The observed one is among them, so that it is rounded as its rivals are."""

    def strip(side: int, rows: slice) -> Tensor:
        entries = (x, y)[side].strip(rows, permutations.spans)
        entries.sub_(offsets[side, rows, None]).sub_(offsets[side])
        if side == 0:  # Only a triangle is summed. Its other entries stand for their mirror too.
            entries.diagonal(rows.start).div_(2)
        return entries

    add = permutations.backend.add_permuted_products
    halves = [
        permutations.add_up(strip, add, orders, offsets.new_zeros(len(orders)))
        for orders in permutations.lots()
    ]
    return torch.cat(halves).mul_(2).cpu().numpy()


def grid(
    x: GramBlocks, y: GramBlocks, columns: tuple[int, int], permutations: Permutations
) -> tuple[float, float]:
    """T at the median rule, and the p-value of the best of GRID × GRID pairs of bandwidths.

    Only the widest Gaussian kernel of each side is stored, in float32, and the others follow from
    it by squaring. They are not centred, so their row sums k and l give the rest of T:

        T = sum of K∘L - (2/n) k·l + a constant.
    """
    trace, largest, _ = centre(x, y, False)
    if not largest:
        return trace, 1.0
    first, second = sides = [
        _Ladder(side, widest_scale(width), permutations.spans)
        for side, width in zip((x, y), columns, strict=True)
    ]
    n, means = x.x.shape[1], torch.stack([first.means, second.means])

    def add(first: Strip, second: Strip, orders: Tensor, totals: Tensor) -> None:
        permutations.backend.add_permuted_grid(first, second, means, orders, totals)

    halves = []
    for orders in permutations.lots():
        met = [
            first.row_sums.T @ second.row_sums.index_select(0, some.flatten()).view(-1, n, GRID)
            for some in orders.split(max(_CACHED // n, 1))
        ]
        totals = torch.cat(met).div_(-n)
        halves.append(
            permutations.add_up(lambda i, rows: sides[i].strip(rows), add, orders, totals)
        )
    tolerance = _TIED_IN_FLOAT32 * torch.outer(first.norms, second.norms).flatten()
    return trace, pvalues.of_largest(
        torch.cat(halves).flatten(1).cpu().numpy(), tolerance.cpu().numpy()
    )


class _Ladder:
    """One side's GRID kernels. Each is taken less about its mean, so that sums lose few digits."""

    def __init__(self, x: GramBlocks, scale: float, spans: list[slice]) -> None:
        if x.sigma is not None and x.kernel != DELTA:
            x = GramBlocks(x.x, x.kernel, x.sigma * scale, x.backend_name)
        self._x, self._spans = x, spans
        self._whole: Tensor | None = None
        if len(spans) == 1:
            self._whole = self.strip(spans[0])
        sums: list[Tensor] = []
        n, squares = x.x.shape[1], []
        for rows in spans:
            for some in self.strip(rows).split(max(_CACHED // n, 1)):
                kernels = narrower_kernels(some)
                if not sums:
                    self.means = kernels.flatten(1).mean(1)
                kernels -= self.means[:, None, None]
                sums.append(kernels.sum(2, dtype=torch.float64))
                squares.append(kernels.square_().sum((1, 2)))
        row_sums = torch.cat(sums, 1).T
        self.row_sums = (row_sums - row_sums.mean(0)).contiguous()  # (n, GRID)
        self.norms = torch.stack(squares).double().sum(0).sqrt()

    def strip(self, rows: slice) -> Tensor:
        if self._whole is not None:
            return self._whole
        entries = self._x.strip(rows, self._spans)
        # A back end may have taken a constant off the kernel, whose diagonal is 1.
        return entries.add_(1 - entries[0, rows.start]).float()
