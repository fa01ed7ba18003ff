"""Holds a back end to the float64 reference, for "auto" and for `python -m hsic_kernels`."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

import hsic_kernels
from hsic_kernels import reference

VALUE_TOLERANCE, GRADIENT_TOLERANCE = 1e-5, 1e-4
Function = Callable[..., Tensor]


class Errors(NamedTuple):
    """Relative, in norm."""

    value: float
    gradient: float

    @classmethod
    def worst(cls, found: Iterable["Errors"]) -> "Errors":
        # Unlike max(), this hands on a NaN.
        return cls(*torch.tensor(list(found), dtype=torch.float64).amax(0).tolist())

    @property
    def meet_the_contract(self) -> bool:
        return self.value <= VALUE_TOLERANCE and self.gradient <= GRADIENT_TOLERANCE

    def __str__(self) -> str:
        return f"value within {self.value:.0e}, gradient within {self.gradient:.0e}"


def random(*shape: int) -> Tensor:
    """The same float32 numbers on every call. No global generator is used or changed."""
    return torch.randn(shape, generator=torch.Generator().manual_seed(0), dtype=torch.float32)


def compare(got: Function, exact: Function, device: torch.device, *inputs: Tensor) -> Errors:
    """Runs `got` on the device and `exact` on the CPU, with the gradients that the inputs need."""

    def run(function: Function, where: torch.device | str) -> tuple[Tensor, Tensor]:
        moved = [t.to(where) for t in inputs]
        result = function(*moved)
        total = (result * random(*result.shape).to(result)).sum()
        gradients = torch.autograd.grad(total, [t for t in moved if t.requires_grad])
        return result.detach().cpu(), torch.cat([g.flatten() for g in gradients]).cpu()

    pairs = zip(run(got, device), run(exact, "cpu"), strict=True)
    return Errors(*(float((a - b).norm() / b.norm()) for a, b in pairs))


def default_call(backend: str, device: torch.device) -> Errors:
    """hsic(x, y) and the gradient of x, so that what it compiles is what most callers need next.

    The rows fill several tiles and a part of another. Two of them lie together far from the rest,
    which takes the repair of near pairs. Then their signs, whose distances are mostly tied, take
    the kernels in float64.
    """
    x, noise = random(2, 144, 32)
    x[[1, 100]] += 30
    fused, y = partial(hsic_kernels.hsic, backend=backend), x + noise / 2
    return Errors.worst(
        compare(fused, reference.hsic, device, rows.requires_grad_(), y)
        for rows in (x + 10, x.sign())
    )
