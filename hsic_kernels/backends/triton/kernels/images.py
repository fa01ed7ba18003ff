"""How a block of a gradient's weights lies in memory, between `weigh` and `pull`.

W is symmetric, and each tile on or above the diagonal is written twice. The first image of a block
has a row for each of the block's columns, and the second for each of its rows. A block on the
diagonal has only the first.

A weight takes 8 bytes. In float64 its lowest bit says whether its pair is near. Otherwise an image
is three planes: the high and the low float16 halves of the weights times the units of the packed
rows, and in float32 the weights of near pairs, which only tiles that have any write.

For each column of tiles, an image also has three lines, with a float64 number for each row.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from hsic_kernels.backends.triton import layout
from hsic_kernels.backends.triton.kernels import header, tiles
from hsic_kernels.backends.triton.kernels.arguments import Member
from hsic_kernels.backends.triton.kernels.pack import half_range
from hsic_kernels.backends.triton.kernels.products import units_of

# The sum of the weights that are not near, whether the tile has any that are, and the halves' unit.
SUMS, HAS_NEAR, UNITS = (tl.constexpr(line) for line in range(layout.IMAGE_LINES))
_LINES = tl.constexpr(layout.IMAGE_LINES)


class Image(NamedTuple):
    start_at: Any  # float64
    pitch: Any  # Its rows, and its columns.


@triton.jit
def image_of(images_at: tl.tensor, index: tl.tensor, side: tl.tensor, TILE: tl.constexpr) -> Image:
    """`side` counts tiles."""
    pitch = side * TILE
    return Image(images_at + index.to(tl.int64) * ((pitch + side * _LINES) * pitch), pitch)


@triton.jit
def line_at(image: Image, tile: tl.tensor, LINE: tl.constexpr) -> tl.tensor:
    return image.start_at + (image.pitch + tile * _LINES + LINE) * image.pitch


@triton.jit
def halves_at(image: Image) -> tuple[tl.tensor, tl.tensor]:
    high_at = image.start_at.to(tl.pointer_type(tl.float16))
    return high_at, high_at + image.pitch * image.pitch


@triton.jit
def _near_plane_at(image: Image) -> tl.tensor:
    return image.start_at.to(tl.pointer_type(tl.float32)) + image.pitch * image.pitch


@triton.jit
def _is_marked(w: tl.tensor) -> tl.tensor:
    return (w.to(tl.int64, bitcast=True) & 1) != 0


@triton.jit
def load_far(image: Image, places: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """In float64, the weights of the pairs that are not near."""
    w = tl.load(image.start_at + places, mask, other=0)
    return tl.where(_is_marked(w), 0, w)


@triton.jit
def load_near(image: Image, places: tl.tensor, mask: tl.tensor, S: tl.constexpr) -> tl.tensor:
    """The weights of the near pairs, of a tile that has some."""
    if S.halves > 0:
        w = tl.load(_near_plane_at(image) + places, mask, other=0)
    else:
        w = tl.load(image.start_at + places, mask, other=0)
        w = tl.where(_is_marked(w), w, 0)
    return w


@triton.jit
def _offsets(
    image: Image, down: tl.tensor, across: tl.tensor, AXIS: tl.constexpr, S: tl.constexpr
) -> tl.tensor:
    if AXIS == 1:
        places = tiles.places(down, across, image.pitch, 1, S)
    else:
        places = tiles.places(across, down, 1, image.pitch, S)
    return places


@triton.jit
def store_near(
    image: Image,
    w: tl.tensor,
    down: tl.tensor,
    across: tl.tensor,
    AXIS: tl.constexpr,
    S: tl.constexpr,
) -> None:
    """The plane in float32, for a tile that `store` writes too."""
    tl.store(_near_plane_at(image) + _offsets(image, down, across, AXIS, S), w)


@triton.jit
def store(
    image: Image,
    x: Member,
    w: tl.tensor,
    is_near: tl.tensor,
    has_near: tl.tensor,
    down: tl.tensor,
    across: tl.tensor,
    first_partner: tl.tensor,
    AXIS: tl.constexpr,
    S: tl.constexpr,
) -> None:
    """Writes a tile from row `down` and column `across` of the image on. The image's rows run
    along the tile's AXIS, where its partners are the rows of x from `first_partner` on."""
    places, rows = _offsets(image, down, across, AXIS, S), down + tl.arange(0, S.rows)
    tile, far = across // S.cols, tl.where(is_near, 0, w)
    tl.store(line_at(image, tile, SUMS) + rows, tl.sum(far, AXIS))
    tl.store(line_at(image, tile, HAS_NEAR) + rows, has_near.to(tl.float64))
    if S.halves > 0:
        partners = first_partner + tl.arange(0, S.cols)
        far *= tl.expand_dims(units_of(x, partners, header.read(x, header.POWER, S)), 1 - AXIS)
        up, unit = half_range(tl.max(tl.abs(far), AXIS))
        tl.store(line_at(image, tile, UNITS) + rows, unit)
        far *= tl.expand_dims(up, AXIS)
        high_at, low_at = halves_at(image)
        high = far.to(tl.float16)
        tl.store(high_at + places, high)
        if S.halves == 2:
            tl.store(low_at + places, (far - high.to(tl.float32)).to(tl.float16))
    else:
        bits = w.to(tl.int64, bitcast=True) & -2 | is_near.to(tl.int64)
        tl.store(image.start_at + places, bits.to(tl.float64, bitcast=True))
