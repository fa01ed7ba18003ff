"""torch.func.vmap of the two operators. The mapped dimension joins the batch, in one call."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from hsic_kernels.core.spec import NO_GRADIENTS

Dims = Sequence[int | None]


def forward(
    operator: Callable[..., Any], info: Any, dims: Dims, capacity: int, needs: Any, *rest: Any
) -> tuple[Any, tuple[int, None]]:
    inputs, spec = _in_front(rest[:4], dims[2:6]), rest[4:]
    if (folded := _fold(info.batch_size, inputs, NO_GRADIENTS, spec)) is None:
        each = [
            operator(0, NO_GRADIENTS, *_entry(inputs, i), *spec) for i in range(info.batch_size)
        ]
        return (torch.stack([output for output, _ in each]), each[0][1]), (0, None)
    output, kept = operator(0, NO_GRADIENTS, *folded, *spec)
    return (output.unflatten(0, (info.batch_size, -1)), kept), (0, None)


def backward(
    operator: Callable[..., Any], info: Any, dims: Dims, weight: Tensor, _: Any, *rest: Any
) -> tuple[list[Tensor], int]:
    size, needs, spec = info.batch_size, rest[0], rest[5:]
    weights, *inputs = _in_front((weight, *rest[1:5]), (dims[0], *dims[3:7]))
    weights = weights.expand(size, *weights.shape[1:])
    if (folded := _fold(size, inputs, needs, spec)) is None:
        each = [operator(weights[i], None, needs, *_entry(inputs, i), *spec) for i in range(size)]
        return [torch.stack(gradients) for gradients in zip(*each, strict=True)], 0
    found = operator(weights.flatten(0, 1), None, needs, *folded, *spec)
    wanted = [t for t, need in zip(inputs, needs, strict=True) if need]
    return [
        gradient.unflatten(0, (size, -1)).sum_to_size(size, *t.shape[1:])
        for gradient, t in zip(found, wanted, strict=True)
    ], 0


def _in_front(tensors: Sequence[Tensor | None], dims: Dims) -> list[Any]:
    """With the mapped dimension first. It has size 1 where a tensor is not mapped."""
    return [
        t if t is None else t[None] if dim is None else t.movedim(dim, 0)
        for t, dim in zip(tensors, dims, strict=True)
    ]


def _entry(inputs: Sequence[Any], index: int) -> list[Tensor | None]:
    return [t if t is None else t[index % len(t)] for t in inputs]


def _fold(size: int, inputs: Sequence[Any], needs: Sequence[bool], spec: Any) -> list[Any] | None:
    """The inputs of one call with `size` times the outputs, or None if there is no such call."""
    # Whether each input has a part of its own in each entry: its data, or its gradient.
    own = [t is not None and (len(t) > 1 or need) for t, need in zip(inputs, needs, strict=True)]
    # All members of x meet the same classes, or the same given matrix, under the same sigma.
    pooled = spec[0] == "class_mean" or spec[4] == "given"
    if pooled and any(own[1:]):
        return None
    outputs = max(t.shape[1] for t in inputs[: 2 - pooled] if t is not None)
    folded = _entry(inputs, 0)
    for index, t in enumerate(inputs):
        if t is None or (pooled and index > 0):
            continue
        if own[index] or t.shape[1] > 1 or (index < 2 and own[index + 2]):
            folded[index] = t.expand(size, outputs, *t.shape[2:]).flatten(0, 1)
    return folded
