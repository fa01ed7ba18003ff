"""Linear kernels by covariances, which engine/linear.py explains.

With no kernel function to fuse, the GPU back ends leave these products to PyTorch too.
"""

import math

import torch
from torch import Tensor

from hsic_kernels.backends.base import Gradients, Program, Workspace
from hsic_kernels.backends.workspace import Layout, Summary
from hsic_kernels.core.estimators import Estimator, alignment, alignment_slopes
from hsic_kernels.core.spec import Inputs, Mode, Problem, as_batch

_KEPT_NUMBERS = 1 << 20  # Up to so many, the centred rows are kept for the backward pass.
_PAIRS = (0, 1), (0, 0), (1, 1)  # The inputs of CKA's three terms. HSIC is the first.


def output(mode: Mode, estimator: Estimator, x: Tensor, y: Tensor) -> Tensor:
    """(outputs,) in float64, differentiable to any order."""
    rows = _centred(mode, x, y)
    terms = [_hsic(estimator, rows[a], rows[b])[0] for a, b in _PAIRS[: 3 if mode == "cka" else 1]]
    return alignment(*terms) if mode == "cka" else terms[0]


def _centred(mode: Mode, x: Tensor, y: Tensor) -> list[Tensor]:
    """The mean of the classes' Gram matrices is the Gram matrix of the classes side by side."""
    rows = []
    for data in as_batch(x), as_batch(y):
        # Taking a row off first makes constant columns exactly zero.
        data = (data := data.double()) - data.narrow(1, 0, 1).detach()
        rows.append(data.sub_(data.sum(1, keepdim=True), alpha=1 / data.shape[1]))
    if mode == "class_mean" and (classes := rows[1].shape[0]) > 1:
        rows[1] = rows[1].transpose(0, 1).flatten(1)[None] / classes**0.5
    return rows


def _hsic(estimator: Estimator, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the values and XᵀY."""
    covariance = x.mT @ y
    products = covariance.square().sum((1, 2))
    if estimator.diagonal:
        return estimator.scale * products, covariance
    # Without the diagonal, each row of K sums to minus its diagonal entry.
    own_x, own_y = x.square().sum(-1), y.square().sum(-1)
    return estimator.value(products - (own_x * own_y).sum(-1), -own_x, -own_y), covariance


class _Kept:
    """The workspace of a small eager call. Holding on to its tensors is quicker than copying."""

    rows: list[Tensor]
    terms: list[Tensor]
    covariances: list[Tensor]


class CovarianceProgram(Program):
    def __init__(self, problem: Problem) -> None:
        super().__init__(problem)
        layout, (x, y) = Layout(), problem.operands
        self._terms = Summary.of(problem, layout).terms
        self._estimator = Estimator.of(problem.n, problem.unbiased)
        shapes = [(problem.outputs, x.d, y.d * (y.members if problem.mode == "class_mean" else 1))]
        if problem.mode == "cka":
            shapes += [(x.members, x.d, x.d), (y.members, y.d, y.d)]
        self._covariances = [layout.take(torch.float64, *shape) for shape in shapes]
        self.workspace_bytes = layout.nbytes
        self._is_small = math.prod(x.shape) + math.prod(y.shape) <= _KEPT_NUMBERS

    def new_workspace(self, like: Tensor) -> Workspace:
        return _Kept() if self._is_small else super().new_workspace(like)

    def forward(self, inputs: Inputs, output: Tensor, workspace: _Kept | Tensor) -> None:
        rows = _centred(self.problem.mode, inputs.x, inputs.y)
        found = [
            _hsic(self._estimator, rows[a], rows[b]) for a, b in _PAIRS[: len(self._covariances)]
        ]
        terms, covariances = map(list, zip(*found, strict=True))
        output.view(-1).copy_(alignment(*terms) if self.problem.mode == "cka" else terms[0])
        if isinstance(workspace, _Kept):
            workspace.rows, workspace.terms, workspace.covariances = rows, terms, covariances
            return
        for index, region in enumerate(self._covariances):
            self._terms.view(workspace)[:, index] = terms[index]
            region.view(workspace).copy_(covariances[index])

    def backward(
        self, inputs: Inputs, workspace: _Kept | Tensor, grad_output: Tensor, gradients: Gradients
    ) -> None:
        mode, estimator = self.problem.mode, self._estimator
        if isinstance(workspace, _Kept):
            rows, terms, matrices = workspace.rows, workspace.terms, workspace.covariances
        else:
            rows, terms = _centred(mode, inputs.x, inputs.y), list(self._terms.view(workspace).T)
            matrices = [region.view(workspace) for region in self._covariances]
        weights = [grad_output.double().view(-1, 1, 1) * (2 * estimator.scale)]
        if mode == "cka":
            slopes = alignment_slopes(torch.stack(torch.broadcast_tensors(*terms), 1))
            weights = list(weights[0] * slopes.T[..., None, None])
        for side, gradient in enumerate(gradients[:2]):
            if gradient is None:
                continue
            own, other = rows[side], rows[1 - side]
            total = other @ (weights[0] * (matrices[0] if side else matrices[0].mT))
            if mode == "cka":
                total += own @ (2 * weights[1 + side] * matrices[1 + side])
            if not estimator.diagonal:
                norms = other.square().sum(-1, keepdim=True)
                factors = (
                    estimator.total * norms.sum(1, keepdim=True) - (1 + 2 * estimator.row) * norms
                )
                through_norms = weights[0] * factors * own
                total += through_norms - through_norms.mean(1, keepdim=True)
            total = total.sum_to_size(own.shape)
            if mode == "class_mean" and side:
                total = (
                    total[0].unflatten(1, (len(gradient), -1)).transpose(0, 1)
                    / len(gradient) ** 0.5
                )
            as_batch(gradient).copy_(total)
