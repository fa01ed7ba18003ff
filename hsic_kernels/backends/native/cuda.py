"""The CUDA C++ back end for NVIDIA GPUs. The kernels are in csrc/cuda.

Each native call queues a whole pass. Its scratch goes back to torch's allocator as soon as the work
is queued, which is safe because the allocator hands it only to later work on the same stream.
"""

import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from hsic_kernels.backends import base, gpu
from hsic_kernels.backends.base import Backend, Gradients, Program
from hsic_kernels.backends.native import loader, pointers
from hsic_kernels.backends.native.pointers import bank_arguments, input_arguments
from hsic_kernels.backends.torch.covariance import covariance_program
from hsic_kernels.core.fixed_point import Bank
from hsic_kernels.core.spec import Inputs, Problem


@functools.cache
def _refusal(library: ModuleType, index: int) -> str | None:
    """Why the library cannot use a GPU. The index -1 is the current one."""
    try:
        with torch.cuda.device(index):
            library.probe()
    except RuntimeError as error:
        return (
            f"{error}. It needs a driver for CUDA {library.runtime_version() // 1000}, and a GPU "
            "that it was built for (see TORCH_CUDA_ARCH_LIST)"
        )
    return None


class CudaProgram(Program):
    def __init__(self, problem: Problem, backend: "CudaBackend") -> None:
        super().__init__(problem)
        self._library, self._index = backend.library, backend.index_of(problem.device)
        self._program, self.workspace_bytes, *self.scratch_bytes = backend.library.compile(
            pointers.problem_arguments(problem), backend.resources
        )

    def forward(self, inputs: Inputs, output: Tensor, workspace: Tensor) -> None:
        scratch = base.allocate(output, self.scratch_bytes[:1], torch.uint8)
        gpu.on_stream(
            *(self._index, self._library.run, self._program, workspace.data_ptr()),
            *(input_arguments(inputs), scratch.data_ptr(), output.data_ptr()),
        )

    def backward(
        self, inputs: Inputs, workspace: Tensor, grad_output: Tensor, gradients: Gradients
    ) -> None:
        scratch = base.allocate(workspace, self.scratch_bytes[1:], torch.uint8)
        gpu.on_stream(
            *(self._index, self._library.run, self._program, workspace.data_ptr()),
            *(input_arguments(inputs), scratch.data_ptr(), grad_output.data_ptr()),
            pointers.gradient_arguments(gradients),
        )


class CudaBackend(Backend):
    """`budget` is the size in bytes that scratch aims at, and the most that each input's tiles may
    take between forward and backward. `blocks` is how many blocks fill a GPU. If their tiles would
    not, rows of more than `columns` numbers are cut into slices of at most that many.
    """

    def __init__(
        self,
        library: ModuleType | None = None,
        budget: int = 144 << 20,
        blocks: int = 512,
        columns: int = 1024,
    ) -> None:
        if budget < 0 or blocks < 1:
            raise ValueError(f"expected budget >= 0 and blocks >= 1, got {budget} and {blocks}")
        if columns not in range(16, 1025, 16):  # The median rule's bound on errors counts on it.
            raise ValueError(f"expected columns to be a multiple of 16 up to 1024, got {columns}")
        self.resources = budget, blocks, columns
        self._missing: str | None = None
        try:
            self.library = library or loader.load_cuda()
        except ImportError as error:
            self._missing = str(error)

    def obstacle(self, device: torch.device) -> str | None:
        if device.type != "cuda" or torch.version.hip:
            return f"it runs on NVIDIA GPUs, and the input is on {device}"
        return self.absence(device.index)

    def absence(self, index: int | None = None) -> str | None:
        """What it lacks here: its library, a driver, or code for this GPU."""
        return self._missing or _refusal(self.library, -1 if index is None else index)

    def describe(self) -> str:
        major, minor = divmod(self.library.runtime_version() // 10, 100)
        return f"CUDA {major}.{minor}"

    def index_of(self, device: torch.device) -> int:
        if device.type != "cuda":
            raise ValueError(f"the CUDA kernels expected a tensor on a GPU, got one on {device}")
        return device.index

    def compile(self, problem: Problem) -> Program:
        if problem.algorithm == "covariances":
            return covariance_program(problem)
        return CudaProgram(problem, self)

    def gram_block(
        self, problem: Problem, inputs: Inputs, rows: slice, cols: slice, block: Tensor
    ) -> None:
        arguments = pointers.problem_arguments(problem), input_arguments(inputs)
        window = pointers.block_arguments(problem, rows, cols, block)
        self._run(self.library.gram_block, block, *arguments, *window)

    def bank_rebuild(self, bank: Bank) -> None:
        assert bank.gram_sum is not None
        self._run(self.library.bank_rebuild, bank.queue, bank_arguments(bank))

    def bank_enqueue(self, bank: Bank, cursor: Tensor, rows: Tensor, labels: Tensor) -> None:
        rest = pointers.enqueue_arguments(bank, cursor, rows, labels)
        self._run(self.library.bank_enqueue, rows, bank_arguments(bank), *rest)

    def bank_mean(self, bank: Bank, matrix: Tensor) -> None:
        rest = pointers.mean_arguments(bank, matrix)
        self._run(self.library.bank_mean, matrix, bank_arguments(bank), *rest)

    def _run(self, function: Callable[..., None], like: Tensor, *arguments: Any) -> None:
        """For a pass that has no program, and so asks for its scratch as it goes."""
        held = []

        def allocate(size: int) -> int:
            held.append(base.allocate(like, (size,), torch.uint8))
            return held[-1].data_ptr()

        gpu.on_stream(self.index_of(like.device), function, self.resources, allocate, *arguments)
