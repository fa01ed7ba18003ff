"""Reads data from files, turns it into tensors, and decides which rows and classes are used.

`read` chooses one of the readers: `arrays`, `cifar`, `images` or `text`. Each returns `Samples`, or
raises an InputError that names the file and the cause. `preprocessing` turns those into tensors.
"""

import os
import zlib
from pathlib import Path

import numpy as np

from condi.data import arrays, cifar, images, text
from condi.data.samples import Samples
from condi.errors import InputError, reading

__all__ = ["Samples", "fingerprint", "read"]


def read(source: str | os.PathLike[str], testing: bool = False) -> Samples:
    """Reads a file or a folder in any of the formats in docs/data.md.

    A CIFAR folder stands for its training files, or for its test file if `testing`.
    """
    path = Path(source)
    if not path.exists():
        raise InputError(f"{path}: there is no such file or folder")
    if path.is_dir():
        with reading(path, "a folder"):
            return _read_folder(path, testing)
    suffix = path.suffix.lower()
    if cifar.is_file(path):
        return cifar.read(path, [path])
    if suffix in (".npz", ".npy"):
        return (arrays.read_npz if suffix == ".npz" else arrays.read_npy)(path)
    if suffix in images.SUFFIXES:
        return Samples(str(path), "images", [path], locations=[path.name])
    if text.suffix(path) in text.READERS:
        return text.read(path)
    known = ", ".join([".npz", ".npy", *text.READERS])
    raise InputError(f"{path}: is of no known type: {known}, a CIFAR batch, or a folder of images")


def _read_folder(folder: Path, testing: bool) -> Samples:
    if batches := cifar.files_in(folder, testing):
        return cifar.read(folder, batches)
    found = [path for kind in arrays.KINDS if (path := folder / f"{kind}.npy").exists()]
    if len(found) > 1:
        raise InputError(f"{folder}: has both images.npy and features.npy; name one of them")
    return arrays.read_npy(found[0]) if found else images.read_folder(folder)


def fingerprint(samples: Samples) -> int:
    """A checksum by which a resumed run knows its data, even if the data has moved.

    Image files count by their names and sizes, so that they need not be read.
    """
    items = samples.items.array if isinstance(samples.items, arrays.ImageArray) else samples.items
    total = zlib.crc32(ascii(samples.labels).encode())
    if isinstance(items, np.ndarray):
        for chunk in arrays.chunks(items):
            total = zlib.crc32(chunk.tobytes(), total)
        return total
    if samples.kind == "images":
        with reading(samples.source, "a folder"):
            items = samples.locations, [path.stat().st_size for path in items]
    return zlib.crc32(ascii(items).encode(), total)
