"""Data sets that preprocess Samples."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from condi.data import Samples
from condi.data.datasets import BatchedDataset, stacked
from condi.data.preprocessing import Preprocessing
from condi.errors import InputError

_MAX_CACHED_BYTES = 1 << 30


class PreprocessedDataset(BatchedDataset):
    """A Dataset of (input, class index) over Samples. Without `classes`, every index is -1."""

    def __init__(
        self, samples: Samples, preprocessing: Preprocessing, classes: Sequence[str] | None = None
    ) -> None:
        self.samples, self._preprocessing = preprocessing.prepared(samples), preprocessing
        self.targets = [-1] * len(samples) if classes is None else samples.targets(classes)
        for index, cause in sorted(self.samples.faults.items()):
            self.refuse(index, cause)
        self._cache: Tensor | list[Tensor] | None = preprocessing.all_at_once(
            self.samples, self._failed
        )

    def _failed(self, index: int, error: InputError) -> None:
        """Is told of an item whose preprocessing raised this."""
        raise error

    def refuse(self, index: int, cause: str) -> None:
        """Is told of an item that cannot be used."""
        raise InputError(f"{self.samples.describe_location(index)}: {cause}")

    def cached(self) -> "PreprocessedDataset":
        """Preprocesses all images or texts now if they fit in 1 GiB, and returns the data set.

        That also finds any damaged image before training starts.
        """
        is_slow = self._cache is None and self.samples.kind != "features"
        if is_slow and len(self) * self[0][0].nbytes < _MAX_CACHED_BYTES:
            self._cache = [self[index][0] for index in range(len(self))]
        return self

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        if self._cache is None:
            return self._preprocessing(self.samples.items[index]), self.targets[index]
        return self._cache[index], self.targets[index]

    def batch(self, rows: list[int]) -> tuple[Tensor, Tensor | None]:
        if isinstance(self._cache, Tensor):
            inputs = self._cache[torch.from_numpy(np.array(rows))]
        elif self.samples.kind == "features":
            inputs = self._preprocessing(self.samples.items[rows])
        else:
            return stacked(self, rows)
        return inputs, torch.from_numpy(np.array([self.targets[row] for row in rows], np.int64))


class TolerantDataset(PreprocessedDataset):
    """Notes the items that cannot be used in `faults`, and gives a usable one in their place."""

    def __init__(self, samples: Samples, preprocessing: Preprocessing) -> None:
        self.faults: dict[int, str] = {}
        super().__init__(samples, preprocessing)
        usable = (x for x in map(self._usable, range(len(self))) if x is not None)
        self._stand_in = next(usable, None)

    def refuse(self, index: int, cause: str) -> None:
        self.faults.setdefault(index, cause)

    def _failed(self, index: int, error: InputError) -> None:
        self.refuse(index, str(error).removeprefix(f"{self.samples.items[index]}: "))

    def _usable(self, index: int) -> Tensor | None:
        try:
            return None if index in self.faults else super().__getitem__(index)[0]
        except InputError as error:
            self._failed(index, error)
            return None

    def __getitem__(self, index: int) -> tuple[Any, int]:
        x = self._usable(index)
        return self._stand_in if x is None else x, -1

    def batch(self, rows: list[int]) -> tuple[Tensor, Tensor | None]:
        return super().batch(rows) if self.faults.keys().isdisjoint(rows) else stacked(self, rows)
