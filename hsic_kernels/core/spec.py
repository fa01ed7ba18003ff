"""The description of a call.

A `Spec` says what is asked, and knows nothing of tensors. A `Problem` adds their shapes, strides
and types. Neither holds any data, so both can be cached. The data comes with each call, as
`Inputs`.
"""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

# paired: HSIC of each member of x with the same member of y. A single member broadcasts.
# class_mean: HSIC of each member of x with the mean of the Gram matrices of all members of y.
# cka: paired HSIC, divided by the roots of the HSIC of each input with itself.
# gram, centered_gram: K or HKH of each member of x. There is no y.
# median: the sigma that the median rule takes for each member of x. There is no y.
Mode = Literal["paired", "class_mean", "cka", "gram", "centered_gram", "median"]


class KernelSpec(NamedTuple):
    """A kernel is a metric on pairs of rows, and a function of that metric.

    The metric "distance" is s = |a - b|² / sigma², and it alone has a bandwidth. With "given", the
    input is itself one symmetric float64 Gram matrix, which gets no gradient and has no say in the
    type of the result. "precomputed" is any Gram matrices of the user's. A back end never meets
    "length" or "equality": core/functions.py turns them into functions of distance.
    """

    metric: Literal["inner_product", "distance", "length", "equality", "precomputed", "given"]
    function: str = "identity"
    # The function's constants, and then its scales unless there is just 1. Sigma is not among them.
    parameters: tuple[float, ...] = ()


LINEAR, DISTANCE, DELTA = KernelSpec("inner_product"), KernelSpec("length"), KernelSpec("equality")
PRECOMPUTED, GIVEN = KernelSpec("precomputed"), KernelSpec("given")


class Spec(NamedTuple):
    mode: Mode
    kernel_x: KernelSpec
    kernel_y: KernelSpec
    unbiased: bool
    backend: str

    def flatten(self) -> tuple[Any, ...]:
        """As the arguments of an operator whose schema has SPEC_SCHEMA."""
        return self.mode, *self.kernel_x, *self.kernel_y, self.unbiased, self.backend

    @classmethod
    def unflatten(cls, flat: Sequence[Any]) -> "Spec":
        x, y = (KernelSpec(flat[i], flat[i + 1], tuple(flat[i + 2])) for i in (1, 4))
        return cls(flat[0], x, y, flat[7], flat[8])


SPEC_SCHEMA = (
    "str mode, str metric_x, str function_x, float[] parameters_x, "
    "str metric_y, str function_y, float[] parameters_y, bool unbiased, str backend"
)


class Inputs(NamedTuple):
    """The data of a call. x and y are (n,), (n, d) or (members, n, d).

    Each sigma is a number, a tensor, or None for the median rule and for kernels that have no
    bandwidth. By the time that a back end sees them, a tensor is float64 and flat, and the median
    rule on many rows has become a `bandwidth.Sample`.
    """

    x: Any  # A tensor. Until `evaluate` has converted it, it may be an array.
    y: Any  # The same, or None if the mode has no y.
    sigma_x: Any
    sigma_y: Any


# Whether each of the four Inputs is to get a gradient.
Needs = tuple[bool, ...]
NO_GRADIENTS: Needs = (False,) * 4


class Operand(NamedTuple):
    """One input as a back end sees it: `members` matrices of n rows and d columns."""

    members: int
    n: int
    d: int
    strides: tuple[int, ...]  # Of members, rows and columns, in elements.
    dtype: torch.dtype  # One of the four floating-point types.
    kernel: KernelSpec
    # Where sigma comes from. A tensor has one for all members, or one "per_member".
    bandwidth: Literal["none", "number", "tensor", "per_member", "median"]
    needs_grad: bool = False
    needs_sigma_grad: bool = False

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.members, self.n, self.d

    @property
    def is_differentiated(self) -> bool:
        return self.needs_grad or self.needs_sigma_grad


class TileRange(NamedTuple):
    """Number `part` of `parts` runs of tiles, which between them cover a Gram matrix once."""

    part: int
    parts: int


class Problem(NamedTuple):
    """All that a back end needs in order to compile a call. It has passed the checks."""

    mode: Mode
    operands: tuple[Operand, ...]  # x, and y if the mode has one.
    unbiased: bool
    dtype: torch.dtype  # float32 or float64: of the result, unless that is a bandwidth or sums.
    device: torch.device
    # Two linear kernels may take covariances, in time linear in n, in place of tiles.
    algorithm: Literal["tiles", "covariances"] = "tiles"
    # With a range, the result is the estimators.Sums of those tiles, and is not finished.
    tiles: TileRange | None = None

    @property
    def x(self) -> Operand:
        return self.operands[0]

    @property
    def y(self) -> Operand:
        return self.operands[1]

    @property
    def n(self) -> int:
        return self.operands[0].n

    @property
    def outputs(self) -> int:
        """The number of results: values, matrices or bandwidths."""
        paired = self.operands[:1] if self.mode == "class_mean" else self.operands
        return max(operand.members for operand in paired)

    @property
    def is_hsic(self) -> bool:
        return len(self.operands) == 2

    @property
    def is_differentiated(self) -> bool:
        return any(operand.is_differentiated for operand in self.operands)


def batch_shape(x: Tensor) -> tuple[int, int, int]:
    """(members, n, d) of a tensor with one to three dimensions."""
    shape = x.shape
    if len(shape) == 3:
        return shape[0], shape[1], shape[2]
    return 1, shape[0], shape[1] if len(shape) == 2 else 1


def as_batch(x: Tensor) -> Tensor:
    """A (members, n, d) view."""
    return x if x.dim() == 3 else x[None] if x.dim() == 2 else x[None, :, None]


def output_count(mode: Mode, x: Tensor, y: Tensor | None) -> int:
    members = batch_shape(x)[0]
    return members if y is None or mode == "class_mean" or members != 1 else batch_shape(y)[0]


def result_shape(mode: Mode, x: Tensor, y: Tensor | None) -> tuple[int, ...]:
    """It has a dimension for the batch if an input that is paired has one."""
    batched = x.dim() == 3 or (y is not None and y.dim() == 3 and mode != "class_mean")
    batch, n = (output_count(mode, x, y),) * batched, batch_shape(x)[1]
    return (*batch, n, n) if mode in ("gram", "centered_gram") else batch


def promoted_type(*inputs: Tensor) -> torch.dtype:
    return torch.float64 if any(x.dtype == torch.float64 for x in inputs) else torch.float32


def result_type(spec: Spec, x: Tensor, y: Tensor | None) -> torch.dtype:
    """Of HSIC, CKA and Gram matrices."""
    return promoted_type(x) if y is None or spec.kernel_y == GIVEN else promoted_type(x, y)


def with_float64(x: Tensor) -> Tensor:
    """Every back end sums in float64, which Apple's GPUs lack, so their work goes to the host."""
    return x.cpu() if x.is_mps else x
