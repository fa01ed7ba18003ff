"""The one rule for when float32 entries meet the contract. Where they may not, float64 takes over.

Each entry of a Gram matrix is off by a few parts in 1e7, at random. The limits keep what that does
to a value well inside 1e-5, and to a gradient well inside 1e-4.

Triton compiles `judge` as it stands, so it may use nothing but arithmetic and comparisons.
csrc/shared/accuracy.h spells the same rule in C++, and a test holds the two together.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from hsic_kernels.core.estimators import Estimator, Sums
from hsic_kernels.core.spec import KernelSpec, Problem


class Limits(NamedTuple):
    # The root of the sum of a value's squared terms, over the value.
    value: Any = 6.0
    # The same, for its gradients. Near a zero, a value shrinks as the square of its gradient.
    gradient: Any = 1000.0
    # A matrix's sum of squares before centring, over that after: a gradient is made from what is
    # left.
    centring: Any = 40000.0
    # The same for each row, if that sum is one of CKA's squares. It takes on the entries' error,
    # times the root of this ratio, and averages it over 2n entries or more: the row and column of
    # one wild sample.
    square_per_row: Any = 32.0
    # A mean square of the entries, and its inverse. Near the ends of float32's range, entries and
    # a gradient's weights lose their digits. CKA's weights are quotients, and have less room.
    range: Any = 2.0**160
    cka_range: Any = 2.0**80


FLOAT32 = Limits()
# For products of rows that were rounded to float16, under the contract for 16-bit inputs.
FLOAT16 = Limits(value=2.0, gradient=30.0, centring=400.0, square_per_row=1.0)

# Under the median rule a gradient has two parts: one through the distances, and one through sigma.
# The second touches only the rows of the pairs that are tied with the median. If there is a tied
# pair for every so many rows, as with one-hot features, it can cancel the first almost entirely.
ROWS_PER_TIE = 4


class Moments(NamedTuple):
    """What the rule looks at, all in float64 and scaled as the estimator scales HSIC."""

    n: Any
    size: Any  # The magnitude of the value. An unbiased one counts as no less than the biased one.
    cross: Any  # HSIC of x with y.
    centred_x: Any  # HSIC of x with itself.
    centred_y: Any
    whole_x: Any  # The same without centring: the sum of K∘K.
    whole_y: Any
    squared_terms: Any  # The sum of (K∘L)².
    roughness_x: Any
    roughness_y: Any


def judge(m: Moments, limits: Limits, cka: Any) -> tuple[Any, Any]:
    """Whether the value and whether the gradients meet the contract. A NaN passes no limit."""
    # Centring spreads each matrix, so large entries meet even where they are not in one place.
    spread = m.whole_x / m.n * m.whole_y / m.n
    most = m.size * m.size * limits.value * limits.value
    value = (m.squared_terms <= most) & (spread <= most)
    if cka:
        rough_x, rough_y = m.whole_x * m.roughness_x, m.whole_y * m.roughness_y
        value &= (m.whole_x < limits.cka_range) & (m.whole_x * limits.cka_range > 1)
        value &= (m.whole_y < limits.cka_range) & (m.whole_y * limits.cka_range > 1)
        value &= rough_x <= m.centred_x * m.n * limits.square_per_row
        value &= rough_y <= m.centred_y * m.n * limits.square_per_row
        value &= rough_x <= m.centred_x * limits.centring
        value &= rough_y <= m.centred_y * limits.centring
        # The gradient is made from what is left of one matrix after its part along the other. The
        # three values weigh those parts, so it is no better than they are.
        apart = (1 - m.cross / m.centred_x * m.cross / m.centred_y) / 4 * limits.centring
        gradients = value & (rough_x <= m.centred_x * apart) & (rough_y <= m.centred_y * apart)
    else:
        in_range = (m.whole_x < limits.range) & (m.whole_x * limits.range > 1)
        in_range &= (m.whole_y < limits.range) & (m.whole_y * limits.range > 1)
        value &= in_range
        most = m.size * m.size * limits.gradient * limits.gradient
        gradients = in_range & (m.squared_terms <= most) & (spread <= most)
        gradients &= m.whole_x <= m.centred_x * limits.centring
        gradients &= m.whole_y <= m.centred_y * limits.centring
    return value, gradients


def roughness(kernel: KernelSpec, d: int) -> float:
    """The squared error of a Gram entry less a typical one, relative to its size, in units of that
    of short rows. Long rows are all about as far apart, so less is left of each entry."""
    return max(d / 32, 1.0) if kernel.metric == "distance" else 1.0


def measure(sums: Sums, terms: Tensor, unbiased: bool) -> Tensor:
    """(7, outputs): the Moments from `size` to `squared_terms`, of finished sums of all tiles."""
    n = sums.rows.shape[2]
    estimator, size = Estimator.of(n, unbiased), terms[:, 0].abs()
    if unbiased:
        size = size.maximum(sums.finish(Estimator.of(n))[0][:, 0])
    products = estimator.scale * sums.counted(estimator)[1].T
    return torch.cat([size[None], terms.T, products[1:3], estimator.scale * products[3:]])


def judge_measured(problem: Problem, measured: Any, limits: Limits = FLOAT32) -> tuple[Any, Any]:
    """`judge` for each output, from what `measure` gave, as a tensor or an array."""
    rough = (roughness(x.kernel, x.d) for x in problem.operands)
    return judge(Moments._make([problem.n, *measured, *rough]), limits, problem.mode == "cka")
