"""Autograd around the registered operators, for a call that something records or transforms.

The compiler, export and torch.func each need a form of node that costs an eager call too much.
"""

import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any, cast

import torch
from torch import Tensor

from hsic_kernels import backends
from hsic_kernels.core import checks, private
from hsic_kernels.core.spec import (
    GIVEN,
    SPEC_SCHEMA,
    Inputs,
    Needs,
    Spec,
    as_batch,
    result_shape,
)
from hsic_kernels.engine import derivatives
from hsic_kernels.engine.operators import INPUTS_SCHEMA, Operator, backward, composite, forward
from hsic_kernels.engine.problem import describe

# The compiler caches what it traced on disk, keyed by the graph alone. With this argument in the
# graph, an upgrade of this package does not run what an older one left there.
_SOURCES = sorted(Path(__file__).parents[1].rglob("*.py"))
REVISION = zlib.crc32(b"".join(path.read_bytes() for path in _SOURCES)).to_bytes(4, "big").hex()


def run(spec: Spec, inputs: Inputs) -> Tensor:
    """The differentiable result of a call that has been checked."""
    if private.in_func_transform():
        # torch.func has to meet the autograd node before the dispatcher does.
        output = _differentiable(REVISION, *_normalised(inputs), *spec.flatten())
    else:
        if not torch.compiler.is_compiling() and all(map(_has_data, inputs[2:])):
            checks.check_sigma_values(*inputs[2:])
        output = evaluate(REVISION, *_normalised(inputs), *spec.flatten())
    batched = len(result_shape(spec.mode, inputs.x, inputs.y)) == output.dim()
    return output if batched else output.squeeze(0)


def gradients(spec: Spec, inputs: Inputs, needs: Needs, grad_output: Tensor) -> list[Tensor | None]:
    """A backward pass that starts afresh, and that is itself differentiable."""
    normal = _normalised(inputs)
    grad_output = grad_output.reshape(result_shape(spec.mode, normal.x, normal.y))
    found = iter(_Gradients.apply(spec, needs, False, grad_output, None, *normal))
    return [
        next(found).reshape(t.shape).to(t.device) if t is not None and need else None
        for t, need in zip(inputs, needs, strict=True)
    ]


def _has_data(sigma: Any) -> bool:
    return type(sigma) in (Tensor, torch.nn.Parameter) or not isinstance(sigma, Tensor)


def as_tensor_sigma(sigma: Any, device: torch.device) -> Tensor | None:
    """A number becomes a tensor too, so that the compiler does not specialise on its value."""
    if isinstance(sigma, Tensor):
        return sigma.reshape(-1).to(device).double()
    if sigma is None:
        return None
    return torch.full((1,), float(sigma), dtype=torch.float64, device=device)


def _normalised(inputs: Inputs) -> Inputs:
    x, y, sigma_x, sigma_y = inputs
    sigmas = as_tensor_sigma(sigma_x, x.device), as_tensor_sigma(sigma_y, x.device)
    return Inputs(as_batch(x), None if y is None else as_batch(y), *sigmas)


def capacity_for(spec: Spec, inputs: Inputs, needs: Needs) -> int:
    """The bytes to keep for the backward pass. Too few cost time, and never change the result."""
    if not any(needs) or private.in_func_transform() or inputs.x.is_meta:
        return 0
    data = [t for t in inputs[:2] if t is not None]
    if all(type(size) is int for t in data for size in t.shape):
        backend, problem, _ = describe(spec, inputs, needs, real=False)
        try:
            return backend.compile(problem).workspace_bytes
        except Exception:
            if spec.backend != "auto":
                raise
            # The real call will meet this failure too, and go on to the next back end.
    # Any choice by a symbolic size would tie the graph to one side of it. So this is an estimate,
    # for offsets, packed rows or the median's slopes, and tiles. A GPU keeps its tiles in float64.
    total: Any = 4096
    for t in data[:1] if spec.kernel_y == GIVEN else data:
        members, n, d = t.shape
        tiles = (n + 64) * (n + 64) * (8 if t.dtype == torch.float64 or t.is_cuda else 4)
        total += 32 * members * n + torch.sym_min(
            members * (tiles + (n + 256) * (d + 16) * 12), 144 << 20
        )
    return cast(int, total)


class _Evaluate(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(spec: Spec, needs: Needs, capacity: int, *inputs: Any) -> Any:
        return forward(capacity, needs, *inputs, *spec.flatten())

    @staticmethod
    def setup_context(ctx: Any, arguments: tuple[Any, ...], output: Any) -> None:
        ctx.spec, ctx.needs, _, *inputs = arguments
        ctx.transformed = private.in_func_transform()
        ctx.save_for_backward(output[1], *inputs)
        ctx.set_materialize_grads(False)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
        if grad_output is None:
            return (None,) * 7
        # Inside vmap, a tensor does not show whether one outside of it needs a gradient.
        needs = tuple(ctx.needs_input_grad[-4:]) if ctx.transformed else ctx.needs
        found = _Gradients.apply(ctx.spec, needs, ctx.transformed, grad_output, *ctx.saved_tensors)
        return None, None, None, *spread(found, needs)


class _Gradients(torch.autograd.Function):
    """The first derivatives, by the fused kernels. Only their own derivatives store matrices."""

    generate_vmap_rule = True

    @staticmethod
    def forward(
        spec: Spec, needs: Needs, transformed: bool, grad_output: Tensor, kept: Any, *inputs: Any
    ) -> Any:
        return tuple(backward(grad_output, kept, needs, *inputs, *spec.flatten()))

    @staticmethod
    def setup_context(ctx: Any, arguments: tuple[Any, ...], output: Any) -> None:
        ctx.spec, ctx.needs, ctx.transformed, grad_output, _, *inputs = arguments
        ctx.save_for_backward(grad_output, *inputs)

    @staticmethod
    def backward(ctx: Any, *directions: Tensor) -> tuple[Tensor | None, ...]:
        grad_output, *inputs = ctx.saved_tensors
        vjp = _functional_vjp if ctx.transformed else _vjp

        def output(*wanted: Tensor) -> tuple[Tensor]:
            chosen = zip(spread(wanted, ctx.needs), inputs, strict=True)
            given: list[Any] = [old if new is None else new for new, old in chosen]
            return (derivatives.output(ctx.spec, Inputs(*given)).to(grad_output.dtype),)

        def first(weight: Tensor, *wanted: Tensor) -> Sequence[Tensor]:
            return vjp(output, wanted, (weight,))

        wanted = [t for t, need in zip(inputs, ctx.needs, strict=True) if need]
        to_weight, *found = vjp(first, [grad_output, *wanted], directions)
        return None, None, None, to_weight, None, *spread(found, ctx.needs)


def spread(found: Sequence[Tensor], needs: Needs) -> list[Tensor | None]:
    remaining = iter(found)
    return [next(remaining) if need else None for need in needs]


def _vjp(function: Operator, at: Sequence[Tensor], weights: Sequence[Tensor]) -> Sequence[Tensor]:
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        # Aliases keep these derivatives partial where one input was computed from another.
        leaves = [t.view_as(t) if t.requires_grad else t.detach().requires_grad_() for t in at]
        results = function(*leaves)
    return torch.autograd.grad(
        results, leaves, weights, create_graph=create_graph, materialize_grads=True
    )


def _functional_vjp(
    function: Operator, at: Sequence[Tensor], weights: Sequence[Tensor]
) -> Sequence[Tensor]:
    """The same inside torch.func, which allows no hook on saved tensors."""
    return cast(Sequence[Tensor], torch.func.vjp(function, *at)[1](tuple(weights)))


def _differentiable(revision: str, *rest: Any) -> Tensor:
    inputs, spec = Inputs(*rest[:4]), Spec.unflatten(rest[4:])
    # A back end that cannot run is an error for tensors without data too.
    backends.choose(spec.backend, inputs.x.device, spec.kernel_x, spec.kernel_y, check=False)
    needs = tuple(torch.is_grad_enabled() and t is not None and t.requires_grad for t in inputs)
    return cast(Tensor, _Evaluate.apply(spec, needs, capacity_for(spec, inputs, needs), *inputs)[0])


evaluate = composite(f"evaluate(str revision, {INPUTS_SCHEMA}, {SPEC_SCHEMA}) -> Tensor")(
    _differentiable
)
