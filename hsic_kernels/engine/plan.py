"""A plan: all that follows from a spec and from its tensors' shapes, strides, types and device.

It is built once and cached. A call that finds its plan has passed the checks, and has only to
allocate its outputs and run the back end's program.
"""

from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor

from hsic_kernels import backends
from hsic_kernels.backends import base
from hsic_kernels.backends.base import Backend, Workspace
from hsic_kernels.core import bandwidth, checks
from hsic_kernels.core.estimators import Sums
from hsic_kernels.core.spec import (
    GIVEN,
    Inputs,
    KernelSpec,
    Needs,
    Operand,
    Problem,
    Spec,
    TileRange,
    as_batch,
    batch_shape,
    result_shape,
    result_type,
)
from hsic_kernels.engine import linear

MOST_PLANS = 512
CACHE: dict[Hashable, "Plan"] = {}

_FLOATS = torch.float16, torch.bfloat16, torch.float32, torch.float64
_WIDE_INTEGERS = torch.int32, torch.int64, torch.uint32, torch.uint64  # float32 would round them.


def signature(x: Any) -> Any:
    """All that a plan assumes of a tensor. Of anything else, it assumes only the type."""
    kind = type(x)
    if kind is not Tensor and not isinstance(x, Tensor):
        return kind
    misaligned = x.data_ptr() % x.itemsize
    return kind, x.shape, x.stride(), x.dtype, x.device, x.requires_grad, x.is_neg(), misaligned


def key_of(spec: Spec, inputs: Inputs, gradients: Needs | bool) -> Hashable:
    """An eager call has only to say whether gradients are on: its tensors tell which it needs."""
    x, y, sigma_x, sigma_y = inputs
    if sigma_y is sigma_x:  # As with one kernel for both inputs.
        return spec, signature(x), signature(y), signature(sigma_x), gradients
    return spec, signature(x), signature(y), signature(sigma_x), signature(sigma_y), gradients


def remember(key: Hashable, plan: "Plan") -> "Plan":
    if len(CACHE) >= MOST_PLANS:
        CACHE.clear()  # Plans are cheap to build, so no order of use is kept.
    CACHE[key] = plan
    return plan


def plan_for(spec: Spec, inputs: Inputs, needs: Needs) -> "Plan":
    key = key_of(spec, inputs, needs)
    return CACHE.get(key) or remember(key, Plan(spec, inputs, needs))


def describe(
    spec: Spec, inputs: Inputs, needs: Needs, real: bool = True
) -> tuple[Backend, Problem, list[torch.dtype | None]]:
    """Checks a call, and chooses its back end and its algorithm.

    Also returns, for x and y, the type that it is copied to first, or None if it is read as it is.
    """
    checks.check_call(spec, inputs)
    x, y, *sigmas = inputs
    kernels, data = (spec.kernel_x, spec.kernel_y), [x] if y is None else [x, y]
    backend = backends.BACKENDS[backends.choose(spec.backend, x.device, *kernels)]
    types = [_float_type(t.dtype) for t in data]
    if backend.needs_one_type(spec.mode):
        types = [torch.promote_types(*types)] * 2

    def is_readable(t: Tensor, kernel: KernelSpec) -> bool:
        adjacent = t.dim() == 1 or t.stride(-1) == 1 or t.shape[-1] == 1
        adjacent = t.is_contiguous() if kernel == GIVEN else adjacent
        aligned = not real or t.data_ptr() % t.itemsize == 0
        return aligned and not t.is_neg() and (adjacent or not backend.needs_adjacent_columns)

    copies = [
        None if dtype == t.dtype and is_readable(t, kernel) else dtype
        for t, dtype, kernel in zip(data, types, kernels, strict=False)
    ]
    operands = tuple(
        _operand(t, copies[side], kernels[side], sigmas[side], needs[side::2])
        for side, t in enumerate(data)
    )
    problem = Problem(spec.mode, operands, spec.unbiased, result_type(spec, x, y), x.device)
    if linear.takes_covariances(problem, backend.covariance_overhead):
        problem = problem._replace(algorithm="covariances")
    _check_problem(problem)
    return backend, problem, copies


class Plan:
    """With `by_tiles` it takes no covariances. With a range of `tiles`, it takes those alone."""

    def __init__(
        self,
        spec: Spec,
        inputs: Inputs,
        needs: Needs,
        by_tiles: bool = False,
        tiles: TileRange | None = None,
    ) -> None:
        self.backend, problem, self._copies = describe(spec, inputs, needs)
        if tiles and not (problem.is_hsic and 0 <= tiles.part < tiles.parts):
            raise ValueError(f"{tiles} is no range of the tiles of HSIC")
        if by_tiles or tiles:
            problem = problem._replace(algorithm="tiles", tiles=tiles)
        self.spec, self.needs = spec, needs
        self.problem, self.program = problem, self.backend.compile(problem)
        (x, y, *sigmas), operands = inputs, problem.operands
        # For x and y: the bytes from its first element to the end of its last, and of one element.
        self._extents = [(i, _extent(t), t.itemsize) for i, t in enumerate((x, y)) if t is not None]
        self.shape = result_shape(spec.mode, x, y)
        self.dtype = torch.float64 if spec.mode == "median" else problem.dtype
        self._output_shape, self._output_dtype = self.shape, self.dtype
        if tiles:
            self._output_shape, self._output_dtype = (
                (problem.outputs, Sums.width(problem.n)),
                torch.float64,
            )
        self._gradients = [
            (side, tuple(inputs[side].shape), self.program.grad_dtype(operand))
            for side, operand in enumerate(operands)
            if operand.needs_grad
        ]
        self._sigma_gradients = [
            (2 + i, o.members) for i, o in enumerate(operands) if o.needs_sigma_grad
        ]
        self.has_tensor_sigma = any(isinstance(sigma, Tensor) for sigma in sigmas)
        self._converts = (
            self.has_tensor_sigma
            or any(self._copies)
            or (problem.n > bandwidth.MOST_ROWS and any(o.bandwidth == "median" for o in operands))
        )

    def forward(self, inputs: Inputs, workspace: Workspace) -> Tensor:
        output = base.allocate(inputs[0], self._output_shape, self._output_dtype)
        self.program.forward(self.prepare(inputs), output, workspace)
        return output

    def backward(
        self, inputs: Inputs, workspace: Workspace, grad_output: Tensor
    ) -> list[Tensor | None]:
        """Returns the gradients of the four inputs, with None for those that are not needed.

        `grad_output` must have the output's shape, type and device, as autograd sees to.
        """
        x: Tensor = inputs[0]
        if not _is_plain(grad_output):
            grad_output = base.allocate(x, self.shape, self.dtype).copy_(grad_output)
        gradients: list[Any] = [None] * 4
        for side, shape, dtype in self._gradients:
            gradients[side] = base.allocate(x, shape, dtype)
        for place, members in self._sigma_gradients:
            gradients[place] = base.allocate(x, (members,), torch.float64)
        self.program.backward(self.prepare(inputs), workspace, grad_output, gradients)
        for place, members in self._sigma_gradients:
            sigma, total = inputs[place], gradients[place]
            total = total if sigma.numel() == members else total.sum()
            gradients[place] = total.view(sigma.shape).to(sigma.device)
        return gradients

    def prepare(self, inputs: Inputs) -> Inputs:
        """The inputs as the back end takes them. Usually they are the same."""
        for side, extent, itemsize in self._extents:
            x = inputs[side]
            # Sharded training frees a tensor's storage and leaves its shape.
            if x.untyped_storage().nbytes() < extent + x.storage_offset() * itemsize:
                raise ValueError(
                    f"a tensor of shape {tuple(x.shape)} has no storage for its elements"
                )
        if not self._converts:
            return inputs
        prepared: list[Any] = list(inputs)
        for side, operand in enumerate(self.problem.operands):
            x, sigma = prepared[side], prepared[2 + side]
            if dtype := self._copies[side]:
                x = prepared[side] = _copy(x, dtype)
            if isinstance(sigma, Tensor):
                count = operand.members if operand.bandwidth == "per_member" else 1
                flat = base.allocate(x, (count,), torch.float64)
                prepared[2 + side] = flat.copy_(sigma if sigma.dim() < 2 else sigma.flatten())
            elif operand.bandwidth == "median" and operand.n > bandwidth.MOST_ROWS:
                prepared[2 + side] = bandwidth.Sample.of(as_batch(x))
        return Inputs(*prepared)


def _float_type(dtype: torch.dtype) -> torch.dtype:
    if dtype in _FLOATS:
        return dtype
    return torch.float64 if dtype in _WIDE_INTEGERS else torch.float32


def _is_plain(x: Tensor) -> bool:
    """Whether its numbers lie in order, as they are, from an address that new memory could have."""
    address = x.data_ptr()
    return x.is_contiguous() and not x.is_neg() and address != 0 and address % 16 == 0


def _is_repeated(x: Tensor) -> bool:
    return x.dim() == 3 and x.stride(0) == 0


def _copy(x: Tensor, dtype: torch.dtype) -> Tensor:
    """A contiguous copy, in which a batch of stride 0 is still stored once."""
    if _is_repeated(x):
        return _copy(x[0], dtype).expand(x.shape)
    return base.allocate(x, x.shape, dtype).copy_(x)


def _extent(x: Tensor) -> int:
    """The bytes from its first element to the end of its last."""
    last = sum((size - 1) * step for size, step in zip(x.shape, x.stride(), strict=True))
    return (last + 1) * x.itemsize


def _operand(
    x: Tensor, copy: torch.dtype | None, kernel: KernelSpec, sigma: Any, needs: Needs
) -> Operand:
    members, n, d = batch_shape(x)
    strides: tuple[int, ...]
    if copy:
        strides = (0 if _is_repeated(x) else n * d), d, 1
    else:
        strides = x.stride() if x.dim() == 3 else (0, *x.stride(), 1)[:3]
    source: Any = "none"
    if isinstance(sigma, Tensor):
        source = "tensor" if sigma.numel() == 1 else "per_member"
    elif kernel.metric == "distance":
        source = "median" if sigma is None else "number"
    return Operand(members, n, d, strides, copy or x.dtype, kernel, source, *needs)


def _check_problem(problem: Problem) -> None:
    """The public functions never fail these. They guard the pointers from other callers."""
    for side, x in enumerate(problem.operands):
        has_sigma = x.bandwidth in ("tensor", "per_member")
        if x.members == 0 or (x.kernel == GIVEN and (not side or problem.mode != "paired")):
            raise ValueError(f"a back end takes no {x.kernel.metric} input of shape {x.shape} here")
        if has_sigma != (x.kernel.metric == "distance") and (has_sigma or x.needs_sigma_grad):
            raise ValueError(
                "only a function of distance has a bandwidth, and only a tensor a gradient"
            )
        shared = problem.mode == "cka" and x.members != problem.outputs
        if x.is_differentiated and (shared or x.kernel == GIVEN):
            raise ValueError(f"an input of shape {x.shape} has no gradient here")
