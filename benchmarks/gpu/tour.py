"""Small cases that reach every kernel and barrier of the GPU back ends, checked against float64.

As a program it takes a device and a back end, and is what compute-sanitizer watches.
"""

import sys
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

import hsic_kernels
from hsic_kernels import IMQ, Gaussian, GramBank, Linear, reference
from hsic_kernels.backends import BACKENDS
from hsic_kernels.backends.native.cuda import CudaBackend
from hsic_kernels.engine import plan


def tour(device: torch.device, backend: str) -> None:
    """Raises ArithmeticError at the first wrong result."""
    random = partial(torch.randn, generator=torch.Generator().manual_seed(0))
    x, classes = random(70, 67), random(2, 70, 5)
    clusters = x + 100 * x[torch.arange(70) % 3]

    def compare(ours: Callable[..., Tensor], exact: Callable[..., Tensor], *inputs: Tensor) -> None:
        found = []
        for function, where in (ours, device), (exact, torch.device("cpu")):
            leaves = [t.to(where, copy=True).requires_grad_(t.is_floating_point()) for t in inputs]
            result = function(*leaves)
            needing = [t for t in leaves if t.requires_grad]
            gradients = torch.autograd.grad(result.square().sum(), needing)
            found.append([t.detach().cpu().double() for t in (result, *gradients)])
        for got, wanted in zip(*found, strict=True):
            if not (error := (got - wanted).norm() / wanted.norm()) <= 1e-4:
                raise ArithmeticError(f"a result of shape {tuple(got.shape)} is off by {error:.1e}")

    def visit(name: str, *inputs: Tensor, **options: object) -> None:
        ours = partial(getattr(hsic_kernels, name), backend=backend, **options)
        compare(ours, partial(getattr(reference, name), **options), *inputs)

    visit("gram", x, kernel=Gaussian(11.0), centered=True)
    visit("hsic", clusters, x[:, :3], kernel=IMQ(11.0), kernel_y=Gaussian())
    visit("conditional_hsic", x[:, :4], classes, kernel=Gaussian(3.0))
    # Float32 would round these integers, so the device starts again in float64.
    stamps = 2**30 + (3 * classes).long()
    visit("conditional_hsic", x[:, :4], stamps, kernel=Gaussian(9.0))
    visit("hsic", x[:35, :3].double(), classes[:, :35], kernel=Linear(), unbiased=True)
    visit("gram", x[:35, :3].double(), kernel=IMQ(2.0))

    # Near pairs: a few, and then those of ten tight classes, in both types.
    few, tight = x[:, :40].clone(), x[:, :40] + 100 * x[torch.arange(70) % 10, 27:]
    few[[3, 9, 66]] += 1000
    visit("hsic", few, tight, kernel=Gaussian(9.0))
    visit("hsic", tight[:40].double(), clusters[:40, :20].double(), kernel=IMQ(9.0))
    # The median rule, where most pairs are tied, and where most are all but tied.
    hot = torch.eye(5)[torch.arange(40) % 5]
    visit("hsic", hot, hot + 1e-6 * classes[0, :40], kernel=Gaussian())
    # Wide rows under the median rule. So close to 1, CKA starts again in float64.
    wide = random(2, 12, 1100)
    visit("cka", wide[0], wide[0] + wide[1] / 10, kernel=Gaussian())

    bank = GramBank(2, 5, 6, Gaussian(3.0), keep_sum=True, seed=0, backend=backend).to(device)
    bank.enqueue(classes[0, :9].to(device), torch.arange(9, device=device) % 2)
    exact = partial(reference.conditional_hsic, bank=bank.queue.cpu(), kernel=Gaussian(3.0))
    compare(bank.hsic, exact, x[:6])


if __name__ == "__main__":
    place, name = torch.device(sys.argv[1]), sys.argv[2]
    tour(place, name)
    if name == "cuda":
        # Again with a region for each tile, and one block for all tasks in float64.
        BACKENDS["cuda"] = CudaBackend(budget=0, blocks=1)
        plan.CACHE.clear()
        tour(place, name)
