"""The way from a public function to its plan, and the one autograd node of an eager call."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, is_grad_enabled

from hsic_kernels import backends
from hsic_kernels.core import checks, private
from hsic_kernels.core.private import is_intercepted
from hsic_kernels.core.spec import NO_GRADIENTS, Inputs, Needs, Spec
from hsic_kernels.engine import batches, intercepted
from hsic_kernels.engine.fallback import BackendRetired, retrying
from hsic_kernels.engine.plan import CACHE, Plan, key_of, remember

_PLAIN = {Tensor, torch.nn.Parameter}


def evaluate(spec: Spec, inputs: Inputs) -> Tensor:
    """The differentiable result of a call. Bad arguments raise an error that names them."""
    if eager := not is_intercepted(inputs):
        try:
            plan = CACHE.get(key_of(spec, inputs, is_grad_enabled()))
        except (RuntimeError, TypeError):  # A sparse tensor has no strides, and a list no hash.
            plan, eager = None, False
        if plan is not None:
            try:
                output: Tensor = Node.apply((plan, inputs), *inputs)
                return output
            except BackendRetired:
                pass
    x, y, sigma_x, sigma_y = inputs
    if isinstance(x, np.ndarray) or isinstance(y, np.ndarray):
        name_x, name_y = checks.names(spec)
        x, y = checks.as_tensor(name_x, x, y), y if y is None else checks.as_tensor(name_y, y, x)
        return evaluate(spec, Inputs(x, y, sigma_x, sigma_y))
    checks.check_call(spec, inputs)
    backends.check_name(spec.backend)
    if eager and _are_plain(inputs):
        return batches.evaluate(_run, spec, inputs, needs_of(inputs))
    # Inside vmap, a tensor does not show whether one outside of it needs a gradient.
    needs = (True,) * 4 if private.in_func_transform() else needs_of(inputs)
    return batches.evaluate(intercepted.run, spec, inputs, needs)


def is_eager(arguments: tuple[Any, ...]) -> bool:
    """Whether the tensors are plain ones, and nothing needs to see the call as an operator."""
    return not is_intercepted(arguments) and _are_plain(arguments)


def _are_plain(arguments: tuple[Any, ...]) -> bool:
    """Whether each tensor has data of its own, and no subclass has a say in its operators."""
    for argument in arguments:
        if argument.is_meta if type(argument) in _PLAIN else isinstance(argument, Tensor):
            return False
    return True


def needs_of(inputs: Inputs) -> Needs:
    if not is_grad_enabled():
        return NO_GRADIENTS
    x, y, sigma_x, sigma_y = inputs
    return (
        isinstance(x, Tensor) and x.requires_grad,
        isinstance(y, Tensor) and y.requires_grad,
        isinstance(sigma_x, Tensor) and sigma_x.requires_grad,
        isinstance(sigma_y, Tensor) and sigma_y.requires_grad,
    )


@retrying
def _run(spec: Spec, inputs: Inputs) -> Tensor:
    key = key_of(spec, inputs, is_grad_enabled())
    plan = CACHE.get(key) or remember(key, Plan(spec, inputs, needs_of(inputs)))
    output: Tensor = Node.apply((plan, inputs), *inputs)
    return output


def _identity(x: Tensor, y: Tensor | None) -> tuple[Any, ...]:
    if y is None:
        return x.data_ptr(), x.shape, x.dtype
    return x.data_ptr(), x.shape, x.dtype, y.data_ptr(), y.shape, y.dtype


class Node(torch.autograd.Function):
    """After the plan and its inputs come the inputs again, one by one, for autograd to find."""

    @staticmethod
    def forward(ctx: Any, call: tuple[Plan, Inputs], x: Tensor, y: Any, *sigmas: Any) -> Tensor:
        plan, inputs = call
        if plan.has_tensor_sigma:
            checks.check_sigma_values(*sigmas)
            ctx.save_for_backward(x, y, *(t for t in sigmas if isinstance(t, Tensor)))
        else:
            ctx.save_for_backward(x, y)
        workspace = plan.program.new_workspace(x)
        ctx.state = plan, sigmas, _identity(x, y), [workspace]
        return plan.forward(inputs, workspace)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        plan, sigmas, identity, workspaces = ctx.state
        x, y = ctx.saved_tensors[:2]
        inputs = Inputs(x, y, *sigmas)
        # The workspace goes with the first pass, as saved tensors do. A second one starts afresh.
        workspace = workspaces.pop() if workspaces else None
        if (
            workspace is not None
            and not is_grad_enabled()
            and type(grad_output) is Tensor
            and not is_intercepted((grad_output,))
            # A hook on this very node, or a write to `.data`, can swap what was saved.
            and _identity(x, y) == identity
        ):
            try:
                return None, *plan.backward(inputs, workspace, grad_output)
            except BackendRetired:
                pass
        return None, *intercepted.gradients(plan.spec, inputs, plan.needs, grad_output)
