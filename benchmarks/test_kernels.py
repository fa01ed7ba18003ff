"""Each kernel, and MMD, beside expert eager PyTorch and the peers. Forward plus backward."""

from collections.abc import Callable
from functools import partial
from statistics import median

import pytest
import torch
from torch import Tensor

from benchmarks import baselines, clock
from hsic_kernels import Delta, Distance, Gaussian, Kernel, Matern, Precomputed, cka, hsic, mmd

Report = Callable[[str], None]
SCALES = 0.25, 0.5, 1, 2, 4


def rows(n: int, d: int, device: torch.device, seed: int = 0) -> Tensor:
    return torch.randn(n, d, generator=torch.Generator().manual_seed(seed)).to(device)


def race(
    functions: list[Callable[..., Tensor]], rounds: int, *inputs: Tensor
) -> tuple[float, list[float]]:
    """With gradients of the inputs: the first function's milliseconds, and each other's time over
    that."""
    leaves = [x.detach().requires_grad_() for x in inputs]
    steps = [lambda f=f: torch.autograd.grad(f(*leaves), leaves) for f in functions]
    first, *others = clock.interleave(steps, rounds, inputs[0].device)
    ratios = [median(b / a for a, b in zip(first, other, strict=True)) for other in others]
    return 1e3 * median(first), ratios


@pytest.mark.parametrize(("n", "d"), [(1024, 128), (1500, 2)])
def test_kernels(n: int, d: int, device: torch.device, rounds: int, report: Report) -> None:
    x, sigma = rows(n, d, device), (2 * d) ** 0.5
    y = x + rows(n, d, device, 1)
    plain = Gaussian(sigma)
    kernels: dict[str, tuple[Kernel, Kernel, Tensor, Tensor]] = {
        "five scales": (Gaussian(sigma, SCALES),) * 2 + (x, y),
        "Matern 0.5": (Matern(sigma, 0.5),) * 2 + (x, y),
        "Matern 1.5": (Matern(sigma),) * 2 + (x, y),
        "Distance": (Distance(), Distance(), x, y),
        "Delta, 10 classes": (plain, Delta(), x, x[:, 0].argsort().argsort() * 10 // n),
        "Delta, 500 classes": (plain, Delta(), x, x[:, 0].argsort().argsort() * 500 // n),
        "Precomputed": (Precomputed(), Precomputed(), x @ x.T, y @ y.T),
    }
    for name, (kernel, kernel_y, first, second) in kernels.items():
        functions = [
            partial(f, y=second, kernel=kernel, kernel_y=kernel_y) for f in (hsic, baselines.hsic)
        ]
        expected = functions[1](first.double(), y=second.double()).item()
        assert functions[0](first).item() == pytest.approx(expected, rel=1e-5)
        functions.append(lambda z: hsic(z, y, plain))
        time, ratios = race(functions[: 2 + (first is x)], rounds, first)
        report(
            f"({n}, {d}) {name}: {time:.2f} ms, {ratios[0]:.1f} times as fast as expert eager"
            + "".join(f", {1 / ratio:.2f} times the time of one Gaussian" for ratio in ratios[1:])
        )


@pytest.mark.parametrize(("n", "m", "d"), [(1024, 1024, 128), (64, 100, 16), (3000, 500, 8)])
def test_mmd(n: int, m: int, d: int, device: torch.device, rounds: int, report: Report) -> None:
    x, y = rows(n, d, device), 1.2 * rows(m, d, device, 1) + 0.1
    for name, kernel in ("sigma given", Gaussian((2 * d) ** 0.5)), ("median rule", Gaussian()):
        functions = [partial(f, kernel=kernel) for f in (mmd, baselines.mmd)]
        expected = functions[1](x.double(), y.double()).item()
        assert functions[0](x, y).item() == pytest.approx(expected, rel=1e-5)
        time, (both,) = race(functions, rounds, x, y)
        _, (one,) = race([partial(f, y=y) for f in functions], rounds, x)
        report(
            f"mmd ({n} + {m}, {d}), {name}: {time:.2f} ms, {both:.1f} times as fast as expert "
            f"eager, and {one:.1f} times with the gradient of x alone"
        )


def test_ignite() -> None:
    metric = pytest.importorskip("ignite.metrics").MaximumMeanDiscrepancy(var=256.0)
    x = rows(1024, 128, torch.device("cpu")).double()
    y = 1.2 * rows(1024, 128, x.device, 1).double()
    metric.update((x, y))
    ours = mmd(x, y, Gaussian(16.0), unbiased=True).item()
    assert metric.compute() ** 2 == pytest.approx(ours, rel=1e-4)


def test_dcor(rounds: int, report: Report) -> None:
    theirs = pytest.importorskip("dcor").distance_correlation_sqr
    for d in 1, 8:
        x = rows(2000, d, torch.device("cpu")).double().numpy()
        y = x**2 + rows(2000, d, torch.device("cpu"), 1).numpy()
        assert cka(x, y, Distance()).item() == pytest.approx(theirs(x, y), rel=1e-10)
        functions = [lambda x=x, y=y: cka(x, y, Distance()), lambda x=x, y=y: theirs(x, y)]
        ours, peer = map(median, clock.interleave(functions, rounds, torch.device("cpu")))
        report(
            f"distance correlation (2000, {d}): {1e3 * ours:.1f} ms, {peer / ours:.1f} times dcor"
        )
