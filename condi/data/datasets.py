"""Takes batches and a held-out split from any data set that can be indexed."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.data import default_collate

from condi.data.seeds import HOLD_OUT, shuffled
from condi.settings import Settings

Data = Any  # Anything with a length, each of whose items is an input or an (input, label).
_MAX_HELD_OUT = 5000


def inputs_and_labels(batch: Any) -> tuple[Tensor, Tensor | None]:
    """Splits a batch that is a tensor, an (inputs,) or an (inputs, labels)."""
    if isinstance(batch, Tensor):
        return batch, None
    return batch[0], batch[1] if len(batch) > 1 else None


def fetch(data: Data, rows: Iterable[int]) -> tuple[Tensor, Tensor | None]:
    """Stacks the given rows into a batch of inputs, and of labels if the data has them."""
    return inputs_and_labels(default_collate([data[int(row)] for row in rows]))


def hold_out(targets: Sequence[int], settings: Settings) -> tuple[list[int], list[int]]:
    """Splits the row indices into those to train on and those that set the threshold.

    `targets` is each row's class. Every class keeps at least one row to train on.
    """
    order = shuffled(len(targets), HOLD_OUT, settings.seed)
    count = min(math.ceil(settings.holdout * len(order)), _MAX_HELD_OUT)
    candidates = np.delete(order, np.unique(np.asarray(targets)[order], return_index=True)[1])
    return np.setdiff1d(order, candidates[:count]).tolist(), sorted(candidates[:count].tolist())
