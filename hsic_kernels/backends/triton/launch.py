"""Starts kernels."""

from collections.abc import Sequence
from dataclasses import asdict
from functools import cache
from typing import Any

import triton
import triton.language as tl

from hsic_kernels.backends.triton.settings import Tiling


class _Constants:
    """A tiling whose numbers are each a tl.constexpr, as the compiler of Triton 3.6 needs them."""

    def __init__(self, tiling: Tiling) -> None:
        self._name = repr(tiling)
        vars(self).update({name: tl.constexpr(value) for name, value in asdict(tiling).items()})

    def __repr__(self) -> str:
        return self._name  # It keys the cache of compiled kernels.


@cache
def _prepared(tiling: Tiling) -> tuple[Any, dict[str, Any]]:
    options = {
        "num_warps": tiling.warps,
        "num_stages": tiling.stages,
        "maxnreg": tiling.registers,
        # By default the assembler moves loads ahead until it has to spill.
        "ptx_options": "--register-usage-level=3",
    }
    return tiling if triton.knobs.runtime.interpret else _Constants(tiling), options


def run(kernel: Any, programs: int, tiling: Tiling, *arguments: Any, warmup: bool = False) -> Any:
    """With `warmup`, it only compiles."""
    constants, options = _prepared(tiling)
    compiled = kernel.run(*arguments, constants, grid=(programs,), warmup=warmup, **options)
    # Checking on every launch that no global has changed is a large part of its time on the host.
    kernel.used_global_vals = {}
    return compiled


def run_jobs(kernel: Any, jobs: Sequence[tuple[Any, int]], tiling: Tiling, *arguments: Any) -> None:
    """Runs one or two jobs in one launch. Each comes with its number of programs."""
    (first, programs), (second, more) = (*jobs, (None, 0))[:2]
    run(kernel, programs + more, tiling, first, second, programs, *arguments)
