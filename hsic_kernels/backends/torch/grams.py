"""Linear CKA of many wide layers on any device, from each one's Gram matrix in float64.

A layer's gradient is one product, with the weighted sum of the matrices that it meets. The layers
are converted a span of columns at a time, and nothing here waits for the device.
"""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from hsic_kernels.backends.base import Gradients
from hsic_kernels.backends.layers import LayerProgram
from hsic_kernels.backends.torch.covariance import span_numbers
from hsic_kernels.backends.torch.distances import Rows
from hsic_kernels.backends.workspace import Layout
from hsic_kernels.core.estimators import NOTHING_LEFT, Estimator, alignment, alignment_slopes
from hsic_kernels.core.layers import LayerProblem


class TorchGrams(LayerProgram):
    """For the pairs of `pairwise_cka`: each of the first layers meets each of the last."""

    def __init__(self, problem: LayerProblem) -> None:
        super().__init__(problem)
        n, count, layout = problem.n, len(problem.operands), Layout()
        self._estimator = Estimator.of(n, problem.unbiased)
        self._xs, self._ys = slice(problem.pairs[-1][0] + 1), slice(problem.pairs[0][1], count)
        self._width = max(span_numbers(problem.device) // n, 64)
        self._matrices = layout.take(torch.float64, count, n, n)
        self._products = layout.take(torch.float64, count, count)
        self.workspace_bytes = layout.nbytes

    def forward(
        self,
        layers: Sequence[Tensor],
        workspace: Tensor,
        output: Tensor | None,
        terms: Tensor | None = None,
    ) -> None:
        matrices = self._matrices.view(workspace).zero_()
        for x, matrix in zip(layers, matrices, strict=True):
            for _, part in self._columns(x):
                matrix.addmm_(part, part.T)
        whole = self._counted(matrices).square().sum((1, 2))
        centred = self._counted(matrices.copy_(self._estimator.centre(matrices))).flatten(1)
        products = torch.mm(centred, centred.T, out=self._products.view(workspace))
        products.diagonal().masked_fill_(products.diagonal() < NOTHING_LEFT * whole, 0)
        if output is not None:
            output.copy_(alignment(*self._terms(products)))
        if terms is not None:
            terms.copy_(self._terms(products) * self._estimator.scale)

    def backward(
        self, layers: Sequence[Tensor], workspace: Tensor, grad_output: Tensor, gradients: Gradients
    ) -> None:
        products = self._products.view(workspace)
        slopes = grad_output[..., None] * alignment_slopes(self._terms(products).movedim(0, 2))
        if self._xs.stop > self._ys.start:  # A layer's CKA with itself is constant.
            slopes.diagonal().zero_()
        weights = torch.zeros_like(products)
        weights[self._xs, self._ys] = slopes[..., 0]
        weights.diagonal()[self._xs] += slopes[..., 1].sum(1)
        weights.diagonal()[self._ys] += slopes[..., 2].sum(0)
        matrices, weights = self._matrices.view(workspace), 2 * (weights + weights.T)
        for x, gradient, own in zip(layers, gradients, weights, strict=True):
            if gradient is not None:
                total = torch.tensordot(own, matrices, 1)
                for span, part in self._columns(x):
                    gradient.view(len(x), -1)[:, span] = total @ part

    def _columns(self, x: Tensor) -> Iterator[tuple[slice, Tensor]]:
        """Less a typical row, which a wild one cannot drag away."""
        x = x.reshape(1, len(x), -1)
        for start in range(0, x.shape[2], self._width):
            yield (span := slice(start, start + self._width)), Rows(x[..., span]).whole[0]

    def _counted(self, matrices: Tensor) -> Tensor:
        if not self._estimator.diagonal:
            matrices.diagonal(0, 1, 2).zero_()
        return matrices

    def _terms(self, products: Tensor) -> Tensor:
        """CKA's three, as (3, a, b), but for the estimator's scale."""
        cross, own = products[self._xs, self._ys], products.diagonal()
        return torch.stack(torch.broadcast_tensors(cross, own[self._xs, None], own[self._ys]))
