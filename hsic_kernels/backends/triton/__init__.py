"""The Triton back end for NVIDIA GPUs. Triton itself is imported on the first call."""

import os
import warnings
from collections.abc import Callable
from functools import cache
from importlib import import_module, metadata
from typing import Any

import torch
from torch import Tensor

from hsic_kernels.backends.base import Backend, Program
from hsic_kernels.backends.torch.covariance import covariance_program
from hsic_kernels.backends.triton.layout import WIDEST, halves
from hsic_kernels.backends.triton.settings import Settings, look_up
from hsic_kernels.core import accuracy
from hsic_kernels.core.fixed_point import Bank
from hsic_kernels.core.spec import Inputs, Problem

_OLDEST = (3, 5)


@cache
def _host(name: str) -> Any:
    """A module of this folder that imports Triton."""
    return import_module(f"{__name__}.{name}")


def _capability(device: torch.device) -> int:
    if device.type != "cuda":
        return 90  # The interpreter stands in for an H100.
    card = torch.cuda.get_device_properties(device)
    return int(10 * card.major + card.minor)


def _probe(capability: int) -> str | None:
    """What Triton lacks here, found by trying."""
    lack = "it does not import"
    try:
        probe = _host("probe")
        lack = "it cannot build its driver, which takes a C compiler, Python.h and libcuda"
        probe.build_driver()
        lack = f"it cannot compile for compute capability {capability / 10}; try a newer Triton"
        probe.assemble(capability)
    except Exception as error:
        return f"{lack} ({type(error).__name__}: {str(error).strip()[:500]})"
    return None


class TritonBackend(Backend):
    """`choose` gives the settings for a compute capability and a number of rows."""

    needs_adjacent_columns = True
    widest = WIDEST
    advice = (
        " If Triton's own assembler is at fault, set TRITON_PTXAS_PATH to a newer CUDA's ptxas."
    )

    def __init__(self, choose: Callable[[int, int], Settings] = look_up) -> None:
        self._choose = choose
        self._interpreted = os.environ.get("TRITON_INTERPRET") == "1"
        self._missing: str | None = None
        self._probed: dict[int, str | None] = {}  # By compute capability.
        try:
            self._version = metadata.version("triton")
        except metadata.PackageNotFoundError:
            self._missing = "Triton is not installed"
        else:
            if tuple(map(int, self._version.split(".")[:2])) < _OLDEST:
                self._missing = f"it needs Triton 3.5 or later, and this is {self._version}"

    def obstacle(self, device: torch.device) -> str | None:
        if device.type == "cpu" and self._interpreted:
            return self._missing
        if device.type != "cuda" or torch.version.hip:
            return f"it runs on NVIDIA GPUs, and the input is on {device}"
        if (capability := _capability(device)) < 80:
            return f"it needs compute capability 8.0 or later, and {device} has {capability / 10}"
        if self._missing or self._interpreted:
            return self._missing
        if capability not in self._probed:
            self._probed[capability] = lack = _probe(capability)
            if lack:
                warnings.warn(f"hsic_kernels cannot use Triton: {lack}", RuntimeWarning, 1)
        return self._probed[capability]

    def risk(self, device: torch.device) -> str | None:
        if device.type != "cuda" or torch.version.hip:
            return None
        # These cards multiply in tensor memory. There, loops of chained products like ours are
        # reported to be miscompiled or to race, with every release (triton-lang/triton issues 9871,
        # 10590, 10821 and 10993). A small known answer would not show a race.
        if (capability := _capability(device)) // 10 in (10, 11):
            return f"Triton is reported to miscompile for compute capability {capability / 10}"
        return None

    def is_emulated(self) -> bool:
        return self._interpreted

    def describe(self) -> str:
        return f"Triton {self._version}" + (", interpreted" if self._interpreted else "")

    def needs_one_type(self, mode: str) -> bool:
        return mode == "cka"  # Its backward kernels choose between x and y as they run.

    def limits(self, problem: Problem) -> accuracy.Limits:
        return accuracy.FLOAT16 if halves(problem) == 1 else accuracy.FLOAT32

    def settings(self, device: torch.device, n: int) -> Settings:
        return self._choose(_capability(device), n)

    def compile(self, problem: Problem) -> Program:
        if problem.algorithm == "covariances":
            return covariance_program(problem)
        if (d := max(x.d for x in problem.operands)) > WIDEST:
            raise ValueError(
                f"the triton back end takes up to {WIDEST} columns, got {d}; pass backend='auto'"
            )
        settings = self.settings(problem.device, problem.n)
        program: Program = _host("program").TritonProgram(problem, settings)
        return program

    def gram_block(
        self, problem: Problem, inputs: Inputs, rows: slice, cols: slice, block: Tensor
    ) -> None:
        settings = self.settings(problem.device, problem.n)
        _host("program").write_block(problem, inputs, rows.start, cols.start, block, settings)

    def bank_rebuild(self, bank: Bank) -> None:
        _host("bank").rebuild(bank, self._bank_settings(bank))

    def bank_enqueue(self, bank: Bank, cursor: Tensor, rows: Tensor, labels: Tensor) -> None:
        _host("bank").enqueue(bank, cursor, rows, labels, self._bank_settings(bank))

    def bank_mean(self, bank: Bank, matrix: Tensor) -> None:
        _host("bank").mean(bank, matrix, self._bank_settings(bank))

    def _bank_settings(self, bank: Bank) -> Settings:
        return self.settings(bank.queue.device, bank.queue.shape[1])
