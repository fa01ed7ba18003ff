"""A problem's operands as the kernels see them, and what its workspace keeps of them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from hsic_kernels.backends.triton import kinds, layout
from hsic_kernels.backends.triton.kernels.arguments import Input, hide
from hsic_kernels.backends.triton.launch import Argument, Pointer
from hsic_kernels.backends.triton.layout import divide_up, round_up
from hsic_kernels.backends.triton.settings import Settings
from hsic_kernels.backends.workspace import Layout, Region, Summary
from hsic_kernels.core import bandwidth
from hsic_kernels.core.bandwidth import MOST_ROWS
from hsic_kernels.core.spec import GIVEN, PRECOMPUTED, Inputs, Operand, Problem

# The values that a pass is replayed with. From DATA on, each is followed by the same for y. OUTPUT
# is its gradient in a backward pass, and SIGMA the sample's rows under the median rule.
WORKSPACE, OUTPUT, DATA, SIGMA, SLOTS, GRAD, GRAD_SIGMA = 1, 2, 3, 5, 7, 9, 11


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


def unused(dtype: torch.dtype) -> Region:
    """For a pointer that a kernel will not follow."""
    return Region(WORKSPACE, 0, (1,), dtype)


@dataclass(frozen=True)
class Median:
    """What the median rule leaves for each member of an input."""

    sigmas: Region
    tie_counts: Region
    ties: Region | None  # A bit for each pair of the sample, if the input needs a gradient.

    @classmethod
    def take(cls, x: Operand, settings: Settings, block: Layout) -> "Median":
        side = round_up(min(x.n, MOST_ROWS), settings.side)
        return cls(
            block.take(torch.float64, x.members),
            block.take(torch.int32, x.members),
            block.take(torch.int16, x.members, side, side // layout.WORD) if x.needs_grad else None,
        ).part(0, x.members)

    def part(self, first: int, count: int) -> "Median":
        def of(whole: Region) -> Region:
            offset = whole.offset + whole.nbytes // whole.shape[0] * first
            return replace(whole, offset=offset, shape=(count, *whole.shape[1:]), aligned=False)

        return Median(of(self.sigmas), of(self.tie_counts), self.ties and of(self.ties))


@dataclass(frozen=True)
class Side:
    """An operand, and where the things that the kernels make of it lie."""

    number: int  # 0 for x, and 1 for y.
    kind: int  # Of its kernel.
    operand: Operand
    data: Argument
    slice_width: int
    median: Median | None
    headers: Region
    records: Region | None = None  # None until it has been packed, unless the workspace keeps them.
    stored: Region | None = None
    # The scratch of the kernels that write stored pairs.
    counters: Region | None = None
    parts: Region | None = None

    @classmethod
    def take(
        cls,
        number: int,
        kind: int,
        x: Operand,
        data: Argument,
        width: int,
        median: Median | None,
        block: Layout,
    ) -> "Side":
        size = layout.HEADER_FIELDS + divide_up(x.d, width) + x.d
        headers = block.take(torch.float64, x.members, size)
        return cls(number, kind, x, data, width, median, headers)

    def with_records(self, halves: int, block: Layout) -> "Side":
        if self.records or not halves:
            return self
        size = layout.record_size(self.operand, self.slices, halves)
        return replace(self, records=block.take(torch.float32, self.operand.members, size))

    def with_stored_pairs(self, settings: Settings, block: Layout) -> "Side":
        size = layout.stored_size(self.operand.n, settings)
        return replace(self, stored=block.take(torch.float64, self.operand.members, size))

    @property
    def slices(self) -> int:
        return divide_up(self.operand.d, self.slice_width)

    @property
    def is_sought(self) -> bool:
        """Whether the median rule searches the stored pairs, which then come before sigma."""
        return bool(self.median and self.stored) and self.operand.n <= MOST_ROWS

    @property
    def sigmas(self) -> Pointer | None:
        """The bandwidths, if they lie in memory."""
        if self.operand.bandwidth in ("tensor", "per_member"):
            return Argument(SIGMA + self.number, torch.float64, aligned=False)
        return self.median.sigmas if self.median else None

    @property
    def sample(self) -> "Side":
        """The rows that the median rule looks at."""
        x = self.operand
        if x.n <= MOST_ROWS:
            return self
        x = x._replace(n=MOST_ROWS, strides=(MOST_ROWS * x.d, x.d, 1))
        return replace(self, operand=x, data=replace(self.data, block=SIGMA + self.number))

    def input(self, reads_stored: bool = True) -> Input:
        x, step = self.operand, int(self.operand.members > 1)
        records, stored = (
            self.records or unused(torch.float32),
            self.stored or unused(torch.float64),
        )
        strides = (
            x.strides[0],
            self.headers.shape[-1],
            records.shape[-1] // 8,
            stored.shape[-1] // 8,
        )
        sizes = hide(
            *(bool(self.stored) and reads_stored, self.kind, x.d, self.slices),
            *(self.slice_width, x.strides[1], *(stride * step for stride in strides)),
        )
        return Input(self.data, self.headers, records, stored, *sizes)


def by_type(sides: Sequence[Side]) -> list[list[Side]]:
    """The inputs that can share a launch."""
    if len({side.operand.dtype for side in sides}) == 1:
        return [list(sides)]
    return [[side] for side in sides]


class Context:
    """What the forward and the backward pass of one problem share."""

    def __init__(self, problem: Problem, settings: Settings, halves: int) -> None:
        whole = not problem.tiles  # A range is not the same tiles in both passes, so it keeps none.
        kernels = tuple(x.kernel for x in problem.operands)
        settings = kinds.with_kernels(settings, kernels)
        self.problem, self.settings, self.halves = problem, settings, halves
        self.workspace = workspace = Layout(WORKSPACE)
        self.summary = Summary.of(problem, workspace)
        self.means = None  # The mean over classes, in a part for each group of them.
        if whole and problem.is_differentiated and layout.averages(problem):
            shape = layout.ForwardGrid.of(problem, settings).groups, layout.padded(problem.n) ** 2
            if 8 * shape[0] * shape[1] <= 2 * settings.budget:
                self.means = workspace.take(torch.float64, *shape)
        self.sides: list[Side] = []  # A given matrix is read as it is, and is not among them.
        for number, x in enumerate(problem.operands):
            if x.kernel == GIVEN:
                continue
            if x.kernel == PRECOMPUTED:  # It needs a header alone, so one column stands for it.
                x = x._replace(d=1)
            median = Median.take(x, settings, workspace) if x.bandwidth == "median" else None
            data = Argument(DATA + number, x.dtype, aligned=False)
            width = layout.slice_width(x, settings, whole)
            side = Side.take(
                number, kinds.kind_of(x.kernel, kernels), x, data, width, median, workspace
            )
            if whole and problem.mode != "median" and self._stores(side):
                side = side.with_stored_pairs(settings, workspace)
            size = 4 * x.members * layout.record_size(x, side.slices, halves)
            if self.needs_records_again(side) and side.slices == 1 and size <= settings.budget:
                side = side.with_records(halves, workspace)
            self.sides.append(side)

    def _is_read_again(self, side: Side) -> bool:
        """Whether the backward pass needs its tiles."""
        if not self.problem.is_differentiated or self.problem.mode == "median":
            return False
        return side.operand.is_differentiated or not self.means or side.number == 0

    def needs_records_again(self, side: Side) -> bool:
        return self._is_read_again(side) and (side.operand.needs_grad or not side.stored)

    def _stores(self, side: Side) -> bool:
        x, settings = side.operand, self.settings
        if x.kernel == PRECOMPUTED:
            return False
        columns, work = settings.stored_from
        saves_work = (
            self._is_read_again(side) and x.d >= columns and x.members * x.n**2 * x.d >= work
        )
        fits = 8 * x.members * layout.stored_size(x.n, settings) <= 2 * settings.budget
        return side.slices > 1 or (
            fits and (saves_work or (bool(side.median) and x.n <= MOST_ROWS))
        )

    def input(self, side: Side, halves: int) -> Input:
        """For a kernel with so many halves. One that starts again in float64 has no use for pairs
        from float16, and only those of wide rows are stored again."""
        return side.input(halves == self.halves or side.slices > 1)

    @property
    def precisions(self) -> list[int]:
        """The halves of each way that the backward pass may take. Of a Gram matrix, only the median
        rule can ask for float64."""
        may_doubt = self.problem.is_hsic or self.sides[0].median
        return [self.halves, 0] if self.halves and may_doubt else [self.halves]

    def means_in(self, halves: int) -> Region:
        dtype = torch.float32 if halves else torch.float64
        return replace(self.means, dtype=dtype) if self.means else unused(dtype)
