"""A plan: all that follows from a spec and from its tensors' shapes, strides, types and device.

It is built once and cached. A call that finds its plan has passed the checks, and has only to
allocate its outputs and run the back end's program.
"""

from collections.abc import Hashable
from typing import Any, NoReturn

import torch
from torch import Tensor

from hsic_kernels.backends import base, trust
from hsic_kernels.backends.base import Workspace
from hsic_kernels.core import bandwidth, labels
from hsic_kernels.core.estimators import Sums
from hsic_kernels.core.spec import (
    DELTA,
    DISTANCE,
    Inputs,
    Needs,
    Spec,
    TileRange,
    as_batch,
    result_shape,
)
from hsic_kernels.engine import fallback
from hsic_kernels.engine.problem import describe, is_repeated

MOST_PLANS = 512
CACHE: dict[Hashable, "Plan"] = fallback.CACHE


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
    # Inside graph capture, "auto" passes over a back end that it has yet to check.
    if plan.spec.backend == "auto" and trust.is_capturing(plan.problem.device):
        return plan
    store(key, plan)
    return plan


def store(key: Hashable, plan: Any) -> None:
    if len(CACHE) >= MOST_PLANS:
        CACHE.clear()  # Plans are cheap to build, so no order of use is kept.
    CACHE[key] = plan


def plan_for(spec: Spec, inputs: Inputs, needs: Needs, tiles: TileRange | None = None) -> "Plan":
    key = key_of(spec, inputs, needs), tiles
    return CACHE.get(key) or remember(key, Plan(spec, inputs, needs, tiles=tiles))


class Plan:
    """A compiled program, with the shapes of what it writes and the copies that it needs first.

    With `by_tiles` it takes no covariances. With a range of `tiles`, it takes those alone, as
    backends.base.Program describes.
    """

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
        self.spec, self.needs, self.problem = spec, needs, problem
        try:
            self.program = self.backend.compile(problem)
        except Exception as error:
            self.give_up(error)
        (x, y, *sigmas), operands = inputs, problem.operands
        # For x and y: the bytes from its first element to the end of its last, and of one element.
        self._extents = [(i, extent(t), t.itemsize) for i, t in enumerate((x, y)) if t is not None]
        self.shape = result_shape(spec.mode, x, y)
        self.dtype = torch.float64 if spec.mode == "median" else problem.dtype
        self._output_shape, self._output_dtype = self.shape, self.dtype
        if tiles:
            self._output_shape = problem.outputs, Sums.width(problem.n)
            self._output_dtype = torch.float64
        self._gradients = [
            (side, tuple(inputs[side].shape), self.program.grad_dtype(operand))
            for side, operand in enumerate(operands)
            if operand.needs_grad
        ]
        self._sigma_gradients = [
            (2 + i, o.members) for i, o in enumerate(operands) if o.needs_sigma_grad
        ]
        self._kernels = (spec.kernel_x, spec.kernel_y)[: len(operands)]
        self._labels_with_gradients = [
            side for side, kernel in enumerate(self._kernels) if kernel == DELTA and needs[side]
        ]
        self.has_tensor_sigma = any(isinstance(sigma, Tensor) for sigma in sigmas)
        self._converts = (
            self.has_tensor_sigma
            or any(self._copies)
            or DISTANCE in self._kernels
            or (problem.n > bandwidth.MOST_ROWS and any(o.bandwidth == "median" for o in operands))
        )

    def forward(self, inputs: Inputs, workspace: Workspace) -> Tensor:
        output = base.allocate(inputs[0], self._output_shape, self._output_dtype)
        inputs = self.prepare(inputs)
        try:
            self.program.forward(inputs, output, workspace)
        except Exception as error:
            self.give_up(error)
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
        if self._gradients or self._sigma_gradients:
            prepared = self.prepare(inputs)
            try:
                self.program.backward(prepared, workspace, grad_output, gradients)
            except Exception as error:
                self.give_up(error)
        for side in self._labels_with_gradients:
            gradients[side] = inputs[side].new_zeros(inputs[side].shape)
        for place, members in self._sigma_gradients:
            sigma, total = inputs[place], gradients[place]
            total = total if sigma.numel() == members else total.sum()
            gradients[place] = total.view(sigma.shape).to(sigma.device)
        return gradients

    def give_up(self, error: Exception) -> NoReturn:
        """Raises the back end's error, or BackendRetired if another back end can serve."""
        if fallback.retire(self.spec.backend, self.backend, self.problem.device, error):
            raise fallback.BackendRetired(f"{error}. Another back end will serve the next call")
        raise error

    def prepare(self, inputs: Inputs) -> Inputs:
        """The inputs as the back end takes them. Usually they are the same."""
        for side, size, itemsize in self._extents:
            check_storage(inputs[side], size, itemsize)
        if not self._converts:
            return inputs
        prepared: list[Any] = list(inputs)
        for side, operand in enumerate(self.problem.operands):
            x, sigma = prepared[side], prepared[2 + side]
            if dtype := self._copies[side]:
                is_labels = self._kernels[side] == DELTA
                x = prepared[side] = (
                    labels.as_bytes(as_batch(x), dtype) if is_labels else _copy(x, dtype)
                )
            if self._kernels[side] in (DISTANCE, DELTA):
                prepared[2 + side] = 1.0
            elif isinstance(sigma, Tensor):
                count = operand.members if operand.bandwidth == "per_member" else 1
                prepared[2 + side] = _flat_float64(sigma, count, x)
            elif operand.bandwidth == "median" and operand.n > bandwidth.MOST_ROWS:
                prepared[2 + side] = bandwidth.Sample.of(as_batch(x))
        return Inputs(*prepared)


def _is_plain(x: Tensor) -> bool:
    """Whether its numbers lie in order, as they are, from an address that new memory could have."""
    address = x.data_ptr()
    return x.is_contiguous() and not x.is_neg() and address != 0 and address % 16 == 0


def _flat_float64(sigma: Tensor, count: int, like: Tensor) -> Tensor:
    found = sigma.shape, sigma.dtype, sigma.device
    if found == ((count,), torch.float64, like.device) and _is_plain(sigma):
        check_storage(sigma, 8 * count, 8)
        return sigma
    flat = base.allocate(like, (count,), torch.float64)
    return flat.copy_(sigma if sigma.dim() < 2 else sigma.flatten())


def _copy(x: Tensor, dtype: torch.dtype) -> Tensor:
    """A contiguous copy, in which a batch of stride 0 is still stored once."""
    if is_repeated(x):
        return _copy(x[0], dtype).expand(x.shape)
    return base.allocate(x, x.shape, dtype).copy_(x)


def check_storage(x: Tensor, size: int, itemsize: int) -> None:
    """Sharded training frees a tensor's storage and leaves its shape. `size` is its `extent`."""
    if x.untyped_storage().nbytes() < size + x.storage_offset() * itemsize:
        raise ValueError(f"a tensor of shape {tuple(x.shape)} has no storage for its elements")


def extent(x: Tensor) -> int:
    """The bytes from its first element to the end of its last."""
    last = sum((size - 1) * step for size, step in zip(x.shape, x.stride(), strict=True))
    return (last + 1) * x.itemsize
