"""From a spec and its tensors to a Problem, with the back end that is to compile it."""

from typing import Any

import torch
from torch import Tensor

from hsic_kernels import backends
from hsic_kernels.backends.base import Backend
from hsic_kernels.core import checks, labels
from hsic_kernels.core.functions import as_function
from hsic_kernels.core.spec import (
    DELTA,
    DISTANCE,
    GIVEN,
    PRECOMPUTED,
    Inputs,
    KernelSpec,
    Needs,
    Operand,
    Problem,
    Spec,
    batch_shape,
    result_type,
)
from hsic_kernels.engine import linear

_FLOATS = torch.float16, torch.bfloat16, torch.float32, torch.float64
_WIDE_INTEGERS = torch.int32, torch.int64, torch.uint32, torch.uint64  # float32 would round them.


def describe(
    spec: Spec, inputs: Inputs, needs: Needs, real: bool = True
) -> tuple[Backend, Problem, list[torch.dtype | None]]:
    """Checks a call, and chooses its back end and its algorithm.

    Also returns, for x and y, the type that it is copied to first, or None if it is read as it is.
    Tensors that are not `real` have no address, and are taken to be aligned. No back end is
    checked for them, so another may serve the real call.
    """
    checks.check_call(spec, inputs)
    x, y, *sigmas = inputs
    kernels, data = (spec.kernel_x, spec.kernel_y), [x] if y is None else [x, y]
    width = max(batch_shape(t)[2] for t in data)
    name = backends.choose(spec.backend, x.device, *kernels, width=width, check=real)
    backend = backends.BACKENDS[name]
    types = [_float_type(t.dtype, kernel) for t, kernel in zip(data, kernels, strict=False)]
    if backend.needs_one_type(spec.mode):
        types = [torch.promote_types(*types)] * 2

    def is_readable(t: Tensor, kernel: KernelSpec) -> bool:
        adjacent = t.dim() == 1 or t.stride(-1) == 1 or t.shape[-1] == 1
        adjacent = t.is_contiguous() if kernel == GIVEN else adjacent
        if kernel == DELTA:
            return False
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
    if linear.takes_covariances(problem, backend):
        problem = problem._replace(algorithm="covariances")
    _check_problem(problem)
    return backend, problem, copies


def is_repeated(x: Tensor) -> bool:
    return x.dim() == 3 and x.stride(0) == 0


def _float_type(dtype: torch.dtype, kernel: KernelSpec) -> torch.dtype:
    if kernel == DELTA:
        return torch.float32
    if dtype in (_FLOATS[2:] if kernel == PRECOMPUTED else _FLOATS):
        return dtype
    return torch.float64 if dtype in _WIDE_INTEGERS else torch.float32


def _operand(
    x: Tensor, copy: torch.dtype | None, kernel: KernelSpec, sigma: Any, needs: Needs
) -> Operand:
    members, n, d = batch_shape(x)
    if kernel == DELTA:
        d, needs = labels.KEY_BYTES, (False, False)
    strides: tuple[int, ...]
    if copy:
        strides = (0 if is_repeated(x) and kernel != DELTA else n * d), d, 1
    else:
        strides = x.stride() if x.dim() == 3 else (0, *x.stride(), 1)[:3]
    source: Any = "none"
    if isinstance(sigma, Tensor):
        source = "tensor" if sigma.numel() == 1 else "per_member"
    elif kernel.metric == "distance":
        source = "median" if sigma is None else "number"
    elif kernel in (DISTANCE, DELTA):
        source, kernel = "number", as_function(kernel)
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
