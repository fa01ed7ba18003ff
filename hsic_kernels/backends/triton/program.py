"""A problem as two recordings of launches, forward and backward."""

from functools import cached_property, lru_cache

import torch
from torch import Tensor

from hsic_kernels.backends import base
from hsic_kernels.backends.base import Gradients, Program
from hsic_kernels.backends.triton import gram, hsic, layout
from hsic_kernels.backends.triton.inputs import Context, values_of
from hsic_kernels.backends.triton.launch import Recording
from hsic_kernels.backends.triton.settings import Settings
from hsic_kernels.core.spec import Inputs, Problem


class TritonProgram(Program):
    def __init__(self, problem: Problem, settings: Settings) -> None:
        super().__init__(problem)
        self.context = Context(problem, settings, layout.halves(problem))
        self._recorder = hsic if problem.is_hsic else gram
        self.workspace_bytes = self.context.workspace.nbytes

    @cached_property
    def forward_pass(self) -> Recording:
        self._recorder.forward(recording := Recording(self.problem.device), self.context)
        return recording

    @cached_property
    def backward_pass(self) -> Recording:
        self._recorder.backward(recording := Recording(self.problem.device), self.context)
        return recording

    def forward(self, inputs: Inputs, output: Tensor, workspace: Tensor) -> None:
        self.forward_pass.run(workspace, workspace, output, *values_of(inputs))

    def backward(
        self, inputs: Inputs, workspace: Tensor, grad_output: Tensor, gradients: Gradients
    ) -> None:
        self.backward_pass.run(workspace, workspace, grad_output, *values_of(inputs), *gradients)


def write_block(
    problem: Problem, inputs: Inputs, top: int, left: int, block: Tensor, settings: Settings
) -> None:
    recording, size = _block_pass(problem, settings, top, left, *block.shape)
    recording.run(block, base.allocate(block, (size,), torch.uint8), block, *values_of(inputs))


@lru_cache(1024)
def _block_pass(problem: Problem, settings: Settings, *window: int) -> tuple[Recording, int]:
    # The caller judges the entries as float32's, which takes both halves.
    context = Context(problem, settings, 2 * (problem.dtype == torch.float32))
    gram.block(recording := Recording(problem.device), context, *window)
    return recording, context.workspace.nbytes
