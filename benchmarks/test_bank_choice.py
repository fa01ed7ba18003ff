"""A bank's own choice between the kept sum and computing every class, beside both of them."""

from collections.abc import Callable
from itertools import cycle
from statistics import median

import pytest
import torch

from benchmarks import clock
from condi.reporting import timing
from hsic_kernels import Gaussian, GramBank, Linear, conditional_hsic

WAYS = {"default": None, "kept sum": True, "every class": False}


@pytest.mark.parametrize("classes", [10, 20, 40, 80, 160])
@pytest.mark.parametrize(
    ("n", "d", "kernel"),
    [(64, 32, "gaussian"), (256, 128, "gaussian"), (512, 512, "gaussian"), (256, 128, "linear")],
)
def test_a_step(
    report: Callable[[str], None],
    device: torch.device,
    rounds: int,
    classes: int,
    n: int,
    d: int,
    kernel: str,
) -> None:
    """A step is the loss, an enqueue of half a queue's rows, and the backward pass."""
    torch.manual_seed(0)
    chosen = Linear() if kernel == "linear" else Gaussian((2 * d) ** 0.5)
    with torch.device(device):
        banks = [GramBank(classes, d, n, chosen, keep_sum=way, seed=0) for way in WAYS.values()]
        q, rows = torch.randn(n, d, requires_grad=True), torch.randn(n // 2, d)
        labels = cycle(torch.randint(classes, (64, n // 2)))

    def step(bank: GramBank) -> object:
        loss = bank.hsic(q)
        bank.enqueue(rows, next(labels))
        return torch.autograd.grad(loss, q)

    def alone() -> object:
        return torch.autograd.grad(conditional_hsic(q, banks[2].queue, chosen), q)

    torch.testing.assert_close(banks[1].hsic(q), banks[2].hsic(q), rtol=2e-5, atol=0)
    steps = [lambda bank=bank: step(bank) for bank in banks]
    base, *seconds = clock.interleave([alone, *steps], rounds, device)
    ratios = ", ".join(
        f"{way} {timing.ratio(s, base):.2f}" for way, s in zip(WAYS, seconds, strict=True)
    )
    report(f"{classes, n, d} {kernel}: conditional_hsic {1e3 * median(base):.2f} ms; {ratios}")
