"""Opens an image within limits on its size, and reads its pixels at their full depth."""

import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from PIL import ExifTags, Image, ImageOps

from condi.data.arrays import Array
from condi.errors import InputError, reading

MAX_PIXELS, MAX_SIDE = 300_000_000, 1_000_000  # The largest photographs have 200 million pixels.
_SAMPLE_VALUES = 4096

# Pillow keeps only the high byte of 16-bit colour. Told that the bytes are in the other order, it
# keeps the low one. These are the file's layout, and the layout that gives the low bytes.
_OTHER_ORDER = {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}
_LOW_BYTES = {
    f"{bands};16{order}": f"{bands};16{other}"
    for bands in ("RGB", "RGBA", "RGBX")
    for order, other in _OTHER_ORDER.items()
} | {"LA;16B": "ARGB"}  # That puts the second byte of the four, grey's low one, in red.


@contextmanager
def opened(item: Any) -> Iterator[Image.Image]:
    """Yields a path, a PIL image or an array as a PIL image. Of a file it reads only the header.

    Any error in the block becomes an InputError that starts with the path.
    """
    name = item if isinstance(item, Path) else getattr(item, "filename", "") or "the input"
    # Pillow has a lower limit of its own, which it also applies to loading and cropping.
    limit, Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS, MAX_PIXELS
    try:
        with reading(name, "an image"):
            if isinstance(item, Path):
                with _open(item) as file:
                    yield _checked(file, name)
            else:
                image = item if isinstance(item, Image.Image) else Image.fromarray(item)
                yield _checked(image, name)
    except MemoryError:
        raise InputError(f"{name}: is too large for the memory that is free") from None
    finally:
        Image.MAX_IMAGE_PIXELS = limit


def _open(path: Path) -> Image.Image:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("error", Image.DecompressionBombWarning)
            return Image.open(path)
    except (Image.DecompressionBombWarning, Image.DecompressionBombError):
        raise _too_large(path) from None


def _checked(image: Image.Image, name: object) -> Image.Image:
    if image.width * image.height > MAX_PIXELS or max(image.size) > MAX_SIDE:
        raise _too_large(name)
    if 0 in image.size:
        raise InputError(f"{name}: has no pixels")
    return image


def _too_large(name: object) -> InputError:
    return InputError(
        f"{name}: is over the limit of {MAX_PIXELS:,} pixels, or {MAX_SIDE:,} a side; scale it down"
    )


def is_deep(image: Image.Image) -> bool:
    """Whether an image, which has not been loaded, has over 8 bits in a channel."""
    return image.mode[0] in "IF" or _has_low_bytes(image)


def _has_low_bytes(image: Any) -> bool:
    """Whether it is a file of 16-bit colour, which can be opened again for its low bytes."""
    tiles = getattr(image, "tile", None)
    return bool(tiles and image.filename and _layout(tiles[0]) in _LOW_BYTES)


def _layout(tile: Any) -> Any:
    """Pillow's "raw mode" of a part of a file."""
    if tile.codec_name == "ppm" and tile.args == ("RGB", 65535):
        return "RGB;16B"
    return tile.args[0] if isinstance(tile.args, tuple) and tile.args else tile.args


def _load_bytes(image: Any, low: bool) -> Image.Image:
    """Reads the high or the low bytes of a file of 16-bit colour, and leaves `image` as it is."""

    def changed(tile: Any) -> Any:
        layout = _LOW_BYTES[_layout(tile)] if low else _layout(tile)
        if tile.codec_name == "ppm":
            return tile._replace(codec_name="raw", args=layout)
        return tile._replace(
            args=layout if isinstance(tile.args, str) else (layout, *tile.args[1:])
        )

    file: Any
    with _open(image.filename) as file:
        file.seek(image.tell())
        file.tile = list(map(changed, file.tile))
        return _upright(file, in_place=True)


def _upright(image: Image.Image, in_place: bool) -> Image.Image:
    image.load()
    if image.getexif().get(ExifTags.Base.Orientation, 1) == 1:
        return image
    if not in_place:
        return ImageOps.exif_transpose(image)
    ImageOps.exif_transpose(image, in_place=True)
    return image


class Pixels:
    """An image that has been loaded and turned upright, from which rows are taken in strips.

    `image` is what `opened` gave for `item`. Without `any_depth`, colour is cut to 8 bits.
    """

    def __init__(self, image: Image.Image, item: Any, any_depth: bool = True) -> None:
        self._low: Image.Image | None = None
        # Pillow takes unsigned 32-bit integers for signed ones. TIFF's sample format 1 is unsigned.
        tags = getattr(image, "tag_v2", None)
        self._is_unsigned = any_depth and image.mode == "I" and tags and tags.get(339, (1,))[0] == 1
        if any_depth and _has_low_bytes(image):
            self._is_grey = _layout(image.tile[0]) == "LA;16B"  # type: ignore[attr-defined]
            self.image, self._low = _load_bytes(image, low=False), _load_bytes(image, low=True)
        else:
            self.image = _upright(image, in_place=image is not item)
        self.size, self.is_deep = self.image.size, bool(self._low) or is_deep(self.image)

    def rows(self, top: int, bottom: int) -> Image.Image:
        return self.image.crop((0, top, self.size[0], bottom))

    def values(self, top: int, bottom: int) -> tuple[Array, Image.Image | None]:
        """A deep image's rows in float64, as (height, width) or (height, width, 3), and alpha."""
        strip = self.rows(top, bottom)
        values = np.asarray(strip)
        if self._low is None:
            return (values.view(np.uint32) if self._is_unsigned else values).astype(float), None
        low = np.asarray(self._low.crop((0, top, self.size[0], bottom)))
        values = (256.0 * values + low)[..., 0 if self._is_grey else slice(3)]
        return values, strip.getchannel("A") if strip.mode == "RGBA" else None

    def sample(self) -> Array:
        """Some thousands of a deep image's finite values, from all over it."""
        (width, height), random = self.size, np.random.default_rng(0)
        # Strips spread over the image come first. They can miss the only part that has data.
        rows = max(_SAMPLE_VALUES // width, 1)
        starts = range(0, height, rows)
        for chosen in starts[:: len(starts) // 32 + 1], starts:
            found = []
            for top in chosen:
                values = self.values(top, min(top + rows, height))[0]
                values = values[np.isfinite(values)]
                count = min(_SAMPLE_VALUES // len(chosen) + 1, len(values))
                found.append(random.choice(values, count, replace=False))
            if len(sample := np.concatenate(found)):
                return sample
        raise ValueError("none of its pixels is a finite number")
