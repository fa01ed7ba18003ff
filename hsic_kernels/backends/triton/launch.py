"""Starts kernels."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from hsic_kernels.backends.triton.settings import Tiling

_INTERPRETER = threading.Lock()  # It has one global state.


@contextmanager
def on(device: torch.device) -> Iterator[None]:
    """Triton launches on the current stream of the current device, wherever the tensors are."""
    if device.type == "cuda":
        with torch.cuda.device(device):
            yield
    else:
        with _INTERPRETER, np.errstate(all="ignore"):
            yield


def run(kernel: Any, programs: int, tiling: Tiling, *arguments: Any) -> None:
    kernel[(programs,)](*arguments, tiling, **tiling.options)


def run_jobs(kernel: Any, jobs: Sequence[tuple[Any, int]], tiling: Tiling, *arguments: Any) -> None:
    """Runs one or two jobs in one launch. Each comes with its number of programs."""
    (first, programs), (second, more) = (*jobs, (None, 0))[:2]
    run(kernel, programs + more, tiling, first, second, programs, *arguments)
