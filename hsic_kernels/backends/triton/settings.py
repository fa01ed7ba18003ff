"""Launch settings: a fixed table by architecture and size, so that nothing is tuned at run time.

They have not been timed on a GPU. They were chosen to compile without spilling, which
tests/compile_triton.py checks.
"""

from dataclasses import dataclass, replace
from functools import cache, partial
from typing import NamedTuple

LARGE = 2048  # Rows. Below this, a call is bound by its launches and by filling the chip.


@dataclass(frozen=True)
class Tiling:
    """What one program holds at a time. Each kernel is compiled once for each tiling."""

    rows: int
    cols: int
    halves: int = 0  # The float16 parts of a packed number: 2, 1, or 0 on the exact route.
    depth: int = 32  # Columns in a step of the tensor cores' product of rows.
    chunk: int = 64  # Columns in a step of any other pass along rows.
    step: int = 1  # Columns in a step of the exact route.
    warps: int = 4
    stages: int = 3
    registers: int | None = None  # Unless told, the assembler may spill to fit more programs.
    own_term: bool = False  # Whether a gradient's weights hold the input's own matrix too.


class Products(NamedTuple):
    """The tilings of the kernels that use tensor cores. The forward ones are square."""

    forward: Tiling
    mean: Tiling  # Forward, with a mean over classes in registers.
    backward: Tiling


@dataclass(frozen=True)
class Settings:
    programs: int  # As many as fill the chip.
    single: Products  # For one half.
    split: Products  # For two.
    together: bool  # Whether both inputs' gradients share a launch, which takes more registers.
    pack: Tiling = Tiling(16, 16, chunk=128)
    collect: Tiling = Tiling(16, 16, chunk=256, step=8, registers=255)
    exact: Tiling = Tiling(16, 16, chunk=128, step=4, warps=8, registers=255)
    square: Tiling = Tiling(32, 32, step=4, warps=8, registers=255)  # For matrices and medians.
    bank: Tiling = Tiling(1, 32, chunk=32, stages=1, registers=255)
    budget: int = 64 << 20  # Bytes, for each kind of scratch.

    def products(self, halves: int) -> Products:
        return self.split if halves == 2 else self.single


@cache
def with_halves(tiling: Tiling, halves: int) -> Tiling:
    return replace(tiling, halves=halves)


@cache
def with_own_term(tiling: Tiling) -> Tiling:
    """Choosing between two inputs takes registers that the widest tiles do not leave."""
    narrow = tiling.halves > 0 and tiling.cols > 32
    return replace(tiling, own_term=True, cols=tiling.cols // 2 if narrow else tiling.cols)


_SINGLE, _SPLIT = Tiling(64, 64, 1, depth=64), Tiling(64, 64, 2)


def _ampere(processors: int) -> tuple[Settings, Settings]:
    single = partial(Products, _SINGLE, _SINGLE)
    split = partial(Products, _SPLIT, Tiling(32, 32, 2))
    small = single(Tiling(64, 32, 1, chunk=32)), split(Tiling(64, 32, 2, chunk=32))
    large = (
        single(Tiling(128, 64, 1, chunk=32, warps=8)),
        split(Tiling(128, 64, 2, chunk=32, warps=8)),
    )
    return Settings(2 * processors, *small, True), Settings(2 * processors, *large, False)


def _hopper(processors: int) -> tuple[Settings, Settings]:
    single = partial(Products, _SINGLE, replace(_SINGLE, warps=8))
    split = partial(Products, _SPLIT, _SPLIT)
    small = single(Tiling(64, 32, 1, depth=64)), split(Tiling(64, 32, 2, chunk=32))
    large = single(Tiling(128, 64, 1, depth=64, warps=8)), split(Tiling(128, 64, 2, warps=8))
    return Settings(2 * processors, *small, True), Settings(2 * processors, *large, False)


# By compute capability: the settings below LARGE rows, and from there on.
TABLE = {80: _ampere(108), 86: _ampere(84), 90: _hopper(132)}


def look_up(capability: int, n: int) -> Settings:
    """A chip that the table does not know gets the settings that ask the least of it."""
    small, large = TABLE.get(capability, TABLE[86])
    return large if n >= LARGE else small
