"""Takes batches from any data set that can be indexed."""

import sys
from collections.abc import Iterable
from typing import Any

from torch import Tensor
from torch.utils.data import DataLoader, default_collate

Data = Any  # Anything with a length, each of whose items is an input or an (input, label).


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
    """Stacks the given rows into a batch of inputs, and of labels if the data has them."""
    return inputs_and_labels(default_collate([data[int(row)] for row in rows]))
