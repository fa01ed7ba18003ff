"""A layer's centred Gram matrix above its diagonal, which is all that unbiased CKA needs of it.

For a small batch of large activations it is far smaller than they are. Unbiased HSIC is the inner
product of two such triangles, up to a factor.
"""

from collections.abc import Sequence
from typing import Any, cast

import torch
from torch import Tensor

from hsic_kernels.backends import base
from hsic_kernels.backends.native.linear import NativeLayers
from hsic_kernels.core import accuracy
from hsic_kernels.core.estimators import NOTHING_LEFT, Estimator
from hsic_kernels.core.spec import LINEAR, Spec, as_batch, with_float64
from hsic_kernels.engine import plan
from hsic_kernels.engine.blocks import GramBlocks, fixed_sigma
from hsic_kernels.engine.fallback import retrying
from hsic_kernels.kernels import Kernel
from hsic_kernels.similarity import linear


@retrying
def triangles(layers: Sequence[Tensor], kernel: Kernel, backend: str) -> Tensor:
    """(layers, n (n - 1) / 2) in float64, for checked layers on one device."""
    layers, n = [with_float64(x) for x in layers], len(layers[0])
    found = base.allocate(layers[0], (len(layers), n * (n - 1) // 2), torch.float64)
    if kernel.spec == LINEAR and (native := _native_plan(layers, backend)):
        program = cast(NativeLayers, native.program)
        program.forward(native.prepare(layers), program.new_workspace(found), None, None, found)
        return found
    sigma = fixed_sigma("kernel", kernel, found.device)
    above = tuple(torch.triu_indices(n, n, 1, device=found.device))
    for x, triangle in zip(layers, found, strict=True):
        triangle.copy_(_centred(GramBlocks(as_batch(x), kernel.spec, sigma, backend))[above])
    return found


def terms(first: Tensor, second: Tensor, n: int) -> Tensor:
    """(3, a, b): HSIC of x with y, of x with itself and of y with itself."""
    x, y = (torch.linalg.vector_norm(side, dim=1).square() for side in (first, second))
    found = torch.stack(torch.broadcast_tensors(first @ second.T, x[:, None], y))
    return found.mul_(2 * Estimator.of(n, unbiased=True).scale)


def _native_plan(layers: Sequence[Tensor], name: str) -> linear.LayerPlan | None:
    key = "triangles", name, *map(plan.signature, layers)
    found: Any = plan.CACHE.get(key)
    if found is None:
        spec = Spec("cka", LINEAR, LINEAR, True, name)
        backend, problem, copies = linear.describe_layers(spec, layers, [])
        problem = problem._replace(pairs=(), algorithm="grams")
        found = backend.has_linear_route and linear.LayerPlan(backend, problem, copies, layers)
        plan.store(key, found)
    return found or None


def _centred(blocks: GramBlocks) -> Tensor:
    """In float64 again, if what centring leaves of float32 entries is in doubt."""
    _, n, d = blocks.x.shape
    estimator = Estimator.of(n, unbiased=True)
    matrix = blocks.block(slice(0, n), slice(0, n)).double().fill_diagonal_(0)
    centred = estimator.centre(matrix).fill_diagonal_(0)
    sizes = torch.stack([centred.square().sum(), matrix.square().sum()]) * estimator.scale
    if blocks.dtype == torch.float64:
        return centred.masked_fill_(sizes[0] < NOTHING_LEFT * sizes[1], 0)
    left, whole = sizes.cpu()
    rough = accuracy.roughness(blocks.kernel, d)
    moments: list[Any] = [n, left, left, left, left, whole, whole, 0, rough, rough]
    holds = accuracy.judge(accuracy.Moments._make(moments), accuracy.FLOAT32, cka=True)[0]
    return centred if holds else _centred(blocks.in_float64())
