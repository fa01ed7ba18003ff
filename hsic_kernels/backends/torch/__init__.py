"""The "torch" back end: plain PyTorch in float64, for any device and any kernel function."""

from torch import Tensor
from torch import device as Device

from hsic_kernels.backends.base import Backend, Program
from hsic_kernels.backends.torch import bank as queues
from hsic_kernels.backends.torch.covariance import covariance_program
from hsic_kernels.backends.torch.program import TileProgram
from hsic_kernels.backends.torch.tiles import ROOM, Options, Tiles
from hsic_kernels.core.fixed_point import Bank
from hsic_kernels.core.spec import Inputs, KernelSpec, Problem
from hsic_kernels.kernels import FUNCTIONS


class TorchBackend(Backend):
    """`entries` is the size of a tile, over all its members. If it `looks` at the data, it does no
    more than that needs. If not, it never waits for the device. By default both suit the device."""

    # Its tiles take as many operations as covariances do, and they are in float64 too.
    covariance_overhead, tile_cost = 0, 2

    def __init__(self, entries: int | None = None, looks: bool | None = None) -> None:
        self._entries, self._looks = entries, looks

    def obstacle(self, device: Device) -> str | None:
        return None

    def describe(self) -> str:
        return "tiled PyTorch in float64"

    def knows(self, kernel: KernelSpec) -> bool:
        return kernel.function in FUNCTIONS or super().knows(kernel)

    def limits(self, problem: Problem) -> None:
        return None

    def compile(self, problem: Problem) -> Program:
        if problem.algorithm == "covariances":
            return covariance_program(problem)
        return TileProgram(
            problem, self._entries_on(problem.device), self._looks_on(problem.device)
        )

    def gram_block(
        self, problem: Problem, inputs: Inputs, rows: slice, cols: slice, block: Tensor
    ) -> None:
        looks = self._looks_on(problem.device)
        tiles = Tiles(inputs.x, Options(problem.x.kernel, "typical", ROOM[problem.dtype], looks))
        if tiles.radial:
            sigma = inputs.sigma_x
            tiles.use_sigma(sigma.view(1, 1, 1) if isinstance(sigma, Tensor) else sigma)
        values = tiles.values(tiles.pairs((rows, cols)))
        block.copy_((values if tiles.typical is None else values.sub_(tiles.typical))[0])

    def bank_rebuild(self, bank: Bank) -> None:
        queues.rebuild(bank, self._entries_on(bank.queue.device))

    def bank_enqueue(self, bank: Bank, cursor: Tensor, rows: Tensor, labels: Tensor) -> None:
        queues.enqueue(bank, cursor, rows, labels, self._entries_on(rows.device))

    def bank_mean(self, bank: Bank, matrix: Tensor) -> None:
        queues.mean(bank, matrix)

    def _looks_on(self, device: Device) -> bool:
        return device.type == "cpu" if self._looks is None else self._looks

    def _entries_on(self, device: Device) -> int:
        # On a CPU a tile should stay in the cache. Elsewhere it should be worth a launch.
        return self._entries or (1 << 18 if device.type == "cpu" else 1 << 22)
