"""Times the public calls on shapes drawn at random, each beside expert eager PyTorch.

Every call gets a small and a large input, and another seed gives other shapes. A time covers the
forward and the backward pass, unless the call is a test or its name says "no gradient".
"""

import math
import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from statistics import geometric_mean, median
from typing import Any

import click
import torch
from torch import Tensor

import hsic_kernels as ours
from benchmarks import baselines, clock
from condi import ConditionalILoss
from hsic_kernels import IMQ, Delta, Distance, Gaussian, Linear, Matern, Precomputed, Radial

Function = Callable[..., Tensor]
# A name, our call, the baseline, and their inputs.
Case = tuple[str, Function, Function, list[Tensor]]


@dataclass(frozen=True)
class Cauchy(Radial):
    def value(self, s: Tensor) -> Tensor:
        return 1 / (1 + s)


class Shapes:
    def __init__(self, seed: int, large: bool, device: torch.device) -> None:
        self._random, self._large, self.device = random.Random(2 * seed + large), large, device

    def size(self, least: int, middle: int, most: int) -> int:
        """Small sizes lie below the middle and large ones above, evenly in the logarithm."""
        low, high = (middle, most) if self._large else (least, middle)
        return round(math.exp(self._random.uniform(math.log(low), math.log(high))))

    def pair(self, *shape: int) -> list[Tensor]:
        """Two dependent inputs, of which the first needs a gradient."""
        x, noise = torch.randn(2, *shape or (self.size(16, 256, 2500), self.size(2, 64, 1024)))
        y = (x + noise).to(self.device)
        return [x.to(self.device, copy=True).requires_grad_(), y]


def _typical(x: Tensor) -> float:
    return float(2 * x.shape[-1]) ** 0.5


def _hsic(name: str, inputs: list[Tensor], kernel: Any = None, **options: Any) -> Case:
    options["kernel"] = kernel or Gaussian(_typical(inputs[0]))
    plain = partial(baselines.hsic, **options)
    return name, partial(ours.hsic, **options), lambda x, y: plain(x.float(), y.float()), inputs


def hsic_cases(shapes: Shapes) -> Iterator[Case]:
    size, pair = shapes.size, shapes.pair
    yield _hsic("hsic", pair())
    yield _hsic("hsic, the median rule", pair(), Gaussian())
    yield _hsic("hsic, unbiased", pair(), unbiased=True)
    yield _hsic("hsic, no gradient", [x.detach() for x in pair()], Gaussian())
    yield _hsic("hsic, both gradients", [x.requires_grad_() for x in pair()])
    for name, kernel in ("a batch", None), ("a batch, the median rule", Gaussian()):
        yield _hsic(
            f"hsic, {name}", pair(size(20, 300, 5000), size(6, 12, 40), size(1, 4, 32)), kernel
        )
    yield _hsic("hsic, one column", pair(size(16, 256, 3000), 1), Gaussian())
    yield _hsic("hsic, wide rows", pair(size(8, 32, 128), size(2000, 10_000, 60_000)), Gaussian())
    for dtype in torch.bfloat16, torch.float16:
        x, y = (z.detach().to(dtype) for z in pair())
        yield _hsic(f"hsic, {str(dtype)[6:]}", [x.requires_grad_(), y])
    x, y = (z.detach().T.contiguous().T for z in pair())
    yield _hsic("hsic, transposed", [x.requires_grad_(), y])
    x, y = pair()
    sigma = torch.tensor(_typical(x), device=x.device, requires_grad=True)
    learned = (lambda x, y, s, f=f: f(x, y, Gaussian(s)) for f in (ours.hsic, baselines.hsic))
    yield "hsic, a learned sigma", next(learned), next(learned), [x, y, sigma]
    name, call, plain, inputs = _hsic("hsic, inside torch.compile", pair())
    yield name, torch.compile(call, dynamic=False), plain, inputs


def kernel_cases(shapes: Shapes) -> Iterator[Case]:
    for name, make in {
        "IMQ": IMQ,
        "five scales": partial(Gaussian, scales=(0.25, 0.5, 1, 2, 4)),
        "Matern": Matern,
        "Distance": lambda _: Distance(),
        "a subclass of Radial": Cauchy,
    }.items():
        inputs = shapes.pair()
        yield _hsic(name, inputs, make(_typical(inputs[0])))
    x, y = shapes.pair()
    yield _hsic("Delta", [x, (3 * y[:, :1]).round()], kernel_y=Delta())
    k, m = (z.detach() @ z.detach().T for z in shapes.pair())
    yield _hsic("Precomputed", [k.requires_grad_(), m], Precomputed())
    x, y = shapes.pair()
    yield (
        "Linear",
        partial(ours.hsic, kernel=Linear()),
        lambda x, y: baselines.expert(x, y[None], Linear()),
        [x, y],
    )


def _linear_cka(x: Tensor, y: Tensor) -> Tensor:
    x, y = x - x.mean(0), y - y.mean(0)
    if len(x) > x.shape[1]:
        return (x.T @ y).square().sum() / ((x.T @ x).norm() * (y.T @ y).norm())
    k, m = (x @ x.T).flatten(), (y @ y.T).flatten()
    return k @ m / (k.norm() * m.norm())


def _pairwise_cka(*layers: Tensor) -> Tensor:
    k, m = (baselines.centred(x @ x.mT).flatten(1) for x in layers)
    return k @ m.T / torch.outer(k.norm(dim=1), m.norm(dim=1))


def function_cases(shapes: Shapes) -> Iterator[Case]:
    size, pair = shapes.size, shapes.pair
    yield "cka", ours.cka, _linear_cka, pair()
    tall = [x.detach() for x in pair(size(1000, 8000, 50_000), size(8, 64, 256))]
    yield "cka, many rows, no gradient", ours.cka, _linear_cka, tall
    yield "cka, one column", ours.cka, _linear_cka, pair(size(100, 5000, 200_000), 1)
    layers = [x.detach() for x in pair(size(2, 4, 8), size(32, 128, 512), size(64, 512, 2048))]
    yield (
        "pairwise_cka, no gradient",
        lambda x, y: ours.pairwise_cka(list(x), list(y)),
        _pairwise_cka,
        layers,
    )
    yield (
        "cka, Gaussian",
        partial(ours.cka, kernel=Gaussian()),
        lambda x, y: baselines.cka(x, y[None], Gaussian()),
        pair(),
    )
    yield (
        "mmd",
        ours.mmd,
        partial(baselines.mmd, kernel=Gaussian()),
        pair(size(16, 200, 1500), size(2, 64, 512)),
    )
    yield (
        "median_bandwidth, no gradient",
        ours.median_bandwidth,
        lambda x: baselines.median_bandwidth(x[None]),
        pair()[1:],
    )
    for name, kernel in (
        ("the median rule", Gaussian()),
        ("sigma given", Gaussian(16.0)),
        ("Linear", Linear()),
    ):
        call = partial(ours.gram, kernel=kernel)

        def plain(x: Tensor, kernel: Any = kernel) -> Tensor:
            return baselines.gram(x[None], kernel)[0]

        yield f"gram, {name}", call, plain, pair()[:1]
        yield f"gram, {name}, no gradient", call, plain, pair()[1:]
    yield (
        "gram, centred",
        partial(ours.gram, centered=True),
        lambda x: baselines.centred(baselines.gram(x[None], Gaussian())[0]),
        pair()[:1],
    )


def loss_cases(shapes: Shapes) -> Iterator[Case]:
    size = shapes.size
    for name, classes, given in (
        ("few classes", size(2, 6, 20), True),
        ("many classes", size(50, 100, 300), True),
        ("the median rule", size(5, 30, 200), False),
    ):
        q, _ = shapes.pair(n := size(16, 64, 256), d := size(8, 64, 256))
        kernel = Gaussian(_typical(q) if given else None)
        loss = ConditionalILoss(classes, d, n, kernel).to(shapes.device)
        rows, labels = q.detach().flip(0), torch.randint(classes, (n,), device=shapes.device)

        def step(q: Tensor, loss: Any = loss, new: Any = (rows, labels)) -> Tensor:
            value = loss(q)
            loss.enqueue(*new)
            return value

        plain = partial(baselines.expert, bank=loss.queue.clone(), kernel=kernel)
        yield f"ConditionalILoss of {classes} classes, {name}", step, plain, [q]


def independence_cases(shapes: Shapes) -> Iterator[Case]:
    """With one bandwidth, as the baselines have."""
    for method, plain in (
        ("permutation", baselines.permutation_test),
        ("gamma", baselines.gamma_test),
    ):
        x = shapes.pair(shapes.size(50, 250, 1000), shapes.size(1, 4, 32))[1]
        test = partial(ours.independence_test, kernel=Gaussian(), method=method)
        yield (
            f"independence_test, {method}",
            lambda x, y, test=test: x.new_tensor(test(x, y).statistic),
            lambda x, y, plain=plain: plain(x, y)[0],
            [x, torch.randn_like(x)],
        )


def compare(case: Case, rounds: int) -> tuple[float, float]:
    """Our seconds for a call, and the baseline's time over that."""
    name, *functions, inputs = case
    first, second = (function(*inputs).detach() for function in functions)
    if not (first - second).norm() <= 2e-2 * first.norm():  # The baselines lose digits.
        raise click.ClickException(f"{name}: the baseline gives another result")
    leaves, weights = [x for x in inputs if x.requires_grad], torch.randn_like(first)

    def call(function: Function) -> None:
        value = function(*inputs)
        if leaves:
            torch.autograd.grad(value, leaves, weights.to(value.dtype))

    own, other = clock.interleave([partial(call, f) for f in functions], rounds, first.device)
    return median(own), median(b / a for a, b in zip(own, other, strict=True))


@click.command(help=__doc__, context_settings={"show_default": True})
@click.option("--seed", default=0)
@click.option("--rounds", default=5, type=click.IntRange(1))
@click.option("--device", default="cuda" if torch.cuda.is_available() else "cpu")
@click.option("--only", default="", help="Only the calls whose name holds this.")
def main(seed: int, rounds: int, device: str, only: str) -> None:
    torch.manual_seed(seed)
    click.echo("| Call | Shape | Milliseconds | Times expert eager |\n|---|---|---|---|")
    ratios = []
    for large in False, True:
        shapes = Shapes(seed, large, torch.device(device))
        for group in hsic_cases, kernel_cases, function_cases, loss_cases, independence_cases:
            for case in (case for case in group(shapes) if only in case[0]):
                seconds, ratio = compare(case, rounds)
                ratios.append(ratio)
                click.echo(
                    f"| {case[0]} | {tuple(case[3][0].shape)} | {1e3 * seconds:.3g} | {ratio:.2f} |"
                )
    if not ratios:
        raise click.BadParameter(f"no call's name holds {only!r}", param_hint="--only")
    click.echo(f"\nGeometric mean: {geometric_mean(ratios):.1f}. Least: {min(ratios):.2f}.")


if __name__ == "__main__":
    main()
