"""HSIC, CKA and Gram matrices by tiles, in plain PyTorch.

It visits the square tiles on and above the diagonal, for as many members of a batch at once as fill
a tile. An eager call keeps its tiles for the backward pass while they fit.
"""

import math
from collections.abc import Callable, Iterator
from itertools import combinations_with_replacement
from typing import Any

import torch
from torch import Tensor

from hsic_kernels.backends.base import BLOCK_STEP, Gradients, Program
from hsic_kernels.backends.torch.distances import clear_diagonal, part
from hsic_kernels.backends.torch.matrices import Matrices, Median, Schedule
from hsic_kernels.backends.torch.median import Span
from hsic_kernels.backends.torch.tiles import MEDIAN_ROOM, ROOM, Options, add_row_sums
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
from hsic_kernels.core.functions import function_of
from hsic_kernels.core.spec import Inputs, Operand, Problem, as_batch

_KEPT_TILES = 8  # How many full tiles of each kind an input may keep.
_SMALL = 1 << 16  # Up to so many entries, a call's time goes by its number of operations.
_TERMS = (0, 1), (0, 0), (1, 1)  # The inputs of CKA's three terms. HSIC is the first.


class _Kept:
    """The workspace of an eager call, which may hold more than bytes."""

    def __init__(self) -> None:
        # For x and for y, the matrices of each run of outputs, or the one that they all share.
        self.sides: list[list[Matrices]] = []
        self.terms: list[Tensor] = []


class TileProgram(Program):
    """`entries` is the size of a tile, over all its members. `looks` is as in Options."""

    def __init__(self, problem: Problem, entries: int, looks: bool) -> None:
        super().__init__(problem)
        n, operands = problem.n, problem.operands
        self._estimator, self._looks = Estimator.of(n, problem.unbiased), looks
        most = math.isqrt(entries)
        if problem.tiles:  # With fewer strips, the ranges would be uneven.
            most = min(most, max(-(-n // math.ceil(4 * problem.tiles.parts**0.5)), BLOCK_STEP))
        self._side, sample = _even_part(n, most), min(n, bandwidth.MOST_ROWS)
        members = max(entries // (self._side * max(self._side, *(x.d for x in operands))), 1)
        self._strips, self._runs = _cut(n, self._side), _cut(problem.outputs, members)
        self._differentiated = [side for side, x in enumerate(operands) if x.is_differentiated]
        # The groups of members of an input that all outputs share, or None.
        self._shared = [
            _cut(x.members, members) if x.members == 1 or self._averages(side) else None
            for side, x in enumerate(operands)
        ]
        sample_spans = list(combinations_with_replacement(_cut(sample, most), 2))
        self._schedules = [
            self._schedule(side, x, sample_spans, entries) for side, x in enumerate(operands)
        ]
        # Bytes are all that the compiler's operators can keep. The tiles are computed again then.
        self._unkept = [s._replace(keeps_values=False, keeps_slopes=False) for s in self._schedules]
        layout = Layout()
        self._summary = Summary.of(problem, layout)
        self._medians = {
            side: (
                layout.take(torch.float64, x.members, 1, 1),
                layout.take(torch.float64, x.members * x.needs_grad, sample, x.d),
            )
            for side, x in enumerate(operands)
            if x.bandwidth == "median"
        }
        self.workspace_bytes = layout.nbytes

    def new_workspace(self, like: Tensor) -> _Kept:
        return _Kept()

    def forward(self, inputs: Inputs, output: Tensor, workspace: _Kept | Tensor) -> None:
        problem, kept = self.problem, workspace if isinstance(workspace, _Kept) else _Kept()
        with torch.inference_mode():  # It makes each small operation a little quicker.
            self._start(
                kept, inputs, inputs[2:], self._schedules if kept is workspace else self._unkept
            )
            if problem.mode == "median":
                for outputs, x in zip(self._runs, kept.sides[0], strict=True):
                    output.view(-1, 1, 1)[outputs] = next(x.tiles()).sigma
            elif not problem.is_hsic:
                self._write_matrices(kept, as_batch(output))
            elif problem.tiles:
                self._write_sums(kept, Sums.of(output))
            else:
                terms = kept.terms = self._terms(kept)
                output.view(-1).copy_(alignment(*terms) if problem.mode == "cka" else terms[0])
            if isinstance(workspace, Tensor):
                self._store(kept, workspace)
        for operand, each in zip(problem.operands, kept.sides, strict=True):
            for x in () if operand.needs_grad else each:
                x.release_rows()

    def backward(
        self, inputs: Inputs, workspace: _Kept | Tensor, grad_output: Tensor, gradients: Gradients
    ) -> None:
        with torch.inference_mode():
            kept = workspace if isinstance(workspace, _Kept) else self._restore(inputs, workspace)
            to_rows = [None if to_x is None else as_batch(to_x) for to_x in gradients[:2]]
            for side in self._differentiated:
                for x in kept.sides[side]:
                    x.start_gradients(to_rows[side])
            if self.problem.is_hsic:
                self._pull_hsic(kept, grad_output)
            elif self.problem.mode == "median":
                for outputs, x in zip(self._runs, kept.sides[0], strict=True):
                    x.sigma_gradients[0] += grad_output.view(-1, 1, 1)[outputs]
            else:
                self._pull_matrices(kept, as_batch(grad_output))
            for side in self._differentiated:
                for x in kept.sides[side]:
                    x.write_gradients(to_rows[side], gradients[2 + side], inputs[2 + side])

    def _averages(self, side: int) -> bool:
        return side == 1 and self.problem.mode == "class_mean" and self.problem.y.members > 1

    def _schedule(self, side: int, x: Operand, sample_spans: list[Span], entries: int) -> Schedule:
        problem, n = self.problem, self.problem.n
        room = MEDIAN_ROOM if x.bandwidth == "median" else ROOM[problem.dtype]
        less: Any = "nothing" if problem.mode == "gram" else "typical"
        is_biased_hsic = problem.mode in ("paired", "class_mean") and not problem.unbiased
        if self._looks and is_biased_hsic and not problem.tiles and x.members * n * n <= _SMALL:
            # A small call saves looking for a typical value, if 1 will do as well.
            less = (
                "one"
                if x.kernel.metric != "distance" or function_of(x.kernel).starts_at_one
                else less
            )
        options = Options(x.kernel, less, room, self._looks)
        fitting = _KEPT_TILES * entries // (n * (n + self._side) // 2)
        is_one_tile, all_fit = n == self._side, x.members <= fitting
        read_again = problem.is_hsic and (
            problem.operands[1 - side].is_differentiated
            or (problem.mode == "cka" and x.is_differentiated)
        )
        return Schedule(
            *(x, options, self._estimator, sample_spans, is_one_tile),
            keeps_distances=n <= bandwidth.MOST_ROWS and (is_one_tile or all_fit),
            keeps_values=read_again and (all_fit or (self._averages(side) and fitting > 0)),
            keeps_slopes=x.is_differentiated and all_fit,
        )

    def _start(self, kept: _Kept, inputs: Inputs, sigmas: Any, schedules: list[Schedule]) -> None:
        for side, schedule in enumerate(schedules):
            source = schedule, as_batch(inputs[side]), sigmas[side]
            if groups := self._shared[side]:
                kept.sides.append([Matrices(*source, groups, self._averages(side))])
            else:
                kept.sides.append([Matrices(*source, [run], False) for run in self._runs])

    def _visit(self, kept: _Kept) -> Iterator[tuple[Span, int, list[Matrices]]]:
        """Each tile of the problem's range, for each run of outputs, with that run's number."""
        (index, parts), strips = self.problem.tiles or (0, 1), self._strips
        count, last = len(strips) * (len(strips) + 1) // 2, len(self._runs) - 1
        for number, span in enumerate(combinations_with_replacement(strips, 2)):
            for place in range(last + 1) if number * parts // count == index else ():
                run = [side[place % len(side)] for side in kept.sides]
                yield span, place, run
                for x, shared in zip(run, self._shared, strict=True):
                    if place == last or not shared:
                        x.finish_tile(span)

    def _sum(self, kept: _Kept, count: int, again: bool = False) -> list[Tensor]:
        """Leaves the row sums with the matrices, and returns the first `count` of Sums.products.

        The pass that comes `again` takes the first one's offsets off each entry.
        """
        totals: list[list[Any]] = [[None] * len(self._runs) for _ in range(count)]
        for x in kept.sides[0] + kept.sides[1]:
            x.start_sums()
        for span, place, run in self._visit(kept):
            both = [run[0].values(span), run[1].values(span)]
            for side, x in enumerate(run):
                if again:
                    both[side] = _centre(both[side], x.offsets, span)
                    if span[0] == span[1]:
                        clear_diagonal(both[side])
                if not (place and self._shared[side]):
                    x.add_sums(both[side], span)
            for index, total in enumerate(totals):
                a, b = _TERMS[index % 3]
                product = both[a] * both[b]
                product = (product.square_() if index == 3 else product).sum((1, 2))
                product = product if span[0] == span[1] else product.mul_(2)
                total[place] = product if total[place] is None else total[place].add_(product)
        if totals[0][0] is None:  # A range may have no tile.
            return [kept.sides[0][0].sums.new_zeros(self.problem.outputs)] * count
        return [self._join(total) for total in totals]

    def _join(self, parts: list[Any]) -> Tensor:
        """A tensor for all outputs, from one for each run or one for all, which may broadcast."""
        whole: Tensor = parts[0]
        if len(parts) > 1:
            sizes = (outputs.stop - outputs.start for outputs in self._runs)
            return torch.cat([t.expand(s, *t.shape[1:]) for t, s in zip(parts, sizes, strict=True)])
        outputs = self._runs[-1].stop
        return whole if whole.shape[0] == outputs else whole.expand(outputs, *whole.shape[1:])

    def _terms(self, kept: _Kept) -> list[Tensor]:
        """HSIC, or CKA's three terms, for each output."""
        problem, estimator = self.problem, self._estimator
        cka = problem.mode == "cka"

        def finish(products: list[Tensor], offsets: Callable[[Matrices], Tensor]) -> list[Tensor]:
            """The sum of K∘C, where C is L less its offsets."""
            found = []
            for (a, b), total in zip(_TERMS, products, strict=False):
                sums = self._join([x.sums for x in kept.sides[a]])
                taken = (sums * self._join([offsets(x) for x in kept.sides[b]])).sum(1)
                found.append(total.sub(taken, alpha=2).mul_(estimator.scale))
            return found

        terms = finish(products := self._sum(kept, 3 if cka else 1), lambda x: x.offsets)
        if cka and problem.unbiased:
            uncentred = estimator.scale * torch.stack(products[1:])
            if not self._looks or (torch.stack(terms[1:]) < LITTLE_LEFT * uncentred).any():
                terms = finish(self._sum(kept, 3, again=True), lambda x: estimator.offsets(x.sums))
            for square, whole in zip(terms[1:], uncentred, strict=True):
                square.masked_fill_(square < NOTHING_LEFT * whole, 0)
        return terms

    def _write_sums(self, kept: _Kept, sums: Sums) -> None:
        sums.products.copy_(torch.stack(self._sum(kept, 4), 1))
        sums.diagonals.zero_()  # If the estimator counts the diagonal, it is in with the rest.
        for side, each in enumerate(kept.sides):
            sums.rows[:, side] = self._join([x.sums for x in each])
            if not self._estimator.diagonal:
                sums.diagonals[:, side] = self._join([x.diagonal for x in each])

    def _store(self, kept: _Kept, workspace: Tensor) -> None:
        needs_float64, terms, offsets = (region.view(workspace) for region in self._summary)
        needs_float64.zero_()  # There is no float32 here.
        if kept.terms:
            terms.copy_(torch.stack(kept.terms, 1))
            for side, each in enumerate(kept.sides):
                offsets[:, side] = self._join([x.offsets for x in each])
        for side, regions in self._medians.items():
            sigmas, slopes = (region.view(workspace) for region in regions)
            for x in kept.sides[side]:
                list(x.tiles())  # A range may have no tile, and so have set up nothing.
                for members, found in zip(x.groups, x.medians, strict=True):
                    sigmas[members] = found.sigma
                    if found.slopes is not None:
                        slopes[members] = found.slopes

    def _restore(self, inputs: Inputs, workspace: Tensor) -> _Kept:
        sigmas = list(inputs[2:])
        for side, regions in self._medians.items():
            found, slopes = (region.view(workspace) for region in regions)
            sigmas[side] = Median(found, slopes if len(slopes) else None)
        self._start(kept := _Kept(), inputs, sigmas, self._unkept)
        if self.problem.is_hsic:
            _, terms, offsets = (region.view(workspace) for region in self._summary)
            kept.terms = list(terms.T)
            for side, each in enumerate(kept.sides):
                for outputs, x in zip(self._runs, each, strict=False):
                    x.offsets = offsets[outputs, side][: x.count]
        return kept

    def _pull_hsic(self, kept: _Kept, grad_output: Tensor) -> None:
        cka = self.problem.mode == "cka"
        weights = grad_output.view(-1, 1, 1).double() * self._estimator.scale
        if cka:
            weights = weights * alignment_slopes(torch.stack(kept.terms, 1)).T[..., None, None]
        totals: dict[int, Tensor] = {}  # Over the runs so far, for an input that they share.
        for span, place, run in self._visit(kept):
            weight = weights if len(self._runs) == 1 else weights[..., self._runs[place], :, :]
            for side in self._differentiated:
                own, other = run[side], run[1 - side]
                g = _centre(other.values(span), other.offsets, span)
                if cka:
                    itself = _centre(own.values(span), own.offsets, span)
                    g = torch.addcmul(g * weight[0], itself, weight[1 + side], value=2)
                else:
                    g = g.mul_(weight) if g.shape[0] == weight.shape[0] else g * weight
                if self.problem.unbiased and span[0] == span[1]:
                    clear_diagonal(g)
                if self._shared[side]:
                    g = g if g.shape[0] == 1 else g.sum(0, keepdim=True)
                    g = totals[side] = totals[side].add_(g) if place else g
                if not self._shared[side] or place == len(self._runs) - 1:
                    own.pull(g, span)

    def _write_matrices(self, kept: _Kept, matrices: Tensor) -> None:
        for span, place, tile in self._symmetric(kept, lambda at, i: kept.sides[0][i].values(at)):
            (rows, cols), outputs = span, self._runs[place]
            if rows == cols:  # A matrix product need not be symmetric to the bit.
                tile = (tile + tile.mT).div_(2)
            else:
                matrices[outputs, cols, rows] = tile.mT
            matrices[outputs, rows, cols] = tile

    def _pull_matrices(self, kept: _Kept, grad_output: Tensor) -> None:
        def tile(span: Span, place: int) -> Tensor:
            (rows, cols), g = span, grad_output[self._runs[place]]
            return (g[:, rows, cols].double() + g[:, cols, rows].mT).div_(2)

        for span, place, g in self._symmetric(kept, tile):
            kept.sides[0][place].pull(g, span)

    def _symmetric(
        self, kept: _Kept, tile: Callable[[Span, int], Tensor]
    ) -> Iterator[tuple[Span, int, Tensor]]:
        """The tiles of a symmetric matrix for each output, centred if the problem's are."""
        problem = self.problem
        if problem.mode == "gram" or len(self._strips) == 1:
            for span, place, _ in self._visit(kept):
                whole = tile(span, place)
                yield (
                    span,
                    place,
                    whole if problem.mode == "gram" else self._estimator.centre(whole),
                )
            return
        sums = torch.zeros(problem.x.shape[:2], dtype=torch.float64, device=problem.device)
        for span, place, _ in self._visit(kept):
            add_row_sums(sums[self._runs[place]], tile(span, place), span)
        offsets = self._estimator.offsets(sums)
        for span, place, _ in self._visit(kept):
            yield span, place, _centre(tile(span, place), offsets[self._runs[place]], span)


def _even_part(size: int, most: int) -> int:
    """The length of the fewest even parts that are no longer than `most`."""
    return -(-size // -(-size // most))


def _cut(size: int, most: int) -> list[slice]:
    step = _even_part(size, most)
    return [slice(start, min(start + step, size)) for start in range(0, size, step)]


def _centre(tile: Tensor, offsets: Tensor, span: Span) -> Tensor:
    return (tile - part(offsets, span[0]).unsqueeze(2)).sub_(part(offsets, span[1]).unsqueeze(1))
