"""Parts of one input's Gram matrix, up to what centring removes, with no gradient."""

import math

import torch
from torch import Tensor

from hsic_kernels.backends import BACKENDS, base
from hsic_kernels.backends.base import BLOCK_STEP
from hsic_kernels.core import checks
from hsic_kernels.core.spec import DISTANCE, NO_GRADIENTS, Inputs, KernelSpec, Spec
from hsic_kernels.engine.intercepted import as_tensor_sigma
from hsic_kernels.engine.plan import Plan, plan_for
from hsic_kernels.kernels import Kernel


def spans(n: int, size: int) -> list[slice]:
    """Cuts n rows into as few parts of up to `size` as the back ends allow, and even ones."""
    steps = math.ceil(n / BLOCK_STEP)
    size = BLOCK_STEP * math.ceil(steps / math.ceil(steps / max(size // BLOCK_STEP, 1)))
    return [slice(start, min(start + size, n)) for start in range(0, n, size)]


def fixed_sigma(argument: str, kernel: Kernel, device: torch.device) -> Tensor | None:
    """Checks a kernel that may have only one sigma, and returns that as (1,) in float64."""
    checks.kernel_spec(argument, kernel)
    checks.check_sigma(argument, kernel.sigma, 1)
    if not torch.compiler.is_compiling():
        checks.check_sigma_values(**{argument: kernel.sigma})
    return as_tensor_sigma(kernel.sigma, device)


class GramBlocks:
    """For x of shape (1, n, d). `sigma` is (1,) in float64, or None for the median rule."""

    def __init__(self, x: Tensor, kernel: KernelSpec, sigma: Tensor | None, backend: str) -> None:
        spec = Spec("median", kernel, kernel, False, backend)
        x = x.double() if kernel == DISTANCE else x  # As `gram` does.
        if sigma is None and kernel.metric == "distance":
            plan = plan_for(spec, inputs := Inputs(x, None, None, None), NO_GRADIENTS)
            sigma = plan.forward(inputs, plan.program.new_workspace(x))
        self.x, self.kernel, self.sigma, self.backend_name = x, kernel, sigma, backend
        self._inputs = Inputs(x, None, sigma, None)
        self._plan = plan_for(spec._replace(mode="centered_gram"), self._inputs, NO_GRADIENTS)
        self.backend, self.dtype = self._plan.backend, self._plan.dtype
        self._give_up = self._plan.give_up

    def follow(self, plan: Plan) -> None:
        """Takes the back end of a plan, whose offsets centre only that back end's blocks."""
        if plan.backend is not self.backend:
            name = next(name for name, backend in BACKENDS.items() if backend is plan.backend)
            self._plan = plan_for(
                self._plan.spec._replace(backend=name), self._inputs, NO_GRADIENTS
            )
            self.backend, self._give_up = plan.backend, plan.give_up

    def in_float64(self) -> "GramBlocks":
        return GramBlocks(self.x.double(), self.kernel, self.sigma, self.backend_name)

    def write(self, rows: slice, cols: slice, block: Tensor) -> None:
        """A block on or above the diagonal, between two of the parts from `spans`."""
        inputs = self._plan.prepare(self._inputs)
        try:
            self.backend.gram_block(self._plan.problem, inputs, rows, cols, block)
        except Exception as error:
            self._give_up(error)

    def block(self, rows: slice, cols: slice) -> Tensor:
        if rows.start > cols.start:
            return self.block(cols, rows).T
        shape = rows.stop - rows.start, cols.stop - cols.start
        self.write(rows, cols, entries := base.allocate(self.x, shape, self.dtype))
        return entries

    def strip(self, rows: slice, parts: list[slice]) -> Tensor:
        """Whole rows, which are one of the `parts` from `spans`."""
        whole = base.allocate(self.x, (rows.stop - rows.start, self.x.shape[1]), self.dtype)
        for cols in parts:
            whole[:, cols] = self.block(rows, cols)
        return whole

    def diagonal(self) -> Tensor:
        n = self.x.shape[1]
        if self.kernel.metric == "distance":
            corner = slice(0, min(n, BLOCK_STEP))
            return self.block(corner, corner)[0, :1].expand(n)
        return torch.cat([self.block(rows, rows).diagonal().clone() for rows in spans(n, 256)])
