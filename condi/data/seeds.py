"""Random numbers as a function of a key, such as a stream, the run's seed and a step's number."""

from functools import lru_cache

import numpy as np
import torch
from numpy.typing import NDArray

# The streams. Their order fixes every run's numbers, so a new one goes last.
HOLD_OUT, INLIERS, OUTLIERS, AUGMENT, DISTORT, MODEL, DROPOUT = range(7)


def seed_torch(*key: int, device: torch.device | None = None) -> None:
    seed = int(np.random.SeedSequence(key).generate_state(1)[0])
    torch.default_generator.manual_seed(seed)
    if device and device.type == "cuda":
        torch.cuda.manual_seed(seed)


@lru_cache(4)
def shuffled(size: int, *key: int) -> NDArray[np.int64]:
    return np.random.default_rng(key).permutation(size)
