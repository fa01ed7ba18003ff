"""Tries what Triton needs of this machine, without launching anything."""

import io
from contextlib import redirect_stdout

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource


def _nothing() -> None:
    pass


def build_driver() -> None:
    """Triton builds its driver's module with a C compiler and Python.h, and links it to libcuda."""
    triton.runtime.driver.active.get_current_target()


def assemble(capability: int) -> None:
    """An empty kernel shows whether Triton's ptxas knows the card."""
    source = ASTSource(triton.JITFunction(_nothing), {})
    with redirect_stdout(io.StringIO()):  # If ptxas fails, Triton prints the whole PTX.
        triton.compile(source, target=GPUTarget("cuda", capability, 32))
