"""HSIC, CKA and Gram matrices by tiles, in plain PyTorch.

It visits the square tiles on and above the diagonal, for all members of a batch at once, and
computes them again for the backward pass. With G = d(result)/dK and W = G∘slope,

    dx_i = -2/sigma² sum over j of W_ij (x_i - x_j),    dsigma = sum of W∘s / sigma,

and for the linear kernel dX = 2 G X.
"""

import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from hsic_kernels.backends.base import Gradients, Program
from hsic_kernels.backends.torch.tiles import Tiles, without_diagonal
from hsic_kernels.backends.workspace import Layout, Summary
from hsic_kernels.core import bandwidth
from hsic_kernels.core.estimators import (
    LITTLE_LEFT,
    NOTHING_LEFT,
    Estimator,
    Sums,
    alignment,
    alignment_slopes,
)
from hsic_kernels.core.spec import LINEAR, Inputs, Operand, Problem, TileRange, as_batch


class TileProgram(Program):
    """`entries` is the size of a tile, over all members."""

    def __init__(self, problem: Problem, entries: int) -> None:
        super().__init__(problem)
        self._estimator = Estimator.of(problem.n, problem.unbiased)
        self._side = max(math.isqrt(entries // max(x.members for x in problem.operands)), 16)
        layout, sample = Layout(), min(problem.n, bandwidth.MOST_ROWS)
        self._summary = Summary.of(problem, layout)
        # What the median rule found for an input: each member's sigma, and dsigma/dx.
        self._medians = {
            side: (
                layout.take(torch.float64, x.members),
                layout.take(torch.float64, x.members * x.needs_grad, sample, x.d),
            )
            for side, x in enumerate(problem.operands)
            if x.bandwidth == "median"
        }
        self.workspace_bytes = layout.nbytes

    def forward(self, inputs: Inputs, output: Tensor, workspace: Tensor) -> None:
        problem, estimator = self.problem, self._estimator
        self._summary.needs_float64.view(workspace).zero_()  # There is no float32 here.
        for side, (sigmas, slopes) in self._medians.items():
            sample: Any = inputs[2 + side]
            rows = as_batch(inputs[side]) if sample is None else sample.rows
            self._apply_median_rule(rows, sigmas.view(workspace), slopes.view(workspace))
        if problem.mode == "median":
            output.view(-1).copy_(self._medians[0][0].view(workspace))
            return
        tiles = self._tiles(inputs, workspace)
        if not problem.is_hsic:
            return self._write_matrices(tiles[0], as_batch(output))
        if problem.tiles:
            self._sum(tiles, output)
            return
        sums = self._sum(tiles)
        terms, offsets = sums.finish(estimator)
        if problem.mode == "cka" and problem.unbiased:
            uncentred = estimator.scale * sums.products[:, 1:3]
            # Only on the CPU is it free to look.
            if not terms.is_cpu or (terms[:, 1:] < LITTLE_LEFT * uncentred).any():
                terms, _ = self._sum(tiles, earlier=offsets).finish(estimator)
            terms[:, 1:].masked_fill_(terms[:, 1:] < NOTHING_LEFT * uncentred, 0)
        self._summary.terms.view(workspace).copy_(terms)
        self._summary.offsets.view(workspace).copy_(offsets)
        output.view(-1).copy_(alignment(*terms.T) if problem.mode == "cka" else terms[:, 0])

    def backward(
        self, inputs: Inputs, workspace: Tensor, grad_output: Tensor, gradients: Gradients
    ) -> None:
        problem, tiles = self.problem, self._tiles(inputs, workspace)
        pullbacks = {
            side: _Pullback(tiles[side], x)
            for side, x in enumerate(problem.operands)
            if x.is_differentiated
        }
        if problem.mode == "median":
            pullbacks[0].sigma += grad_output.view(-1)
        elif problem.is_hsic:
            self._pull_hsic(tiles, pullbacks, workspace, grad_output)
        else:
            matrices = as_batch(grad_output)

            def symmetric(rows: slice, cols: slice) -> Tensor:
                return (matrices[:, rows, cols].double() + matrices[:, cols, rows].mT) / 2

            for rows, cols, g in self._walk(symmetric):
                pullbacks[0].add(g, tiles[0].pairs(rows, cols), rows, cols)
        for side, pullback in pullbacks.items():
            if (to_sigma := gradients[2 + side]) is not None:
                to_sigma.copy_(pullback.sigma)
            if (to_data := gradients[side]) is None:
                continue
            if side in self._medians:
                slopes = pullback.sigma[:, None, None] * self._medians[side][1].view(workspace)
                if isinstance(sample := inputs[2 + side], bandwidth.Sample):
                    slots = sample.slots.long()[..., None]
                    slopes = slopes.take_along_dim(slots.clamp(min=0), 1) * (slots >= 0)
                pullback.data += slopes
            as_batch(to_data).copy_(pullback.data)

    def _tiles(self, inputs: Inputs, workspace: Tensor) -> list[Tiles]:
        found = []
        for side, x in enumerate(self.problem.operands):
            data, sigma = as_batch(inputs[side]), inputs[2 + side]
            if side in self._medians:
                sigma = self._medians[side][0].view(workspace)
            elif x.bandwidth == "number":
                sigma = data.new_full((1,), float(sigma), dtype=torch.float64)
            # A batch of stride 0 is computed once, and broadcasts.
            if x.strides[0] == 0 and x.bandwidth != "per_member":
                data, sigma = data[:1], sigma if sigma is None else sigma[:1]
            found.append(Tiles(data, x.kernel, sigma, centred=self.problem.mode != "gram"))
        return found

    def _apply_median_rule(self, x: Tensor, sigmas: Tensor, slopes: Tensor) -> None:
        for member, data in enumerate(x[:1] if x.stride(0) == 0 else x):
            members = slice(None) if x.stride(0) == 0 else slice(member, member + 1)
            sigmas[members], tied = bandwidth.find(data)
            if not len(slopes):
                continue
            rows_of = Tiles(data[None], LINEAR, None).rows
            total = torch.zeros_like(data[None], dtype=torch.float64)
            for rows, cols in self._spans(len(data)):
                w = tied[None, rows, cols].double()
                total[:, rows] += _weighted_differences(w, rows_of(rows), rows_of(cols))
                total[:, cols] += _weighted_differences(w.mT, rows_of(cols), rows_of(rows))
            slopes[members] = total / (tied.count_nonzero().clamp(min=1) * sigmas[member])

    def _sum(
        self, tiles: list[Tiles], packed: Tensor | None = None, earlier: Tensor | None = None
    ) -> Sums:
        """The offsets of an `earlier` pass are taken off each entry."""
        problem = self.problem
        if packed is None:
            packed = tiles[0].sigma.new_empty(problem.outputs, Sums.width(problem.n))
        sums = Sums.of(packed.zero_())
        for rows, cols in self._spans(problem.n, problem.tiles):
            both = [side.values(side.pairs(rows, cols)) for side in tiles]
            if problem.mode == "class_mean":
                both[1] = both[1].mean(0, keepdim=True)
            for side in 0, 1:
                if earlier is not None:
                    both[side] = _centre(both[side], earlier[:, side], rows, cols)
                if rows == cols:
                    sums.diagonals[:, side, rows] = both[side].diagonal(0, 1, 2)
                    both[side] = without_diagonal(both[side])
                _add_row_sums(sums.rows[:, side], both[side], rows, cols)
            k, m = both
            products = [k * m]
            # The others serve CKA, and the judging of a range's sums.
            if problem.mode == "cka" or problem.tiles:
                products += [k * k, m * m, products[0].square()][: 3 if problem.tiles else 2]
            for index, product in enumerate(products):
                sums.products[:, index] += product.sum((1, 2)) * _copies(rows, cols)
        return sums

    def _pull_hsic(
        self, tiles: list[Tiles], pullbacks: dict[int, "_Pullback"], workspace: Tensor, grad: Tensor
    ) -> None:
        problem, offsets = self.problem, self._summary.offsets.view(workspace)
        class_mean, cka = problem.mode == "class_mean", problem.mode == "cka"
        weights = grad.double().view(-1, 1) * self._estimator.scale
        if cka:
            weights = weights * alignment_slopes(self._summary.terms.view(workspace))
        weights = weights[..., None, None]
        for rows, cols in self._spans(problem.n, problem.tiles):
            pairs = [side.pairs(rows, cols) for side in tiles]
            for own, pullback in pullbacks.items():
                g = tiles[1 - own].values(pairs[1 - own])
                if class_mean and own == 0:
                    g = g.mean(0, keepdim=True)
                g = weights[:, 0] * _centre(g, offsets[:, 1 - own], rows, cols)
                if cka:
                    itself = _centre(tiles[own].values(pairs[own]), offsets[:, own], rows, cols)
                    g += 2 * weights[:, 1 + own] * itself
                if problem.unbiased and rows == cols:
                    g = without_diagonal(g)
                if class_mean and own == 1:
                    g = g.sum(0, keepdim=True) / problem.y.members
                elif problem.operands[own].members == 1:
                    g = g.sum(0, keepdim=True)
                pullback.add(g, pairs[own], rows, cols)

    def _write_matrices(self, tiles: Tiles, matrices: Tensor) -> None:
        for rows, cols, tile in self._walk(lambda *at: tiles.values(tiles.pairs(*at))):
            if rows == cols:
                tile = (tile + tile.mT) / 2  # A matrix product need not be symmetric to the bit.
            matrices[:, rows, cols] = tile
            matrices[:, cols, rows] = tile.mT

    def _spans(self, n: int, part: TileRange | None = None) -> Iterator[tuple[slice, slice]]:
        side, (index, parts) = self._side, part or (0, 1)
        strips = -(-n // side)
        count, number = strips * (strips + 1) // 2, 0
        for i in range(0, n, side):
            for j in range(i, n, side):
                if number * parts // count == index:
                    yield slice(i, i + side), slice(j, j + side)
                number += 1

    def _walk(
        self, tile: Callable[[slice, slice], Tensor]
    ) -> Iterator[tuple[slice, slice, Tensor]]:
        """The tiles of a symmetric matrix for each member. Centring takes each of them twice."""
        problem = self.problem
        offsets = torch.zeros(problem.x.shape[:2], dtype=torch.float64, device=problem.device)
        if problem.mode == "centered_gram":
            for rows, cols in self._spans(problem.n):
                _add_row_sums(offsets, tile(rows, cols), rows, cols)
            offsets = self._estimator.offsets(offsets)
        for rows, cols in self._spans(problem.n):
            yield rows, cols, _centre(tile(rows, cols), offsets, rows, cols)


class _Pullback:
    """Sums one operand's gradients over the tiles of G, in float64."""

    def __init__(self, tiles: Tiles, x: Operand) -> None:
        self._tiles, self._needs_sigma = tiles, x.needs_sigma_grad or x.bandwidth == "median"
        self.data = tiles.sigma.new_zeros(x.shape if x.needs_grad else 0)
        self.sigma = tiles.sigma.new_zeros(x.members)

    def add(self, g: Tensor, pairs: Tensor, rows: slice, cols: slice) -> None:
        radial, sigma = self._tiles.radial, self._tiles.sigma
        # Equal rows pull on each other with nothing but rounding error.
        w = g * (radial.slope(pairs) * (pairs != 0)) if radial else g
        if self._needs_sigma:
            self.sigma += (w * pairs).sum((1, 2)) * _copies(rows, cols) / sigma.flatten()
        if not len(self.data):
            return

        def pull(w: Tensor, own: Tensor, other: Tensor) -> Tensor:
            return -2 / sigma**2 * _weighted_differences(w, own, other) if radial else 2 * w @ other

        a, b = self._tiles.rows(rows), self._tiles.rows(cols)
        self.data[:, rows] += pull(w, a, b)
        if rows != cols:
            self.data[:, cols] += pull(w.mT, b, a)


def _copies(rows: slice, cols: slice) -> int:
    return 1 if rows == cols else 2


def _add_row_sums(sums: Tensor, tile: Tensor, rows: slice, cols: slice) -> None:
    sums[:, rows] += tile.sum(2)
    if rows != cols:
        sums[:, cols] += tile.sum(1)


def _centre(tile: Tensor, offsets: Tensor, rows: slice, cols: slice) -> Tensor:
    return tile - (offsets[:, rows, None] + offsets[:, None, cols])


def _weighted_differences(w: Tensor, own: Tensor, other: Tensor) -> Tensor:
    """The sum over j of w_ij (own_i - other_j)."""
    return w.sum(-1, keepdim=True) * own - w @ other
