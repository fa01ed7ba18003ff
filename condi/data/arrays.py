"""Reads NumPy's files, and checks arrays of features or images."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from condi.data.samples import Samples, label_name
from condi.errors import InputError, reading

Array = NDArray[Any]
KINDS = "images", "features"
_CHANNELS = 1, 3, 4


def chunks(array: Array) -> Iterator[Array]:
    """Yields the rows a block at a time, so that a memory-mapped array is never in memory whole."""
    step = max((1 << 22) // max(array[:1].size, 1), 1)
    return (array[start : start + step] for start in range(0, len(array), step))


class ImageArray:
    """Wraps an array (n, height, width, channels), and converts each image to uint8 when indexed.

    Its values must be from 0 to 255, or from 0 to 1.
    """

    def __init__(self, array: Array, source: str) -> None:
        self.array, self._factor = array, 1
        if array.dtype != np.uint8 and len(array):
            low, high = (f([f(chunk) for chunk in chunks(array)]) for f in (np.min, np.max))
            self._factor = 255 if high <= 1 and array.dtype.kind in "fb" else 1
            fractions = array.dtype.kind == "f" and 1 < high < 16  # Likely standardised already.
            if low < 0 or high > 255 or fractions:
                raise InputError(
                    f"{source}: pixels must be 0 to 255 or 0 to 1, got {low:g} to {high:g}"
                )

    def __len__(self) -> int:
        return len(self.array)

    def __getitem__(self, index: int) -> Array:
        image = self.array[index]
        if image.dtype != np.uint8:
            image = np.rint(image.astype(np.float32) * self._factor).astype(np.uint8)
        return np.ascontiguousarray(image[..., 0] if image.shape[2] == 1 else image)


def from_array(source: str, kind: str, array: Array, labels: Array | None = None) -> Samples:
    """Checks an array of "features" or "images" and its labels, and wraps them as Samples."""
    if array.dtype.kind not in "fiub":
        raise InputError(f"{source}: {kind} must be real numbers, got {array.dtype}")
    if kind == "features" and (array.ndim != 2 or not array.shape[1]):
        raise InputError(f"{source}: features must have shape (n, d), got {array.shape}")
    if kind == "images":
        array = _channels_last(array, source)
    if array.dtype.kind == "f" and len(array):
        largest = np.finfo(np.float32).max
        good = [(abs(chunk) <= largest).reshape(len(chunk), -1).all(1) for chunk in chunks(array)]
        if not (rows := np.concatenate(good)).all():
            raise InputError(f"{source}, row {rows.argmin()}: holds NaN or infinity")
    names = None
    if labels is not None:
        if labels.shape not in ((len(array),), (len(array), 1)):
            raise InputError(
                f"{source}: labels must have shape ({len(array)},), got {labels.shape}"
            )
        names = [label_name(label) for label in labels.ravel().tolist()]
    return Samples(source, kind, ImageArray(array, source) if kind == "images" else array, names)


def _channels_last(array: Array, source: str) -> Array:
    if 0 not in array.shape[1:]:
        if array.ndim == 3:
            return array[..., None]
        if array.ndim == 4 and array.shape[3] in _CHANNELS:
            return array
        if array.ndim == 4 and array.shape[1] in _CHANNELS:
            return array.transpose(0, 2, 3, 1)
    raise InputError(
        f"{source}: images must have shape (n, height, width), with 1, 3 or 4 channels last or "
        f"second if any, got {array.shape}"
    )


def read_npz(path: Path) -> Samples:
    with reading(path, "a .npz file"), np.load(path) as file:
        kinds = [kind for kind in KINDS if kind in file]
        if len(kinds) != 1:
            raise InputError(f'{path}: needs either "images" or "features", but has {file.files}')
        return from_array(str(path), kinds[0], file[kinds[0]], file.get("labels"))


def read_npy(path: Path) -> Samples:
    """Memory-maps a .npy file, and reads its labels from a file beside it, if there is one.

    The labels of train_images.npy are in train_labels.npy, and those of x.npy in x_labels.npy.
    """
    stem, found = re.subn("|".join(KINDS), "labels", path.stem)
    labels_path = path.with_stem(stem if found else f"{stem}_labels")
    with reading(labels_path, "a .npy file"):
        labels = np.load(labels_path) if labels_path.exists() else None
    with reading(path, "a .npy file"):
        array = np.load(path, mmap_mode="r")
        return from_array(str(path), "images" if array.ndim > 2 else "features", array, labels)
