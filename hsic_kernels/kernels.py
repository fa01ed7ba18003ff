"""The kernels that users choose from, and the base class for their own."""

import inspect
import math
from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass, field
from numbers import Real
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from hsic_kernels.core.arrays import from_array
from hsic_kernels.core.spec import DELTA, DISTANCE, LINEAR, PRECOMPUTED, KernelSpec

# Every function of distance that has been defined, by the name in its KernelSpec.
FUNCTIONS: dict[str, type["Radial"]] = {}
_METHODS = "value", "value_less_one", "slope"
_ONE_SCALE = (1,)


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
class Distance:
    """k(a, b) = -|a - b|. It has no bandwidth, and equal rows do not pull on each other.

    With it, biased `cka` is the squared distance correlation of Székely et al. (2007), and `mmd`
    is the energy distance.

    Example:
        >>> from hsic_kernels import gram
        >>> gram(torch.tensor([[0.0, 0.0], [3.0, 4.0]]), Distance())[0, 1]
        tensor(-5.)
    """

    spec: ClassVar[KernelSpec] = DISTANCE
    sigma: ClassVar[None] = None


@dataclass(frozen=True)
class Delta:
    """k(a, b) = 1 where two rows are equal, and 0 elsewhere: the kernel for labels and categories.

    The rows may be integers, booleans, floats or one-hot vectors. Their gradient is zero.

    Example:
        >>> from hsic_kernels import gram
        >>> gram(torch.tensor([7, 3, 7]), Delta())[0]
        tensor([1., 0., 1.])
    """

    spec: ClassVar[KernelSpec] = DELTA
    sigma: ClassVar[None] = None


@dataclass(frozen=True)
class Precomputed:
    """The input is itself a Gram matrix, (n, n) or (batch, n, n), and gets a gradient.

    A matrix that is not symmetric counts as the mean of itself and its transpose.

    Example:
        >>> from hsic_kernels import hsic
        >>> x, y = torch.randn(2, 50, 3)
        >>> torch.allclose(hsic(x @ x.T, y, Precomputed(), Linear()), hsic(x, y, Linear()))
        True
    """

    spec: ClassVar[KernelSpec] = PRECOMPUTED
    sigma: ClassVar[None] = None


@dataclass(frozen=True)
class Radial(ABC):
    """The base class of functions f of s = |a - b|² / sigma². A subclass has to define `value`.

    Its constants are dataclass fields that hold numbers. On the CPU, the fused kernels take a
    smooth function that levels off. Any other runs on the "torch" back end.

    Args:
        sigma: A positive number; a tensor, which gets a gradient, with one element or one for each
            entry of a batch; or None for the median rule.
        scales: The kernel is the mean of its values at these multiples of sigma.

    Example:
        >>> @dataclass(frozen=True)
        ... class RationalQuadratic(Radial):
        ...     alpha: float = 1.0
        ...     def value(self, s):
        ...         return (1 + s / (2 * self.alpha)) ** -self.alpha
        >>> from hsic_kernels import gram
        >>> gram(torch.tensor([0.0, 2.0]), RationalQuadratic(1.0, alpha=2))[0]
        tensor([1.0000, 0.2500])
    """

    sigma: float | Tensor | None = None
    scales: tuple[float, ...] = field(default=_ONE_SCALE, kw_only=True)
    # That of the class serves a kernel with no constants and one scale. Any other has its own.
    spec: ClassVar[KernelSpec]
    reads_self: ClassVar[bool]  # Whether the function may have constants.
    constants: ClassVar[tuple[str, ...]]  # The names of the fields that hold them.

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if "value" in vars(cls):  # What it inherits would belong to another function.
            for name in {*_METHODS} - {*vars(cls)}:
                setattr(cls, name, vars(Radial)[name])
        methods = [inspect.getattr_static(cls, name) for name in _METHODS]
        cls.reads_self = not all(
            isinstance(method, staticmethod) or method in vars(Radial).values()
            for method in methods
        )
        if cls.reads_self and "__init__" in vars(cls):
            raise TypeError(f"{cls.__name__} must have dataclass fields in place of __init__")
        names = [
            name
            for parent in reversed(cls.__mro__)
            for name, kind in inspect.get_annotations(parent).items()
            if cls.reads_self and name not in ("sigma", "scales") and "ClassVar" not in str(kind)
        ]
        cls.constants = tuple(dict.fromkeys(names))
        # A subclass that may change the function gets a name of its own, whatever it inherits
        # from. So no back end can take it for a function that it has built in.
        for name, known in () if cls.reads_self else FUNCTIONS.items():
            if methods == [inspect.getattr_static(known, name) for name in _METHODS]:
                cls.spec = KernelSpec("distance", name)
                return
        name = cls.__name__.lower()
        cls.spec = KernelSpec("distance", f"{name}{len(FUNCTIONS)}" if name in FUNCTIONS else name)
        FUNCTIONS[cls.spec.function] = cls

    def __post_init__(self) -> None:
        if self.reads_self or type(self.scales) is not tuple or self.scales != _ONE_SCALE:
            self._describe()
        # A tensor may change after this, so its value is checked where it is used.
        if self.sigma is None or isinstance(self.sigma, Tensor):
            return
        if isinstance(self.sigma, np.ndarray):
            return object.__setattr__(self, "sigma", from_array("sigma", self.sigma))
        if not _is_number(self.sigma):
            raise TypeError(f"sigma must be a number, a tensor or None, got {self.sigma!r}")
        check_bandwidth("sigma", self.sigma)

    @abstractmethod
    def value(self, s: Tensor) -> Tensor:
        """f(s), entry by entry, in PyTorch's operators."""

    def value_less_one(self, s: Tensor) -> Tensor:
        """f(s) - 1. A wide kernel keeps more digits if this has full relative accuracy near 0."""
        return self.value(s) - 1

    def slope(self, s: Tensor) -> Tensor:
        """-2 df/ds. By default, from autograd."""
        with torch.inference_mode(False), torch.enable_grad():
            s = s.detach().clone().requires_grad_()
            return -2 * torch.autograd.grad(self.value(s).sum(), s)[0]

    def _describe(self) -> None:
        scales = self.scales.tolist() if hasattr(self.scales, "tolist") else self.scales
        if not isinstance(scales, Iterable) or not all(map(_is_number, scales := tuple(scales))):
            raise TypeError(f"scales must be a sequence of numbers, got {self.scales!r}")
        if not scales:
            raise ValueError("scales must hold at least one number")
        for scale in scales:
            check_bandwidth("scales", scale)
        parameters = []
        for name in self.constants:
            if not isinstance(constant := getattr(self, name), Real):
                raise TypeError(f"{name} must be a number, got {constant!r}")
            parameters.append(float(constant))
        parameters += [] if scales == _ONE_SCALE else sorted(map(float, scales), reverse=True)
        spec = KernelSpec("distance", type(self).spec.function, tuple(parameters))
        object.__setattr__(self, "scales", scales)
        object.__setattr__(self, "spec", spec)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._describe()  # In another process, the function may have another name.


@dataclass(frozen=True)
class Gaussian(Radial):
    """The Gaussian kernel, k(a, b) = exp(-|a - b|² / (2 sigma²)).

    Args:
        sigma: A positive number; a tensor, which gets a gradient, with one element or one for each
            entry of a batch; or None for the median rule.
        scales: The kernel is the mean of its values at these multiples of sigma.

    Example:
        >>> from hsic_kernels import gram
        >>> gram(torch.tensor([0.0, 2.0]), Gaussian(2.0))[0]
        tensor([1.0000, 0.6065])
        >>> gram(torch.tensor([0.0, 2.0]), Gaussian(2.0, scales=(0.5, 1, 2)))[0]
        tensor([1.0000, 0.5415])
    """

    scales: tuple[float, ...] = _ONE_SCALE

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
        scales: The kernel is the mean of its values at these multiples of sigma.

    Example:
        >>> from hsic_kernels import gram
        >>> gram(torch.tensor([0.0, 2.0]), IMQ(2.0))[0]
        tensor([1.0000, 0.7071])
    """

    scales: tuple[float, ...] = _ONE_SCALE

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


@dataclass(frozen=True)
class Matern(Radial):
    """The Matérn kernel, p(t) exp(-t) with t = sqrt(2 nu) |a - b| / sigma.

    Args:
        sigma: scikit-learn's length_scale. A positive number; a tensor, which gets a gradient, with
            one element or one for each entry of a batch; or None for the median rule.
        nu: 0.5 for p = 1, which is the Laplacian kernel of Euclidean distance; 1.5 for p = 1 + t;
            or 2.5 for p = 1 + t + t²/3.
        scales: The kernel is the mean of its values at these multiples of sigma.

    Example:
        >>> from hsic_kernels import gram
        >>> gram(torch.tensor([0.0, 2.0]), Matern(2.0, nu=0.5))[0]
        tensor([1.0000, 0.3679])
    """

    nu: float = 1.5

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.nu not in (0.5, 1.5, 2.5):
            raise ValueError(f"nu must be 0.5, 1.5 or 2.5, got {self.nu}")

    def value(self, s: Tensor) -> Tensor:
        t = self._t(s)
        if self.nu == 0.5:
            return torch.exp(-t)
        return (1 + t if self.nu == 1.5 else 1 + t + t * t / 3) * torch.exp(-t)

    def value_less_one(self, s: Tensor) -> Tensor:
        t = self._t(s)
        if self.nu == 0.5:
            return torch.expm1(-t)
        # Near 0 it is exp(-t) (p - exp(t)), and the first terms of that series cancel exactly.
        series = torch.zeros_like(t)
        for power in range(9, 2, -1):
            series = (series + 1 / math.factorial(power)) * t
        series = (series + (1 / 2 if self.nu == 1.5 else 1 / 6)) * t * t
        return torch.where(t < 1 / 16, -series * torch.exp(-t), self.value(s) - 1)

    def slope(self, s: Tensor) -> Tensor:
        t = self._t(s)
        return torch.exp(-t) * (1 / t if self.nu == 0.5 else 3 if self.nu == 1.5 else (1 + t) / 0.6)

    def _t(self, s: Tensor) -> Tensor:
        return (2 * self.nu * s).sqrt().clamp(max=1e4)  # There the kernel has long been 0.


Kernel = Radial | Linear | Distance | Delta | Precomputed


def check_bandwidth(argument: str, sigma: float) -> None:
    if not 0 < sigma < math.inf:
        raise ValueError(f"{argument} must be positive and finite, got {sigma}")


def _is_number(x: Any) -> bool:
    return isinstance(x, Real) and not isinstance(x, bool)
