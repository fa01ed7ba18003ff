"""Tiles of the Gram matrices of a few members of one input, and the gradient through them.

With G = d(result)/dK and W = G∘slope,

    dx_i = -2/sigma² sum over j of W_ij (x_i - x_j),    dsigma = sum of W∘s / sigma,

and for the linear kernel dX = 2 G X.
"""

import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from hsic_kernels.backends.torch import median
from hsic_kernels.backends.torch.distances import MOST_SLICES, Rows, clear_diagonal, part, unequal
from hsic_kernels.backends.torch.median import Span
from hsic_kernels.core.functions import Function, Step, function_of
from hsic_kernels.core.spec import PRECOMPUTED, KernelSpec
from hsic_kernels.kernels import Gaussian

# How many times sigma² a row's squared norm may be before its distances need another slice. Each
# keeps the error of s, 1e-16 times as much, well below what is asked: the contract for a result of
# that type, or bandwidth.TIE.
ROOM = {torch.float32: 2.0**22, torch.float64: 2.0**12}
MEDIAN_ROOM = 2.0**8
# Up to this many times sigma², no two rows are so far apart that their pull vanishes beside the
# rounding of the pull between equal rows.
_NO_PULL_VANISHES = 8
# A steep slope would blow up the rounding of W X, for rows whose squared distance is less than this
# share of their squared norms. They count as equal.
_AS_GOOD_AS_EQUAL = 2.0**-72
_NEAR_ONE = 0.9  # From this typical value on, a kernel is evaluated less 1.


class Options(NamedTuple):
    kernel: KernelSpec
    # What may be taken off the values. Centring would remove a constant anyway, along with the
    # digits that it hides. A "typical" value suits any use. Just "one" is quicker to find, and
    # suits a small biased HSIC: where the other entries are too small for it, the diagonal counts.
    less: Literal["nothing", "one", "typical"]
    room: float
    # Whether reading the data is free, as on the CPU. Then only as much is done as the data needs.
    looks: bool


class Tiles:
    """For x of shape (members, n, d). A radial kernel needs `use_sigma` or `use_median` first."""

    sigma: Tensor | float
    inverse: Tensor | float  # Of sigma².
    typical: Tensor | None = None  # What `values` has yet to be reduced by.
    _fingerprints: Tensor | None = None  # If some rows may be equal, and that matters.
    _slices = 0

    def __init__(self, x: Tensor, options: Options) -> None:
        self.options, kernel, less = options, options.kernel, options.less
        self.radial = function_of(kernel) if kernel.metric == "distance" else None
        self._near_one: Tensor | bool = less == "one"
        self._from_first = less == "one" and self.radial is not None
        is_plain = less == "nothing" and self.radial is None
        self.rows = Rows(
            x,
            "first"
            if self._from_first
            else "zero"
            if is_plain or kernel == PRECOMPUTED
            else "typical",
        )
        self._distances: dict[tuple[int, int], Tensor] = {}  # Left by the median rule.
        if kernel == PRECOMPUTED and not is_plain:
            self.typical = self.rows.typical_entry()

    def use_sigma(self, sigma: Tensor | float) -> None:
        """A number, or (members or 1, 1, 1) in float64."""
        if isinstance(sigma, Tensor):
            sigma = torch.where((sigma > 0) & sigma.isfinite(), sigma, torch.nan)
        self._set_sigma(sigma)
        if self.options.kernel == Step.spec:  # The product formula is exact.
            self._slices = 1
            return
        self._slices, reach = self._slices_for(self.inverse)
        if self.options.less == "nothing" or self._slices > 1 or reach > _NO_PULL_VANISHES:
            self._find_equal_rows()

    def use_median(self, spans: Sequence[Span], keep: bool) -> None:
        """With `keep`, the distances that it computes serve the tiles too."""

        def tile(span: Span) -> Tensor:
            found = self.distances(span)
            if keep:
                self._distances[key(span)] = found
            return found

        needed, looks = 1 + self._is_steep(), self.options.looks
        if not looks:
            needed = MOST_SLICES
        elif not self._from_first:  # A guess from the norms may save a second selection.
            middle = self.rows.norms.median(1, keepdim=True).values
            needed, _ = self._slices_for(middle.reciprocal_().nan_to_num_(posinf=0))
        self._find_equal_rows()
        while self._slices < needed and self._slices <= MOST_SLICES:
            self._slices = min(needed, max(MOST_SLICES, self._slices + 1))
            self._distances.clear()
            has_zeros = self._fingerprints is not None or self._slices > MOST_SLICES
            self._median = median.select(tile, spans, has_zeros, looks)
            # Equal rows get sigma = 1. So do rows that are not finite, until the last line.
            sigma = self._median.nan_to_num(1.0).clamp_(min=0).sqrt_()
            rows, (needed, reach) = self.rows, self._slices_for(sigma.pow(-2))
            if rows is not self.rows:  # The origin has moved, so the distances are void.
                self._slices = 0
        if not math.isfinite(reach):
            sigma += self.rows.norms.sum(1, keepdim=True) * 0
        self._set_sigma(sigma)

    def median_slopes(self, spans: Sequence[Span]) -> Tensor:
        """dsigma/dx, after `use_median`. The pairs that are tied share it equally."""
        pull, count = Pull(self.rows, self._median.shape[0]), torch.zeros_like(self._median)
        for span in spans:
            tied = median.tied(self.distances(span), self._median)
            if not self.options.looks or len(spans) == 1 or tied.any():
                pull.add(weights := tied.double(), span)
                count.add_(weights.sum((1, 2), keepdim=True), alpha=copies(span))
        return pull.differences(2 / (count.clamp_(min=1) * self.sigma))

    def distances(self, span: Span) -> Tensor:
        if (found := self._distances.get(key(span))) is not None:
            return found
        return self.rows.distances(*span, self._slices, self._fingerprints)

    def pairs(self, span: Span) -> Tensor:
        """a·b for the linear kernel, s = |a - b|² / sigma² for a radial one, or given entries."""
        if self.options.kernel == PRECOMPUTED:
            (rows, cols), x = span, self.rows.x
            return (x[:, rows, cols].double() + x[:, cols, rows].mT).div_(2)
        if not self.radial:
            return torch.bmm(part(self.rows.whole, span[0]), part(self.rows.whole, span[1]).mT)
        found = self.distances(span)
        self._distances.pop(key(span), None)
        return found.mul_(self.inverse)

    def values(self, pairs: Tensor) -> Tensor:
        """The kernel's values, or for a matrix that is to be centred, perhaps those less 1."""
        return less_one_or_not(self.radial, pairs, self._near_one) if self.radial else pairs

    @property
    def slope_is_value(self) -> bool:
        return self.options.kernel == Gaussian.spec and self._near_one is False

    def slopes(self, pairs: Tensor, span: Span) -> Tensor:
        assert self.radial
        slopes = self.radial.slope(pairs)
        if not self.radial.is_steep:
            return slopes
        norms = self.rows.norms * (self.inverse * _AS_GOOD_AS_EQUAL)
        return slopes.masked_fill_(pairs < part(norms, span[0]) + part(norms, span[1]).mT, 0)

    def weights(self, g: Tensor, slopes: Tensor, span: Span) -> Tensor:
        """W, for a radial kernel. Equal rows pull on each other with nothing but rounding error."""
        w = g * slopes
        if self._fingerprints is not None:
            w.mul_(unequal(self._fingerprints, *span))
        elif span[0] == span[1]:
            clear_diagonal(w)
        return w

    def _set_sigma(self, sigma: Tensor | float) -> None:
        assert self.radial
        self.sigma, self.inverse = (
            sigma,
            sigma.pow(-2) if isinstance(sigma, Tensor) else 1 / sigma / sigma,
        )
        if self.options.less != "typical":
            return
        s = self.rows.typical_distance() * self.inverse
        self.typical = self.radial.value(s)
        if self.options.looks:
            near = [value > _NEAR_ONE for value in self.typical.view(-1).tolist()]
            if not any(near):
                return
            self._near_one = all(near)
        if not self._near_one:
            self._near_one = is_near_one(self.typical)
        self.typical = self.values(s)

    def _slices_for(self, inverse: Tensor | float) -> tuple[int, float]:
        """For this 1 / sigma². Also returns the largest squared norm times that, if it is known."""
        if not self.options.looks:
            return MOST_SLICES, math.nan
        if isinstance(inverse, Tensor):
            reach = float((self.rows.norms * inverse).max())
        else:
            reach = float(self.rows.norms.max()) * inverse
        reach *= self.radial.sensitivity if self.radial else 1
        slices = self.rows.slices_for(reach / self.options.room)
        if slices > 1 and self._from_first:  # The first row may be a wild one.
            self.rows, self._from_first = Rows(self.rows.x), False
            return self._slices_for(inverse)
        return slices + self._is_steep(), reach

    def _is_steep(self) -> bool:
        return self.radial is not None and self.radial.is_steep

    def _find_equal_rows(self) -> None:
        if not self.options.looks or self._is_steep() or self.rows.may_repeat():
            self._fingerprints = self.rows.fingerprints()


class Entries:
    """In place of a Pull, for a precomputed matrix, whose gradient is G itself."""

    def __init__(self, total: Tensor) -> None:
        self._total = total.zero_()

    def add(self, g: Tensor, span: Span) -> None:
        rows, cols = span
        self._total[:, rows, cols], self._total[:, cols, rows] = g, g.mT


class Pull:
    """Adds up W X and the row sums of W, over the tiles of a symmetric W for each member."""

    def __init__(self, rows: Rows, members: int) -> None:
        self._x = rows.whole if rows.x.shape[0] == members else rows.whole.expand(members, -1, -1)
        self._totals: tuple[Tensor, Tensor] | None = None

    def add(self, w: Tensor, span: Span) -> None:
        (rows, cols), x = span, self._x
        if w.shape[0] != x.shape[0]:
            w = w.expand(x.shape[0], -1, -1)
        if w.shape[1] == x.shape[1]:  # It is the only tile.
            self._totals = torch.bmm(w, x), w.sum(2)
            return
        products, sums = self.totals
        products[:, rows].baddbmm_(w, x[:, cols])
        if rows != cols:
            products[:, cols].baddbmm_(w.mT, x[:, rows])
        add_row_sums(sums, w, span)

    @property
    def totals(self) -> tuple[Tensor, Tensor]:
        if self._totals is None:
            self._totals = self._x.new_zeros(self._x.shape), self._x.new_zeros(self._x.shape[:2])
        return self._totals

    def differences(self, factor: Tensor | float) -> Tensor:
        """`factor` times the sum over j of W_ij (x_i - x_j). It takes the place of W X."""
        products, sums = self.totals
        return products.addcmul_(sums.unsqueeze(2), self._x, value=-1).mul_(-factor)


def is_near_one(typical: Tensor) -> Tensor:
    return typical > _NEAR_ONE


def less_one_or_not(radial: Function, s: Tensor, near_one: Tensor | bool) -> Tensor:
    if isinstance(near_one, Tensor):
        return torch.where(near_one, radial.value_less_one(s), radial.value(s))
    return radial.value_less_one(s) if near_one else radial.value(s)


def key(span: Span) -> tuple[int, int]:
    """Slices have no hash before Python 3.12."""
    return span[0].start, span[1].start


def copies(span: Span) -> int:
    return 1 if span[0] == span[1] else 2


def add_row_sums(sums: Tensor, tile: Tensor, span: Span) -> None:
    part(sums, span[0]).add_(tile.sum(2))
    if span[0] != span[1]:
        part(sums, span[1]).add_(tile.sum(1))
