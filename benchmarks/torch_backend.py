"""The "torch" back end's time over that of eager PyTorch in float64, forward plus backward.

Both get the same float64 rows, and run in turns on one thread. Times are the process's CPU time.
"""

import math
import time
from collections.abc import Callable
from functools import partial
from statistics import geometric_mean, median

import click
import torch
from torch import Tensor

from benchmarks import baselines
from condi.reporting import timing
from hsic_kernels import IMQ, Gaussian, Linear, conditional_hsic
from hsic_kernels.backends import BACKENDS
from hsic_kernels.backends.torch import TorchBackend

SHAPES = [  # (classes, n, d)
    *((1, 32, 8), (1, 128, 32), (1, 256, 128), (1, 512, 512), (1, 1000, 2), (1, 2500, 128)),
    *((1, 64, 20_000), (10, 64, 64), (10, 600, 256), (100, 256, 128), (1000, 32, 128)),
]
KERNELS = {
    "sigma": lambda sigma: Gaussian(sigma),
    "median": lambda sigma: Gaussian(),
    "imq": lambda sigma: IMQ(sigma),
    "linear": lambda sigma: Linear(),
}


def _classes(x: Tensor) -> Tensor:
    return x[:, torch.arange(x.shape[1]) % 10]


FEATURES: dict[str, Callable[[Tensor], Tensor]] = {
    "normal": lambda x: x,
    "clustered": lambda x: _classes(x) + 1e-3 * x,
    "collapsed": lambda x: x[:, :1] + 1e-3 * x,
    "repeated": _classes,
    "far apart": lambda x: 1e3 * _classes(x) + x,
}


def ratio(ours: Callable[[], object], eager: Callable[[], object], rounds: int) -> float:
    def seconds(function: Callable[[], object], calls: int) -> float:
        start = time.process_time()
        for _ in range(calls):
            function()
        return time.process_time() - start

    ours(), eager()
    calls = math.ceil(0.01 / seconds(eager, 1))
    return median(seconds(ours, calls) / seconds(eager, calls) for _ in range(rounds))


def measure(shape: tuple[int, ...], features: str, kernel: str, rounds: int) -> float:
    classes, n, d = shape
    random = torch.Generator().manual_seed(0)
    rows = FEATURES[features](torch.randn(1 + classes, n, d, generator=random, dtype=torch.float64))
    q, options = rows[0].clone().requires_grad_(), KERNELS[kernel]((2 * d) ** 0.5)
    losses = partial(conditional_hsic, backend="torch"), baselines.expert
    ours, eager = (
        partial(timing.value_and_gradient, partial(loss, bank=rows[1:], kernel=options), q)
        for loss in losses
    )
    return ratio(ours, eager, rounds)


def _shape(text: str) -> tuple[int, ...]:
    return tuple(map(int, text.split(",")))


@click.command(help=__doc__, context_settings={"show_default": True})
@click.option("--shape", "shapes", type=_shape, multiple=True, metavar="CLASSES,N,D")
@click.option("--features", type=click.Choice(list(FEATURES)), multiple=True)
@click.option(
    "--kernel",
    "kernels",
    type=click.Choice(list(KERNELS)),
    multiple=True,
    default=("sigma", "median"),
)
@click.option("--gpu-route", is_flag=True, help="Never look at the data, as on a GPU.")
@click.option("--rounds", type=click.IntRange(1), default=5)
def main(shapes, features, kernels, gpu_route: bool, rounds: int) -> None:
    torch.set_num_threads(1)
    if gpu_route:
        BACKENDS["torch"] = TorchBackend(looks=False)
    columns = [(name, kernel) for kernel in kernels for name in features or FEATURES]
    for part in 1, 0:
        click.echo(" " * 17 + "".join(f"{column[part]:>10}" for column in columns))
    found = []
    for shape in shapes or SHAPES:
        found += (row := [measure(shape, *column, rounds) for column in columns])
        click.echo(f"{shape!s:17}" + "".join(f"{value:10.2f}" for value in row))
    click.echo(
        f"The geometric mean is {geometric_mean(found):.2f}, and the worst {max(found):.2f}."
    )


if __name__ == "__main__":
    main()
