"""The plans as registered operators, for torch.compile, export, torch.func and dispatch modes.

`forward` and `backward` are opaque to all of those, and run the same plans as an eager call. On
fake tensors they only allocate. Their x and y are (members, n, d), and each sigma is None or a flat
float64 tensor.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor

from hsic_kernels.backends import base, trust
from hsic_kernels.core.spec import (
    SPEC_SCHEMA,
    Inputs,
    Spec,
    result_shape,
    result_type,
)
from hsic_kernels.engine import vmap
from hsic_kernels.engine.fallback import retrying
from hsic_kernels.engine.plan import Plan, plan_for

Operator = Callable[..., Any]

LIBRARY = torch.library.Library("hsic_kernels", "DEF")
INPUTS_SCHEMA = "Tensor x, Tensor? y, Tensor? sigma_x, Tensor? sigma_y"


def _register(schema: str, function: Operator, key: str, *tags: torch.Tag) -> Any:
    name = LIBRARY.define(schema, tags=(torch.Tag.pt2_compliant_tag, *tags))
    LIBRARY.impl(name, function, key)
    return getattr(torch.ops.hsic_kernels, name).default


def composite(schema: str) -> Callable[[Operator], Operator]:
    """Defines an operator that is made of differentiable calls. The compiler records it as one
    node and then traces through it, so it is free to use any Python."""
    return lambda function: cast(Operator, _register(schema, function, "CompositeImplicitAutograd"))


def opaque(schema: str, *tags: torch.Tag) -> Callable[[Operator], Operator]:
    """Defines an operator from a function whose first argument says whether the data is real."""

    def define(function: Operator) -> Operator:
        real = retrying(partial(function, True))
        operator = _register(schema, real, "CompositeExplicitAutograd", *tags)
        torch.library.register_fake(operator, partial(function, False), lib=LIBRARY)
        return cast(Operator, operator)

    return define


@opaque(
    f"forward(SymInt capacity, bool[4] needs, {INPUTS_SCHEMA}, {SPEC_SCHEMA}) -> (Tensor, Tensor)"
)
def forward(real: bool, capacity: int, needs: Sequence[bool], *rest: Any) -> tuple[Tensor, Tensor]:
    """Returns the output and `capacity` bytes, which hold the plan's workspace if that fits."""
    inputs, spec = Inputs(*rest[:4]), Spec.unflatten(rest[4:])
    x, y, _, _ = inputs
    kept = base.allocate(x, (capacity,), torch.uint8)
    if not real:
        dtype = torch.float64 if spec.mode == "median" else result_type(spec, x, y)
        return base.allocate(x, result_shape(spec.mode, x, y), dtype), kept
    plan = plan_for(spec, inputs, tuple(needs))
    trust.note_writer(kept, plan.backend)
    return plan.forward(inputs, kept if _fits(plan, kept) else plan.program.new_workspace(x)), kept


@opaque(
    f"backward(Tensor grad_output, Tensor? kept, bool[4] needs, {INPUTS_SCHEMA}, {SPEC_SCHEMA}) "
    "-> Tensor[]"
)
def backward(
    real: bool, grad_output: Tensor, kept: Tensor | None, needs: Sequence[bool], *rest: Any
) -> list[Tensor]:
    """Returns the gradients that `needs` asks for. Without a workspace, it runs `forward` again."""
    inputs, spec = Inputs(*rest[:4]), Spec.unflatten(rest[4:])
    wanted = [t for t, need in zip(inputs, needs, strict=True) if need]
    if not real:
        return [base.allocate(t, t.shape, t.dtype) for t in wanted]
    plan = plan_for(spec, inputs, tuple(needs))
    if (grad_output.shape, grad_output.dtype, grad_output.device) != (
        plan.shape,
        plan.dtype,
        inputs.x.device,
    ):
        raise ValueError(f"grad_output must have the output's shape {plan.shape}, type and device")
    if kept is not None and _fits(plan, kept) and trust.may_read(kept, plan.backend):
        workspace = aligned(kept)
    else:
        plan.forward(inputs, workspace := plan.program.new_workspace(inputs.x))
    found = [t for t in plan.backward(inputs, workspace, grad_output) if t is not None]
    return [gradient.to(t.dtype) for gradient, t in zip(found, wanted, strict=True)]


def aligned(kept: Tensor) -> Tensor:
    """A hook on saved tensors may have moved the bytes."""
    return kept if kept.is_contiguous() and kept.data_ptr() % 16 == 0 else kept.clone()


def _fits(plan: Plan, kept: Tensor) -> bool:
    there = kept.dtype == torch.uint8 and kept.device == plan.problem.device
    return there and kept.numel() >= plan.program.workspace_bytes


torch.library.register_vmap("hsic_kernels::forward", partial(vmap.forward, forward), lib=LIBRARY)
torch.library.register_vmap("hsic_kernels::backward", partial(vmap.backward, backward), lib=LIBRARY)
