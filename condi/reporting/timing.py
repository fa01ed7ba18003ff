"""Times the fused loss beside the paper's formulation."""

import statistics
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from condi.reporting import paper
from hsic_kernels import Gaussian, conditional_hsic

_LONG_SECONDS = 0.3  # A turn has three calls or more, unless fewer take this long.


class Timings(NamedTuple):
    """Medians over the rounds, for a forward plus a backward pass."""

    fused_seconds: float
    paper_seconds: float
    speedup: float  # The median of each round's own ratio, which drift in the machine leaves alone.


def interleave(
    functions: Sequence[Callable[[], object]], rounds: int, turn_seconds: float = 0.06
) -> list[list[float]]:
    """Runs the functions in turns, and returns the seconds per call of each in each round."""

    def turn(function: Callable[[], object]) -> float:
        # The median, because one call pays for handing back the memory that the last turn freed.
        seconds: list[float] = []
        while sum(seconds) < turn_seconds or (len(seconds) < 3 and sum(seconds) < _LONG_SECONDS):
            start = time.perf_counter()
            function()
            seconds.append(time.perf_counter() - start)
        return statistics.median(seconds)

    timings = [[turn(function) for function in functions] for _ in range(1 + rounds)]
    return [list(seconds) for seconds in zip(*timings[1:], strict=True)]  # Round 0 warms up.


def ratio(slow: Sequence[float], fast: Sequence[float]) -> float:
    """The median of each round's own ratio."""
    return statistics.median(a / b for a, b in zip(slow, fast, strict=True))


def value_and_gradient(loss: Callable[[Tensor], Tensor], q: Tensor) -> tuple[Tensor, Tensor]:
    """Runs a forward and a backward pass, and returns the loss and its gradient for q."""
    value = loss(q)
    return value.detach(), torch.autograd.grad(value, q)[0]


def compare(q: Tensor, bank: Tensor, sigma: float, rounds: int) -> Timings:
    """Times the fused loss and the paper's on q, (n, d), and a bank, (classes, n, d)."""
    q = q.detach().requires_grad_()
    losses = (
        partial(conditional_hsic, bank=bank, kernel=Gaussian(sigma)),
        partial(paper.conditional_hsic, bank=bank, sigma=sigma),
    )
    fused, plain = interleave([partial(value_and_gradient, loss, q) for loss in losses], rounds)
    return Timings(statistics.median(fused), statistics.median(plain), ratio(plain, fused))


def random_features(classes: int, n: int, d: int) -> tuple[Tensor, Tensor, float]:
    """Returns q, a bank, and a sigma at their typical distance, so that K is far from I."""
    random = torch.Generator().manual_seed(0)
    q, bank = torch.randn(n, d, generator=random), torch.randn(classes, n, d, generator=random)
    return q, bank, (2 * d) ** 0.5
