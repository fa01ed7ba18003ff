"""The kernel functions."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from numbers import Real
from typing import ClassVar

import torch
from torch import Tensor


@dataclass(frozen=True)
class Linear:
    """a·b"""

    name: ClassVar[str] = "linear"


@dataclass(frozen=True)
class Radial(ABC):
    """A function f of s = |a - b|² / sigma².

    `sigma` is a positive number, a tensor (which gets a gradient), or None for the median rule.
    """

    sigma: float | Tensor | None = None
    name: ClassVar[str]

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
    """exp(-|a - b|² / (2 sigma²)). With no `sigma`, the median rule chooses it."""

    name: ClassVar[str] = "gaussian"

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
    """(1 + |a - b|² / sigma²) ** -0.5. With no `sigma`, the median rule chooses it."""

    name: ClassVar[str] = "imq"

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
RADIAL: dict[str, type[Radial]] = {kernel.name: kernel for kernel in (Gaussian, IMQ)}


def check_bandwidth(argument: str, sigma: float) -> None:
    if not 0 < sigma < math.inf:
        raise ValueError(f"{argument} must be positive and finite, got {sigma}")
