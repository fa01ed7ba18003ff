"""Splits the inliers into those to train on and those that set the threshold.

The threshold keeps its word only if the held-out rows are as new to the model as later inliers will
be. So copies of a row stay together, and a rare class gets enough of its own rows held out.
"""

import hashlib
import math
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from condi.data.arrays import Array, to_numpy
from condi.data.datasets import Data, fetch, inputs_and_labels, loader
from condi.data.samples import Samples
from condi.data.seeds import HOLD_OUT, seed_torch, shuffled
from condi.errors import reading
from condi.settings import Settings

_MAX_HELD_OUT = 5000
ENOUGH = 19  # Held-out rows of a rare class, but at most a third of it.


class Split(NamedTuple):
    training: list[int]
    held_out: list[int]


def _digest(item: Any) -> bytes:
    if isinstance(item, Path):  # Its size and its end tell an image file from any other.
        with reading(item, "an image"), item.open("rb") as file:
            size = file.seek(0, 2)
            file.seek(max(size - (1 << 16), 0))
            content = file.read() + str(size).encode()
    elif isinstance(item, str):
        content = " ".join(item.casefold().split()).encode(errors="replace")
    else:
        content = to_numpy(item).tobytes()
    return hashlib.sha1(content, usedforsecurity=False).digest()


def first_copies(items: Iterable[Any]) -> Array:
    """For each item, the index of the first one that is equal to it."""
    seen: dict[bytes, int] = {}
    return np.array([seen.setdefault(_digest(item), i) for i, item in enumerate(items)])


def heeds_copies(settings: Settings) -> bool:
    return bool(settings.holdout) and not settings.plain_holdout


def of_samples(inliers: Samples, settings: Settings) -> Split:
    items = map(inliers.items.__getitem__, range(len(inliers)))
    labels = [label or "" for label in inliers.labels or [""] * len(inliers)]
    return split(labels, first_copies(items) if heeds_copies(settings) else None, settings)


def of_dataset(inliers: Data, settings: Settings, workers: int) -> Split:
    """It reads every row once for the copies and the classes, unless rows change at random."""
    targets = getattr(inliers, "targets", ())  # torchvision's data sets have these.
    labels: list[str] = []

    def inputs() -> Iterator[torch.Tensor]:
        for batch, some in map(inputs_and_labels, loader(inliers, workers, batch_size=256)):
            labels.extend([""] * len(batch) if some is None else map(str, to_numpy(some).tolist()))
            yield from batch

    with torch.random.fork_rng([]):
        seed_torch(HOLD_OUT, settings.seed)
        some = range(min(len(inliers), 8))
        if heeds_copies(settings) and torch.equal(fetch(inliers, some)[0], fetch(inliers, some)[0]):
            first = first_copies(inputs())
            return split(labels, first, settings)
    return split(targets if len(targets) == len(inliers) else [0] * len(inliers), None, settings)


def split(targets: Sequence[Any], first: Array | None, settings: Settings) -> Split:
    """`targets` is each row's class, and `first` its `first_copies`, if they are heeded.

    Every class keeps at least one row to train on. Of a held-out row's copies only one is used, as
    the others would say nothing new.
    """
    classes, rows = np.unique(targets, return_inverse=True)[1], np.arange(len(targets))
    first = rows if first is None else first
    # A value that is this common is no copy. New inliers will have it too.
    first = np.where(np.bincount(first)[first] > max(len(rows) / 100, 10), rows, first)
    order = shuffled(len(rows), HOLD_OUT, settings.seed)
    kept = first[order[np.unique(classes[order], return_index=True)[1]]]
    candidates = order[(first[order] == order) & ~np.isin(order, kept)]
    sizes = np.bincount(classes[first == rows], minlength=classes.max() + 1)
    held_out = candidates[: min(math.ceil(settings.holdout * sizes.sum()), _MAX_HELD_OUT)]
    if heeds_copies(settings):
        for rare in np.flatnonzero(is_rare(sizes)):
            more = candidates[classes[candidates] == rare][: min(ENOUGH, sizes[rare] // 3)]
            held_out = np.union1d(held_out, more)
    return Split(rows[~np.isin(first, held_out)].tolist(), sorted(held_out.tolist()))


def is_rare(sizes: Array) -> Array:
    """Which classes, given their numbers of rows, are under a third as large as a random row's."""
    return np.asarray(3 * sizes < (sizes**2).sum() / sizes.sum())
