"""Finds the images in a folder, and decodes them."""

import os
import warnings
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from condi.data.samples import Samples, label_name
from condi.errors import InputError, reading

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


def decode(item: Any) -> Image.Image:
    """Turns a path, a PIL image or a uint8 array into an RGB image, with white for transparency.

    An image from a path is also turned upright, by its EXIF orientation.
    """
    if isinstance(item, Path):
        with reading(item, "an image"), Image.open(item) as file:
            return decode(ImageOps.exif_transpose(file))
    image = item if isinstance(item, Image.Image) else Image.fromarray(item)
    if image.mode.startswith("I"):  # 16 bits, which convert() would cut off at 255.
        image = Image.fromarray(np.rint(np.asarray(image).clip(0, 65535) / 257).astype(np.uint8))
    if image.mode == "F":
        raise ValueError("its pixels are floating-point numbers")
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")
