"""How time and memory on the CPU grow when one size is made ten times as large.

Calls that have a gradient take it. Memory is the peak beyond the inputs, on Linux.
"""

import multiprocessing
from collections.abc import Callable, Iterator
from statistics import median

import click
import torch
from torch import Tensor

import condi
import hsic_kernels as ours
from benchmarks import clock
from benchmarks.independence.speed import peak_mebibytes
from benchmarks.sweep import Cauchy

Call = Callable[[], object]


def _step(function: Callable[..., Tensor], x_shape: tuple[int, ...], y_shape=None) -> Call:
    x, y = torch.randn(x_shape), torch.randn(y_shape or x_shape)
    y += x if x.shape == y.shape else 0
    x.requires_grad_()
    return lambda: torch.autograd.grad(function(x, y).sum(), x)


def _plain(function: Callable[..., object], *shapes: tuple[int, ...]) -> Call:
    inputs = [torch.randn(shape) for shape in shapes]
    return lambda: function(*inputs)


def _loss(classes: int) -> Call:
    loss = condi.ConditionalILoss(classes, 128, 128, ours.Gaussian(16.0))
    labels = torch.randint(classes, (128,))
    return _step(lambda q, z: (loss(q), loss.enqueue(z, labels))[0], (128, 128))


def _detector(rows: int) -> Call:
    inliers = torch.utils.data.TensorDataset(torch.randn(2000, 32), torch.arange(2000) % 4)
    return _plain(condi.Detector(condi.models.mlp(32, 128, 4)).fit(inliers), (rows, 32))


def cases() -> Iterator[tuple[str, int, int, Callable[[int], Call]]]:
    """A name, the usual size, by how much the work grows, and the call at any size."""
    hsic, delta = ours.hsic, ours.Delta()
    yield "`hsic`, rows of 64", 2000, 100, lambda n: _step(hsic, (n, 64))
    yield "`hsic`, rows of 2", 2000, 100, lambda n: _step(hsic, (n, 2))
    yield "`hsic`, columns", 2000, 10, lambda d: _step(hsic, (256, d))
    yield "`hsic`, a batch", 500, 10, lambda b: _step(hsic, (b, 32, 16))
    for name, function in {
        "`Delta`": lambda x, y: hsic(x, y[:, 0].round(), kernel_y=delta),
        "Your own kernel": lambda x, y: hsic(x, y, Cauchy()),
        "`mmd`": ours.mmd,
    }.items():
        yield f"{name}, rows", 1000, 100, lambda n, f=function: _step(f, (n, 32))
    yield "`gram`, rows", 1000, 100, lambda n: _plain(ours.gram, (n, 32))
    yield "Linear `cka`, rows", 20_000, 10, lambda n: _step(ours.cka, (n, 64))
    yield (
        "`conditional_hsic`, classes",
        100,
        10,
        lambda c: _step(ours.conditional_hsic, (128, 128), (c, 128, 128)),
    )
    yield "`ConditionalILoss`, classes", 200, 1, _loss
    yield (
        "`independence_test`, rows",
        30_000,
        10,
        lambda n: _plain(ours.independence_test, (n, 2), (n, 2)),
    )
    yield "`hsic_scores`, columns", 2000, 10, lambda d: _plain(ours.hsic_scores, (500, d), (500,))
    yield "`Detector`, rows", 5000, 10, _detector


def _peak(name: str, factor: int) -> float:
    """For a new process, which has no freed memory to use again."""
    _, size, _, make = next(case for case in cases() if case[0] == name)
    make(size // 10)()  # Imports do not count.
    return peak_mebibytes(make(factor * size))


@click.command(help=__doc__)
def main() -> None:
    torch.manual_seed(0)
    click.echo(
        "| Call, and the size that grows | From | Milliseconds | Growth | That of the work | MiB |"
    )
    click.echo("|---" * 6 + "|")
    for name, size, work, make in cases():
        calls = make(size), make(10 * size)
        with multiprocessing.get_context("spawn").Pool(2, maxtasksperchild=1) as pool:
            before, after = pool.starmap(_peak, [(name, 1), (name, 10)])
        small, large = map(median, clock.interleave(calls, 3, torch.device("cpu")))
        click.echo(
            f"| {name} | {size:,} | {1e3 * small:.3g} | {large / small:.3g} | {work} "
            f"| {before:.0f} to {after:.0f} |"
        )


if __name__ == "__main__":
    main()
