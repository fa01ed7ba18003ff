"""Times forward plus backward of a global batch, beside one process on the same rows.

Start it with torchrun, as docs/distributed.md shows. Each process has one thread, or with
--device=cuda one GPU. The contenders take turns, and a call ends when its slowest process has.
"repeated" gathers the rows and has each do all the work.
"""

import math
import os
import time
from collections.abc import Callable
from functools import partial
from statistics import median
from typing import Any
from unittest import mock

import click
import torch
import torch.distributed as dist
from torch import Tensor

import condi.loss
from benchmarks.routes import taking
from condi import ConditionalILoss
from hsic_kernels import Gaussian, cka, describe_backend, hsic, mmd

# It takes whether the batch is global, and returns the loss.
Builder = Callable[[bool], Callable[..., Tensor]]


def _function(function: Callable[..., Tensor], *kernels: Any) -> Builder:
    return lambda joined: lambda x, y: function(x, y, *kernels, global_batch=joined)


def _criterion(classes: int, size: int, d: int, kernel: Gaussian) -> Builder:
    def build(joined: bool) -> Callable[..., Tensor]:
        criterion = ConditionalILoss(classes, d, size, kernel, seed=0, shared=joined)
        return lambda x, _: criterion.to(x.device)(x)

    return build


# The loss, and the shape of each of its two inputs.
CASES: dict[str, tuple[Builder, tuple[int, ...]]] = {
    "hsic 8192": (_function(hsic), (8192, 128)),
    "hsic 8192, given sigma": (_function(hsic, Gaussian(16.0)), (8192, 128)),
    **{f"hsic {n}": (_function(hsic), (n, 128)) for n in (256, 1024, 2048, 4096)},
    "hsic 5000, d = 20": (_function(hsic), (5000, 20)),
    "hsic 32 x 512": (_function(hsic), (32, 512, 128)),
    "mmd 3000 + 3000": (_function(mmd), (3000, 200)),
    "cka 65536, linear": (_function(cka), (65536, 128)),
    "cka 2048, linear, d = 4096": (_function(cka), (2048, 4096)),
    "Conditional-i, 16 chunks": (_criterion(100, 512, 512, Gaussian(32.0)), (8192, 512)),
    "Conditional-i, median rule": (_criterion(100, 256, 128, Gaussian()), (256, 128)),
}


def _step(loss: Callable[..., Tensor], inputs: list[Tensor]) -> tuple[Tensor, Tensor]:
    value = loss(*inputs).sum()
    return value.detach(), torch.autograd.grad(value, inputs, materialize_grads=True)[0]


def _seconds(call: Callable[[], object], device: torch.device) -> float:
    def wait(seconds: float) -> float:
        slowest = torch.tensor(seconds, device=device)
        dist.all_reduce(slowest, dist.ReduceOp.MAX)
        return slowest.item()

    wait(0)
    start = time.perf_counter()
    call()
    if device.type == "cuda":
        torch.cuda.synchronize()
    return wait(time.perf_counter() - start)


def measure(name: str, device: torch.device, seconds: float, route: str | None) -> str:
    """One line of the table. It raises unless the global batch gives one process's numbers."""
    (build, shape), rank, size = CASES[name], dist.get_rank(), dist.get_world_size()
    x, noise = torch.randn(2, *shape, generator=torch.Generator().manual_seed(0)).to(device)
    whole = [t.requires_grad_() for t in (x.clone(), x + noise)]
    own = [t.detach().tensor_split(size, -2)[rank].clone().requires_grad_() for t in whole]
    alone, together = partial(_step, build(False), whole), partial(_step, build(True), own)

    def by(route: str | None) -> tuple[str, Tensor, Tensor]:
        # Conditional-i has a way of its own, for processes whose rows are whole chunks.
        least = math.inf if route else condi.loss._WORTH_ASKING
        with taking(route) as taken, mock.patch.object(condi.loss, "_WORTH_ASKING", least):
            value, gradient = together()
        return taken[-1] if taken else "own chunks", value, gradient

    (wanted, slopes), (taken, value, gradient) = alone(), by(route)
    error = gradient / size - slopes.tensor_split(size, -2)[rank]
    if not (abs(value - wanted) <= 1e-5 * wanted and error.norm() <= 1e-4 * slopes.norm()):
        raise AssertionError(f"{name}: the global batch's numbers are not those of one process")
    calls = [alone if rank == 0 else lambda: None, partial(by, "whole"), partial(by, route)]
    rounds: list[list[float]] = []
    while len(rounds) < 5 or sum(map(sum, rounds)) < seconds:
        rounds.append([_seconds(call, device) for call in calls])
    times = "".join(f"{1e3 * median(each):10.2f}" for each in zip(*rounds, strict=True))
    gains = "".join(f"{median(r[i] / r[2] for r in rounds):12.2f}" for i in (0, 1))
    return f"{name:28}{taken:>12}{times}{gains}"


@click.command(help=__doc__)
@click.argument("cases", nargs=-1, type=click.Choice(list(CASES)))
@click.option("--device", default="cpu", type=click.Choice(["cpu", "cuda"]))
@click.option("--seconds", default=2.0, help="For each case, which has five rounds at least.")
@click.option("--route", help="Take this one wherever it can serve, whatever it costs.")
def main(cases: tuple[str, ...], device: str, seconds: float, route: str | None) -> None:
    torch.set_num_threads(1)
    if device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if device == "cuda" else "gloo")
    say = click.echo if dist.get_rank() == 0 else lambda _: None
    say(f"{dist.get_world_size()} processes, {describe_backend(device=device)}. Milliseconds:")
    say(f"{'':28}{'route':>12}{'one':>10}{'repeated':>10}{'shared':>10}    over one  over repeated")
    for name in cases or CASES:
        say(measure(name, torch.device(device), seconds, route))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
