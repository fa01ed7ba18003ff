"""The linear route on the CPU. Each pass is one native call, which csrc/cpu/linear_call.h runs."""

from collections.abc import Sequence
from functools import cached_property
from itertools import accumulate, product
from types import ModuleType

import torch
from torch import Tensor, get_num_threads

from hsic_kernels.backends.base import Gradients, Workspace
from hsic_kernels.backends.layers import LayerProgram
from hsic_kernels.backends.native.pointers import STORAGE
from hsic_kernels.backends.native.pointers import gradient_arguments as addresses
from hsic_kernels.backends.torch.covariance import TorchLayers
from hsic_kernels.core.layers import LayerProblem


class NativeLayers(LayerProgram):
    def __init__(self, problem: LayerProblem, library: ModuleType) -> None:
        super().__init__(problem)
        operands, class_mean = problem.operands, problem.mode == "class_mean"
        # struct Layer in csrc/cpu/layers.h, for each member of each operand.
        layers = [
            (STORAGE.index(x.dtype), x.d, *x.strides[1:], place, m * x.strides[0], m * x.n * x.d)
            for place, x in enumerate(operands)
            for m in range(x.members)
        ]
        starts = [0, *accumulate(x.members for x in operands)]
        pairs: list[tuple[int, int]] = []
        for a, b in problem.pairs:
            xs, ys = range(*starts[a : a + 2]), range(*starts[b : b + 2])
            paired = not class_mean and len(xs) == len(ys)
            pairs += zip(xs, ys, strict=True) if paired else product(xs, ys)
        self._library = library
        self._program, self.workspace_bytes = library.compile_linear(
            *(layers, pairs, problem.n, operands[1].members if class_mean else 1),
            *(problem.mode == "cka", problem.unbiased, problem.dtype == torch.float64),
            problem.algorithm == "grams",
        )

    @cached_property
    def _for_wild_rows(self) -> TorchLayers:
        return TorchLayers(self.problem)

    def new_workspace(self, like: Tensor) -> Workspace:
        return self._library.allocate(self.workspace_bytes)

    def forward(
        self,
        layers: Sequence[Tensor],
        workspace: Workspace,
        output: Tensor | None,
        terms: Tensor | None = None,
        triangles: Tensor | None = None,
    ) -> None:
        """With "grams", it can write the centred matrices above their diagonals, in float64."""
        if not self._library.linear_forward(
            self._program,
            workspace.data_ptr() if type(workspace) is Tensor else workspace,
            addresses(layers),
            get_num_threads(),
            *addresses((output, terms, triangles)),
        ):
            other = self._for_wild_rows
            other.forward(layers, other.new_workspace(layers[0]), output, terms)

    def backward(
        self,
        layers: Sequence[Tensor],
        workspace: Workspace,
        grad_output: Tensor,
        gradients: Gradients,
    ) -> None:
        if not self._library.linear_backward(
            self._program,
            workspace.data_ptr() if type(workspace) is Tensor else workspace,
            addresses(layers),
            get_num_threads(),
            grad_output.data_ptr(),
            addresses(gradients),
        ):
            other = self._for_wild_rows
            other.forward(layers, workspace := other.new_workspace(layers[0]), None)
            other.backward(layers, workspace, grad_output, gradients)
