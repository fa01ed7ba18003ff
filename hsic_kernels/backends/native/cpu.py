"""The native SIMD back end for the CPU. The kernels are in csrc/cpu."""

from types import ModuleType

import torch
from torch import Tensor, get_num_threads

from hsic_kernels.backends.base import (
    BLOCK_STEP,
    GRID,
    Backend,
    Gradients,
    Program,
    Strip,
    Workspace,
)
from hsic_kernels.backends.layers import PairProgram
from hsic_kernels.backends.native import loader, pointers
from hsic_kernels.backends.native.linear import NativeLayers
from hsic_kernels.backends.native.pointers import bank_arguments, input_arguments, pointer
from hsic_kernels.backends.native.table import table_of
from hsic_kernels.core.fixed_point import Bank
from hsic_kernels.core.layers import LayerProblem
from hsic_kernels.core.spec import Inputs, KernelSpec, Operand, Problem
from hsic_kernels.kernels import FUNCTIONS

_CPU = torch.device("cpu")


class CppProgram(Program):
    """Each pass is one native call, which csrc/cpu/call.h runs."""

    def __init__(self, problem: Problem, library: ModuleType, block: int, kept_bytes: int) -> None:
        super().__init__(problem)
        self._library = library
        self._arguments = pointers.problem_arguments(problem)  # The program may point into them.
        self._program, self.workspace_bytes = library.compile(self._arguments, block, kept_bytes)

    def grad_dtype(self, x: Operand) -> torch.dtype:
        return x.dtype

    def new_workspace(self, like: Tensor) -> Workspace:
        # From the kernels' own pool. The system would clear a large tensor's pages for each call.
        return self._library.allocate(self.workspace_bytes)

    def forward(self, inputs: Inputs, output: Tensor, workspace: Workspace) -> None:
        self._library.forward(
            self._program,
            workspace.data_ptr() if type(workspace) is Tensor else workspace,
            input_arguments(inputs),
            get_num_threads(),
            output.data_ptr(),
        )

    def backward(
        self, inputs: Inputs, workspace: Workspace, grad_output: Tensor, gradients: Gradients
    ) -> None:
        self._library.backward(
            self._program,
            workspace.data_ptr() if type(workspace) is Tensor else workspace,
            input_arguments(inputs),
            get_num_threads(),
            grad_output.data_ptr(),
            pointers.gradient_arguments(gradients),
        )


class CppBackend(Backend):
    """`block` is the side of the square of a Gram matrix that is in scratch memory at once.
    `kept_bytes` is the most that each input's tiles may take between forward and backward.
    """

    covariance_overhead, has_linear_route = 0, True

    def __init__(
        self, instruction_set: str | None = None, block: int = 1024, kept_bytes: int = 30 << 20
    ) -> None:
        if block <= 0 or block % BLOCK_STEP:
            raise ValueError(f"block must be a positive multiple of {BLOCK_STEP}, got {block}")
        self._block, self._kept_bytes = block, kept_bytes
        self._missing: str | None = None
        try:
            usable = loader.instruction_sets()
            self.instruction_set = instruction_set or usable[0]
            if self.instruction_set not in usable:
                raise ValueError(f"instruction_set must be in {usable}, got {instruction_set!r}")
            self.library = loader.load(self.instruction_set)
        except ImportError as error:
            self._missing = str(error)

    def obstacle(self, device: torch.device) -> str | None:
        if device.type != "cpu":
            return f"it runs on the CPU, and the input is on {device}"
        return self._missing

    def knows(self, kernel: KernelSpec) -> bool:
        return super().knows(kernel) or (kernel.function in FUNCTIONS and bool(table_of(kernel)))

    def describe(self) -> str:
        if not self.library.threaded():
            return f"{self.instruction_set}, 1 thread: the compiler had no OpenMP"
        threads = get_num_threads()
        return f"{self.instruction_set}, {threads} thread{'s' * (threads > 1)}"

    def compile(self, problem: Problem) -> Program:
        if problem.algorithm == "covariances":
            return PairProgram(problem, self.compile_layers(LayerProblem.of(problem)))
        return CppProgram(problem, self.library, self._block, self._kept_bytes)

    def compile_layers(self, problem: LayerProblem) -> NativeLayers:
        return NativeLayers(problem, self.library)

    def gram_block(
        self, problem: Problem, inputs: Inputs, rows: slice, cols: slice, block: Tensor
    ) -> None:
        self.library.gram_block(
            pointers.problem_arguments(problem),
            input_arguments(inputs),
            get_num_threads(),
            *pointers.block_arguments(problem, rows, cols, block),
        )

    def add_permuted_products(
        self, first: Strip, second: Strip, permutations: Tensor, totals: Tensor
    ) -> None:
        self._add_permuted(first, second, permutations, totals)

    def add_permuted_grid(
        self, first: Strip, second: Strip, means: Tensor, permutations: Tensor, totals: Tensor
    ) -> None:
        address = pointer(means, torch.float32, (2, GRID), _CPU)
        self._add_permuted(first, second, permutations, totals, address)

    def _add_permuted(
        self, first: Strip, second: Strip, permutations: Tensor, totals: Tensor, *means: int
    ) -> None:
        dtype, each = (torch.float32, (GRID, GRID)) if means else (torch.float64, ())
        count, n = permutations.shape
        least, most = permutations.aminmax()
        if least < 0 or most >= n or not 0 <= first.top <= n - len(first.rows):
            raise ValueError(f"a permutation or a strip goes beyond {n} rows")
        self.library.add_permuted_products(
            *(
                (pointer(rows, dtype, (len(rows), n), _CPU), top, len(rows))
                for rows, top in (first, second)
            ),
            n,
            pointer(permutations, torch.int32, (count, n), _CPU),
            count,
            get_num_threads(),
            pointer(totals, torch.float64, (count, *each), _CPU),
            *means,
        )

    def bank_rebuild(self, bank: Bank) -> None:
        assert bank.gram_sum is not None
        self.library.bank_rebuild(bank_arguments(bank), get_num_threads())

    def bank_enqueue(self, bank: Bank, cursor: Tensor, rows: Tensor, labels: Tensor) -> None:
        rest = pointers.enqueue_arguments(bank, cursor, rows, labels)
        self.library.bank_enqueue(bank_arguments(bank), get_num_threads(), *rest)

    def bank_mean(self, bank: Bank, matrix: Tensor) -> None:
        rest = pointers.mean_arguments(bank, matrix)
        self.library.bank_mean(bank_arguments(bank), get_num_threads(), *rest)
