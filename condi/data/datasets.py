"""Takes batches from any data set that can be indexed."""

import sys
from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import (
    ConcatDataset,
    DataLoader,
    Dataset,
    Subset,
    TensorDataset,
    default_collate,
)

Data = Any  # Anything with a length, each of whose items is an input or an (input, label).


class BatchedDataset(Dataset[tuple[Tensor, int]], ABC):
    @abstractmethod
    def batch(self, rows: list[int]) -> tuple[Tensor, Tensor | None]:
        """What `fetch` returns."""


def inputs_and_labels(batch: Any) -> tuple[Tensor, Tensor | None]:
    """Splits a batch that is a tensor, an (inputs,) or an (inputs, labels)."""
    if isinstance(batch, Tensor):
        return batch, None
    return batch[0], batch[1] if len(batch) > 1 else None


def loader(data: Data, workers: int, **options: Any) -> DataLoader[Any]:
    # Forked workers share memory-mapped data. Spawned ones would each be sent a copy.
    context = "fork" if workers and sys.platform == "linux" else None
    return DataLoader(data, num_workers=workers, multiprocessing_context=context, **options)


def fetch(data: Data, rows: Iterable[int]) -> tuple[Tensor, Tensor | None]:
    """Stacks the given rows into a batch of inputs, and of labels if the data has them.

    Data that lies in one array gives them all at once, unless a subclass may change its items.
    """
    chosen = list(map(int, rows))
    if type(data) is Subset:
        return fetch(data.dataset, [data.indices[row] for row in chosen])
    if type(data) is ConcatDataset and len(data.datasets) == 1:
        return fetch(data.datasets[0], chosen)
    if type(data) in (Tensor, TensorDataset):
        places = torch.from_numpy(np.array(chosen))
        return inputs_and_labels([x[places] for x in getattr(data, "tensors", [data])])
    if isinstance(data, BatchedDataset):
        return data.batch(chosen)
    return stacked(data, chosen)


def stacked(data: Data, rows: list[int]) -> tuple[Tensor, Tensor | None]:
    return inputs_and_labels(default_collate([data[row] for row in rows]))
