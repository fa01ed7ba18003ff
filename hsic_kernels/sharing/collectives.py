"""The exchanges as registered operators, which are differentiable to any order.

Every process has a loss of its own, and what is differentiated is the sum of them all. So where a
number goes to several processes, its gradient is the sum of theirs.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from hsic_kernels.backends import base
from hsic_kernels.core import private
from hsic_kernels.engine.operators import LIBRARY, Operator, opaque
from hsic_kernels.sharing import agreement, group
from hsic_kernels.sharing.group import Peers


def collective(schema: str) -> Callable[[Operator], Operator]:
    """As `opaque`, for an operator that all processes must reach in the same order."""

    def define(function: Operator) -> Operator:
        operator = opaque(schema)(function)
        private.keep_in_order(LIBRARY, f"{LIBRARY.ns}::{schema.partition('(')[0]}")
        return operator

    return define


@collective("compare(Tensor like, SymInt[] description, str group) -> Tensor")
def compare(real: bool, like: Tensor, description: Sequence[int], name: str) -> Tensor:
    """Returns the descriptions of all processes' tensors, which differ only in rows."""
    if real:
        return agreement.compare_tensors(like, description, False, name)
    return torch.empty(Peers.named(name).size, len(description), dtype=torch.int64, device="cpu")


@collective("gather(Tensor x, SymInt[] shares, SymInt[]? promise, str group) -> Tensor")
def gather(
    real: bool, x: Tensor, shares: list[int], promise: list[int] | None, name: str
) -> Tensor:
    """Joins the rows. A `promise` is a description that all must have, to be checked first."""
    if not real:
        return base.allocate(x, group.resized(x, sum(shares)), x.dtype)
    if promise:
        agreement.check_promise(x, promise, name)
    return group.join(x, shares, name)


@collective("scatter_sums(Tensor x, SymInt[] shares, str group) -> Tensor")
def scatter_sums(real: bool, x: Tensor, shares: list[int], name: str) -> Tensor:
    if real:
        return group.scatter_sums(x, shares, name)
    return base.allocate(x, group.resized(x, shares[Peers.named(name).rank]), x.dtype)


@collective("add_up(Tensor x, str group) -> Tensor")
def add_up(real: bool, x: Tensor, name: str) -> Tensor:
    return group.add_up(x, name) if real else base.allocate(x, x.shape, x.dtype)


@collective("replicated(Tensor sigmas, int settings, str group) -> Tensor")
def replicated(real: bool, sigmas: Tensor, settings: int, name: str) -> Tensor:
    """Checks that all have the same bandwidths, and returns them. Their gradient is the mean over
    the processes, which is what each would have found by doing all the work."""
    if real:
        agreement.check_kernels(sigmas, settings, name)
    return sigmas.clone()


def _differentiate(operator: Any, gradient: Callable[..., Tensor]) -> None:
    """`gradient` takes the operator's own arguments, with grad_output in place of the first."""

    def keep(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.rest = inputs[1:]

    def backward(ctx: Any, grad_output: Tensor) -> tuple[Any, ...]:
        return gradient(grad_output, *ctx.rest), *(None for _ in ctx.rest)

    torch.library.register_autograd(operator, backward, setup_context=keep, lib=LIBRARY)


_differentiate(gather, lambda grad, shares, _, name: scatter_sums(grad, shares, name))
_differentiate(scatter_sums, lambda grad, shares, name: gather(grad, shares, None, name))
_differentiate(add_up, add_up)
_differentiate(replicated, lambda grad, _, name: add_up(grad, name) / Peers.named(name).size)
