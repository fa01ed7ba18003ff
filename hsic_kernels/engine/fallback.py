"""Goes on with the next back end when one that "auto" chose fails in the middle of a call.

Blocks, sums and workspaces of different back ends do not mix, so the whole call is made again.
"""

from collections.abc import Callable, Hashable
from functools import wraps
from typing import Any, ParamSpec, TypeVar

import torch

from hsic_kernels.backends import BACKENDS, trust
from hsic_kernels.backends.base import Backend

_P = ParamSpec("_P")
_T = TypeVar("_T")
# The plans of engine/plan.py. They are here because each holds on to its back end.
CACHE: dict[Hashable, Any] = {}


class BackendRetired(RuntimeError):
    """The call can be made again, and "auto" will give it to another back end."""


def retire(asked: str, backend: Backend, device: torch.device, error: Exception) -> bool:
    """Retires a back end that has raised `error`, if another can take its place."""
    name = next((name for name in trust.CHECKED if BACKENDS[name] is backend), None)
    if asked != "auto" or name is None or isinstance(error, trust.DEVICE_ERRORS):
        return False
    try:
        trust.retire(name, backend, device, error)
    finally:  # The user may have made warnings errors.
        CACHE.clear()
    return True


def retrying(function: Callable[_P, _T]) -> Callable[_P, _T]:
    """Each new try has one back end fewer, and the last one is never retired."""

    @wraps(function)
    def call(*arguments: _P.args, **options: _P.kwargs) -> _T:
        for _ in trust.CHECKED:
            try:
                return function(*arguments, **options)
            except BackendRetired:
                pass
        return function(*arguments, **options)

    return call
