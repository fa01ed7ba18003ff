"""What the linear route implements, once for the CPU and once for any device."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import torch
from torch import Tensor

from hsic_kernels.backends import base
from hsic_kernels.backends.base import Gradients, Program, Workspace
from hsic_kernels.core.layers import LayerProblem
from hsic_kernels.core.spec import Inputs, Operand, Problem


class LayerProgram(ABC):
    """As a Program, for a list of inputs. It writes each gradient in the type of its operand."""

    workspace_bytes: int

    def __init__(self, problem: LayerProblem) -> None:
        self.problem = problem

    def new_workspace(self, like: Tensor) -> Workspace:
        return base.allocate(like, (self.workspace_bytes,), torch.uint8)

    @abstractmethod
    def forward(
        self,
        layers: Sequence[Tensor],
        workspace: Workspace,
        output: Tensor | None,
        terms: Tensor | None = None,
    ) -> None:
        """Writes the outputs, or CKA's three terms as (3, outputs) in float64."""

    @abstractmethod
    def backward(
        self,
        layers: Sequence[Tensor],
        workspace: Workspace,
        grad_output: Tensor,
        gradients: Gradients,
    ) -> None:
        """Writes each of the `gradients` that is not None."""


class PairProgram(Program):
    """A call of two inputs on the linear route."""

    def __init__(self, problem: Problem, layers: LayerProgram) -> None:
        super().__init__(problem)
        self._layers, self.workspace_bytes = layers, layers.workspace_bytes

    def grad_dtype(self, x: Operand) -> torch.dtype:
        return x.dtype

    def new_workspace(self, like: Tensor) -> Workspace:
        return self._layers.new_workspace(like)

    def forward(self, inputs: Inputs, output: Tensor, workspace: Workspace) -> None:
        self._layers.forward(inputs[:2], workspace, output)

    def backward(
        self, inputs: Inputs, workspace: Workspace, grad_output: Tensor, gradients: Gradients
    ) -> None:
        self._layers.backward(inputs[:2], workspace, grad_output, gradients[:2])
