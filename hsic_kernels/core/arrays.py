"""NumPy arrays, which are taken wherever tensors are."""

from typing import Any, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Data: TypeAlias = Tensor | NDArray[Any]


def from_array(argument: str, x: NDArray[Any]) -> Tensor:
    """Shares the array's memory, unless a tensor cannot describe it."""
    if torch.compiler.is_compiling():
        return torch.as_tensor(x)
    if x.dtype.kind not in "biuf" or x.itemsize > 8:
        raise TypeError(f"{argument} must hold real numbers of up to 64 bits, got {x.dtype}")
    if np.ma.is_masked(x):
        raise ValueError(f"{argument} has masked entries; fill them or leave their rows out")
    odd_steps = any(step < 0 or step % x.itemsize for step in x.strides)
    if odd_steps or not (x.flags.writeable and x.dtype.isnative):
        x = np.array(x, x.dtype.newbyteorder("="), order="C")
    return torch.from_numpy(np.asarray(x))
