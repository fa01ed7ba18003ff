"""CKA of every pair from two lists of activations."""

from collections.abc import Iterable, Sequence
from itertools import compress, product
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from hsic_kernels import backends
from hsic_kernels.backends import base
from hsic_kernels.core import accuracy, checks
from hsic_kernels.core.arrays import Data
from hsic_kernels.core.estimators import Estimator, alignment
from hsic_kernels.core.spec import SPEC_SCHEMA, Inputs, Spec, as_batch, promoted_type, with_float64
from hsic_kernels.engine import operators
from hsic_kernels.engine.autograd import evaluate, is_eager
from hsic_kernels.engine.blocks import GramBlocks, fixed_sigma
from hsic_kernels.engine.intercepted import REVISION
from hsic_kernels.kernels import Kernel, Linear
from hsic_kernels.similarity import linear
from hsic_kernels.similarity.sums import LayerSums, add_up

_ARGUMENTS = f"Tensor[] xs, Tensor? sigma_x, Tensor[] ys, Tensor? sigma_y, {SPEC_SCHEMA}"


class Layers(NamedTuple):
    """The operators' arguments. A layer is (n,) or (n, d). Without `ys`, the `xs` meet."""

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
        xs: Iterable[Data],
        ys: Iterable[Data] | None,
        kernel: Kernel,
        kernel_y: Kernel | None,
        unbiased: bool,
        backend: str,
    ) -> "Layers":
        first = _as_layers("xs", xs)
        second = {} if ys is None else _as_layers("ys", ys)
        model = first["xs[0]"]
        for name, layer in (first | second).items():
            if layer is model or layer.shape[0] != model.shape[0] or layer.device != model.device:
                checks.check_pair(("xs[0]", name), model, layer, unbiased)
        left, right = ([with_float64(x) for x in side.values()] for side in (first, second))
        device = left[0].device
        sigma_x = sigma_y = fixed_sigma("kernel", kernel, device)
        if kernel_y is not None:
            sigma_y, right = fixed_sigma("kernel_y", kernel_y, device), right or left
        backends.check_name(backend)
        spec = Spec("cka", kernel.spec, (kernel_y or kernel).spec, bool(unbiased), backend)
        return cls(left, sigma_x, right, sigma_y, spec)


def as_layer(name: str, x: Data) -> Tensor:
    """Checks (n, ...), and returns it as (n,) or (n, d).

    No kernel depends on the order of the columns, so they keep the one that they have in memory.
    That spares channels-last images a copy.
    """
    x = checks.as_tensor(name, x)
    if x.dim() > 2 and not torch.compiler.is_compiling() and not x.is_contiguous():
        x = x.permute(0, *sorted(range(1, x.dim()), key=x.stride, reverse=True))
    if x.dim() != 2 or not x.shape[1]:
        checks.check_features(name, x := checks.as_rows(name, x))
    return x


def _as_layers(argument: str, xs: Iterable[Data]) -> dict[str, Tensor]:
    """Each under the name that errors call it by."""
    named = ((f"{argument}[{i}]", x) for i, x in enumerate(checks.as_list(argument, xs)))
    return {name: as_layer(name, x) for name, x in named}


def pairwise_cka(
    xs: Iterable[Data],
    ys: Iterable[Data] | None = None,
    kernel: Kernel = Linear(),
    kernel_y: Kernel | None = None,
    *,
    unbiased: bool = False,
    backend: str = "auto",
) -> Tensor:
    """The matrix of `cka(xs[i], ys[j])`. What pairs have in common is computed once.

    Args:
        xs: Tensors of shape (n, ...), whose other dimensions are flattened and may differ.
        ys: The same. Without them, the `xs` are compared with each other.
        kernel: The kernel for the `xs`, and for the `ys` unless `kernel_y` is given.
        kernel_y: The kernel for the `ys`.
        unbiased: Takes the unbiased estimator, as in `cka`.
        backend: "auto", "cpp", "triton", "cuda" or "torch".

    Returns:
        (len(xs), len(ys)). float64 if any layer is, and float32 otherwise.

    Example:
        >>> layers = [torch.randn(64, 3, 4, 4), torch.randn(64, 10)]
        >>> pairwise_cka(layers).diagonal()
        tensor([1., 1.])
    """
    xs = checks.as_list("xs", xs)
    layers = Layers.checked(xs, ys, kernel, kernel_y, unbiased, backend)
    first, sigma_x, second, sigma_y, spec = layers
    if is_eager((*first, *second, sigma_x, sigma_y)):
        learns = torch.is_grad_enabled() and any(x.requires_grad for x in (*first, *second))
        plan = linear.plan_for(spec, first, second, learns)
        matrix = _Pairwise.apply(plan, len(first), spec, sigma_x, sigma_y, *first, *second)
    else:
        matrix = _pairwise_cka(REVISION, *layers.flatten())
    return cast(Tensor, matrix.to(xs[0].device) if isinstance(xs[0], Tensor) else matrix)


@operators.opaque(f"pairwise_hsic({_ARGUMENTS}) -> Tensor")
def pairwise_hsic(real: bool, *arguments: Any) -> Tensor:
    """(3, a, b) float64: HSIC of x with y, of x with itself and of y with itself."""
    (xs, sigma_x, ys, sigma_y), spec = arguments[:4], Spec.unflatten(arguments[4:])
    a, b, dtype = len(xs), len(ys or xs), promoted_type(*xs, *ys)
    table = base.allocate(xs[0], (3, a, b), torch.float64)
    if not real:
        return table
    if plan := linear.plan_for(spec, xs, ys):
        plan.forward([*xs, *ys], None, table)
        return table
    layers = [
        GramBlocks(x.double() if dtype == torch.float64 else x, kernel, sigma, spec.backend)
        for side, sigma, kernel in ((xs, sigma_x, spec.kernel_x), (ys, sigma_y, spec.kernel_y))
        for x in map(as_batch, side)
    ]
    estimator = Estimator.of(len(xs[0]), spec.unbiased)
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


@operators.opaque(f"pairwise_gradients(Tensor grad_output, bool[] needs, {_ARGUMENTS}) -> Tensor[]")
def _linear_gradients(
    real: bool, grad_output: Tensor, needs: Sequence[bool], *arguments: Any
) -> list[Tensor]:
    """The gradients that `needs` asks for, by both passes of the linear route."""
    xs, ys, spec = arguments[0], arguments[2], Spec.unflatten(arguments[4:])
    layers = [*xs, *ys]
    if not real:
        return [base.allocate(x, x.shape, x.dtype) for x in compress(layers, needs)]
    plan = linear.plan_for(spec, xs, ys, True) or linear.LayerPlan(
        *linear.describe_layers(spec, xs, ys), layers
    )
    if grad_output.shape != (len(xs), len(ys or xs)) or len(needs) != len(layers):
        raise ValueError("grad_output needs an entry for each pair, and needs one for each layer")
    found = plan.backward(layers, needs, plan.forward(layers, None), grad_output)
    return [gradient for gradient in found if gradient is not None]


class _Pairwise(torch.autograd.Function):
    """With a plan, it keeps that plan's workspace. Otherwise it saves only its inputs."""

    @staticmethod
    def forward(
        ctx: Any, plan: linear.LayerPlan | None, split: int, spec: Spec, *inputs: Any
    ) -> Any:
        sigma_x, sigma_y, *layers = inputs
        xs, ys = layers[:split], layers[split:]
        ctx.save_for_backward(*inputs)
        ctx.spec, ctx.split, ctx.kept = spec, split, []
        if plan is None:
            table = pairwise_hsic(xs, sigma_x, ys, sigma_y, *spec.flatten())
            return alignment(*table).to(promoted_type(*layers))
        matrix = base.allocate(xs[0], (len(xs), len(ys or xs)), plan.problem.dtype)
        ctx.kept.append((plan, plan.forward(layers, matrix), _identities(layers)))
        return matrix

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        inputs, needs, spec = ctx.saved_tensors, ctx.needs_input_grad[3:], ctx.spec
        layers = inputs[2:]
        xs, ys = layers[: ctx.split], layers[ctx.split :]
        # The workspace goes with the first pass, as saved tensors do. A second one starts afresh.
        plan, workspace, identities = ctx.kept.pop() if ctx.kept else (None, None, None)
        found: list[Tensor | None]
        if torch.is_grad_enabled() or not linear.is_linear(spec):
            return None, None, None, *_pair_by_pair(spec, inputs, needs, grad_output)
        if plan and is_eager((grad_output,)) and _identities(layers) == identities:
            found = plan.backward(layers, needs[2:], workspace, grad_output)
        elif linear.will_have_plan(spec, xs, ys):
            each = iter(
                _linear_gradients(grad_output, needs[2:], xs, None, ys, None, *spec.flatten())
            )
            found = [next(each) if need else None for need in needs[2:]]
        else:
            found = _pair_by_pair(spec, inputs, needs, grad_output)[2:]
        return None, None, None, None, None, *found


def _identities(layers: Sequence[Tensor]) -> list[Any]:
    """A hook on the node, or a write to `.data`, can swap what was saved."""
    return [(x.data_ptr(), x.shape, x.stride(), x.dtype) for x in layers]


def _pair_by_pair(
    spec: Spec, inputs: Sequence[Any], needs: Sequence[bool], grad_output: Tensor
) -> list[Tensor | None]:
    """The gradients of the two sigmas and of the layers, which are themselves differentiable."""
    again = torch.is_grad_enabled()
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
            value = evaluate(spec, Inputs(*pair))
        leaves, weight = [pair[k] for k in wanted], grad_output[i, j]
        found = torch.autograd.grad(value, leaves, weight, create_graph=again)
        for k, gradient in zip(wanted, found, strict=True):
            total = totals[places[k]]
            totals[places[k]] = gradient if total is None else total + gradient
    return totals


@operators.composite(f"pairwise_cka(str revision, {_ARGUMENTS}) -> Tensor")
def _pairwise_cka(revision: str, *arguments: Any) -> Any:
    (xs, sigma_x, ys, sigma_y), spec = arguments[:4], Spec.unflatten(arguments[4:])
    return _Pairwise.apply(None, len(xs), spec, sigma_x, sigma_y, *xs, *ys)
