"""The passes of ranges.py as registered operators, and the autograd node around them."""

from collections.abc import Sequence
from typing import Any, cast

import torch
from torch import Tensor

from hsic_kernels.backends import base
from hsic_kernels.core.spec import SPEC_SCHEMA, Inputs, Spec, as_batch, result_shape, result_type
from hsic_kernels.engine import intercepted
from hsic_kernels.engine.autograd import is_eager, needs_of
from hsic_kernels.engine.operators import INPUTS_SCHEMA, aligned, composite
from hsic_kernels.sharing import ranges
from hsic_kernels.sharing.collectives import collective
from hsic_kernels.sharing.group import Peers

_CALL = f"str group, {INPUTS_SCHEMA}, {SPEC_SCHEMA}"
_EXTRA = 1 << 17  # Bytes for what a Share keeps and the whole call does not, as a sample's rows.


def evaluate(spec: Spec, inputs: Inputs, peers: Peers) -> Tensor:
    """Of a call that has been checked, and whose sigmas are None or flat float64 tensors."""
    x, y, sigma_x, sigma_y = inputs
    call = peers.name, as_batch(x), as_batch(y), sigma_x, sigma_y, *spec.flatten()
    values: Tensor = _by_ranges(intercepted.REVISION, is_eager(inputs), *call)
    return values.view(result_shape(spec.mode, x, y))


def _parse(call: Sequence[Any]) -> tuple[Spec, Inputs, Peers]:
    return Spec.unflatten(call[5:]), Inputs(*call[1:5]), Peers.named(call[0])


@collective(
    f"range_forward(SymInt? capacity, bool[4] needs, {_CALL}) -> (Tensor, Tensor, Tensor)",
    waits=True,
)
def _forward(
    real: bool, capacity: int | None, needs: Sequence[bool], *call: Any
) -> tuple[Tensor, ...]:
    """Returns the values, the bytes to keep, and on the host the way, the mark, and whether those
    bytes are the workspace."""
    spec, inputs, peers = _parse(call)
    x, y = inputs[:2]
    values = base.allocate(x, result_shape(spec.mode, x, y), result_type(spec, x, y))
    kept, state = None, torch.empty(3, dtype=torch.int64, device="cpu")
    if real:
        found, way, kept, mark = ranges.forward(spec, inputs, tuple(needs), peers, capacity)
        values.copy_(found)
        state = torch.tensor([way, mark, kept is not None], device="cpu")
    if kept is None:
        kept = base.allocate(x, (0 if capacity is None else capacity,), torch.uint8)
    return values, kept, state


@collective(
    f"range_backward(Tensor grad_output, Tensor kept, Tensor state, bool[4] needs, {_CALL}) "
    "-> Tensor[]",
    waits=True,
)
def _backward(
    real: bool, grad_output: Tensor, kept: Tensor, state: Tensor, needs: Sequence[bool], *call: Any
) -> list[Tensor]:
    spec, inputs, peers = _parse(call)
    if not real:
        wanted = (t for t, need in zip(inputs, needs, strict=True) if need)
        return [base.allocate(t, t.shape, t.dtype) for t in wanted]
    way, mark, is_kept = state.tolist()
    result = ranges.Result(grad_output, ranges.Way(way), aligned(kept) if is_kept else None, mark)
    return ranges.backward(spec, inputs, tuple(needs), peers, result, grad_output)


class _Node(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, capacity: int | None, name: str, spec: Spec, *inputs: Any) -> Tensor:
        ctx.name, ctx.spec, ctx.needs = name, spec, ctx.needs_input_grad[3:]
        values, kept, state = _forward(capacity, ctx.needs, name, *inputs, *spec.flatten())
        ctx.save_for_backward(kept, state, *inputs)
        return cast(Tensor, values)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        kept, state, *inputs = ctx.saved_tensors
        spec, needs = ctx.spec, ctx.needs
        if torch.is_grad_enabled():
            # For a second derivative, each takes the whole gradient of its own loss. Those too add
            # up to that of all losses.
            shares = intercepted.gradients(spec, Inputs(*inputs), needs, grad_output)
        else:
            found = _backward(grad_output, kept, state, needs, ctx.name, *inputs, *spec.flatten())
            shares = intercepted.spread(found, needs)
        return None, None, None, *shares


@composite(f"by_ranges(str revision, bool eager, {_CALL}) -> Tensor")
def _by_ranges(revision: str, eager: bool, *call: Any) -> Tensor:
    spec, inputs, peers = _parse(call)
    needs = needs_of(inputs)
    # Only what records the call has to know the workspace's size beforehand.
    capacity = None if eager else intercepted.capacity_for(spec, inputs, needs) + _EXTRA
    # The node sees only whether a tensor needs a gradient, and not whether gradients are on.
    inputs = inputs if any(needs) else Inputs(*(t if t is None else t.detach() for t in inputs))
    return cast(Tensor, _Node.apply(capacity, peers.name, spec, *inputs))
