"""The exchanges as registered operators, which are differentiable to any order.

Every process has a loss of its own, and what is differentiated is the sum of them all. So where a
number goes to several processes, its gradient is the sum of theirs.
"""

import sys
from collections.abc import Callable, Sequence
from itertools import chain, compress
from typing import Any

import torch
from torch import Tensor

from hsic_kernels.backends import base
from hsic_kernels.core import private
from hsic_kernels.engine.intercepted import spread
from hsic_kernels.engine.operators import LIBRARY, Operator, opaque
from hsic_kernels.sharing import agreement, group
from hsic_kernels.sharing.group import Peers


def collective(schema: str, waits: bool = False) -> Callable[[Operator], Operator]:
    """As `opaque`, for an operator that all processes must reach in the same order.

    One that `waits` for the device cannot be a part of a CUDA graph.
    """
    tags = (torch.Tag.cudagraph_unsafe,) * waits

    def define(function: Operator) -> Operator:
        untraced: list[Operator] = []

        def call(*arguments: Any) -> Any:
            # Where a graph has broken, the compiler would go on to trace the operator's own code.
            # Telling it not to imports it, which is slow, and is needless if nothing else has.
            if not untraced and "torch._dynamo" in sys.modules:
                untraced.append(torch.compiler.disable(function))
            return (untraced[0] if untraced else function)(*arguments)

        operator = opaque(schema, *tags)(call)
        private.keep_in_order(LIBRARY, f"{LIBRARY.ns}::{schema.partition('(')[0]}")
        return operator

    return define


@collective("compare(Tensor like, SymInt[] description, str group) -> Tensor", waits=True)
def compare(real: bool, like: Tensor, description: Sequence[int], name: str) -> Tensor:
    """Returns the descriptions of all processes' tensors, which differ only in rows."""
    if real:
        return agreement.compare_tensors(like, description, False, name)
    return torch.empty(Peers.named(name).size, len(description), dtype=torch.int64, device="cpu")


@collective("gather(Tensor[] xs, SymInt[] shares, SymInt[]? promise, str group) -> Tensor[]")
def gather(
    real: bool, xs: list[Tensor], shares: list[int], promise: list[int] | None, name: str
) -> list[Tensor]:
    """Joins the rows of each tensor, whose `shares` come one list after another.

    A `promise` is a description that all must have, which is checked first.
    """
    each = _cut(shares, len(xs))
    if not real:
        return [_with_rows(x, sum(counts)) for x, counts in zip(xs, each, strict=True)]
    if promise:
        agreement.check_promise(xs[0], promise, name)
    return group.join(xs, each, name)


@collective("scatter_sums(Tensor[] xs, SymInt[] shares, str group) -> Tensor[]")
def scatter_sums(real: bool, xs: list[Tensor], shares: list[int], name: str) -> list[Tensor]:
    each, rank = _cut(shares, len(xs)), Peers.named(name).rank
    if not real:
        return [_with_rows(x, counts[rank]) for x, counts in zip(xs, each, strict=True)]
    return group.scatter_sums(xs, each, name)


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


def _cut(shares: list[int], count: int) -> list[list[int]]:
    size = len(shares) // count
    return [shares[start : start + size] for start in range(0, len(shares), size)]


def _with_rows(x: Tensor, rows: int) -> Tensor:
    return base.allocate(x, group.resized(x, rows), x.dtype)


def _differentiate_rows(operator: Any, transpose: Operator) -> None:
    """Of `gather` or `scatter_sums`. Only the tensors that need a gradient are sent back."""

    def keep(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
        xs, shares, *ctx.rest = inputs
        ctx.needs = [x.requires_grad for x in xs]
        ctx.shares = [*chain(*compress(_cut(shares, len(xs)), ctx.needs))]
        ctx.mark_non_differentiable(*compress(output, (not need for need in ctx.needs)))

    def backward(ctx: Any, grad_outputs: list[Tensor]) -> tuple[Any, ...]:
        found = transpose([*compress(grad_outputs, ctx.needs)], ctx.shares, ctx.rest[-1])
        return spread(found, ctx.needs), None, *(None for _ in ctx.rest)

    torch.library.register_autograd(operator, backward, setup_context=keep, lib=LIBRARY)


def _differentiate_sum(operator: Any, is_mean: bool) -> None:
    def keep(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.rest = inputs[1:]

    def backward(ctx: Any, grad_output: Tensor) -> tuple[Any, ...]:
        total = add_up(grad_output, name := ctx.rest[-1])
        return total / Peers.named(name).size if is_mean else total, *(None for _ in ctx.rest)

    torch.library.register_autograd(operator, backward, setup_context=keep, lib=LIBRARY)


_differentiate_rows(gather, scatter_sums)
_differentiate_rows(scatter_sums, lambda xs, shares, name: gather(xs, shares, None, name))
_differentiate_sum(add_up, is_mean=False)
_differentiate_sum(replicated, is_mean=True)
