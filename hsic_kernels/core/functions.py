"""Functions of s = |a - b|² / sigma² as the back ends see them.

Distance and Delta are such functions too, with sigma = 1. core/labels.py makes Delta's rows.
"""

import math
from collections.abc import Callable
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from hsic_kernels.core.spec import DELTA, DISTANCE, KernelSpec
from hsic_kernels.kernels import FUNCTIONS, IMQ, Gaussian, Radial


class NegativeRoot(Radial):
    @staticmethod
    def value(s: Tensor) -> Tensor:
        return -s.sqrt()

    value_less_one = value  # What matters of it is that it is 0 at 0.

    @staticmethod
    def slope(s: Tensor) -> Tensor:
        return s.rsqrt()


class Step(Radial):
    @staticmethod
    def value(s: Tensor) -> Tensor:
        return (s < 0.5) + s * 0  # The last term hands on a NaN.


def as_function(kernel: KernelSpec) -> KernelSpec:
    """The kernel that a back end is given in its place."""
    return NegativeRoot.spec if kernel == DISTANCE else Step.spec if kernel == DELTA else kernel


def _split(kernel: KernelSpec) -> tuple[tuple[float, ...], tuple[float, ...]]:
    """Its constants, and 1 / scale² for each of its scales, the widest first."""
    count = len(FUNCTIONS[kernel.function].constants)
    scales = kernel.parameters[count:] or (1.0,)
    return kernel.parameters[:count], tuple(1 / scale / scale for scale in scales)


def _in_range(factors: tuple[float, ...]) -> bool:
    """The fused kernels cut s off where only a kernel with a larger scale would notice."""
    return factors[0] >= 2.0**-40 and factors[-1] <= 2.0**40


_STEEP = 100.0


class Function:
    """In PyTorch's operators: the mean over a kernel's scales."""

    def __init__(self, kernel: KernelSpec) -> None:
        kind, (constants, self._factors) = FUNCTIONS[kernel.function], _split(kernel)
        self._radial = object.__new__(kind)
        vars(self._radial).update(zip(kind.constants, constants, strict=True))
        self.has_usual_scales = _in_range(self._factors)
        self.may_take_root = kind not in (Gaussian, IMQ, Step)
        steepest = self._steepest_slope() if self.may_take_root else 1.0
        self.is_steep = not steepest < _STEEP
        # How many times as much an error in s matters as it does to the plain Gaussian.
        self.sensitivity = self._factors[-1] * (1.0 if self.is_steep else max(steepest, 1.0))
        self.starts_at_one = True  # Whether `value_less_one` is 0 at 0.
        if self.may_take_root:
            zero = torch.zeros(1, dtype=torch.float64, device="cpu")
            self.slope_at_zero = float(self.slope(zero))
            self.starts_at_one = not self.value_less_one(zero)

    def _steepest_slope(self) -> float:
        """A function of the distance itself has none at 0, or with a guard there a huge one."""
        s = torch.logspace(-320, 0, 641, dtype=torch.float64, device="cpu")
        return float(self._radial.slope(torch.cat([s[:1] * 0, s])).abs().max())

    def value(self, s: Tensor) -> Tensor:
        return self._mean(self._radial.value, s, 0)

    def value_less_one(self, s: Tensor) -> Tensor:
        return self._mean(self._radial.value_less_one, s, 0)

    def slope(self, s: Tensor) -> Tensor:
        """Where it is not finite at 0, it is 0 there: equal rows do not pull on each other."""
        slope = self._mean(self._radial.slope, s, 1)
        return slope.masked_fill((s == 0) & ~slope.isfinite(), 0) if self.is_steep else slope

    def _mean(self, method: Callable[[Tensor], Tensor], s: Tensor, power: int) -> Tensor:
        s = s.clamp(min=0) if self.may_take_root else s  # Rounding may have left it below.
        if self._factors == (1,):
            return method(s)
        total = torch.zeros_like(s)
        for factor in self._factors:
            total = total.add(method(s * factor), alpha=factor**power / len(self._factors))
        return total


function_of = lru_cache(256)(Function)

MOST_SCALES = 16  # kMostScales in csrc/shared/types.h


class BuiltIn(NamedTuple):
    """What the fused kernels need to know of a function that they have."""

    number: int  # As in enum Function in csrc/shared/types.h.
    # The s at which it is 1/2. A scale that is typically above that is taken less 1.
    halfway: float
    # While |a|² + |b|² is below so many sigma², what the product formula loses of a distance is
    # below the function's own rounding. It is 0 if the function is steep at 0.
    harmless: float
    factors: tuple[float, ...] = (1.0,)  # 1 / scale², the widest first.


BUILT_IN: dict[tuple[str, tuple[float, ...]], BuiltIn] = {
    ("gaussian", ()): BuiltIn(1, math.log(4), 4.0),
    ("imq", ()): BuiltIn(2, 3.0, 4.0),
    ("matern", (0.5,)): BuiltIn(3, 0.48, 0.0),
    ("matern", (1.5,)): BuiltIn(4, 0.94, 2.0),
    ("matern", (2.5,)): BuiltIn(5, 1.09, 2.0),
    (NegativeRoot.spec.function, ()): BuiltIn(6, 0.0, 0.0),
    (Step.spec.function, ()): BuiltIn(7, 0.5, 1e30),  # Its distances are exact.
}


@lru_cache(256)
def built_in(kernel: KernelSpec) -> BuiltIn | None:
    """None if the fused kernels have no formula for this function."""
    if kernel.metric != "distance" or kernel.function not in FUNCTIONS:
        return None
    constants, factors = _split(kernel)
    found = BUILT_IN.get((kernel.function, constants))
    if found is None or len(factors) > MOST_SCALES or not _in_range(factors):
        return None
    return found._replace(harmless=found.harmless / factors[-1], factors=factors)
