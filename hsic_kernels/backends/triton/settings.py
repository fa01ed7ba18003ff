"""Launch settings: a fixed table by architecture and size, so that nothing is tuned at run time."""

from dataclasses import dataclass, replace
from typing import NamedTuple


@dataclass(frozen=True)
class Tiling:
    """What one program holds at a time. Each kernel is compiled once for each tiling."""

    rows: int
    cols: int
    halves: int = 0  # The float16 parts of a packed number: 2, 1, or 0 on the exact route.
    depth: int = 32  # Columns in a step of the tensor cores' product of rows.
    chunk: int = 64  # Columns in a step of any other pass along rows.
    step: int = 1  # Columns in a step of direct differences.
    warps: int = 4
    stages: int = 3
    registers: int | None = None  # Unless told, the assembler may spill to fit more programs.


class Products(NamedTuple):
    """The tilings of the kernels that use tensor cores. The forward one is square."""

    forward: Tiling
    backward: Tiling


@dataclass(frozen=True)
class Settings:
    programs: int  # As many as fill the chip.
    small: tuple[Products, Products]  # For one half and for two.
    large: tuple[Products, Products]
    large_from: int = 2048  # Rows.
    pack: Tiling = Tiling(16, 16, chunk=128)
    collect: Tiling = Tiling(16, 16, chunk=256, step=8)
    exact: Tiling = Tiling(16, 16, chunk=128, step=4, warps=8, registers=255)
    square: Tiling = Tiling(32, 32, step=4, warps=8)  # On the exact route, too.
    budget: int = 64 << 20  # Bytes, for each kind of scratch.

    def products(self, n: int, halves: int) -> Products:
        return (self.large if n >= self.large_from else self.small)[halves - 1]

    def packing(self, halves: int) -> Tiling:
        return _PACKINGS.setdefault((self.pack, halves), replace(self.pack, halves=halves))


_PACKINGS: dict[tuple[Tiling, int], Tiling] = {}

_SMALL = (
    Products(Tiling(64, 64, 1, depth=64, warps=8), Tiling(64, 64, 1, depth=64, warps=8)),
    Products(Tiling(64, 64, 2, warps=8), Tiling(64, 64, 2, warps=8)),
)
_LARGE = (
    Products(Tiling(128, 128, 1, depth=64, warps=8), Tiling(128, 64, 1, depth=64, warps=8)),
    Products(Tiling(64, 64, 2), Tiling(128, 64, 2, warps=8)),
)

TABLE = {
    80: Settings(2 * 108, _SMALL, _LARGE),
    86: Settings(2 * 84, _SMALL, _LARGE),
    90: Settings(2 * 132, _SMALL, _LARGE),
}
