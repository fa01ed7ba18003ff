"""The "torch" back end: plain PyTorch in float64, for any device and any kernel function."""

from torch import Tensor
from torch import device as Device

from hsic_kernels.backends.base import Backend, Program
from hsic_kernels.backends.torch import bank as queues
from hsic_kernels.backends.torch.covariance import CovarianceProgram
from hsic_kernels.backends.torch.program import TileProgram
from hsic_kernels.backends.torch.tiles import Tiles
from hsic_kernels.core.fixed_point import Bank
from hsic_kernels.core.spec import GIVEN, LINEAR, Inputs, KernelSpec, Problem
from hsic_kernels.kernels import FUNCTIONS


class TorchBackend(Backend):
    """`entries` is the size of a tile, over all members. By default it suits the device."""

    def __init__(self, entries: int | None = None) -> None:
        self._entries = entries

    def obstacle(self, device: Device) -> str | None:
        return None

    def describe(self) -> str:
        return "tiled PyTorch in float64"

    def knows(self, kernel: KernelSpec) -> bool:
        defined = kernel.function in FUNCTIONS and kernel == FUNCTIONS[kernel.function].spec
        return defined or kernel in (LINEAR, GIVEN)

    def compile(self, problem: Problem) -> Program:
        if problem.algorithm == "covariances":
            return CovarianceProgram(problem)
        return TileProgram(problem, self._entries_on(problem.device))

    def gram_block(
        self, problem: Problem, inputs: Inputs, rows: slice, cols: slice, block: Tensor
    ) -> None:
        tiles = Tiles(inputs.x, problem.x.kernel, inputs.sigma_x)
        block.copy_(tiles.values(tiles.pairs(rows, cols))[0])

    def bank_rebuild(self, bank: Bank) -> None:
        queues.rebuild(bank, self._entries_on(bank.queue.device))

    def bank_enqueue(self, bank: Bank, cursor: Tensor, rows: Tensor, labels: Tensor) -> None:
        queues.enqueue(bank, cursor, rows, labels, self._entries_on(rows.device))

    def bank_mean(self, bank: Bank, matrix: Tensor) -> None:
        queues.mean(bank, matrix)

    def _entries_on(self, device: Device) -> int:
        # On a CPU a tile should stay in the cache. Elsewhere it should be worth a launch.
        return self._entries or (1 << 18 if device.type == "cpu" else 1 << 22)
