"""The description of a call on the linear route, which engine/linear.py explains."""

from typing import Literal, NamedTuple

import torch

from hsic_kernels.core.spec import Mode, Operand, Problem


class LayerProblem(NamedTuple):
    """HSIC or CKA with linear kernels, of any pairs of inputs that have the same rows.

    A pair has the outputs that a Problem of its two operands would have. Those of all pairs come
    one after another.
    """

    mode: Mode
    operands: tuple[Operand, ...]
    pairs: tuple[tuple[int, int], ...]  # Places in `operands`.
    unbiased: bool
    dtype: torch.dtype  # float32 or float64: of the result.
    device: torch.device
    # "grams" stores each input's Gram matrix. It is only for the pairs of `pairwise_cka`.
    algorithm: Literal["covariances", "grams"] = "covariances"

    @classmethod
    def of(cls, problem: Problem) -> "LayerProblem":
        mode, operands, unbiased, dtype, device = problem[:5]
        return cls(mode, operands, ((0, 1),), unbiased, dtype, device)

    @property
    def n(self) -> int:
        return self.operands[0].n

    @property
    def products(self) -> list[tuple[int, int]]:
        """The pairs whose HSIC is needed, each once. For CKA, number i is input i with itself."""
        own = [(i, i) for i in range(len(self.operands))] if self.mode == "cka" else []
        return list(dict.fromkeys(own + [(min(pair), max(pair)) for pair in self.pairs]))

    def members(self, a: int, b: int) -> int:
        """How many pairs of matrices it takes for input a to meet input b."""
        x, y = self.operands[a].members, self.operands[b].members
        return x * y if self.mode == "class_mean" else max(x, y)
