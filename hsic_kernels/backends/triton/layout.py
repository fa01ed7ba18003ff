"""What the Triton kernels keep in memory, and how work is cut up.

An input with few rows and many columns is cut into slices of columns, which different programs
take. Inner products and squared distances add up over the slices. Most inputs have one slice.

Each member of an input has:

- A header in float64: the fields that kernels/header.py names, a typical squared distance for each
  slice, and the centre.
- A record, unless the problem is float64. For each slice it has the rows' sums of squares and their
  units in float32, each padded with zeros to a multiple of ROW_PAD. The float16 halves follow as
  (blocks of columns, rows, halves, COLUMN_PAD), so that a thread finds its part of a tile at
  constant offsets from one pointer.
- Stored pairs in float64, if they are worth it: the centred rows' squared norms, and then the tiles
  on and above the diagonal, numbered down each column.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch

from hsic_kernels.backends.triton.settings import Settings, Tiling
from hsic_kernels.core.accuracy import roughness
from hsic_kernels.core.bandwidth import MOST_ROWS
from hsic_kernels.core.spec import Operand, Problem

WIDEST = 16_000_000  # Columns. Offsets within a strip of 128 rows are 32-bit.

HEADER_FIELDS, ROW_PAD, COLUMN_PAD = 8, 256, 16
MOST_SLICES = 128  # One program adds up the slices of a tile.
# kernels/finish.py names the fields of the totals, and a tile's sums have the first of them.
TILE_FIELDS, TOTAL_FIELDS = 8, 10
FLAGS = 2  # For each output, in kernels/forward.py.
PLACE_FIELDS = 6  # For each new row, in kernels/bank.py.
# A member's counters, in kernels/measure.py: these fields, the bins, and one for each tile.
SEARCH_FIELDS, BINS = 16, 256
IMAGE_LINES = 3  # In kernels/images.py.
WORD = 16  # Bits, in the mask of the pairs that are tied with the median.


def divide_up(size: int, part: int) -> int:
    return (size + part - 1) // part


def round_up(size: int, step: int) -> int:
    return divide_up(size, step) * step


def padded(d: int) -> int:
    return round_up(d, COLUMN_PAD)


def triangle(strips: int) -> int:
    return strips * (strips + 1) // 2


def tile_count(n: int, settings: Settings) -> int:
    """On and above the diagonal."""
    return triangle(divide_up(n, settings.side))


def share_of(problem: Problem, size: int) -> range:
    """The part of `size` things that the problem's range of tiles takes."""
    part, parts = problem.tiles or (0, 1)
    return range(size * part // parts, size * (part + 1) // parts)


def averages(problem: Problem) -> bool:
    return problem.mode == "class_mean" and problem.y.members > 1


def halves(problem: Problem) -> int:
    """The float16 parts of a packed number, or 0 for float64, which is not packed.

    One float16 has three bits more than a bfloat16, which is enough to centre it, but not always:

    - In short rows its rounding does not average out, and the second half costs little.
    - CKA of long rows would be doubted, and take float64.
    - The median rule needs two, and the distances that it leaves cost nothing more.
    """
    if problem.dtype == torch.float64:
        return 0
    return 1 + (
        max(x.d for x in problem.operands) <= 32
        or any(
            x.dtype != torch.bfloat16
            or (problem.mode == "cka" and roughness(x.kernel, x.d) > 8)
            or (x.bandwidth == "median" and x.n <= MOST_ROWS)
            for x in problem.operands
        )
    )


def slice_width(x: Operand, settings: Settings, may_cut: bool) -> int:
    """Enough slices to fill the chip, each of whole steps of the backward product."""
    room = settings.programs // (x.members * tile_count(x.n, settings)) if may_cut else 1
    slices = max(min(room, x.d // settings.narrowest_slice, MOST_SLICES), 1)
    step = max(settings.products(halves).backward.chunk for halves in range(3))
    return round_up(divide_up(x.d, slices), step)


def record_size(x: Operand, slices: int, halves: int) -> int:
    """In float32 numbers, and a multiple of 8."""
    return 2 * slices * round_up(x.n, ROW_PAD) + x.n * (padded(x.d) // 2) * halves


def stored_size(n: int, settings: Settings) -> int:
    """In float64 numbers, and a multiple of 8."""
    return round_up(n, settings.side) + tile_count(n, settings) * settings.side**2


class ForwardGrid(NamedTuple):
    """How the forward pass is cut up."""

    strips: int
    groups: int  # Of classes.
    shares: int  # Of outputs.

    @classmethod
    def of(cls, problem: Problem, settings: Settings) -> "ForwardGrid":
        outputs, strips = problem.outputs, divide_up(problem.n, settings.side)
        groups, shares = 1, outputs
        if averages(problem):
            # Each group computes every K again, and each share every L.
            room = max(settings.programs // (strips * (strips // 2 + 1)), 1)
            groups = min(room, max(problem.y.members // outputs, 1))
            shares = min(outputs, room // groups)
        return cls(strips, groups, shares)


class Block(NamedTuple):
    """A part of the matrix of a gradient's weights, on or above the diagonal. It counts rows."""

    top: int
    height: int
    left: int
    width: int

    def tiles(self, side: int) -> int:
        down, across = divide_up(self.height, side), divide_up(self.width, side)
        return triangle(down) if self.top == self.left else down * across

    def strips(self, tiling: Tiling) -> int:
        """Of the rows that get a share of their gradient from it."""
        above = divide_up(self.height, tiling.rows) * (self.top != self.left)
        return divide_up(self.width, tiling.rows) + above


class Partition(NamedTuple):
    """Cuts the weights into square blocks that fit the scratch, with their mirror images."""

    problem: Problem
    tile: int  # The side of a tile.
    side: int  # That of a block, in whole tiles.
    room: int  # The weights that fit.

    @classmethod
    def of(cls, problem: Problem, settings: Settings) -> "Partition":
        # With very many rows, the room grows as they do, or the launches would be too many.
        room, tile = max(4 * settings.budget // 8, 112 * problem.n), settings.side
        strips = divide_up(problem.n, tile)
        fit = strips if (strips * tile) ** 2 <= room else max(math.isqrt(room // 2) // tile, 1)
        # With this many spans of rows, ranges of tiles differ in work by an eighth or less.
        least = math.ceil(4 * problem.tiles.parts**0.5) if problem.tiles else 1
        side = tile * divide_up(strips, max(divide_up(strips, fit), least))
        return cls(problem, tile, side, room)

    @property
    def images(self) -> int:
        """Of one block of one member. A single block is on the diagonal, and has one."""
        return 1 if self.side >= self.problem.n else 2

    @property
    def image_size(self) -> int:
        """In float64 numbers."""
        return self.side * (self.side + IMAGE_LINES * self.side // self.tile)

    def blocks(self) -> Iterator[Block]:
        """Row by row, so the first to touch a span of rows has its top at 0."""
        n, side = self.problem.n, self.side
        wanted, work = share_of(self.problem, n * n), 0
        for top in range(0, n, side):
            for left in range(top, n, side):
                block = Block(top, min(side, n - top), left, min(side, n - left))
                entries = block.height * block.width * (1 if top == left else 2)
                if work + entries // 2 in wanted:
                    yield block
                work += entries
