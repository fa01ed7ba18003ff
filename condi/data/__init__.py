"""Reads data from files, turns it into tensors, and decides which rows and classes are used.

`read` chooses one of the readers: `arrays`, `cifar`, `images` or `tables`. Each returns `Samples`,
or raises an InputError that names the file and the cause. `preprocessing` turns those into tensors.
"""

import os
import zlib
from pathlib import Path
from typing import Any

import numpy as np

from condi.data import arrays, cifar, images, tables
from condi.data.samples import Samples
from condi.data.schema import Schema
from condi.errors import InputError, reading

__all__ = ["Samples", "Schema", "files_of", "fingerprint", "read"]


def read(
    source: Any, testing: bool = False, schema: Schema | None = None, keep_faults: bool = False
) -> Samples:
    """Reads a data frame, or a file or a folder in any of the formats in docs/data.md.

    A CIFAR folder stands for its training files, or for its test file if `testing`. A row that
    cannot be used is an error, unless the caller will `keep_faults` and see to them.
    """
    if tables.is_frame(source):
        samples = tables.from_frame("the data frame", source, schema or Schema())
    elif isinstance(source, str | os.PathLike):
        samples = _read_path(Path(source), testing, schema or Schema())
    else:
        raise InputError(f"the data must be a path or a data frame, got {type(source).__name__}")
    return samples if keep_faults else samples.without_faults()


def files_of(path: Path) -> list[Path]:
    """What reading a path may open. A folder stands for all that is in it."""
    return [path, arrays.labels_beside(path)] if path.suffix.lower() in arrays.LOADERS else [path]


def _read_path(path: Path, testing: bool, schema: Schema) -> Samples:
    if not path.exists():
        raise InputError(f"{path}: there is no such file or folder")
    if path.is_dir():
        with reading(path, "a folder"):
            return _read_folder(path, testing)
    suffix = path.suffix.lower()
    if cifar.is_file(path):
        return cifar.read(path, [path])
    if suffix in arrays.LOADERS:
        return arrays.read(path)
    if suffix in images.SUFFIXES:
        return Samples(str(path), "images", [path], locations=[path.name])
    if tables.suffix(path) in tables.READERS:
        return tables.read(path, schema)
    known = ", ".join([*tables.READERS, *arrays.LOADERS])
    raise InputError(f"{path}: is of no known type: {known}, a CIFAR batch, or a folder of images")


def _read_folder(folder: Path, testing: bool) -> Samples:
    if batches := cifar.files_in(folder, testing):
        return cifar.read(folder, batches)
    found = [path for kind in arrays.KINDS if (path := folder / f"{kind}.npy").exists()]
    if len(found) > 1:
        raise InputError(f"{folder}: has both images.npy and features.npy; name one of them")
    return arrays.read(found[0]) if found else images.read_folder(folder)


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
