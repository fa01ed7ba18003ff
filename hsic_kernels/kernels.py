"""The kernel functions."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from numbers import Real
from typing import ClassVar

import torch
from torch import Tensor

from hsic_kernels.core.spec import LINEAR, KernelSpec

# Every function of distance that has been defined, by the name in its KernelSpec.
FUNCTIONS: dict[str, type["Radial"]] = {}


@dataclass(frozen=True)
class Linear:
    """The linear kernel, k(a, b) = a·b. It has no bandwidth.

    Example:
        >>> from hsic_kernels import gram
        >>> gram(torch.tensor([[1.0, 2.0], [3.0, 0.0]]), Linear()).tolist()
        [[5.0, 3.0], [3.0, 9.0]]
    """

    spec: ClassVar[KernelSpec] = LINEAR
    sigma: ClassVar[None] = None


@dataclass(frozen=True)
class Radial(ABC):
    """A function f of s = |a - b|² / sigma².

    `sigma` is a positive number, a tensor (which gets a gradient), or None for the median rule.
    """

    sigma: float | Tensor | None = None
    spec: ClassVar[KernelSpec]

    def __init_subclass__(cls) -> None:
        # A subclass that changes the function gets a name of its own, whatever it inherits from.
        # So no back end can take it for a function that it has built in.
        super().__init_subclass__()
        for name, known in FUNCTIONS.items():
            if all(getattr(cls, m) is getattr(known, m) for m in Radial.__abstractmethods__):
                cls.spec = KernelSpec("distance", name)
                return
        name = cls.__name__.lower()
        cls.spec = KernelSpec("distance", f"{name}{len(FUNCTIONS)}" if name in FUNCTIONS else name)
        FUNCTIONS[cls.spec.function] = cls

    def __post_init__(self) -> None:
        # A tensor may change after this, so its value is checked where it is used.
        if self.sigma is None or isinstance(self.sigma, Tensor):
            return
        if isinstance(self.sigma, bool) or not isinstance(self.sigma, Real):
            raise TypeError(f"sigma must be a number, a tensor or None, got {self.sigma!r}")
        check_bandwidth("sigma", self.sigma)

    @staticmethod
    @abstractmethod
    def value(s: Tensor) -> Tensor:
        """f(s)."""

    @staticmethod
    @abstractmethod
    def value_less_one(s: Tensor) -> Tensor:
        """f(s) - 1, to full relative accuracy for small s."""

    @staticmethod
    @abstractmethod
    def slope(s: Tensor) -> Tensor:
        """-2 df/ds."""


@dataclass(frozen=True)
class Gaussian(Radial):
    """The Gaussian kernel, k(a, b) = exp(-|a - b|² / (2 sigma²)).

    Args:
        sigma: A positive number; a tensor, which gets a gradient, with one element or one for each
            entry of a batch; or None for the median rule.

    Example:
        >>> from hsic_kernels import gram
        >>> gram(torch.tensor([0.0, 2.0]), Gaussian(2.0))[0]
        tensor([1.0000, 0.6065])
    """

    @staticmethod
    def value(s: Tensor) -> Tensor:
        return torch.exp(s / -2)

    @staticmethod
    def value_less_one(s: Tensor) -> Tensor:
        return torch.expm1(s / -2)

    @staticmethod
    def slope(s: Tensor) -> Tensor:
        return Gaussian.value(s)


@dataclass(frozen=True)
class IMQ(Radial):
    """The inverse multiquadric kernel, k(a, b) = (1 + |a - b|² / sigma²) ** -0.5.

    Args:
        sigma: A positive number; a tensor, which gets a gradient, with one element or one for each
            entry of a batch; or None for the median rule.

    Example:
        >>> from hsic_kernels import gram
        >>> gram(torch.tensor([0.0, 2.0]), IMQ(2.0))[0]
        tensor([1.0000, 0.7071])
    """

    @staticmethod
    def value(s: Tensor) -> Tensor:
        return torch.rsqrt(1 + s)

    @staticmethod
    def value_less_one(s: Tensor) -> Tensor:
        root = torch.sqrt(1 + s)
        return -s / (root * (1 + root))

    @staticmethod
    def slope(s: Tensor) -> Tensor:
        return IMQ.value(s) ** 3


Kernel = Radial | Linear


def check_bandwidth(argument: str, sigma: float) -> None:
    if not 0 < sigma < math.inf:
        raise ValueError(f"{argument} must be positive and finite, got {sigma}")
