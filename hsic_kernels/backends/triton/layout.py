"""What the Triton kernels keep in memory, and how work is cut up.

Each member of an input has a float32 header, with the typical value that is taken off its kernel
and whether 1 is taken off too.

Each member also has a record. It starts with its rows' squared norms and units in float32, each
padded with zeros to a multiple of ROW_PAD. The float16 halves follow as (blocks of columns, rows,
halves, COLUMN_PAD), so that a thread finds its part of a tile at constant offsets from one pointer.
"""

from typing import NamedTuple

import torch

from hsic_kernels.backends.triton.settings import Settings, Tiling
from hsic_kernels.core.spec import LINEAR, KernelSpec, Operand, Problem

# The kernels that the device code has. kernels/functions.py has a branch for each function.
KINDS = {LINEAR: 0, KernelSpec("distance", "gaussian"): 1, KernelSpec("distance", "imq"): 2}
WIDEST = 16_000_000  # Columns. Offsets within a strip of 128 rows are 32-bit.

HEADER, ROW_PAD, COLUMN_PAD = 4, 256, 16
# kernels/finish.py names the fields of the totals, and a tile's sums have the first of them.
TILE_FIELDS, TOTAL_FIELDS = 8, 10
FLAGS = 4  # For each output, in kernels/forward.py.
PLACE_FIELDS = 6  # For each new row, in kernels/bank.py.


def divide_up(size: int, part: int) -> int:
    return (size + part - 1) // part


def padded(d: int) -> int:
    return divide_up(d, COLUMN_PAD) * COLUMN_PAD


def share_of(problem: Problem, size: int, step: int) -> range:
    """The part of `size` things that the problem's range of tiles takes, in whole steps."""
    part, parts = problem.tiles or (0, 1)
    start, stop = (divide_up(size, step) * i // parts * step for i in (part, part + 1))
    return range(start, min(stop, size))


def averages(problem: Problem) -> bool:
    return problem.mode == "class_mean" and problem.y.members > 1


def halves(problem: Problem) -> int:
    """The float16 parts of a packed number, or 0 for float64, which is not packed.

    One float16 has three bits more than a bfloat16, which is enough to centre it. But in short
    rows its rounding does not average out, and the second half costs little.
    """
    if problem.dtype == torch.float64:
        return 0
    short = max(x.d for x in problem.operands) <= 32
    return 2 if short or any(x.dtype != torch.bfloat16 for x in problem.operands) else 1


def records_size(x: Operand, halves: int) -> int:
    """In float32 numbers."""
    return x.members * (2 * divide_up(x.n, ROW_PAD) * ROW_PAD + x.n * (padded(x.d) // 2) * halves)


class ForwardGrid(NamedTuple):
    """How the forward pass of a problem that is not float64 is cut up."""

    tiling: Tiling
    strips: int
    groups: int  # Of classes.
    shares: int  # Of outputs.

    @classmethod
    def of(cls, problem: Problem, halves: int, settings: Settings) -> "ForwardGrid":
        outputs, products = problem.outputs, settings.products(halves)
        tiling = products.mean if averages(problem) else products.forward
        strips = divide_up(problem.n, tiling.rows)
        groups, shares = 1, outputs
        if averages(problem):
            # Each group computes every K again, and each share every L.
            room = max(settings.programs // (strips * (strips // 2 + 1)), 1)
            groups = min(room, max(problem.y.members // outputs, 1))
            shares = min(outputs, room // groups)
        return cls(tiling, strips, groups, shares)
