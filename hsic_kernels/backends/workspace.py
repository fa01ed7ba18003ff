"""The layout of a workspace: the bytes that a forward pass leaves for the backward pass."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from hsic_kernels.core.spec import Problem

ALIGNMENT = 128  # kAlignment in csrc/shared/problem.h


@dataclass(frozen=True)
class Region:
    """A part of a block of bytes. A program that has several blocks tells them apart by `block`."""

    block: int
    offset: int
    shape: tuple[int, ...]
    dtype: torch.dtype
    aligned: bool = True  # Whether a kernel may be compiled to count on that.

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def view(self, block: Tensor) -> Tensor:
        return block[self.offset : self.offset + self.nbytes].view(self.dtype).view(self.shape)


class Layout:
    """Hands out the regions of one block, one after another."""

    def __init__(self, block: int = 0) -> None:
        self._block, self.used, self.nbytes = block, 0, 0

    def take(self, dtype: torch.dtype, *shape: int) -> Region:
        region = Region(self._block, self.used, shape, dtype)
        self.used += -(-region.nbytes // ALIGNMENT) * ALIGNMENT
        self.nbytes = max(self.nbytes, self.used)
        return region


class Summary(NamedTuple):
    """How every back end's workspace begins. csrc/shared/problem.h has the same layout."""

    needs_float64: Region  # Not zero if the gradients are to be computed in float64.
    terms: Region  # (outputs, 3): HSIC of x with y, x with x and y with y. Only CKA needs them.
    offsets: Region  # (outputs, 2, n): Estimator.offsets of K and L, if there is a pass over tiles.

    @classmethod
    def of(cls, problem: Problem, layout: Layout | None = None) -> "Summary":
        layout = layout or Layout()
        outputs = problem.outputs * problem.is_hsic
        return cls(
            layout.take(torch.float32, 1),
            layout.take(torch.float64, outputs, 3),
            layout.take(torch.float64, outputs * (problem.algorithm == "tiles"), 2, problem.n),
        )
