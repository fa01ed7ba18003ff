"""The errors that are the user's to mend. The command line shows them as one line."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import Any


class InputError(ValueError):
    """Bad data, settings or run folder."""


@contextmanager
def reading(source: object, what: str) -> Iterator[None]:
    """Around a library's reader, which may raise nearly anything for a damaged file."""
    try:
        yield
    except (InputError, MemoryError):
        raise
    except UnicodeDecodeError:
        raise InputError(f"{source}: is not UTF-8 text; save it as UTF-8") from None
    except Exception as error:
        cause = getattr(error, "strerror", None) or str(error).split("\n")[0].split(". ")[0]
        raise InputError(
            f"{source}: cannot be read as {what} ({cause or 'it ends early'})"
        ) from error


def import_torchvision(module: str) -> Any:
    """A module of torchvision, which is optional."""
    try:
        return import_module(f"torchvision.{module}")
    except ModuleNotFoundError:
        raise InputError("this needs torchvision: install hsic-kernels[vision]") from None
