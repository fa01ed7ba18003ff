"""The batches of a run. Each depends only on the seed and its step, so a run can resume exactly."""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.data import Dataset

from condi.data.datasets import Data, fetch, loader
from condi.data.seeds import AUGMENT, INLIERS, OUTLIERS, seed_torch, shuffled
from condi.errors import InputError
from condi.settings import Settings

Transform = Callable[[Tensor], Tensor]


class Batch(NamedTuple):
    """The part of a step's batch that one process loads."""

    inputs: Tensor  # The inliers, followed by the outliers.
    labels: Tensor  # One for each inlier, so its length tells where the outliers begin.


class Batches(Dataset[Batch | InputError]):
    """A data set whose item number i is this process's Batch for step i.

    Each epoch cuts the shuffled inliers into batches of nearly equal size, so none is tiny and no
    row is dropped. The outliers are cycled through independently of the epochs, and shuffled for
    each cycle. With one seed, every method sees the same batches of inliers.
    """

    def __init__(
        self,
        inliers: Data,
        outliers: Data | None,
        settings: Settings,
        augment: Transform | None = None,
        distort: Transform | None = None,
        rank: int = 0,
        world_size: int = 1,
    ) -> None:
        self._inliers, self._outliers, self._settings = inliers, outliers, settings
        self._augment, self._distort = augment, distort
        self._rank, self._world_size = rank, world_size
        self.steps_per_epoch = min(math.ceil(len(inliers) / settings.batch_size), len(inliers) // 2)
        fewest_rows = min(len(inliers) // max(self.steps_per_epoch, 1), settings.outlier_batch_size)
        if fewest_rows < (needed := max(self._world_size, 2)):
            raise InputError(f"a batch has {fewest_rows} row(s) to train on, and needs {needed}")

    def __len__(self) -> int:
        return self._settings.epochs * self.steps_per_epoch

    def __getitem__(self, step: int) -> Batch | InputError:
        try:
            return self._batch(step)
        except InputError as error:
            # DataLoader would put a worker's traceback in the message, so `starting_at` raises it.
            return error

    def starting_at(self, step: int, workers: int) -> Iterator[Batch]:
        """Yields the batches from `step` to the end of the run, loaded by `workers` processes."""
        for batch in loader(self, workers, batch_size=None, sampler=range(step, len(self))):
            if isinstance(batch, InputError):
                raise batch
            yield batch

    def _batch(self, step: int) -> Batch:
        seed, (epoch, index) = self._settings.seed, divmod(step, self.steps_per_epoch)
        order = shuffled(len(self._inliers), INLIERS, seed, epoch)
        start, end = (len(order) * at // self.steps_per_epoch for at in (index, index + 1))
        seed_torch(AUGMENT, seed, step, self._rank)
        inputs, labels = self._fetch_shard(self._inliers, order[start:end])
        if labels is None or labels.is_floating_point() or labels.dim() != 1:
            raise InputError("each inlier must be an (input, label), with a whole number as label")
        if self._outliers is None:
            return Batch(inputs, labels.long())
        size, total = self._settings.outlier_batch_size, len(self._outliers)
        start, end = step * size, (step + 1) * size
        rows = [
            shuffled(total, OUTLIERS, seed, cycle)[
                max(start - cycle * total, 0) : end - cycle * total
            ]
            for cycle in range(start // total, (end - 1) // total + 1)
        ]
        outliers, _ = self._fetch_shard(self._outliers, np.concatenate(rows))
        if outliers.shape[1:] != inputs.shape[1:]:
            shapes = (tuple(x.shape[1:]) for x in (outliers, inputs))
            raise InputError("an outlier has shape {}, but an inlier {}".format(*shapes))
        outliers = self._distort(outliers) if self._distort else outliers
        return Batch(torch.cat([inputs, outliers]), labels.long())

    def _fetch_shard(self, data: Data, rows: NDArray[np.int64]) -> tuple[Tensor, Tensor | None]:
        """Loads and augments this process's part of the rows."""
        inputs, labels = fetch(data, np.array_split(rows, self._world_size)[self._rank])
        return self._augment(inputs) if self._augment else inputs, labels
