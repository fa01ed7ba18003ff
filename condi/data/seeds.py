"""Derives random numbers from a key, so that a checkpoint need not hold a generator's state.

A key is a few integers, such as one of the streams below, the run's seed and a step's number.
"""

from functools import lru_cache

import numpy as np
import torch
from numpy.typing import NDArray

# One stream for each use of randomness. Renumbering them would change every run's results, so
# add a new one at the end.
HOLD_OUT, INLIERS, OUTLIERS, AUGMENT, DISTORT, MODEL, DROPOUT, LENGTHS = range(8)


def seed_torch(*key: int, device: torch.device | None = None) -> None:
    """Seeds torch's CPU generator from the key, and that of `device` too if it is a GPU."""
    seed = int(np.random.SeedSequence(key).generate_state(1)[0])
    torch.default_generator.manual_seed(seed)
    if device and device.type == "cuda":
        with torch.cuda.device(device):
            torch.cuda.manual_seed(seed)


@lru_cache(4)
def shuffled(size: int, *key: int) -> NDArray[np.int64]:
    """The key's permutation of range(size). The array is cached, so do not change it."""
    return np.random.default_rng(key).permutation(size)
