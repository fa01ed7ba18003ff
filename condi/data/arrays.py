"""Reads the files of NumPy, torch and safetensors, and checks arrays of features or images."""

import copy
import re
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from condi.data import limits
from condi.data.samples import Samples, label_name
from condi.errors import InputError, reading

Array = NDArray[Any]
KINDS = "images", "features"
LARGEST = float(np.finfo(np.float32).max)
_CHANNELS = 1, 3, 4
# The names that a file's arrays may have, in any letter case.
_INPUT_NAMES, _LABEL_NAMES = (
    (*KINDS, "embeddings", "x", "data"),
    ("labels", "label", "y", "targets"),
)


def chunks(array: Array) -> Iterator[Array]:
    """Yields the rows a block at a time, so that a memory-mapped array is never in memory whole."""
    step = max((1 << 22) // max(array[:1].size, 1), 1)
    return (array[start : start + step] for start in range(0, len(array), step))


def _extremes(chunk: Array) -> Array:
    """The least and the greatest number of each row, or 0 where that is not finite."""
    rows = chunk.reshape(len(chunk), -1)
    return np.array([np.nan_to_num(f(rows, 1), posinf=0, neginf=0) for f in (np.min, np.max)])


class ImageArray:
    """Wraps an array (n, height, width, channels), and converts each image to uint8 when indexed.

    Its values must be from 0 to 255, or from 0 to 1.
    """

    def __init__(self, array: Array, source: str) -> None:
        self.array, self._factor = array, 1
        if array.dtype != np.uint8 and len(array):
            extremes = np.concatenate(list(map(_extremes, chunks(array))), 1)
            low, high = extremes.min(), extremes.max()
            self._factor = 255 if high <= 1 and array.dtype.kind in "fb" else 1
            fractions = array.dtype.kind == "f" and 1 < high < 16  # Likely standardised already.
            if low < 0 or high > 255 or fractions:
                raise InputError(
                    f"{source}: pixels must be 0 to 255 or 0 to 1, got {low:g} to {high:g}"
                )

    def __len__(self) -> int:
        return len(self.array)

    def take(self, rows: Sequence[int]) -> "ImageArray":
        some = copy.copy(self)
        some.array = self.array[list(rows)]
        return some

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
    faults = {}
    if array.dtype.kind == "f" and len(array):
        largest = np.float32(LARGEST)
        good = [(abs(chunk) <= largest).reshape(len(chunk), -1).all(1) for chunk in chunks(array)]
        faults = dict.fromkeys(
            np.flatnonzero(~np.concatenate(good)).tolist(), "holds NaN or infinity"
        )
    names = None
    if labels is not None:
        if labels.shape not in ((len(array),), (len(array), 1)):
            raise InputError(
                f"{source}: labels must have shape ({len(array)},), got {labels.shape}"
            )
        names = [label_name(label) for label in labels.ravel().tolist()]
    items = ImageArray(array, source) if kind == "images" else array
    return Samples(source, kind, items, names, faults=faults)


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


def to_numpy(x: Any) -> Array:
    if isinstance(x, torch.Tensor):
        x = x.detach().cpu()
        x = x.float() if x.is_floating_point() and x.itemsize < 4 else x  # NumPy lacks most.
    return np.asarray(x)


def _kind_of(array: Array) -> str:
    return "images" if array.ndim > 2 else "features"


def labels_beside(path: Path) -> Path:
    """The labels of train_images.npy are in train_labels.npy, and those of x.pt in x_labels.pt."""
    stem, found = re.subn("|".join((*KINDS, "embeddings")), "labels", path.stem)
    return path.with_stem(stem if found else f"{stem}_labels")


def _from_named(path: Path, arrays: Mapping[str, Any]) -> Samples:
    """From a file's arrays by their names. A single one may have any name."""
    inputs, labels = (
        [name for name in arrays if str(name).lower() in names]
        for names in (_INPUT_NAMES, _LABEL_NAMES)
    )
    # The names that tell the kind win over the others, and so do plain "labels".
    inputs = (
        [name for name in inputs if name in KINDS] or inputs or list(arrays)[: len(arrays) == 1]
    )
    if len(inputs) != 1 or (labels[1:] and "labels" not in labels):
        raise InputError(
            f'{path}: needs one array "features", "images" or "X", and at most one "labels" or '
            f'"y", but has {list(arrays)}'
        )
    array = to_numpy(arrays[inputs[0]])
    kind = inputs[0] if inputs[0] in KINDS else _kind_of(array)
    targets = to_numpy(arrays["labels" if labels[1:] else labels[0]]) if labels else None
    return from_array(str(path), kind, array, targets)


def _load_npy(path: Path) -> Any:
    return np.load(path, mmap_mode="r")


def _load_npz(path: Path) -> Any:
    limits.check_zip(path, limits.ARRAY_BYTES)
    return np.load(path)


def _load_torch(path: Path) -> Any:
    if zipfile.is_zipfile(path):
        limits.check_zip(path, limits.ARRAY_BYTES)
    return torch.load(path, map_location="cpu", weights_only=True)


def _load_safetensors(path: Path) -> Any:
    from safetensors.torch import load_file

    return load_file(path)


LOADERS = {
    ".npy": _load_npy,
    ".npz": _load_npz,
    ".pt": _load_torch,
    ".pth": _load_torch,
    ".safetensors": _load_safetensors,
}


def read(path: Path) -> Samples:
    """A file holds named arrays, inputs and labels as a pair, or one array with its labels beside
    it. A .npy file is memory-mapped."""
    load, what = LOADERS[path.suffix.lower()], f"a {path.suffix.lower()} file"
    with reading(path, what), ExitStack() as stack:
        if isinstance(held := load(path), np.lib.npyio.NpzFile):
            stack.enter_context(held)
        if isinstance(held, tuple | list) and len(held) == 2 and np.ndim(held[0]) > 1:
            held = {"x": held[0], "y": held[1]}
        if isinstance(held, Mapping):
            return _from_named(path, held)
        array = held if isinstance(held, np.ndarray) else to_numpy(held)
        with reading(beside := labels_beside(path), what):
            labels = to_numpy(load(beside)) if beside.exists() else None
        return from_array(str(path), _kind_of(array), array, labels)
