"""Keeps the caller's modes of PyTorch from changing a p-value."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import wraps
from typing import ParamSpec, TypeVar

import torch

_P = ParamSpec("_P")
_T = TypeVar("_T")


def plain_arithmetic(function: Callable[_P, _T]) -> Callable[_P, _T]:
    """Runs it with no gradients and no autocast, and with new tensors on the CPU."""

    @wraps(function)
    def call(*arguments: _P.args, **options: _P.kwargs) -> _T:
        # A default device slows every operator, so it is set only in place of another.
        device = nullcontext() if torch.empty(0).is_cpu else torch.device("cpu")
        with torch.no_grad(), torch.autocast("cpu", enabled=False), device:
            return function(*arguments, **options)

    return call
