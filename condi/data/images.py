"""Finds the images in a folder, and decodes them."""

import os
import warnings
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from condi.data import levels, pixels
from condi.data.samples import Samples, label_name
from condi.errors import InputError

SUFFIXES = {
    ".avif",
    ".bmp",
    ".gif",
    ".jfif",
    ".jpeg",
    ".jpg",
    ".pgm",
    ".png",
    ".ppm",
    ".tif",
    ".tiff",
    ".webp",
}
_SYSTEM_FILES = {"__macosx", "desktop.ini", "thumbs.db"}
_STRIP_PIXELS = 1 << 20  # A larger image is converted and scaled in strips of this size.
_INTO_RANGE = 3 * levels.from_range(np.arange(256.0), (0, 255)).tolist()


def _is_visible(name: str) -> bool:
    return not name.startswith(".") and name.lower() not in _SYSTEM_FILES


def _raise_input_error(error: OSError) -> None:
    raise InputError(f"{error.filename}: {error.strerror}")


def read_folder(folder: Path) -> Samples:
    """Lists the images in a folder, at any depth, without decoding them.

    An image's label is the name of the first subfolder on its path.
    """
    names: list[Path] = []
    for parent, folders, files in os.walk(folder, onerror=_raise_input_error, followlinks=True):
        if Path(parent).is_symlink() and Path(parent).parent.resolve().is_relative_to(
            Path(parent).resolve()
        ):
            raise InputError(f"{parent}: links back to a folder above it")
        folders[:] = filter(_is_visible, folders)
        names += (Path(parent, name).relative_to(folder) for name in files if _is_visible(name))
    others = sorted(name for name in names if name.suffix.lower() not in SUFFIXES)
    names = sorted(set(names) - set(others))
    if not names:
        raise InputError(
            f"{folder}: holds no images"
            + (f"; for {others[0]}, name the file itself" if others else "")
        )
    if others:
        message = f"{folder}: left out {len(others)} file(s) of no image type, such as {others[0]}"
        warnings.warn(message, stacklevel=2)
    labels = [label_name(x.parts[0]) if x.parts[1:] else None for x in names]
    paths, locations = [folder / name for name in names], [name.as_posix() for name in names]
    return Samples(str(folder), "images", paths, labels if any(labels) else None, locations)


def usual_range(items: Iterable[Any]) -> levels.Range | None:
    """The range of the values in images of more than 8 bits, or None if most have only 8."""
    found, count = [], 0
    for item in items:
        count += 1
        with pixels.opened(item) as image:
            if pixels.is_deep(image):
                found.append(pixels.Pixels(image, item).sample())
    return levels.usual_range(np.concatenate(found)) if 2 * len(found) >= count else None


def short_side(item: Any) -> int:
    with pixels.opened(item) as image:
        return min(image.size)


def decode(
    item: Any, side: int | None = None, usual: levels.Range | None = None, any_depth: bool = True
) -> Image.Image:
    """Turns a path, a PIL image or a uint8 array into an upright RGB image, white if transparent.

    With `side`, it is the middle square, scaled to that. `usual` is the inliers' `usual_range`.
    Without `any_depth`, 16 bits are divided by 257 and floats are refused, as in runs of format 1.
    """
    with pixels.opened(item) as image:
        if any_depth and side and image is not item and image.width * image.height > 1 << 24:
            image.draft(None, (8 * side, 8 * side))  # JPEG can be decoded at a smaller size.
        source = pixels.Pixels(image, item, any_depth)
        convert, (width, height) = _converter(source, usual, any_depth), source.size
        if side is None:
            return convert(0, height)
        step = max(_STRIP_PIXELS // width, 1)
        strips = ((top, convert(top, min(top + step, height))) for top in range(0, height, step))
        # Scaling strip by strip can round otherwise than format 1 did.
        if any_depth and height > step:
            return _square_of_strips(strips, width, height, side)
        whole = Image.new("RGB", source.size)
        for top, strip in strips:
            whole.paste(strip, (0, top))
        return ImageOps.fit(whole, (side, side), Image.Resampling.BILINEAR)


def _square_of_strips(
    strips: Iterable[tuple[int, Image.Image]], width: int, height: int, side: int
) -> Image.Image:
    """Scales an image's middle square, given each strip with its top row, one at a time."""
    narrow, short = Image.new("RGB", (side, height)), min(width, height)
    for top, strip in strips:
        box = (width - short) / 2, 0, (width + short) / 2, strip.height
        narrow.paste(strip.resize((side, strip.height), Image.Resampling.BILINEAR, box), (0, top))
    middle = 0, (height - short) / 2, side, (height + short) / 2
    return narrow.resize((side, side), Image.Resampling.BILINEAR, middle)


def _converter(
    source: pixels.Pixels, usual: levels.Range | None, any_depth: bool
) -> Callable[[int, int], Image.Image]:
    """Returns a function that gives the image's rows from `top` to `bottom` in 8-bit RGB."""
    if not any_depth and source.image.mode == "F":
        raise ValueError("its pixels are floating-point numbers")
    to_levels = partial(levels.from_scale, white=65535)
    if any_depth and source.is_deep:
        sample = source.sample()  # It also refuses an image without one finite pixel.
        to_levels = partial(levels.from_range, usual=usual) if usual else levels.guess(sample)

    def convert(top: int, bottom: int) -> Image.Image:
        if not source.is_deep:
            image = _on_white(source.rows(top, bottom))
            # Black and white in 8 bits stand for the two ends of the inliers' range.
            return image if usual is None else image.point(_INTO_RANGE)
        values, alpha = source.values(top, bottom)
        image = Image.fromarray(to_levels(values))
        if alpha:
            image.putalpha(alpha)
        return _on_white(image)

    return convert


def _on_white(image: Image.Image) -> Image.Image:
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")
