"""A problem's operands as the kernels see them, and what its workspace keeps of them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hsic_kernels.backends.triton import layout
from hsic_kernels.backends.triton.kernels.arguments import Input, hide
from hsic_kernels.backends.triton.kernels.pack import pack
from hsic_kernels.backends.triton.launch import Argument, Pointer, Recording
from hsic_kernels.backends.triton.settings import Settings, with_halves
from hsic_kernels.backends.workspace import Layout, Region, Summary
from hsic_kernels.core import bandwidth
from hsic_kernels.core.spec import GIVEN, Inputs, Operand, Problem

# The values that a pass is replayed with. From DATA on, each is followed by the same for y. OUTPUT
# is its gradient in a backward pass, and SIGMA the sample's rows under the median rule.
WORKSPACE, OUTPUT, DATA, SIGMA, SLOTS, GRAD, GRAD_SIGMA = 1, 2, 3, 5, 7, 9, 11
LEAVE_FLAG = -1


def values_of(inputs: Inputs) -> tuple[Any, ...]:
    """DATA, SIGMA and SLOTS."""
    x, y, sigma_x, sigma_y = inputs
    slots_x = slots_y = None
    if type(sigma_x) is not float:
        sigma_x, slots_x = _sigma_and_slots(sigma_x)
    if type(sigma_y) is not float:
        sigma_y, slots_y = _sigma_and_slots(sigma_y)
    return x, y, sigma_x, sigma_y, slots_x, slots_y


def _sigma_and_slots(sigma: Any) -> tuple[Any, Tensor | None]:
    if isinstance(sigma, bandwidth.Sample):
        return sigma
    return sigma if sigma is None or isinstance(sigma, Tensor) else float(sigma), None


class Side(NamedTuple):
    """An operand, and where the things that the kernels make of it lie."""

    number: int  # 0 for x, and 1 for y.
    operand: Operand
    sigmas: Pointer
    headers: Region
    records: Region | None  # None until it has been packed, unless the workspace keeps them.
    slopes: Region | None  # dsigma/dx of the median rule, if x needs a gradient.

    @property
    def input(self) -> Input:
        x, step = self.operand, int(self.operand.members > 1)
        own_sigma = step * (x.bandwidth in ("per_member", "median"))
        sizes = hide(
            layout.KINDS[x.kernel], x.d, x.strides[1], x.strides[0] * step, own_sigma, step
        )
        data = Argument(DATA + self.number, x.dtype, aligned=False)
        return Input(data, self.sigmas, self.headers, self.records or self.headers, *sizes)


class Context:
    """What the forward and the backward pass of one problem share."""

    def __init__(self, problem: Problem, settings: Settings, halves: int) -> None:
        self.problem, self.settings, self.halves = problem, settings, halves
        self.workspace = workspace = Layout(WORKSPACE)
        self.summary = Summary.of(problem, workspace)
        keeps = problem.is_hsic and problem.is_differentiated and halves > 0
        self.sides: list[Side] = []  # A given matrix is read as it is, and is not among them.
        for number, x in enumerate(problem.operands):
            if x.kernel == GIVEN:
                continue
            sigmas: Pointer = Argument(SIGMA + number, torch.float64)
            if x.bandwidth not in ("tensor", "per_member"):
                sigmas = workspace.take(torch.float64, x.members)
            headers = workspace.take(torch.float32, x.members * layout.HEADER)
            size, records, slopes = layout.records_size(x, halves), None, None
            if keeps and 4 * size <= settings.budget:
                records = workspace.take(torch.float32, size)
            if x.bandwidth == "median" and x.needs_grad:
                slopes = workspace.take(
                    torch.float64, x.members, min(x.n, bandwidth.MOST_ROWS), x.d
                )
            self.sides.append(Side(number, x, sigmas, headers, records, slopes))
        self.means = None  # The mean over classes, in a part for each group of them.
        # A range of tiles is not the same range forward and backward.
        if keeps and layout.averages(problem) and not problem.tiles:
            size = (
                layout.ForwardGrid.of(problem, halves, settings).groups
                * layout.padded(problem.n) ** 2
            )
            self.means = (
                workspace.take(torch.float32, size) if 4 * size <= settings.budget else None
            )

    def pack(self, to: Recording, sides: Sequence[Side], flag: int = LEAVE_FLAG) -> list[Side]:
        """Writes the headers and records of one or two sides, and any sigma that is a number. It
        also sets the workspace's needs_float64 to `flag`. A backward pass that packs again writes
        the very numbers that the workspace holds already."""
        halves, n = self.halves, self.problem.n
        sides = [
            side._replace(
                records=to.scratch.take(torch.float32, layout.records_size(side.operand, halves))
            )
            if side.records is None and halves
            else side
            for side in sides
        ]
        tiling = with_halves(self.settings.pack, halves)
        strips = layout.divide_up(n, tiling.rows) if halves else 1
        numbers = [
            Argument(SIGMA + side.number, None) if side.operand.bandwidth == "number" else 0.0
            for side in (sides[0], sides[-1])
        ]
        to.launch_jobs(
            *(pack, [(side.input, side.operand.members * strips) for side in sides], tiling),
            *(strips, n, int(self.problem.mode != "gram"), *numbers),
            *(self.summary.needs_float64, flag),
        )
        return sides
