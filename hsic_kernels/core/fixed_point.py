"""A bank's fixed-point sum of Gram matrices, from which a term can be taken out again, exactly.

Up to what centring removes, each kernel is -g, where g is not negative and is 0 for equal rows:

    g = 1 - k(a, b) for a radial kernel,    |a - b|² / 2 for Linear,    |a - b| for Distance.

A back end computes g in float64 from direct differences, to the same bits wherever the two rows lie
and whichever came first. It cuts g into two integer digits of a long fixed-point number, which keep
at least DIGIT_BITS bits of it. Integers add without rounding, and nothing is carried from digit to
digit. So the sum depends only on the rows that are in the queues now: it cannot drift, and a row of
any size leaves no trace once it is replaced.

It is stored as (n, n, digits) int64, the least digit first. The sum for slots i and j is entry
(i, j) plus entry (j, i), so that replacing a row writes along one row. Either may wrap around.

A term that is NaN or too large counts as the ceiling, and a sum that reaches it reads as NaN.
"""

from typing import NamedTuple

from torch import Tensor

from hsic_kernels.core.functions import NegativeRoot
from hsic_kernels.core.spec import DISTANCE, LINEAR, KernelSpec

DIGIT_BITS = 42  # kDigitBits in csrc/shared/digits.h
MOST_CLASSES = 1 << (62 - DIGIT_BITS)


class Format(NamedTuple):
    digits: int
    lowest: int  # The least digit counts units of 2^lowest.

    @classmethod
    def of(cls, kernel: KernelSpec) -> "Format":
        return _FOR_DISTANCES if kernel in (LINEAR, DISTANCE, NegativeRoot.spec) else _FOR_FRACTIONS

    @property
    def ceiling(self) -> float:
        """In units of the least digit."""
        return 2.0 ** (DIGIT_BITS * self.digits)


_FOR_DISTANCES = Format(14, -300)  # It holds any squared distance of float32 rows.
_FOR_FRACTIONS = Format(
    4, -147
)  # It holds MOST_CLASSES terms of 1, in steps below float32's range.


class Bank(NamedTuple):
    """A GramBank as the back ends see it. Its tensors are contiguous."""

    queue: Tensor  # (classes, n, d): float16, bfloat16, float32 or float64.
    gram_sum: Tensor | None
    kernel: KernelSpec
    inverse: float  # 1 / sigma

    @property
    def format(self) -> Format:
        return Format.of(self.kernel)
