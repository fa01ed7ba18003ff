"""Errors that the user can correct. The command line shows each as one line."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import Any

import torch


class InputError(ValueError):
    """The ValueError for bad data, bad settings or a run folder that cannot be used.

    Its one argument is the message, which names the file or the setting, and the cause.

    Example:
        >>> import condi
        >>> try:
        ...     condi.Settings(epochs=0)
        ... except condi.InputError as error:
        ...     print(error)
        epochs must be in [1, inf), got 0
    """


def is_out_of_memory(error: BaseException) -> bool:
    """On the CPU, torch and the system say so with errors of general types."""
    if isinstance(error, MemoryError | torch.OutOfMemoryError):
        return True
    words = "can't allocate memory", "not enough memory", "bad_alloc", "cannot allocate memory"
    return isinstance(error, RuntimeError | OSError) and any(x in str(error).lower() for x in words)


@contextmanager
def reading(source: object, what: str) -> Iterator[None]:
    """Turns any error in the block into an InputError: "`source`: cannot be read as `what`".

    Use it around a library's reader, which may raise nearly anything for a damaged file.
    """
    try:
        yield
    except (InputError, MemoryError):
        raise
    except Exception as error:
        if is_out_of_memory(error):
            raise MemoryError from error
        cause = getattr(error, "strerror", None) or str(error).split("\n")[0].split(". ")[0]
        raise InputError(
            f"{source}: cannot be read as {what} ({cause or 'it ends early'})"
        ) from error


def import_optional(module: str, extra: str) -> Any:
    """Imports a module, or says which of the project's extras installs it."""
    try:
        return import_module(module)
    except ModuleNotFoundError:
        name = module.partition(".")[0]
        raise InputError(f"this needs {name}: install hsic-kernels[{extra}]") from None


def import_torchvision(module: str) -> Any:
    return import_optional(f"torchvision.{module}", "vision")
