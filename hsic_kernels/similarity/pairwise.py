"""CKA of every pair from two lists of activations."""

from collections.abc import Iterable, Sequence
from itertools import product
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hsic_kernels import backends
from hsic_kernels.backends import base
from hsic_kernels.core import accuracy, checks
from hsic_kernels.core.estimators import Estimator, alignment
from hsic_kernels.core.spec import SPEC_SCHEMA, Inputs, Spec, promoted_type, with_float64
from hsic_kernels.engine import operators
from hsic_kernels.engine.autograd import evaluate
from hsic_kernels.engine.blocks import GramBlocks, fixed_sigma
from hsic_kernels.engine.intercepted import REVISION
from hsic_kernels.kernels import Kernel, Linear
from hsic_kernels.similarity.sums import LayerSums, add_up

_ARGUMENTS = f"Tensor[] xs, Tensor? sigma_x, Tensor[] ys, Tensor? sigma_y, {SPEC_SCHEMA}"


class Layers(NamedTuple):
    """The operators' arguments. Each layer is (1, n, d). With no `ys`, the `xs` meet themselves."""

    xs: Sequence[Tensor]
    sigma_x: Tensor | None
    ys: Sequence[Tensor]
    sigma_y: Tensor | None
    spec: Spec

    def flatten(self) -> tuple[Any, ...]:
        return self.xs, self.sigma_x, self.ys, self.sigma_y, *self.spec.flatten()

    @classmethod
    def checked(
        cls,
        xs: Iterable[Tensor],
        ys: Iterable[Tensor] | None,
        kernel: Kernel,
        kernel_y: Kernel | None,
        unbiased: bool,
        backend: str,
    ) -> "Layers":
        first = checks.as_layers("xs", xs)
        second = {} if ys is None else checks.as_layers("ys", ys)
        for name, layer in (first | second).items():
            checks.check_pair(("xs[0]", name), first["xs[0]"], layer, unbiased)
        left, right = ([with_float64(x) for x in side.values()] for side in (first, second))
        device = left[0].device
        sigma_x = sigma_y = fixed_sigma("kernel", kernel, device)
        if kernel_y is not None:
            sigma_y, right = fixed_sigma("kernel_y", kernel_y, device), right or left
        backends.check_name(backend)
        spec = Spec("cka", kernel.spec, (kernel_y or kernel).spec, bool(unbiased), backend)
        return cls(left, sigma_x, right, sigma_y, spec)


def pairwise_cka(
    xs: Iterable[Tensor],
    ys: Iterable[Tensor] | None = None,
    kernel: Kernel = Linear(),
    kernel_y: Kernel | None = None,
    *,
    unbiased: bool = False,
    backend: str = "auto",
) -> Tensor:
    """The matrix of `cka(xs[i], ys[j])`. Each tile of each Gram matrix is computed once.

    Args:
        xs: Tensors of shape (n, ...), whose other dimensions are flattened and may differ.
        ys: The same. Without them, the `xs` are compared with each other.
        kernel: The kernel for the `xs`, and for the `ys` unless `kernel_y` is given.
        kernel_y: The kernel for the `ys`.
        unbiased: Takes the unbiased estimator, as in `cka`.
        backend: "auto", "cpp", "triton", "cuda" or "torch".

    Returns:
        (len(xs), len(ys)). Its backward pass takes the pairs one by one.

    Example:
        >>> layers = [torch.randn(64, 3, 4, 4), torch.randn(64, 10)]
        >>> pairwise_cka(layers).diagonal()
        tensor([1., 1.])
    """
    xs = checks.as_list("xs", xs)
    layers = Layers.checked(xs, ys, kernel, kernel_y, unbiased, backend)
    matrix: Tensor = _pairwise_cka(REVISION, *layers.flatten())
    return matrix.to(xs[0].device)


@operators.opaque(f"pairwise_hsic({_ARGUMENTS}) -> Tensor")
def pairwise_hsic(real: bool, *arguments: Any) -> Tensor:
    """(3, a, b) float64: HSIC of x with y, of x with itself and of y with itself."""
    (xs, sigma_x, ys, sigma_y), spec = arguments[:4], Spec.unflatten(arguments[4:])
    a, b, dtype = len(xs), len(ys or xs), promoted_type(*xs, *ys)
    table = base.allocate(xs[0], (3, a, b), torch.float64)
    if not real:
        return table
    layers = [
        GramBlocks(x.double() if dtype == torch.float64 else x, kernel, sigma, spec.backend)
        for side, sigma, kernel in ((xs, sigma_x, spec.kernel_x), (ys, sigma_y, spec.kernel_y))
        for x in side
    ]
    estimator = Estimator.of(xs[0].shape[1], spec.unbiased)
    sums = add_up(layers, a, b, spec.unbiased)
    table.copy_(_table(sums, estimator))
    if dtype == torch.float32:
        _redo(_needs_float64(sums, table, layers, estimator), table, layers, estimator)
    return table


def _table(sums: LayerSums, estimator: Estimator) -> Tensor:
    cross, squares = sums.hsic(estimator)
    return torch.stack([cross, *_spread(squares, cross)])


def _spread(numbers: Tensor, like: Tensor) -> tuple[Tensor, Tensor]:
    """Gives each pair the numbers of its two layers."""
    a, b = like.shape
    return numbers[:a, None].expand(a, b), numbers[-b:].expand(a, b)


def _needs_float64(
    sums: LayerSums, table: Tensor, layers: list[GramBlocks], estimator: Estimator
) -> Tensor:
    """The pairs for which float32 entries may miss the contract."""
    n, cross, scale = sums.rows.shape[1], table[0], estimator.scale
    # By Cauchy-Schwarz, no less than the sum of (K∘L)², which would take a product for each pair.
    squared = sums.meet(sums.fourth_powers.sqrt()[:, None])
    squared += estimator.diagonal * sums.meet(sums.diagonals.square())
    roughness = [accuracy.roughness(layer.kernel, layer.x.shape[2]) for layer in layers]
    moments = accuracy.Moments._make(
        [
            *(n, cross.abs().maximum(sums.hsic(Estimator.of(n))[0]), *table),
            *_spread(scale * sums.counted(estimator)[1], cross),
            scale**2 * squared,
            *_spread(cross.new_tensor(roughness), cross),
        ]
    )
    holds: Tensor = accuracy.judge(moments, accuracy.FLOAT32, cka=True)[0]
    return ~holds


def _redo(pairs: Tensor, table: Tensor, layers: list[GramBlocks], estimator: Estimator) -> None:
    """Computes the rows and columns that hold these pairs again, in float64."""
    rows, cols = (pairs.any(other).nonzero()[:, 0] for other in (1, 0))
    if len(rows):
        first, second = rows.tolist(), (len(layers) - pairs.shape[1] + cols).tolist()
        exact = [layers[i].in_float64() for i in (first if first == second else first + second)]
        sums = add_up(exact, len(rows), len(cols), not estimator.diagonal)
        table[:, rows[:, None], cols] = _table(sums, estimator)


class _Pairwise(torch.autograd.Function):
    """Saves only its inputs, so activations that happen to need gradients cost nothing more."""

    @staticmethod
    def forward(ctx: Any, split: int, spec: Spec, *inputs: Any) -> Any:
        sigma_x, sigma_y, *layers = inputs
        ctx.save_for_backward(*inputs)
        ctx.spec = spec
        table = pairwise_hsic(layers[:split], sigma_x, layers[split:], sigma_y, *spec.flatten())
        return alignment(*table).to(promoted_type(*layers))

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        inputs, needs, again = ctx.saved_tensors, ctx.needs_input_grad[2:], torch.is_grad_enabled()
        totals: list[Tensor | None] = [None] * len(inputs)
        first_y = len(inputs) - grad_output.shape[1]
        for i, j in product(*map(range, grad_output.shape)):
            places = 2 + i, first_y + j, 0, 1
            wanted = [k for k, place in enumerate(places) if needs[place]]
            if not wanted:
                continue
            with torch.enable_grad():
                # Aliases keep the derivatives partial where one input was computed from another.
                pair: list[Any] = [
                    t if (t := inputs[place]) is None else t.view_as(t) for place in places
                ]
                # In the result's type, so that the pairs' gradients are added before any rounding.
                pair[:2] = (
                    t.to(grad_output.dtype)
                    if t.is_floating_point() or grad_output.dtype == torch.float64
                    else t
                    for t in pair[:2]
                )
                value = evaluate(ctx.spec, Inputs(*pair))[0]
            leaves, weight = [pair[k] for k in wanted], grad_output[i, j]
            found = torch.autograd.grad(value, leaves, weight, create_graph=again)
            for k, gradient in zip(wanted, found, strict=True):
                total = totals[places[k]]
                totals[places[k]] = gradient if total is None else total + gradient
        return None, None, *totals


@operators.composite(f"pairwise_cka(str revision, {_ARGUMENTS}) -> Tensor")
def _pairwise_cka(revision: str, *arguments: Any) -> Any:
    (xs, sigma_x, ys, sigma_y), spec = arguments[:4], Spec.unflatten(arguments[4:])
    return _Pairwise.apply(len(xs), spec, sigma_x, sigma_y, *xs, *ys)
