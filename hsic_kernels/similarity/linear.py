"""The plans that take lists of layers along the linear route."""

from collections.abc import Sequence
from itertools import product
from typing import Any, cast

import torch
from torch import Tensor

from hsic_kernels import backends
from hsic_kernels.backends import base
from hsic_kernels.backends.base import Backend, Workspace
from hsic_kernels.backends.layers import LayerProgram
from hsic_kernels.backends.torch.covariance import TorchLayers
from hsic_kernels.backends.torch.grams import TorchGrams
from hsic_kernels.core.layers import LayerProblem
from hsic_kernels.core.spec import LINEAR, NO_GRADIENTS, Inputs, Spec, promoted_type
from hsic_kernels.engine import linear, plan
from hsic_kernels.engine.problem import describe
from hsic_kernels.similarity import sums

# Stored Gram matrices may take as much memory as the layers, or as sums.BLOCK_BYTES. They may take
# so many times that if they spare a backward pass its work on each pair.
_ROOM_FOR_GRADIENTS = 4
# PyTorch's matrices are float64, which many GPUs are slow at. Up to so many multiply-adds for each
# pair, they should still cost less than the launches of that pair's own backward pass.
_MOST_WORK_OFF_THE_CPU = 1 << 28


def is_linear(spec: Spec) -> bool:
    return spec.kernel_x == spec.kernel_y == LINEAR


def describe_layers(
    spec: Spec, xs: Sequence[Tensor], ys: Sequence[Tensor], real: bool = True
) -> tuple[Backend, LayerProblem, list[torch.dtype | None]]:
    """As engine.problem.describe, for layers of shape (n,) or (n, d)."""
    layers, alone = [*xs, *ys], spec._replace(mode="gram")
    name = backends.choose(spec.backend, layers[0].device, LINEAR, check=False)
    # PyTorch's products read any layer, so only the native route has a say in the copies.
    reader = alone._replace(backend=name if backends.BACKENDS[name].has_linear_route else "torch")
    each = [describe(reader, Inputs(x, None, None, None), NO_GRADIENTS, real) for x in layers]
    pairs = product(range(len(xs)), range(len(xs) if ys else 0, len(layers)))
    problem = LayerProblem(
        *("cka", tuple(found.x for _, found, _ in each), tuple(pairs), spec.unbiased),
        *(promoted_type(*layers), layers[0].device),
    )
    return backends.BACKENDS[name], problem, [copies[0] for _, _, copies in each]


def choose(backend: Backend, problem: LayerProblem, differentiated: bool) -> LayerProblem | None:
    """The problem with its algorithm, or None if blocks of Gram matrices serve it better."""
    if linear.covariances_cost_less(problem, backend):
        return problem
    n, operands = problem.n, problem.operands
    room = max(sums.BLOCK_BYTES, sum(n * x.d * x.dtype.itemsize for x in operands))
    room *= _ROOM_FOR_GRADIENTS if differentiated else 1
    if backend.has_linear_route:
        fits = len(operands) * n * (n + 64) // 2 * problem.dtype.itemsize <= room
    else:
        work = n * n * sum(x.d for x in operands) / len(problem.pairs)
        is_quick = problem.device.type == "cpu" or work <= _MOST_WORK_OFF_THE_CPU
        fits = differentiated and is_quick and 3 * len(operands) * n * n * 8 <= room
    return problem._replace(algorithm="grams") if fits else None


class LayerPlan:
    """As engine.plan.Plan: a compiled program, and the copies that it needs first."""

    def __init__(
        self,
        backend: Backend,
        problem: LayerProblem,
        copies: list[torch.dtype | None],
        layers: Sequence[Tensor],
    ) -> None:
        self.problem, self._copies = problem, copies
        by_pytorch = TorchGrams if problem.algorithm == "grams" else TorchLayers
        self.program: LayerProgram = backend.compile_layers(problem) or by_pytorch(problem)
        self._extents = [plan.extent(x) for x in layers]

    def prepare(self, layers: Sequence[Tensor]) -> list[Tensor]:
        prepared = []
        for x, extent, dtype in zip(layers, self._extents, self._copies, strict=True):
            plan.check_storage(x, extent, x.itemsize)
            prepared.append(base.allocate(x, x.shape, dtype).copy_(x) if dtype else x)
        return prepared

    def forward(
        self, layers: Sequence[Tensor], output: Tensor | None, terms: Tensor | None = None
    ) -> Workspace:
        workspace = self.program.new_workspace(layers[0])
        self.program.forward(self.prepare(layers), workspace, output, terms)
        return workspace

    def backward(
        self,
        layers: Sequence[Tensor],
        needs: Sequence[bool],
        workspace: Workspace,
        grad_output: Tensor,
    ) -> list[Tensor | None]:
        weights = base.allocate(layers[0], grad_output.shape, self.problem.dtype).copy_(grad_output)
        gradients = [
            base.allocate(x, x.shape, x.dtype) if need else None
            for x, need in zip(layers, needs, strict=True)
        ]
        self.program.backward(self.prepare(layers), workspace, weights, gradients)
        return gradients


def will_have_plan(spec: Spec, xs: Sequence[Tensor], ys: Sequence[Tensor]) -> bool:
    """A forecast for layers that may have no data. A symbolic size must not decide anything."""
    if not all(type(size) is int for x in (*xs, *ys) for size in x.shape):
        return False
    return choose(*describe_layers(spec, xs, ys, real=False)[:2], True) is not None


def plan_for(
    spec: Spec, xs: Sequence[Tensor], ys: Sequence[Tensor], differentiated: bool = False
) -> LayerPlan | None:
    """The cached plan for layers that have passed the checks, or None if they take blocks."""
    if not is_linear(spec):
        return None
    key = spec, len(xs), differentiated, *map(plan.signature, xs), *map(plan.signature, ys)
    found: Any = plan.CACHE.get(key, key)
    if found is key:
        backend, problem, copies = describe_layers(spec, xs, ys)
        chosen = choose(backend, problem, differentiated)
        found = chosen and LayerPlan(backend, chosen, copies, [*xs, *ys])
        plan.store(key, found)
    return cast(LayerPlan | None, found)
