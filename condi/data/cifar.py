"""Reads the files of CIFAR-10 and CIFAR-100, in their Python and their binary version."""

import pickle
import re
from pathlib import Path
from typing import Any

import numpy as np

from condi.data.arrays import Array, from_array
from condi.data.samples import Samples
from condi.errors import InputError, reading

_FILE_NAMES = re.compile(r"(data_batch_\d|test_batch|train|test)(\.bin)?")
_PIXELS = 3 * 32 * 32
_NUMPY_MODULES = "numpy", "numpy.core.multiarray", "numpy._core.multiarray", "numpy._core.numeric"
_ARRAY_CONSTRUCTORS = "_reconstruct", "_frombuffer", "ndarray", "dtype"


class _ArraysOnly(pickle.Unpickler):
    """Builds only NumPy arrays. A plain unpickler would run any code that a file asks for."""

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("_codecs", "encode") or (
            module in _NUMPY_MODULES and name in _ARRAY_CONSTRUCTORS
        ):
            return super().find_class(module, name)
        raise pickle.UnpicklingError(f"it asks for {module}.{name}")


def is_file(path: Path) -> bool:
    """Whether the path is a file with one of the names that CIFAR's batches have."""
    return bool(_FILE_NAMES.fullmatch(path.name)) and path.is_file()


def files_in(folder: Path, testing: bool) -> list[Path]:
    """The folder's CIFAR test or training files. The list is empty if it is no CIFAR folder."""
    found = sorted(filter(is_file, folder.iterdir()))
    wanted = [path for path in found if path.name.startswith("test") == testing]
    if found and not wanted:
        raise InputError(f"{folder}: has no CIFAR {'test' if testing else 'training'} file")
    return wanted


def _read_batch(path: Path) -> tuple[Array, Array]:
    """Returns one file's images, (n, 3, 32, 32), and labels, (n,)."""
    with reading(path, "a CIFAR batch"):
        if path.suffix == ".bin":
            label_bytes = 1 if "batch" in path.name else 2  # CIFAR-100 has a coarse label first.
            records = np.fromfile(path, np.uint8).reshape(-1, label_bytes + _PIXELS)
            pixels, labels = records[:, label_bytes:], records[:, label_bytes - 1]
        else:
            with path.open("rb") as file:
                stored = _ArraysOnly(file, encoding="latin1").load()
            batch = {k.decode() if isinstance(k, bytes) else k: v for k, v in stored.items()}
            pixels, labels = batch["data"], batch.get("fine_labels") or batch["labels"]
        if len(pixels) != len(labels):
            raise InputError(f"{path}: has {len(pixels)} images and {len(labels)} labels")
        return pixels.reshape(len(labels), 3, 32, 32), np.asarray(labels)


def read(source: Path, files: list[Path]) -> Samples:
    pixels, labels = map(np.concatenate, zip(*map(_read_batch, files), strict=True))
    return from_array(str(source), "images", pixels, labels)
