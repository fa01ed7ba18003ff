"""Launch settings: a fixed table by architecture and size, so that nothing is tuned at run time.

They have not been timed on a GPU. They were chosen to compile without spilling, which
tests/compile_triton.py checks.
"""

from dataclasses import dataclass, replace
from functools import cache
from typing import NamedTuple

LARGE = 2048  # Rows. Below this, a call is bound by its launches and by filling the chip.


@dataclass(frozen=True)
class Tiling:
    """What one program holds at a time. Each kernel is compiled once for each tiling."""

    rows: int
    cols: int
    halves: int = 0  # The float16 parts of a packed number: 2, 1, or 0 for float64.
    depth: int = 32  # Columns in a step of a product of rows.
    chunk: int = 64  # Columns in a step of any other pass along rows.
    step: int = 1  # Partial sums that are added at once.
    pairs: int = 16  # Near pairs that are measured at once.
    tile: int = 0  # In the backward product, the side of the tiles of weights.
    warps: int = 4
    stages: int = 3
    registers: int | None = None  # Unless told, the assembler may spill to fit more programs.
    own_term: bool = False  # Whether a gradient's weights hold the input's own matrix too.
    writes_matrix: bool = False  # Whether those weights are the gradient of a precomputed matrix.
    reads_matrices: bool = False  # Whether an input may be one.
    # kinds.py describes mixtures. Each has an item in the next four, as in functions.BuiltIn, and
    # MOST_SCALES factors.
    mixtures: int = 0
    functions: tuple[int, ...] = ()
    halfway: tuple[float, ...] = ()
    harmless: tuple[float, ...] = ()
    scales: tuple[int, ...] = ()
    factors: tuple[float, ...] = ()


class Products(NamedTuple):
    """The tilings of the kernels that multiply matrices, for one number of halves."""

    forward: Tiling
    mean: Tiling  # Forward, with a mean over classes in registers.
    weights: Tiling  # Of the gradient.
    backward: Tiling  # Weights times rows: `cols` weights a step, for `chunk` columns.


@dataclass(frozen=True)
class Settings:
    programs: int  # As many as fill the chip.
    single: Products  # For one half.
    split: Products  # For two.
    exact: Products  # For float64.
    together: bool  # Whether both inputs' gradients share their launches.
    pack: Tiling = Tiling(16, 16, chunk=128)
    collect: Tiling = Tiling(16, 16, chunk=256, step=8, registers=255)
    square: Tiling = Tiling(32, 32, warps=8, registers=255)  # For whole matrices.
    ties: Tiling = Tiling(16, 256, chunk=128, warps=8, registers=255)
    bank: Tiling = Tiling(1, 32, chunk=32, stages=1, registers=255)
    budget: int = (
        64 << 20
    )  # Bytes, for each kind of scratch. Pairs get twice, and weights four times that.
    narrowest_slice: int = 512  # Columns.
    # Stored pairs take 8 bytes each and a launch, so they are stored for the backward pass's sake
    # only from so many columns on, and from so many multiply-adds.
    stored_from: tuple[int, int] = 128, 1 << 27

    def __post_init__(self) -> None:
        squares = [t for each in (self.single, self.split, self.exact) for t in each[:3]]
        if any(not t.rows == t.cols == self.side for t in squares):
            raise ValueError("all tilings but `backward` must be squares of one size")

    @property
    def side(self) -> int:
        """Of a tile of pairs. One kernel reads the tiles that another stored."""
        return self.exact.forward.rows

    def products(self, halves: int) -> Products:
        return (self.exact, self.single, self.split)[halves]


@cache
def with_halves(tiling: Tiling, halves: int) -> Tiling:
    return replace(tiling, halves=halves)


@cache
def for_gradient(tiling: Tiling, own_term: bool, writes_matrix: bool) -> Tiling:
    return replace(tiling, own_term=own_term, writes_matrix=writes_matrix)


@cache
def with_tile(tiling: Tiling, tile: int) -> Tiling:
    return replace(tiling, tile=tile)


_SINGLE = Tiling(64, 64, 1, depth=64, registers=255)
_SPLIT = Tiling(64, 64, 2, registers=255)
_EXACT = Tiling(64, 64, depth=16, warps=8, registers=255)


def _sizes(processors: int, consumer: bool = False) -> tuple[Settings, Settings]:
    # A consumer chip has less shared memory, and no tensor cores for float64 to load ahead for.
    stages, exact = (2, replace(_EXACT, stages=1)) if consumer else (3, _EXACT)
    in_float64 = Products(exact, exact, exact, replace(exact, cols=16))

    def settings(together: bool, rows: int, warps: int) -> Settings:
        single, split = (
            Products(tiling, tiling, tiling, replace(tiling, rows=rows, warps=warps, stages=stages))
            for tiling in (_SINGLE, _SPLIT)
        )
        return Settings(2 * processors, single, split, in_float64, together)

    return settings(True, 64, 4), settings(False, 128, 8)


# By compute capability: the settings below LARGE rows, and from there on.
TABLE = {80: _sizes(108), 86: _sizes(84, consumer=True), 90: _sizes(132)}


def look_up(capability: int, n: int) -> Settings:
    """A chip that the table does not know gets the settings that ask the least of it."""
    small, large = TABLE.get(capability, TABLE[86])
    return large if n >= LARGE else small
