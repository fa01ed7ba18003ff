"""The linear route on any device: covariances in float64, from a span of rows at a time.

With no kernel function to fuse, the GPU back ends leave these products to PyTorch too. Nothing
here waits for the device.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from hsic_kernels.backends.base import Gradients, Workspace
from hsic_kernels.backends.layers import LayerProgram, PairProgram
from hsic_kernels.backends.torch.distances import Rows
from hsic_kernels.backends.torch.other_rows import BLOCK, Reader, sum_over_others
from hsic_kernels.backends.workspace import Layout
from hsic_kernels.core.estimators import Estimator, alignment, alignment_slopes
from hsic_kernels.core.layers import LayerProblem
from hsic_kernels.core.spec import LINEAR, Mode, Operand, Problem, as_batch

# The numbers in a span, over all inputs. On a CPU they should stay in the cache. Elsewhere they
# should be worth a launch.
SPAN_NUMBERS = {"cpu": 1 << 19, "other": 1 << 23}
_LEAST_ROWS = 256
# An unbiased square of less than this share of the sum of K∘K is only rounding, and counts as 0.
_NOTHING_LEFT = 1e-13


def span_numbers(device: torch.device) -> int:
    return SPAN_NUMBERS["cpu" if device.type == "cpu" else "other"]


def covariance_program(problem: Problem) -> PairProgram:
    return PairProgram(problem, TorchLayers(LayerProblem.of(problem)))


def output(mode: Mode, unbiased: bool, x: Tensor, y: Tensor) -> Tensor:
    """(outputs,) in float64, differentiable to any order. x and y are (members, n, d)."""
    operands = tuple(Operand._make((*t.shape, (), t.dtype, LINEAR, "none", 0, 0)) for t in (x, y))
    program = TorchLayers(LayerProblem(mode, operands, ((0, 1),), unbiased, x.dtype, x.device))
    return program.finish(program.add_up(program.read((x, y))))


class _Centred:
    """An input's rows in float64, less their mean, or less a typical row if it is to be `robust`.

    The mean of the `classes`' Gram matrices is the Gram matrix of the classes side by side.
    """

    def __init__(self, x: Tensor, spans: Sequence[slice], robust: bool, classes: int) -> None:
        self._x, self._spans, self._classes = as_batch(x), spans, classes
        # Taking a row off first makes constant columns exactly zero.
        self._origin = Rows(self._x.detach(), "typical" if robust else "first").origin
        self._mean: Tensor | None = None
        self._last: tuple[slice | None, Tensor] = None, x
        if not robust and len(spans) > 1:
            sums = [self._moved(span).sum(1, keepdim=True) for span in spans]
            self._mean = torch.stack(sums).sum(0) / self._x.shape[1]
        self._robust, self._root = robust, math.sqrt(classes)

    def __call__(self, span: slice) -> Tensor:
        if self._last[0] != span:
            rows = self._moved(span)
            if not self._robust:
                rows = rows.sub_(rows.mean(1, keepdim=True) if self._mean is None else self._mean)
            if self._classes > 1:
                rows = rows.transpose(0, 1).flatten(1)[None] / self._root
            self._last = span, rows
        return self._last[1]

    def as_gradient(self, rows: Tensor) -> Tensor:
        """Takes a gradient by what a call returns back to the input's own shape."""
        if self._classes == 1:
            return rows
        return torch.unflatten(rows[0], 1, (self._classes, -1)).transpose(0, 1) / self._root

    def _moved(self, span: slice) -> Tensor:
        rows = self._x if len(self._spans) == 1 else self._x[:, span]
        assert self._origin is not None
        return rows.to(torch.float64, copy=True).sub_(self._origin)


class _Sums(NamedTuple):
    """What the backward pass needs. Pairs come in the order of LayerProblem.products."""

    hsic: list[Tensor]  # (members,) for each pair.
    covariances: list[Tensor]  # For each pair, but not for unbiased CKA.
    row_sums: list[Tensor]  # (members, n) for each input, without the diagonal. Only if unbiased.


class _Kept:
    """The workspace of an eager call. Holding on to its tensors is quicker than copying them."""

    sums: _Sums
    rows: list[_Centred] | None


class TorchLayers(LayerProgram):
    def __init__(self, problem: LayerProblem) -> None:
        super().__init__(problem)
        n, operands, self._pairs = problem.n, problem.operands, problem.products
        self._estimator = Estimator.of(n, problem.unbiased)
        # One wild row's diagonal entry can outweigh all that an unbiased square is made of.
        self._robust = problem.unbiased and problem.mode == "cka"
        self._classes = [x.members if problem.mode == "class_mean" else 1 for x in operands]
        self._classes[0] = 1
        shapes = [(x.members // c, x.d * c) for x, c in zip(operands, self._classes, strict=True)]
        each_row = sum(m * (d + BLOCK * self._robust) for m, d in shapes)
        height = max(span_numbers(problem.device) // each_row, _LEAST_ROWS)
        if self._robust:  # It holds a covariance for each span.
            height = max(height, 8 * max(d for _, d in shapes))
        self._spans = [slice(top, min(top + height, n)) for top in range(0, n, height)]
        self._places = {pair: place for place, pair in enumerate(self._pairs)}
        layout = Layout()
        met = [
            (max(shapes[a][0], shapes[b][0]), shapes[a][1], shapes[b][1]) for a, b in self._pairs
        ]
        self._regions = (
            [layout.take(torch.float64, shape[0]) for shape in met],
            [layout.take(torch.float64, *shape) for shape in met if not self._robust],
            [layout.take(torch.float64, m, n) for m, _ in shapes if problem.unbiased],
        )
        self.workspace_bytes = layout.nbytes

    def new_workspace(self, like: Tensor) -> Workspace:
        return _Kept()

    def forward(
        self,
        layers: Sequence[Tensor],
        workspace: _Kept | Tensor,
        output: Tensor | None,
        terms: Tensor | None = None,
    ) -> None:
        sums = self.add_up(rows := self.read(layers))
        if output is not None:
            output.view(-1).copy_(self.finish(sums))
        if terms is not None:
            terms.view(3, -1).copy_(self._terms(sums))
        if isinstance(workspace, _Kept):
            workspace.sums, workspace.rows = sums, rows if len(self._spans) == 1 else None
            return
        for regions, tensors in zip(self._regions, sums, strict=True):
            for region, tensor in zip(regions, tensors, strict=True):
                region.view(workspace).copy_(tensor)

    def backward(
        self,
        layers: Sequence[Tensor],
        workspace: _Kept | Tensor,
        grad_output: Tensor,
        gradients: Gradients,
    ) -> None:
        if isinstance(workspace, _Kept):
            sums, rows = workspace.sums, workspace.rows or self.read(layers)
        else:
            sums = _Sums(*([region.view(workspace) for region in some] for some in self._regions))
            rows = self.read(layers)
        factors = self._factors(sums, grad_output)
        pull = self._pull_robustly if self._robust else self._pull
        passes = []
        for own, gradient in enumerate(gradients):
            if gradient is not None:
                met = [(p, a + b - own) for p, (a, b) in enumerate(self._pairs) if own in (a, b)]
                parts = [pull(rows, sums, own, other, p, factors[p]) for p, other in met]
                passes.append((rows[own], as_batch(gradient), parts))
        for span in self._spans:  # All inputs in step, so that each span is converted once.
            for x, gradient, parts in passes:
                total = next(parts[0])
                for part in parts[1:]:
                    total = total + next(part)
                gradient[:, span] = x.as_gradient(total.sum_to_size(x(span).shape))

    def read(self, layers: Sequence[Tensor]) -> list[_Centred]:
        each = zip(layers, self._classes, strict=True)
        return [_Centred(x, self._spans, self._robust, classes) for x, classes in each]

    def add_up(self, rows: list[_Centred]) -> _Sums:
        if self._robust:
            return self._add_up_robustly(rows)
        estimator = self._estimator
        covariances: list[Tensor] = []
        norms = []
        for span in self._spans:
            found = [rows[a](span).mT @ rows[b](span) for a, b in self._pairs]
            covariances = list(map(torch.add, covariances, found)) if covariances else found
            if not estimator.diagonal:
                norms.append([x(span).square().sum(2) for x in rows])
        squares = [covariance.square().sum((1, 2)) for covariance in covariances]
        if estimator.diagonal:
            return _Sums([estimator.scale * total for total in squares], covariances, [])
        # Without the diagonal, each row of a centred K sums to minus its diagonal entry.
        k = [-torch.cat(parts, 1) for parts in zip(*norms, strict=True)]
        hsic = [
            estimator.value(total - (k[a] * k[b]).sum(1), k[a], k[b])
            for total, (a, b) in zip(squares, self._pairs, strict=True)
        ]
        return _Sums(hsic, covariances, k)

    def finish(self, sums: _Sums) -> Tensor:
        return alignment(*self._terms(sums)) if self.problem.mode == "cka" else sums.hsic[0]

    def _add_up_robustly(self, rows: list[_Centred]) -> _Sums:
        spans, estimator = self._spans, self._estimator

        def ones(span: slice) -> Tensor:
            return torch.ones_like(rows[0](span)[:1, :, :1])

        k = [torch.cat(list(sum_over_others(x, x, ones, spans)), 1)[..., 0] for x in rows]
        hsic = []
        for a, b in self._pairs:
            parts = zip(spans, sum_over_others(rows[b], rows[b], rows[a], spans), strict=True)
            products = torch.stack([(rows[a](s) * part).sum((1, 2)) for s, part in parts]).sum(0)
            value = estimator.value(products, k[a], k[b])
            if a == b:
                value = value.masked_fill(value < _NOTHING_LEFT * estimator.scale * products, 0)
            hsic.append(value)
        return _Sums(hsic, [], k)

    def _term_places(self) -> list[tuple[int, int, int]]:
        return [(self._places[min(a, b), max(a, b)], a, b) for a, b in self.problem.pairs]

    def _terms(self, sums: _Sums) -> Tensor:
        """CKA's three, as (3, outputs)."""
        each = [sums.hsic[p] for places in self._term_places() for p in places]
        stacked = torch.stack(torch.broadcast_tensors(*each))
        return stacked.view(len(each) // 3, 3, -1).transpose(0, 1).flatten(1)

    def _factors(self, sums: _Sums, grad_output: Tensor) -> list[Tensor]:
        """Of each pair's term in the gradient of either of its inputs, as (members, 1, 1)."""
        weights = grad_output.double().view(-1, 1) * (2 * self._estimator.scale)
        if self.problem.mode != "cka":
            return [weights[..., None]]
        places = self._term_places()
        slopes = (weights * alignment_slopes(self._terms(sums).T)).view(len(places), -1, 3, 1, 1)
        factors = [torch.zeros_like(slopes[0, :, 0])] * len(self._pairs)
        for (cross, a, b), own in zip(places, slopes, strict=True):
            if a != b:  # A layer's CKA with itself is constant.
                for p, slope, copies in zip((cross, a, b), own.unbind(1), (1, 2, 2), strict=True):
                    factors[p] = factors[p].add(slope, alpha=copies)
        return factors

    def _pull(
        self, rows: list[_Centred], sums: _Sums, own: int, other: int, pair: int, factor: Tensor
    ) -> Iterator[Tensor]:
        """One pair's term in the gradient of its input `own`, a span at a time."""
        estimator, x, y = self._estimator, rows[own], rows[other]
        matrix = factor * (sums.covariances[pair] if other < own else sums.covariances[pair].mT)
        if estimator.diagonal:
            yield from (y(span) @ matrix for span in self._spans)
            return
        # Through the diagonals, each row gets a multiple of itself, less the mean of those.
        k = sums.row_sums[other][..., None]
        multiples = factor * ((1 + 2 * estimator.row) * k - estimator.total * k.sum(1, True))
        mean = torch.stack([multiples[:, s].mT @ x(s) for s in self._spans]).sum(0) / k.shape[1]
        for span in self._spans:
            yield (y(span) @ matrix).addcmul_(multiples[:, span], x(span)).sub_(mean)

    def _pull_robustly(
        self, rows: list[_Centred], sums: _Sums, own: int, other: int, pair: int, factor: Tensor
    ) -> Iterator[Tensor]:
        """The centred entry y[i]·y[j] - u[i] - u[j] is itself a product of two longer rows."""
        u = self._estimator.offsets(sums.row_sums[other])[..., None]
        one = torch.ones_like(u)

        def longer(*columns: Tensor) -> Reader:
            return lambda span: torch.cat([rows[other](span), *(c[:, span] for c in columns)], 2)

        for part in sum_over_others(longer(-u, -one), longer(one, u), rows[own], self._spans):
            yield factor * part
