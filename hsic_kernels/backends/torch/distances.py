"""Squared distances by matrix products, with the digits that |a|² + |b|² - 2 a·b would lose.

That formula is off by about 1e-16 |a|², which is too much for rows that lie near each other and far
from the origin. So each row can be cut into two or three slices, a = h + m + l, as Ozaki et al.
(2012) do. h and m are whole multiples of a power of two, with so few bits that their products, and
the sums of those, are exact in float64. With Δ for the difference of two rows,

    |Δa|² = |Δh|² + 2 Δh·Δm + (|Δm|² + Δ(2h + 2m + l)·Δl).

Only the last term is rounded, and it is some 1e13 times smaller than |a|². No shape depends on the
data, and nothing is read back.
"""

import math
from functools import reduce
from typing import Literal

import torch
from torch import Tensor

from hsic_kernels.core import labels

MOST_SLICES = 3
_SLICE_BITS = 24  # Two of them, and the few bits of a sum of such products, fit in float64's 53.
_EXPONENT = 0x7FF << 52
_LEAST = 1e-300  # For a squared distance that is not 0, but was rounded to that or below.
# Pairs (u, v), which stand for the sum of Δu·Δv.
Level = list[tuple[Tensor, Tensor]]


class Rows:
    """x of shape (members, n, d), and its rows in float64 less an origin.

    The origin is a typical row, the first row, which is quicker to find, or zero. Rows and columns
    of a tile are given as slices, which are equal or do not overlap.
    """

    def __init__(self, x: Tensor, origin: Literal["typical", "first", "zero"] = "typical") -> None:
        self.x, self.n = x, x.shape[1]
        self.origin = x.narrow(1, 0, 1) if origin == "first" else None
        if origin == "typical":
            self.origin = _middle_row(self._sample()).nan_to_num(0, 0, 0)
        self._whole: Tensor | None = None
        self._norms: Tensor | None = None

    @property
    def whole(self) -> Tensor:
        if self._whole is None:
            if self.origin is None:
                self._whole = self.x.double()
            elif self.x.dtype == torch.float64:
                self._whole = self.x - self.origin
            else:
                self._whole = self.x.double().sub_(self.origin)
        return self._whole

    @property
    def norms(self) -> Tensor:
        """Their squares, (members, n, 1)."""
        if self._norms is None:
            self._norms = self.whole.square().sum(2, keepdim=True)
        return self._norms

    def release(self) -> None:
        """Frees the copy of the rows. It is made again if it is needed."""
        self._whole = None

    def typical_distance(self) -> Tensor:
        """A squared distance, (members, 1, 1), that a few wild rows do not change."""
        count = (sample := self._sample()).shape[1]
        gaps = (sample - sample.roll(count // 2, 1)).square_().sum(2, keepdim=True)
        return gaps.sort(1).values.narrow(1, count // 3, 1)

    def typical_entry(self) -> Tensor:
        """The same of a matrix's entries, off its diagonal."""
        sample = self._sample()[:, :, :: max(self.n // 9, 1)]
        entries = sample.roll(sample.shape[1] // 2, 1).diagonal(0, 1, 2)
        return entries.median(1).values[:, None, None]

    def slices_for(self, loss: float) -> int:
        """How many make the error `loss` times smaller. Above MOST_SLICES, none are enough."""
        if loss <= 1:
            return 1
        return 1 + math.ceil(math.log(loss, 1 / self._step())) if loss < math.inf else 1 << 10

    def distances(
        self, rows: slice, cols: slice, slices: int, fingerprints: Tensor | None
    ) -> Tensor:
        """With more than MOST_SLICES it takes direct differences, which are exact and slow. With
        those or with `fingerprints`, equal rows get 0 and all others more."""
        if slices == 1:
            whole, norms = self.whole, self.norms
            found = part(norms, rows) + part(norms, cols).mT
            found.baddbmm_(part(whole, rows), part(whole, cols).mT, alpha=-2)
        elif slices <= MOST_SLICES:
            found, *smaller = self._sums_of_levels(rows, cols, slices)
            for level in smaller:
                found += level
        else:
            # An infinity becomes NaN, not a row that is far away.
            a, b = (t + t * 0 for t in (self.x[:, rows].double(), self.x[:, cols].double()))
            found = torch.cdist(a, b, compute_mode="donot_use_mm_for_euclid_dist").square_()
        if fingerprints is not None and slices <= MOST_SLICES:
            found.clamp_(min=_LEAST).mul_(unequal(fingerprints, rows, cols))
        elif rows == cols:
            clear_diagonal(found)
        return found

    def may_repeat(self) -> bool:
        """Whether two rows of a member are as long as each other. This reads the data."""
        # Two lengths of 0 give NaN.
        return self.n > 1 and not float(self.norms.log().sort(1)[0].diff(dim=1).min()) > 1e-12

    def fingerprints(self) -> Tensor:
        """(members, n, 1): what equal rows share and others do not."""
        return labels.keys(self.x)

    def _sample(self) -> Tensor:
        step = max(self.n // 9, 1)
        return self.x[:, : 9 * step : step].double()

    def _step(self) -> float:
        """A slice over the one before it, in norm, as a power of two."""
        return 2.0 ** (math.ceil(math.log2(max(self.x.shape[2], 1)) / 2) - _SLICE_BITS)

    def _sums_of_levels(self, rows: slice, cols: slice, slices: int) -> list[Tensor]:
        """Long rows are cut up a part at a time, which bounds the memory for their slices."""
        totals: list[Tensor] = []
        width = 1 << 10 if self.x.is_cpu else 1 << 15
        for start in range(0, max(self.x.shape[2], 1), width):
            columns = slice(start, start + width)
            first = self._levels(rows, columns, slices)
            second = first if rows == cols else self._levels(cols, columns, slices)
            sums = list(map(_sum_of_differences, first, second))
            totals = list(map(Tensor.add_, totals, sums)) if totals else sums
        return totals

    def _levels(self, span: slice, columns: slice, slices: int) -> list[Level]:
        assert self.origin is not None
        raw, a = self.x[:, span, columns], self.whole[:, span, columns]
        # What taking off the origin has rounded away, by Knuth's two-sum.
        taken = raw - a
        lost = (raw - (a + taken)).add_(taken.sub_(self.origin[..., columns]))
        # Adding this, and taking it off again, rounds to _SLICE_BITS bits below the row's norm.
        size = (part(self.norms, span).sqrt().view(torch.int64) & _EXPONENT).view(torch.float64)
        shift = size * (1.5 * 2.0 ** (53 - _SLICE_BITS))
        high = (a + shift).sub_(shift)
        rest = a - high
        if slices == 2:
            return [[(high, high)], [(a + high, rest.add_(lost))]]
        shift = shift * self._step()
        middle = (rest + shift).sub_(shift)
        low = rest.sub_(middle).add_(lost)
        last = [(middle, middle), ((a + high).add_(middle), low)]
        return [[(high, high)], [(2 * high, middle)], last]


def part(x: Tensor, span: slice) -> Tensor:
    """x[:, span]. For a small call, a view costs as much as the arithmetic."""
    return x if span.stop - span.start == x.shape[1] else x[:, span]


def clear_diagonal(tile: Tensor) -> None:
    """What is not finite there stays so."""
    diagonal = tile.diagonal(0, 1, 2)
    diagonal.sub_(diagonal)


def unequal(fingerprints: Tensor, rows: slice, cols: slice) -> Tensor:
    return part(fingerprints, rows) != part(fingerprints, cols).mT


def _middle_row(sample: Tensor) -> Tensor:
    """Of each column, a median of medians of three. Unlike the mean, wild rows do not drag it."""
    while sample.shape[1] in (3, 9):
        a, b, c = sample.chunk(3, 1)
        sample = c.clamp(torch.minimum(a, b), torch.maximum(a, b))
    if (count := sample.shape[1]) > 1:
        sample = sample.sort(1).values.narrow(1, count // 2, 1)
    return sample


def _sum_of_differences(first: Level, second: Level) -> Tensor:
    """The sum of Δu·Δv, for each row of the first with each row of the second."""

    def own(level: Level) -> Tensor:
        return reduce(Tensor.add_, ((u * v).sum(2, keepdim=True) for u, v in level))

    mirrored = first is second and any(u is not v for u, v in first)
    if mirrored:  # One product gives half of the terms, and its transpose the others.
        half = own(first).repeat(1, 1, first[0][0].shape[1])
        for u, v in first:
            half.baddbmm_(u, v.mT, alpha=-1)
        return half + half.mT
    found = own(first) + own(second).mT
    for (u, v), (other_u, other_v) in zip(first, second, strict=True):
        found.baddbmm_(u, other_v.mT, alpha=-2 if u is v else -1)
        if u is not v:
            found.baddbmm_(v, other_u.mT, alpha=-1)
    return found
