"""Finds and loads the compiled libraries, or says why they are missing."""

import ctypes
import os
from functools import cache
from importlib import import_module
from importlib.machinery import PathFinder
from pathlib import Path
from types import ModuleType

import torch  # noqa: F401  Loaded first, so that the libraries share its OpenMP threads.

_PACKAGE = Path(__file__).resolve().parents[2]


def instruction_sets() -> list[str]:
    """Those that were built and that this processor runs, best first. Raises ImportError."""
    # Only the portable library is safe to load before the processor has been asked.
    supported = load("portable").instruction_sets()
    return [name for name in supported if is_built(name)]


def is_built(instruction_set: str) -> bool:
    # In this very folder: an editable install would lend another checkout's library.
    return PathFinder.find_spec(f"_cpu_{instruction_set}", [str(_PACKAGE)]) is not None


def load(instruction_set: str) -> ModuleType:
    if not is_built(instruction_set):
        raise ImportError(why_missing())
    library = _import(f"_cpu_{instruction_set}")
    if instruction_set == "portable":  # It is always the first to be loaded.
        _end_threads_before_fork(str(library.__file__))
    return library


@cache
def _end_threads_before_fork(path: str) -> None:
    """A forked child has none of its parent's threads, and GNU OpenMP would wait for them for good,
    in these kernels and in torch's alike. Ended first, they start again when needed."""
    pause = getattr(ctypes.CDLL(path), "omp_pause_resource_all", None)
    if pause is not None and hasattr(os, "register_at_fork"):
        os.register_at_fork(before=lambda: pause(1))  # omp_pause_soft


def _import(name: str) -> ModuleType:
    try:
        return import_module(f"hsic_kernels.{name}")
    except ImportError as error:
        raise ImportError(f"its native library does not load ({error}). Install it again") from None


def why_missing() -> str:
    note = _PACKAGE / "_build_error.txt"
    if note.exists():
        return (
            f"the C++ compiler failed during installation ({note.read_text(encoding='utf-8')}). "
            "Install g++ or clang++, then install hsic-kernels again with --no-cache-dir"
        )
    if (_PACKAGE.parent / "csrc").is_dir():
        return (
            f"it was imported from the source folder {_PACKAGE.parent}, which has no native "
            "library. Run `pip install -e .` there, or start Python in another folder"
        )
    return f"{_PACKAGE} has no native library. Install hsic-kernels again"


def load_cuda() -> ModuleType:
    """It needs no driver until it is called. Raises ImportError."""
    if PathFinder.find_spec("_cuda", [str(_PACKAGE)]) is not None:
        return _import("_cuda")
    note = _PACKAGE / "_cuda_absent.txt"
    if not note.exists():
        raise ImportError(why_missing())
    raise ImportError(
        f"it was left out during installation, because {note.read_text(encoding='utf-8')}. "
        "Remedy that, then install hsic-kernels again with --no-cache-dir"
    )
