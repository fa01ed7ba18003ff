"""Work whose speed is the machine's limit, and PyTorch's own matrix product beside it."""

import ctypes
import os
import shlex
import subprocess
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch


class Work(NamedTuple):
    run: Callable[[], object]
    operations: float


def multiply_adds(folder: Path, avx2: bool = False) -> Work:
    """peak.cpp in float32 on torch's threads. It is built in `folder`, for this very processor.

    With `avx2`, it is built as for a processor that has nothing wider.
    """
    source, library = Path(__file__).with_suffix(".cpp"), folder / "peak.so"
    flags = "-std=c++17", "-O3", "-march=native", "-ffp-contract=fast", "-shared", "-fPIC"
    openmp = ["-fopenmp"] * (torch.get_num_threads() > 1)
    command = *shlex.split(os.environ.get("CXX", "c++")), *flags, *openmp, *["-mno-avx512f"] * avx2
    subprocess.run([*command, source, "-o", library], check=True)
    function = ctypes.CDLL(str(library)).multiply_add
    function.restype = ctypes.c_double

    def run() -> float:
        threads, total = torch.get_num_threads(), ctypes.c_float()
        return function(1_000_000 // threads, threads, ctypes.c_float(0.7), ctypes.byref(total))

    return Work(run, run())


def matrix_product(device: torch.device) -> Work:
    """On a GPU this is without tensor cores, as is PyTorch's default and so the baselines'."""
    side = 8192 if device.type == "cuda" else 1024
    a, b, out = torch.randn(3, side, side, device=device)
    return Work(partial(torch.mm, a, b, out=out), 2 * side**3)
