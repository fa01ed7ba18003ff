"""The unusual batches, which are turned into usual ones by differentiable views before a plan."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from hsic_kernels.core.spec import (
    Inputs,
    Needs,
    Spec,
    as_batch,
    batch_shape,
    output_count,
    result_shape,
    result_type,
    with_float64,
)


def evaluate(
    run: Callable[[Spec, Inputs], Tensor], spec: Spec, inputs: Inputs, needs: Needs
) -> Tensor:
    """Calls run(spec, inputs), with inputs that a plan can take."""
    x, y, sigma_x, sigma_y = inputs
    shape, dtype = result_shape(spec.mode, x, y), result_type(spec, x, y)
    if output_count(spec.mode, x, y) == 0:
        dtype = torch.float64 if spec.mode == "median" else dtype
        # Through this sum, each input gets a zero gradient.
        link = sum(t.to(x.device, dtype).sum() for t in inputs if isinstance(t, Tensor))
        return torch.as_tensor(link).expand(shape).clone()
    first, sigma_x = _distinct(x, sigma_x, needs[0], needs[2])
    second = None
    if y is not None:
        second, sigma_y = _distinct(y, sigma_y, needs[1], needs[3])
    if spec.mode == "cka" and second is not None:
        # Each output's gradient holds the input's own matrix, with a weight of its own.
        outputs = output_count(spec.mode, first, second)
        if (needs[0] or needs[2]) and batch_shape(first)[0] != outputs:
            first = as_batch(first.to(dtype) if needs[0] else first).expand(outputs, -1, -1)
        if (needs[1] or needs[3]) and batch_shape(second)[0] != outputs:
            second = as_batch(second.to(dtype) if needs[1] else second).expand(outputs, -1, -1)
    if first is x and second is y:
        return run(spec, inputs)
    output = run(spec, Inputs(first, second, sigma_x, sigma_y)).to(x.device)
    return output if output.shape == shape else output.expand(shape).clone()


def _distinct(
    x: Tensor, sigma: Any, needs_grad: bool, needs_sigma_grad: bool
) -> tuple[Tensor, Any]:
    """One member in place of a batch of stride 0, unless each repeat has a gradient of its own."""
    if x.dim() == 3 and x.stride(0) == 0 and x.shape[0] > 1 and not needs_grad:
        if not isinstance(sigma, Tensor) or sigma.numel() == 1:
            x = x[:1]
        elif sigma.stride(0) == 0 and not needs_sigma_grad:
            x, sigma = x[:1], sigma[:1]
    return with_float64(x), sigma
