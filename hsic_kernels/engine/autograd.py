"""The way from a public function to its plan, and the one autograd node of an eager call."""

from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.overrides import has_torch_function

from hsic_kernels import backends
from hsic_kernels.core import checks, private
from hsic_kernels.core.spec import NO_GRADIENTS, Inputs, Needs, Spec
from hsic_kernels.engine import batches, operators
from hsic_kernels.engine.plan import CACHE, Plan, plan_for, signatures

_PLAIN = {Tensor, torch.nn.Parameter}


def evaluate(spec: Spec, inputs: Inputs) -> Tensor:
    """The differentiable result of a call. Bad arguments raise an error that names them."""
    if eager := is_eager(inputs):
        try:
            plan = CACHE.get((spec, signatures(inputs), needs_of(inputs)))
        except (RuntimeError, TypeError):  # A sparse tensor has no strides, and a list no hash.
            plan, eager = None, False
        if plan is not None:
            output: Tensor = Node.apply(plan, *inputs)
            return output
    checks.check_call(spec, inputs)
    backends.check_name(spec.backend)
    if eager and not inputs.x.is_meta:
        return batches.evaluate(_run, spec, inputs, needs_of(inputs))
    # Inside vmap, a tensor does not show whether one outside of it needs a gradient.
    needs = (True,) * 4 if private.in_func_transform() else needs_of(inputs)
    return batches.evaluate(operators.run, spec, inputs, needs)


def is_eager(arguments: tuple[Any, ...]) -> bool:
    """Whether the tensors are plain ones, and nothing needs to see the call as an operator."""
    if is_compiling() or has_torch_function(arguments) or private.is_intercepted():
        return False
    for argument in arguments:
        if type(argument) not in _PLAIN and isinstance(argument, Tensor):
            return False
    return True


def needs_of(inputs: Inputs) -> Needs:
    if not torch.is_grad_enabled():
        return NO_GRADIENTS
    x, y, sigma_x, sigma_y = inputs
    return (
        isinstance(x, Tensor) and x.requires_grad,
        isinstance(y, Tensor) and y.requires_grad,
        isinstance(sigma_x, Tensor) and sigma_x.requires_grad,
        isinstance(sigma_y, Tensor) and sigma_y.requires_grad,
    )


def _run(spec: Spec, inputs: Inputs) -> Tensor:
    output: Tensor = Node.apply(plan_for(spec, inputs, needs_of(inputs)), *inputs)
    return output


class Node(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, plan: Plan, *arguments: Any) -> Tensor:
        inputs = Inputs(*arguments)
        x, y, sigma_x, sigma_y = inputs
        if plan.has_tensor_sigma:
            checks.check_sigma_values(sigma_x, sigma_y)
            ctx.save_for_backward(x, y, *(t if isinstance(t, Tensor) else None for t in inputs[2:]))
        else:
            ctx.save_for_backward(x, y)
        workspace = plan.program.new_workspace(x)
        ctx.state = plan, sigma_x, sigma_y, [workspace]
        return plan.forward(inputs, workspace)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        plan, sigma_x, sigma_y, workspaces = ctx.state
        saved = ctx.saved_tensors
        inputs = Inputs(saved[0], saved[1], sigma_x, sigma_y)
        # The workspace goes with the first pass, as saved tensors do. A second one starts afresh.
        workspace = workspaces.pop() if workspaces else None
        if (
            workspace is None
            or torch.is_grad_enabled()
            or not is_eager((grad_output,))
            # A hook on this very node, or a write to `.data`, can swap what was saved.
            or signatures(inputs) != plan.signatures
        ):
            return None, *operators.gradients(plan.spec, inputs, plan.needs, grad_output)
        return None, *plan.backward(inputs, workspace, grad_output)
